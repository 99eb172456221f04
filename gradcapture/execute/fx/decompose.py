"""Replaces the ops of a functional FX graph with their decompositions, one op at a time.

Tracing the whole graph again would lose its names, source lines and guards.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_arg

from gradcapture.errors import ConfigError
from gradcapture.ir.ops import stem
from gradcapture.torchapi.compiler.fx import decomposition_table, schema, trace_to_fx

aten = torch.ops.aten
Table = Mapping[Any, Callable[..., Any]]
NAMED_TABLES = ("core_aten", "prims")
_AS_STRIDED = {"as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter"}


def check_decompositions(decompositions: object) -> None:
    if not (decompositions is None or isinstance(decompositions, Mapping) or decompositions in NAMED_TABLES):
        raise ConfigError(
            f'decompositions must be "core_aten", "prims", or a dict from operator to function, not {decompositions!r}'
        )


def decompose(graph: fx.Graph, decompositions: str | Table, fake_mode: Any) -> None:
    table: Table
    if isinstance(decompositions, str):
        table, context = decomposition_table(decompositions)
    else:
        table = dict(decompositions.items())
        context = nullcontext
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target in table and _may_decompose(node):
            inputs = node.all_input_nodes
            parts = _traced(node, inputs, table, context, fake_mode, strict=not isinstance(decompositions, str))
            if parts is not None:
                _inline(graph, node, inputs, parts)


def _may_decompose(node: fx.Node) -> bool:
    """`detach` stands for grad mode, and `copy_` hands back an update. Guards have no shapes to trace with."""
    known = all(
        item.meta.get("val") is not None and "sparse" not in item.meta for item in (node, *node.all_input_nodes)
    )
    return known and node.target is not aten.detach.default and not schema(node.target).is_mutable


def _traced(node: fx.Node, inputs: list[fx.Node], table: Table, context: Any, fake_mode: Any, strict: bool) -> Any:
    def run(*tensors: torch.Tensor) -> Any:
        given = dict(zip(inputs, tensors, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        with context():
            result = table[node.target](*args, **kwargs)
        if result is NotImplemented:
            raise NotImplementedError
        return _arranged(result, node.meta["val"])

    try:
        with fake_mode:
            tensors = [item.meta["val"].detach() for item in inputs]
            traced = trace_to_fx(run, table, tensors)
            if any(map(_is_in_place, traced.graph.nodes)):  # as some of older torch's own decompositions are
                traced = trace_to_fx(torch.func.functionalize(traced), table, tensors)
            parts = traced.graph
    except Exception as error:
        if strict and not isinstance(error, NotImplementedError):
            raise ConfigError(f"the decomposition of {node.target} failed on {node.name}: {error}") from error
        return None  # Torch's own tables decline some arguments, by raising. The op then stays.
    # `as_strided` counts from the start of the storage, wherever in it the caller's tensor may lie.
    unfit = any(part.op == "get_attr" or stem(str(part.target)) in _AS_STRIDED for part in parts.nodes)
    return None if unfit else parts


def _is_in_place(part: fx.Node) -> bool:
    return hasattr(part.target, "overloadpacket") and schema(part.target).is_mutable


def _arranged(result: Any, wanted: Any) -> Any:
    """With the strides of the op that it replaces, on which later views rely."""
    if isinstance(wanted, list):
        return [_arranged(part, own) for part, own in zip(result, wanted, strict=False)]
    if wanted is None:
        return None
    if not wanted.numel():
        return result
    if result is None or (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
        raise NotImplementedError  # Attention's gives the weights where the kernel gives their logsumexp.
    if all(n == 1 or a == b for n, a, b in zip(wanted.shape, wanted.stride(), result.stride(), strict=True)):
        return result
    order = sorted(range(wanted.dim()), key=lambda dim: -wanted.stride(dim))
    copy = result.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute(sorted(range(len(order)), key=order.__getitem__))


def _inline(graph: fx.Graph, node: fx.Node, inputs: list[fx.Node], parts: fx.Graph) -> None:
    parts.eliminate_dead_code()
    copies = dict(zip(parts.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(node):
        result: Any = graph.graph_copy(parts, copies)
    for part, copy in copies.items():
        if part.op != "placeholder":
            copy.meta = node.meta | {"val": part.meta.get("val")}
    if isinstance(result, fx.Node):
        node.replace_all_uses_with(result)
    else:
        for user in list(node.users):
            assert user.target is operator.getitem
            user.replace_all_uses_with(result[user.args[1]])
            graph.erase_node(user)
    graph.erase_node(node)
