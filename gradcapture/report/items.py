"""A graph as the page draws it: ops, the tensors that they take, markers and results, with the edges between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from msgspec import Struct

from gradcapture.ir import Graph, Node, Snapshot, Storage, Value
from gradcapture.render.excerpt import Excerpt
from gradcapture.report.folds import Path, folded


class Edge(Struct, gc=False):
    source: int
    value: Value | None
    implied: bool = False
    """The source only made the tensor, and the edge from the op that then wrote it says as much."""


class Item(Struct, gc=False):
    kind: str
    """"op", "tensor" (from outside the step), "marker" or "result"."""
    path: Path
    subject: Node | Snapshot | Value
    name: str = ""
    edges: Sequence[Edge] = ()
    origins: dict[Value, int] = {}
    """For each tensor that it takes, the item that made it, where there is one."""


class Items:
    """`items` is in an order in which every edge points forward. An op's edges from ops are `graph.producers`."""

    def __init__(self, excerpt: Excerpt) -> None:
        self.items: list[Item] = []
        self.index: dict[Node, int] = {}
        self._graph = excerpt.graph
        self._excerpt = excerpt
        self._tensors: dict[tuple[Value, object], int] = {}
        self._written: dict[Node, dict[Storage, list[Value]]] = {}
        results = _results(self._graph)
        inputs = self._graph.dataflow.inputs
        for subject, path in folded(self._graph):
            if isinstance(subject, Snapshot):
                self._add(Item("marker", path, subject, subject.name), [subject.value])
                continue
            self._add(Item("op", path, subject), inputs[subject])
            self.index[subject] = len(self.items) - 1
            for name, snapshot in results.pop(subject, ()):
                self._add(Item("result", path, snapshot, name), [snapshot.value])

    def _add(self, item: Item, values: Sequence[Value]) -> None:
        assert not isinstance(item.subject, Value)
        flow = self._graph.dataflow
        names = self._excerpt.names
        carried, rewriters = self._carried(flow.writers[item.subject], values)
        filled = {value.storage for value in rewriters}
        edges: dict[int, Edge] = {}
        distinct = dict.fromkeys(values) if len(values) > 1 else values
        for value in distinct:
            maker = flow.definer.get(value)
            writers = rewriters.get(value)
            rewritten = writers is not None and (len(writers) > 1 or maker not in writers)
            if maker in self.index:
                source = item.origins[value] = self.index[maker]
                if source not in edges or edges[source].implied:
                    edges[source] = Edge(source, value, rewritten and maker not in carried)
            elif not rewritten and value.storage.external and self._is_drawn(value, filled):
                name = names.roles.get(value, ("", names[value]))[1]
                source = item.origins[value] = self._tensor(value, name, item.path)
                edges[source] = Edge(source, value)
        if others := self._other_producers(item.subject, edges):
            views = {edge.value.storage for edge in edges.values() if edge.value and not edge.implied}
            for producer in others:
                source = self.index[producer]
                held = carried.get(producer)
                # What reads a view of a result already hangs from that result, through the op that took the view.
                implied = held is not None and held.storage in views and flow.allocator.get(held.storage) is producer
                edges[source] = Edge(source, held, implied)
        item.edges = tuple(edges.values())
        self.items.append(item)

    def _other_producers(self, subject: Node | Snapshot, edges: dict[int, Edge]) -> list[Node]:
        index = self.index
        return [node for node in self._graph.producers(subject) if node in index and index[node] not in edges]

    def _carried(self, writers: set[Node], values: Sequence[Value]) -> tuple[dict[Node, Value], dict[Value, set[Node]]]:
        """Through which of the values each writer's work arrives, and the writers of each tensor on their storages."""
        carried: dict[Node, Value] = {}
        rewriters: dict[Value, set[Node]] = {}
        taken = {value.storage: value for value in reversed(values)} if writers else {}
        for writer in writers:
            written: Sequence[Value] = writer.writes
            if len(written) > 1:
                by_storage = self._writes(writer)
                storages = sorted(taken.keys() & by_storage.keys(), key=lambda storage: storage.id)
                written = [value for storage in storages for value in by_storage[storage]]
            for value in written:
                if value.storage in taken:
                    carried.setdefault(writer, taken[value.storage])
                    rewriters.setdefault(value, set()).add(writer)
        return carried, rewriters

    def _writes(self, node: Node) -> dict[Storage, list[Value]]:
        if node not in self._written:
            self._written[node] = {}
            for value in node.writes:
                self._written[node].setdefault(value.storage, []).append(value)
        return self._written[node]

    def _is_drawn(self, value: Value, filled: set[Storage]) -> bool:
        """A bucket that the step has filled, and views of one that no op took, are only named."""
        role = self._excerpt.names.roles.get(value, ("",))[0]
        if not role and value.storage in filled:
            return False
        return role == "gathered parameter" or not self._excerpt.is_hidden_view(value)

    def _tensor(self, value: Value, name: str, path: Path) -> int:
        """A weight is drawn once in each phase, beside the first op that takes it."""
        if (value, path[0]) not in self._tensors:
            self._tensors[value, path[0]] = len(self.items)
            self.items.append(Item("tensor", path, value, name))
        return self._tensors[value, path[0]]


def _results(graph: Graph) -> dict[Node, list[tuple[str, Snapshot]]]:
    """Outputs and gradients, by the op that finishes them."""
    named = dict(graph.outputs)
    for table in (graph.gradients, graph.input_gradients):
        named.update((f"{name}.grad", snapshot) for name, snapshot in table.items())
    found = defaultdict(list)
    for name, snapshot in named.items():
        for last in graph.producers(snapshot)[-1:]:
            found[last].append((name, snapshot))
    return found
