"""The two ways to go through a graph: along its edges, and in order of time."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from gradcapture.ir.named import Snapshot
from gradcapture.ir.node import Node

Item = Node | Snapshot


def reachable(
    starts: Iterable[Item],
    neighbours: Callable[[Item], Iterable[Node]],
    within: Callable[[Node], bool] | None = None,
) -> set[Node]:
    """The neighbours of `starts`, their neighbours, and so on. A start is included only if it is reached.

    `neighbours` is `graph.producers`, or the last writers from `graph.dataflow`. Nodes that are not `within` are left
    out, and so is whatever lies only beyond them.
    """
    found: set[Node] = set()
    stack = list(starts)
    while stack:
        for node in neighbours(stack.pop()):
            if node not in found and (within is None or within(node)):
                found.add(node)
                stack.append(node)
    return found


def in_time_order(nodes: Iterable[Node], snapshots: Iterable[Snapshot]) -> Iterator[Item]:
    """Each snapshot comes just before the first node that ran after it was taken.

    `nodes` are in execution order. Snapshots of the same moment keep the order in which they are given.
    """
    waiting = _by_moment(snapshots)
    waiting.reverse()
    for node in nodes:
        while waiting and waiting[-1].at <= node.id:
            yield waiting.pop()
        yield node
    yield from reversed(waiting)


def in_reverse_time_order(nodes: Sequence[Node], snapshots: Iterable[Snapshot]) -> Iterator[Item]:
    """`in_time_order`, from the end of the step to its start."""
    return reversed(list(in_time_order(nodes, snapshots)))


def by_id(nodes: Iterable[Node]) -> list[Node]:
    """In execution order."""
    return sorted(nodes, key=attrgetter("id"))


def _by_moment(snapshots: Iterable[Snapshot]) -> list[Snapshot]:
    return sorted(snapshots, key=attrgetter("at"))
