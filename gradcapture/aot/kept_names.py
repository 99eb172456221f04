"""Finds markers and custom Functions again in a graph that the compiler's passes and partitioner have rewritten.

It works on the recorder's own copy of that graph. Nothing here reaches the compiler.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from gradcapture.aot.compiled_names import TAG, Tag, Trace
from gradcapture.torchapi import private
from gradcapture.torchapi.compiler import inductor

if TYPE_CHECKING:
    from gradcapture.aot.observer import Mark
    from gradcapture.aot.provenance import TracedCall

_KEPT = "gradcapture_kept"


@dataclass
class KeptNames:
    trace: Trace
    is_backward: bool
    placeholders: list[fx.Node]
    nodes: dict[fx.Node, fx.Node] = field(default_factory=dict)
    """For a node of the trace, the one here that has the same result."""
    calls: dict[fx.Node, TracedCall | None] = field(default_factory=dict)
    """The Function that each node here belongs to."""
    marks: dict[fx.Node, Mark] = field(default_factory=dict)
    """By the node, added here, at which each is due."""
    lost: list[Mark] = field(default_factory=list)


def marked(tensor: Any) -> Any:
    return tensor


def kept_names(module: fx.GraphModule) -> KeptNames | None:
    """None if the graph has no markers or Functions. The first call adds a node to the graph for each marker."""
    if _KEPT not in module.meta:
        module.meta[_KEPT] = _find(module)
    return module.meta[_KEPT]


def _find(module: fx.GraphModule) -> KeptNames | None:
    tags = {node: node.meta[TAG] for node in module.graph.nodes if _has_own_tag(node)}
    if not tags:
        return None
    placeholders = list(module.graph.find_nodes(op="placeholder"))
    kept = KeptNames(next(iter(tags.values())).trace, inductor.is_backward_graph(module), placeholders)
    _match(kept, module.graph, {node: tag.node for node, tag in tags.items()})
    orders = {
        node: kept.trace.provenance.attributions[tag.node].order
        for node, tag in tags.items()
        if node.op == "call_function"
    }
    for mark in kept.trace.marks:
        if mark.attribution.backward == kept.is_backward:
            _place(kept, module.graph, mark, orders)
    module.recompile()
    return kept


def _has_own_tag(node: fx.Node) -> bool:
    """A pass may copy a node's metadata to a helper node that it adds."""
    tag = node.meta.get(TAG)
    return isinstance(tag, Tag) and node.op != "output" and _same_type(node, tag.node)


def _same_type(first: fx.Node, second: fx.Node) -> bool:
    return _type_of(first) == _type_of(second)


def _type_of(node: fx.Node) -> tuple[Any, str] | None:
    """Comparing symbolic sizes themselves would add guards."""
    value = node.meta.get("val")
    return (value.dtype, str(value.shape)) if isinstance(value, torch.Tensor) else None


def _match(kept: KeptNames, graph: fx.Graph, traced: dict[fx.Node, fx.Node]) -> None:
    """Where a pass replaced a node, the nodes that used it show by what. New nodes belong to its Function."""
    provenance = kept.trace.provenance
    kept.nodes.update({original: node for node, original in traced.items()})
    kept.calls.update({node: provenance.attributions[original].call for node, original in traced.items()})
    for node in reversed(graph.nodes):
        original = traced.get(node)
        if original is not None and node.target == original.target:
            before = pytree.tree_leaves(provenance.arguments[original])
            now = pytree.tree_leaves((node.args, node.kwargs))
            for old, new in zip(before, now, strict=True) if len(before) == len(now) else ():
                if isinstance(old, fx.Node) and isinstance(new, fx.Node) and _same_type(old, new):
                    kept.nodes.setdefault(old, new)
                    kept.calls.setdefault(new, provenance.attributions[old].call)
        if original is None and node in kept.calls:
            for argument in node.all_input_nodes:
                kept.calls.setdefault(argument, kept.calls[node])


def _place(kept: KeptNames, graph: fx.Graph, mark: Mark, orders: dict[fx.Node, int]) -> None:
    """`orders` says how many nodes had been traced before each node here."""
    missing = _removed_nodes(kept, mark.node)
    if missing is None:
        kept.lost.append(mark)
        return
    provenance = kept.trace.provenance
    needed = {mark.node}
    for original in missing:
        fx.map_arg(provenance.arguments[original], needed.add)
    earlier = [node for node, order in orders.items() if order < mark.attribution.order]
    earlier += [kept.nodes[original] for original in needed if original in kept.nodes]
    place = max([*earlier, *kept.placeholders, next(iter(graph.nodes))])
    while place.next in kept.marks:
        place = place.next
    with graph.inserting_before(place.next):
        for original in missing:
            args, kwargs = fx.map_arg(provenance.arguments[original], kept.nodes.__getitem__)
            node = kept.nodes[original] = graph.call_function(original.target, args, kwargs)  # type: ignore[arg-type]
            node.meta = dict(original.meta)
            kept.calls[node] = provenance.attributions[original].call
        node = graph.call_function(marked, (kept.nodes[mark.node],))
    node.meta = {key: mark.meta.get(key) for key in ("nn_module_stack", "stack_trace")}
    kept.marks[node] = mark
    kept.calls[node] = mark.attribution.call


def _removed_nodes(kept: KeptNames, wanted: fx.Node) -> list[fx.Node] | None:
    """The traced nodes that compute `wanted` from what is left, in order. None if that cannot be done."""
    provenance = kept.trace.provenance
    missing: set[fx.Node] = set()
    stack = [wanted]
    while stack:
        node = stack.pop()
        if node in kept.nodes or node in missing:
            continue
        if node.graph is not kept.trace.graph or not _can_repeat(node):
            return None
        missing.add(node)
        fx.map_arg(provenance.arguments[node], stack.append)
    return sorted(missing, key=lambda node: provenance.attributions[node].order)


def _can_repeat(node: fx.Node) -> bool:
    target: Any = node.target
    if node.op != "call_function":
        return False
    if getattr(target, "__module__", None) == operator.add.__module__:
        return True  # indexing of a result, and arithmetic on sizes
    if getattr(target, "namespace", None) not in ("aten", "prims"):
        return False
    return not private.schema(target).is_mutable and torch.Tag.nondeterministic_seeded not in target.tags
