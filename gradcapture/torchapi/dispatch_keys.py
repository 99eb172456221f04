"""Which of the dispatcher's layers an op's kernel runs under. All of it is private API.

Beneath a mode, torch switches off every layer above the modes: autocast, the tracking of views, lazy conjugation.
Without a mode, the ops that a kernel calls would pass through them. torch keeps the state at the job's call for us.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._library import custom_ops

_C: Any = torch._C
_KEY = _C.DispatchKey
_COMPOSITE = _KEY.CompositeImplicitAutograd
_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")

AUTOCAST = tuple(key for name, key in _KEY.__members__.items() if name.startswith("Autocast"))
VIEW_TRACKING = _KEY.ADInplaceOrView
"""It makes a parameter's view require a gradient, also under `inference_mode`. `matmul` picks its kernel by that."""
LAZY_VALUES = (_KEY.Conjugate, _KEY.Negative, _KEY.ZeroTensor)


@functools.cache
def has_kernel(name: str, key: Any) -> bool:
    """`name` is the dispatcher's: "aten::add.Tensor"."""
    return _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)


def is_composite(op: Any) -> bool:
    """Whether the op only calls other ops. Autograd takes such an op apart before any mode sees it."""
    return has_kernel(op.name(), _COMPOSITE) and not any(has_kernel(op.name(), key) for key in _OWN_KERNELS)


def is_composite_for(op: Any, tensors: Sequence[torch.Tensor]) -> bool:
    """A composite op may still have a kernel of its own for another device, or for nested or sparse tensors."""
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            return False
        if has_kernel(op.name(), _C._dispatch_key_for_device(tensor.device.type)):
            return False
    return True


def run_composite(op: Any, mode: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the op so that `mode` sees its parts. `op.decompose` would prefer a compiler's version, written in Python."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        return op._op_dk(_COMPOSITE, *args, **kwargs)
    finally:
        _C._pop_torch_dispatch_stack(None)


def keeps_view_tracking(op: Any) -> bool:
    """Autograd switches it off for a kernel, except for that of a `torch.library.custom_op`."""
    return torch.is_inference_mode_enabled() or op.name() in custom_ops.OPDEFS


def on_at_call(keys: Sequence[Any], names: Sequence[str]) -> list[Any]:
    """Those of `keys` that were on when the job called into torch.

    A layer that has a kernel for one of the ops `names` has done its work, and switched itself off.
    """
    with _C._RestorePythonTLSSnapshot():
        off = _C._dispatch_tls_local_exclude_set()
    return [key for key in keys if not off.has(key) and not any(has_kernel(name, key) for name in names)]


@contextlib.contextmanager
def switched_on(keys: Sequence[Any]) -> Iterator[None]:
    """Inside, each op counts as a call of the job's, and passes through these layers."""
    included = _C._dispatch_tls_local_include_set()
    excluded = _C._dispatch_tls_local_exclude_set()
    for key in (*keys, _KEY.PythonTLSSnapshot):
        excluded = excluded.remove(key)
    with _C._RestorePythonTLSSnapshot(), _C._ForceDispatchKeyGuard(included, excluded):
        yield
