"""From the names in a capture to torch's operators and constants. A capture may come from a stranger."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

import torch
from torch import _prims

from gradcapture.errors import GradcaptureError
from gradcapture.ir import Constant, ops

_NAMESPACES = {"aten": None, "prims": None, "fsdp": "torch.distributed.fsdp"}
"""The libraries of plain tensor operators, each with the module that registers it."""
_INDUCTOR_PRIMS = "torch._inductor.inductor_prims"
"""It adds the prims that only compiled regions use, such as `fma`."""

_OUTSIDE_WORLD = frozenset({"from_file", "_print", "print", "save", "warn", "backward", "_backward", "set_data"})
"""Operators in those libraries that reach files, the terminal or autograd's hooks."""

_KINDS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


class UnsafeOperator(GradcaptureError):
    """An op is unknown to this torch, or is not a plain tensor operator."""


@functools.cache
def find_operator(name: str) -> Any:
    """The OpOverload called `name`, as in "aten.mm.default"."""
    match = re.fullmatch(r"(\w+)\.(\w+)\.(\w+)", name, re.ASCII)
    if match is None or match[1] not in _NAMESPACES or match[2] in _OUTSIDE_WORLD:
        raise UnsafeOperator(f"{name!r} is not one of torch's own tensor operators, so it will not be run")
    namespace, op, overload = match.groups()
    if module := _NAMESPACES[namespace]:
        importlib.import_module(module)
    qualified = f"{namespace}::{op}" + ("" if overload == "default" else f".{overload}")
    if namespace == "prims" and not torch._C._dispatch_has_kernel(qualified):
        importlib.import_module(_INDUCTOR_PRIMS)  # it takes seconds, and so is left out where it can be
    # The dispatcher's own list leaves out TorchScript's builtins, and whatever else `getattr` could reach.
    if not torch._C._dispatch_has_kernel(qualified):
        raise UnsafeOperator(f"torch {torch.__version__} has no operator {name}; use the version that was captured")
    return getattr(getattr(getattr(torch.ops, namespace), op), overload)


def registering_module(name: str) -> str | None:
    """The module that a program must import, besides torch, to have this operator."""
    if ops.namespace(name) == "prims" and ops.stem(name) not in _prims.__all__:
        return _INDUCTOR_PRIMS
    return _NAMESPACES.get(ops.namespace(name))


def to_torch(constant: Constant, device: torch.device | str | None = None) -> Any:
    """The torch object for a constant. `device` replaces every device but "meta"; a generator becomes the default."""
    if constant.kind == "device":
        return torch.device(constant.name if device is None or constant.name == "meta" else device)
    if constant.kind == "generator":
        return None
    found = vars(torch).get(constant.name)
    if constant.kind not in _KINDS or not isinstance(found, _KINDS[constant.kind]):
        raise UnsafeOperator(f"an argument ({constant.kind} {constant.name!r}) cannot be rebuilt outside the job")
    return found
