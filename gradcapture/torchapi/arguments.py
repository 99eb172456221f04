"""Turns an op's arguments and results into the templates that signatures hold."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from gradcapture.ir import Constant, Value
from gradcapture.store.records import TENSOR
from gradcapture.store.writer import complex_argument
from gradcapture.torchapi import private
from gradcapture.torchapi.private import hidden
from gradcapture.torchapi.reduce_ops import reduce_op_name
from gradcapture.torchapi.tensors import short_name

PLAIN = {int, float, bool, str, type(None)}
CONSTANTS = {
    torch.dtype: "dtype",
    torch.device: "device",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
}


def template(item: Any, tensors: list[Any]) -> Any:
    """The item with a placeholder for each tensor or Value. Those are added to `tensors`, in order.

    A template is its own template.
    """
    kind = type(item)
    if kind in PLAIN or kind is Constant:
        return item
    if kind is torch.Tensor or item is TENSOR:
        tensors.append(item)
        return TENSOR
    if kind in CONSTANTS:
        return Constant(CONSTANTS[kind], short_name(item))
    if isinstance(item, (list, tuple)):
        return [each if type(each) is int else template(each, tensors) for each in item]
    if isinstance(item, (torch.Tensor, Value)):
        tensors.append(item)
        return TENSOR
    if isinstance(item, (torch.UntypedStorage, torch.TypedStorage)):
        memory = getattr(item, "_untyped_storage", item)
        with hidden():
            tensors.append(torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory))
        return TENSOR
    if kind is dict and item.keys() == complex_argument(0j).keys():
        return item
    return complex_argument(item) if kind is complex else _describe(item)


def _describe(item: Any) -> Any:
    if isinstance(item, torch.Generator):
        return Constant("generator", str(item.device))
    if isinstance(item, torch.ScriptObject):
        name = private.script_class(item)
        if name == "ReduceOp":
            return Constant("reduce_op", reduce_op_name(item))
        if name == "ProcessGroup":
            return _describe(private.process_group(item))
        return Constant("object", name)
    if dist.is_available() and isinstance(item, dist.ProcessGroup):
        return Constant("group", str(private.all_groups().get(item, "?")))
    return Constant("object", getattr(item, "__qualname__", type(item).__name__))
