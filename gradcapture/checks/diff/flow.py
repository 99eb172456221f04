"""Which of a graph's work reaches its results."""

from __future__ import annotations

import bisect
from collections.abc import Container, Iterable
from weakref import WeakKeyDictionary

from gradcapture.ir import Graph, Node, Snapshot


def upstream(graph: Graph, items: Iterable[Node | Snapshot], stop: Container[Node] = ()) -> set[Node]:
    """The ancestors of these items that can be reached without passing through `stop`."""
    found: set[Node] = set()
    stack = list(items)
    while stack:
        for node in graph.producers(stack.pop()):
            if node not in found and node not in stop:
                found.add(node)
                stack.append(node)
    return found


def own_gradient(graph: Graph, name: str) -> Snapshot:
    """A parameter's gradient before buckets mix its history with that of the others."""
    return graph.local_gradients.get(name) or graph.gradients[name]


def unfinished(graph: Graph) -> bool:
    return any(gap.kind in ("interrupted", "unfinished") for gap in graph.gaps)


class Liveness:
    """Tells the passes that train from those that do not, such as a pipeline's trial run to learn its shapes."""

    def __init__(self, graph: Graph) -> None:
        results = [*graph.gradients.values(), *(state.after for state in graph.parameters.values() if state.after)]
        self.nodes = upstream(graph, results) if graph.gradients else set(graph.nodes)
        working = [node for node in self.nodes if node.phase == "forward" and node.writes and not node.wait]
        self._starts = sorted({snapshot.at for snapshot in graph.inputs.values()})
        self._calls = {bisect.bisect_right(self._starts, node.id) for node in working}
        self.microbatches = {node.microbatch for node in working}

    def idle(self, snapshot: Snapshot) -> bool:
        if snapshot.phase == "forward" and self._starts:
            # A call's last marker has the place at which the next call's inputs are named.
            at = snapshot.at
            if not {bisect.bisect_left(self._starts, at), bisect.bisect_right(self._starts, at)} & self._calls:
                return True
        return snapshot.microbatch not in self.microbatches


_known: WeakKeyDictionary[Graph, Liveness] = WeakKeyDictionary()


def liveness(graph: Graph) -> Liveness:
    if graph not in _known:
        _known[graph] = Liveness(graph)
    return _known[graph]


def passes(graph: Graph) -> int:
    """The number of micro-batches, not counting a trial run before them."""
    called = {snapshot.microbatch for snapshot in graph.inputs.values()}
    if len(called) > 1 and any(node.collective and node.collective.kind in ("send", "recv") for node in graph.nodes):
        called &= liveness(graph).microbatches
    return max(len(called), 1)
