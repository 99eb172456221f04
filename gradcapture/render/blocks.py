"""The custom Functions, regions and recomputation that enclose each op and marker, and where each one ends."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from gradcapture.ir import FunctionCall, Graph, Node, Region, Snapshot
from gradcapture.ir.traversal import in_time_order


class EnclosingBlock(NamedTuple):
    kind: str
    """"forward" or "backward" of a Function, "region", or "recompute"."""
    call: FunctionCall | None = None
    region: Region | None = None


def timeline(graph: Graph) -> Iterator[tuple[Node | Snapshot, tuple[EnclosingBlock, ...]]]:
    """Nodes and markers in the order in which they happened, each with its blocks, outermost first."""
    markers = itertools.chain.from_iterable(graph.markers.values())
    started: set[FunctionCall] = set()
    blocks: tuple[EnclosingBlock, ...] = ()
    for item in in_time_order(graph.nodes, markers):
        if item.call is None and not item.recompute and (type(item) is not Node or item.region is None):
            blocks = ()
            yield item, blocks
            continue
        calls = []
        call = item.call
        while call is not None:
            calls.append(call)
            call = call.parent
        inside = [_direction(item, call, blocks, started) for call in reversed(calls)]
        if _recomputed(item):  # A Function's backward may recompute, and other Functions run forward inside that.
            depth = max((index + 1 for index, block in enumerate(inside) if block.kind == "backward"), default=0)
            inside.insert(depth, EnclosingBlock("recompute"))
        if isinstance(item, Node) and item.region:
            inside.append(EnclosingBlock("region", region=item.region))
        started.update(calls)
        blocks = tuple(inside)
        yield item, blocks


def _recomputed(item: Node | Snapshot) -> bool:
    """A gradient has the flag of the marker that it belongs to, and is itself computed only once."""
    return item.recompute and not (isinstance(item, Snapshot) and item.name.endswith(".grad"))


def _direction(
    item: Node | Snapshot, call: FunctionCall, before: tuple[EnclosingBlock, ...], started: set[FunctionCall]
) -> EnclosingBlock:
    """A Function's forward can also run in the backward phase: when recomputed, or called by another's backward."""
    forward = EnclosingBlock("forward", call)
    backward = EnclosingBlock("backward", call)
    if item.phase != "backward":
        return forward
    if backward in before:
        return backward
    if isinstance(item, Node) and item.autograd == f"{call.name}Backward" and item.call is call:
        nested_in_itself = call.parent is not None and call.parent.name == call.name and call not in started
        if nested_in_itself or (_recomputed(item) and forward in before):
            return forward
        return backward
    if forward in before and call.parent is not None:
        return forward
    if _recomputed(item) and item.call is call:
        return forward
    return backward if call in started or call.parent is None else forward
