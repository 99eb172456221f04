"""The GraphModule that `to_fx` returns."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from gradcapture.errors import ConfigError
from gradcapture.execute.by_products import NEED_GRAD_MODE
from gradcapture.text.notation import listed
from gradcapture.torchapi.operators import find_operator


class StepModule(fx.GraphModule):
    """Checks its arguments before it runs its graph, whose ops hold only for the recorded shapes, dtypes and strides.

    An argument can be given by position, by its name in `forward` ("head_weight"), or by its own ("head.weight").
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slots = list(self.graph.find_nodes(op="placeholder"))
        given = self._bind(slots, args, kwargs)
        tensors = [_fitted(slot, tensor) for slot, tensor in zip(slots, given, strict=True)]
        with contextlib.ExitStack() as stack:  # The graph holds the casts that autocast made, and wants no others.
            for device in {tensor.device.type for tensor in tensors}:
                if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            if any(self.graph.find_nodes(op="call_function", target=find_operator(op)) for op in NEED_GRAD_MODE):
                stack.enter_context(torch.enable_grad())
            result = super().__call__(*tensors)
        originals = {}
        for slot, original, tensor in zip(slots, given, tensors, strict=True):
            if tensor is not original:
                originals[id(tensor)] = original
                if slot.meta.get("custom", {}).get("updated"):
                    original.detach().copy_(tensor.detach())
        return map_aggregate(result, lambda item: originals.get(id(item), item)) if originals else result

    def _bind(self, slots: list[fx.Node], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        names = [slot.meta.get("custom", {}).get("name", slot.target) for slot in slots]
        if len(args) > len(slots):
            raise ConfigError(f"this graph takes {len(slots)} tensors ({listed(names, 8)}), and was given {len(args)}")
        given = list(args)
        missing = []
        for slot, name in zip(slots[len(args) :], names[len(args) :], strict=True):
            tensor = kwargs.get(name, kwargs.get(str(slot.target)))
            given.append(tensor)
            if tensor is None:
                missing.append(name)
        if missing:
            raise ConfigError(
                f"this graph also needs {listed(missing, 8)}; pass them by name, as in module(x, **model.state_dict())"
            )
        return given


def _fitted(slot: fx.Node, tensor: Any) -> Any:
    """The tensor, or a copy with the recorded order of strides."""
    wanted = slot.meta.get("val")
    if wanted is None:
        return tensor
    if not isinstance(tensor, torch.Tensor) or (tensor.shape, tensor.dtype) != (wanted.shape, wanted.dtype):
        got = _described(tensor) if isinstance(tensor, torch.Tensor) else f"a {type(tensor).__name__}"
        raise ConfigError(f"{slot.target} was recorded as {_described(wanted)}, and the graph does not hold for {got}")
    if tensor.layout != torch.strided:
        return tensor
    if all(n <= 1 or a == b for n, a, b in zip(wanted.shape, wanted.stride(), tensor.stride(), strict=True)):
        return tensor
    if wanted.is_contiguous() or 0 in wanted.stride():
        return tensor.contiguous()
    order = sorted(range(wanted.dim()), key=lambda dim: -wanted.stride(dim))
    if tensor.permute(order).is_contiguous():
        return tensor
    return tensor.permute(order).contiguous().permute(sorted(range(len(order)), key=order.__getitem__))


def _described(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
