"""Ops that call other ops. Those must pass through autocast and the dispatcher's other layers as usual."""

from __future__ import annotations

import functools
from typing import Any

import torch

from gradcapture.record.tape.corrections.call import Call, Run
from gradcapture.torchapi import dispatch_keys
from gradcapture.torchapi.callee import is_running
from gradcapture.torchapi.dispatch_keys import AUTOCAST, LAZY_VALUES, VIEW_TRACKING
from gradcapture.torchapi.private import no_torch_function
from gradcapture.torchapi.tensors import tensors_in

_TORCH_NAMESPACES = {"aten", "prim", "prims", "fsdp", "profiler", "c10d", "_c10d_functional", "_dtensor", "symm_mem"}

_PINV = "aten::linalg_pinv.atol_rtol_tensor"
_CALL_CAST_OPS = {
    "aten::_trilinear": ("aten::bilinear",),
    _PINV: (),
    "aten::_native_multi_head_attention": (),
    "aten::_transformer_encoder_layer_fwd": (),
}
"""torch's kernels that call ops which autocast casts, each with the composite ops that it is a part of."""

_CALL_VIEW_OPS = {"aten::unsafe_split.Tensor", "aten::unsafe_split_with_sizes"}
"""Under `inference_mode`, their results require a gradient only by way of the views that they take."""

_KEPT_WHOLE = {"aten::linalg_svdvals", "aten::linalg_eigvalsh", "aten::linalg_eigvals"}
"""Composite ops that take another formula under a mode."""


@functools.cache
def calls_other_ops(func: Any) -> bool:
    listed = func.name() in _CALL_CAST_OPS or func.name() in _CALL_VIEW_OPS
    return listed or _is_custom(func) or dispatch_keys.is_composite(func)


def _is_custom(func: Any) -> bool:
    return func.namespace not in _TORCH_NAMESPACES


def run_with_layers(call: Call, run: Run, mode: Any) -> Any:
    if dispatch_keys.is_composite(call.func):
        return _run_composite(call, run, mode)
    name = call.func.name()
    custom = _is_custom(call.func)
    casts = []
    views = []
    if custom or _autocast_reaches(name):
        casts = dispatch_keys.on_at_call(AUTOCAST, [name, *_CALL_CAST_OPS.get(name, ())])
    if (custom or name in _CALL_VIEW_OPS) and dispatch_keys.keeps_view_tracking(call.func):
        views = dispatch_keys.on_at_call([VIEW_TRACKING], [name])
    return run(call._replace(layers=casts + views, opaque=bool(casts)))


def _autocast_reaches(name: str) -> bool:
    """It switches itself off for `pinverse`, which ends in the same op as `linalg.pinv`."""
    return is_running((torch.linalg.pinv,)) if name == _PINV else name in _CALL_CAST_OPS


def _run_composite(call: Call, run: Run, mode: Any) -> Any:
    """Without autograd, as under `inference_mode`, a composite op arrives whole.

    Its parts are recorded, as they are under `no_grad`. So the graph holds the kernels that it picked by
    `requires_grad`, and the casts that autocast made within it.
    """
    layers = dispatch_keys.on_at_call([VIEW_TRACKING, *LAZY_VALUES, *AUTOCAST], [call.func.name()])
    with no_torch_function():
        if not _stays_whole(call):
            with dispatch_keys.switched_on(layers):
                return dispatch_keys.run_composite(call.func, mode, call.args, call.kwargs)
    return run(call._replace(layers=layers))


def _stays_whole(call: Call) -> bool:
    name = call.func.name()
    tensors = tensors_in((call.args, call.kwargs))
    if name == "aten::matmul" and _broadcasts_a_frozen_batch(*tensors):
        return True
    return name in _KEPT_WHOLE or not dispatch_keys.is_composite_for(call.func, tensors)


def _broadcasts_a_frozen_batch(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Under a mode, `matmul` would treat the batch of one as if it required a gradient."""
    if first.is_nested or second.is_nested or (first.dim(), second.dim()) != (3, 3) or len(first) == len(second):
        return False
    return not min(first, second, key=len).requires_grad
