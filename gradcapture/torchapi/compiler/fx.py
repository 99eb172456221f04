"""The private torch APIs that functionalization and export rest on, each with its reason."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch


def schema(operator: Any) -> Any:
    """Only the schema says which arguments an operator writes, and which overload takes the same ones."""
    return operator._schema


def fake_mode() -> Any:
    """FX tools expect `meta["val"]` to be a fake tensor, and torch has no public way to make one."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


def decomposition_table(name: str) -> tuple[Mapping[Any, Callable[..., Any]], Any]:
    """The table for "core_aten" or "prims", and the context in which to trace it. Both are private."""
    from torch._decomp import core_aten_decompositions, decomposition_table
    from torch._prims.context import TorchRefsMode

    if name == "prims":
        return decomposition_table, TorchRefsMode
    table = {torch.ops.aten.empty_permuted.default: _empty_permuted, **core_aten_decompositions()}
    return table, contextlib.nullcontext


def _empty_permuted(size: list[int], order: list[int], **options: Any) -> torch.Tensor:
    """Not a core op, and yet what some decompositions in older torch's core table end in."""
    empty = torch.empty([size[dim] for dim in order], **options)
    return empty.permute(sorted(range(len(order)), key=order.__getitem__))


def trace_to_fx(function: Callable[..., Any], table: Mapping[Any, Callable[..., Any]], tensors: list[Any]) -> Any:
    """The ops that a function runs on fake tensors, as an FX graph. `make_fx` is experimental."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, decomposition_table=table)(*tensors)


def check_size(same: bool) -> None:
    """Under `torch.export`, only `torch._check` turns a data-dependent size into a constant."""
    torch._check(same)
