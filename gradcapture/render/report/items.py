"""A graph as the page draws it: ops, the tensors that they take, markers and results, with the edges between them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gradcapture.ir import Graph, Node, Snapshot, Storage, Value
from gradcapture.render.excerpt import Excerpt
from gradcapture.render.report.folds import Path, folded


class Edge(NamedTuple):
    source: int
    value: Value | None
    implied: bool = False
    """The source only made the tensor, and the edge from the op that then wrote it says as much."""


@dataclass(slots=True)
class Item:
    kind: str
    """"op", "tensor" (from outside the step), "marker" or "result"."""
    path: Path
    subject: Node | Snapshot | Value
    name: str = ""
    edges: list[Edge] = field(default_factory=list)
    origins: dict[Value, int] = field(default_factory=dict)
    """For each tensor that it takes, the item that made it, where there is one."""


class Items:
    """`items` is in an order in which every edge points forward. An op's edges from ops are `graph.producers`."""

    def __init__(self, excerpt: Excerpt) -> None:
        self.items: list[Item] = []
        self.index: dict[Node, int] = {}
        self._graph, self._excerpt = excerpt.graph, excerpt
        self._tensors: dict[tuple[Value, object], int] = {}
        self._written: dict[Node, dict[Storage, list[Value]]] = {}
        results = _results(self._graph)
        for subject, path in folded(self._graph):
            if isinstance(subject, Snapshot):
                self._add(Item("marker", path, subject, subject.name), [subject.value])
                continue
            self._add(Item("op", path, subject), subject.inputs)
            self.index[subject] = len(self.items) - 1
            for name, snapshot in results.pop(subject, ()):
                self._add(Item("result", path, snapshot, name), [snapshot.value])

    def _add(self, item: Item, values: list[Value]) -> None:
        assert not isinstance(item.subject, Value)
        flow, names = self._graph.dataflow, self._excerpt.names
        taken: dict[Storage, Value] = {}
        for value in values:
            taken.setdefault(value.storage, value)
        carried: dict[Node, Value] = {}
        rewriters: dict[Value, set[Node]] = defaultdict(set)
        for writer in flow.writers[item.subject]:
            written = self._writes(writer)
            for storage in sorted(taken.keys() & written.keys(), key=lambda storage: storage.id):
                carried.setdefault(writer, taken[storage])
                for value in written[storage]:
                    rewriters[value].add(writer)
        edges: dict[int, Edge] = {}
        filled = {value.storage for value in carried.values()}
        for value in dict.fromkeys(values):
            maker = flow.definer.get(value)
            rewritten = any(writer is not maker for writer in rewriters.get(value, ()))
            if maker in self.index:
                source = item.origins[value] = self.index[maker]
                if source not in edges or edges[source].implied:
                    edges[source] = Edge(source, value, rewritten and maker not in carried)
            elif not rewritten and value.storage.external and self._is_drawn(value, filled):
                name = names.roles.get(value, ("", names[value]))[1]
                source = item.origins[value] = self._tensor(value, name, item.path)
                edges[source] = Edge(source, value)
        views = {edge.value.storage for edge in edges.values() if edge.value and not edge.implied}
        for producer in self._graph.producers(item.subject):
            if producer in self.index and self.index[producer] not in edges:
                source, held = self.index[producer], carried.get(producer)
                # What reads a view of a result already hangs from that result, through the op that took the view.
                implied = held is not None and held.storage in views and flow.allocator.get(held.storage) is producer
                edges[source] = Edge(source, held, implied)
        item.edges = list(edges.values())
        self.items.append(item)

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
