"""An excerpt as boxes and arrows: what the `dot` and `svg` formats both draw."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from gradcapture.ir import Node, Snapshot, Storage, Value
from gradcapture.ir.traversal import by_id
from gradcapture.render.excerpt import Excerpt
from gradcapture.text.notation import clipped, listed, op_text, printable, stats_text, type_text

COLORS = {
    "forward": ("#e3eefc", "#4a7fc1"),
    "backward": ("#fdebdc", "#cf7a33"),
    "optimizer": ("#e4f4e1", "#55974b"),
    "other": ("#f0f0f0", "#8a8a8a"),
    "collective": ("#e9dcf8", "#7a45b8"),
    "marker": ("#fff6c7", "#b39312"),
    "tensor": ("#ffffff", "#707a86"),
    "result": ("#d9f3f0", "#23877c"),
    "unfinished": ("#fdd9d9", "#c62828"),
}
"""Fill and outline for each kind of box."""

_LINE = 44


class Box(NamedTuple):
    kind: str
    lines: list[str]
    tooltip: str
    name: str
    """What to call it from far away."""


class Drawing:
    """Boxes in an order in which every arrow points forward."""

    def __init__(self, excerpt: Excerpt) -> None:
        self.boxes: list[Box] = []
        self.arrows: list[tuple[int, int]] = []
        self._excerpt = excerpt
        self._index: dict[Node | Value | None, int] = {}
        self._written: dict[Node, dict[Storage, list[Value]]] = {}
        self._takes = set(excerpt.takes)
        for node in excerpt.nodes:
            sources = self._sources(node, node.inputs)
            self._index[node] = self._add(self._op(node), sources)
            self._written[node] = {}
            for value in node.writes:
                self._written[node].setdefault(value.storage, []).append(value)
        for marker in excerpt.markers:
            self._named("marker", marker.name, marker)
        for name, snapshot in excerpt.results.items():
            self._named("result", name, snapshot)

    def _add(self, box: Box, sources: Iterable[int] = ()) -> int:
        lines = [clipped(printable(line), _LINE) for line in box.lines if line]
        self.arrows += ((source, len(self.boxes)) for source in sources)
        self.boxes.append(box._replace(lines=lines, name=clipped(printable(box.name), _LINE)))
        return len(self.boxes) - 1

    def _sources(self, item: Node | Snapshot, values: list[Value]) -> list[int]:
        """The boxes that an item comes from: the op that made each tensor, or those that wrote it since."""
        excerpt = self._excerpt
        flow = self._excerpt.graph.dataflow
        storages = dict.fromkeys(value.storage for value in values).keys()
        writers: dict[Storage, dict[Node, list[Value]]] = {}
        for node in by_id(writer for writer in flow.writers[item] if writer in self._index):
            for storage in storages & self._written[node].keys():  # Python walks the shorter of the two.
                writers.setdefault(storage, {})[node] = self._written[node][storage]
        found: list[Node | Value | None] = []
        if isinstance(item, Node) and item.wait:
            found.append(excerpt.find(item.wait.collective))
        for value in dict.fromkeys(values):
            maker = flow.definer.get(value)
            origin = maker if maker in self._index else self._tensor(value)
            earliest = maker.id if maker and origin is maker else -1
            own = writers.get(value.storage, {})
            since = [node for node in own if node.id >= earliest]
            replaced = any(value in own[node] for node in since)
            found += [*since, None if replaced else origin]
        for source in found:
            if isinstance(source, Value) and source not in self._index:
                name = excerpt.names.roles.get(source, ("", excerpt.names[source]))[1]
                self._index[source] = self._add(Box("tensor", [name, type_text(source)], printable(name), name))
        return list(dict.fromkeys(self._index[source] for source in found if source in self._index))

    def _tensor(self, value: Value) -> Node | Value | None:
        """The tensor from elsewhere that a value is or lies in, or else the op that made what it lies in."""
        base = self._excerpt.names.bases[value] if self._excerpt.is_hidden_view(value) else value
        return base if base in self._takes else self._excerpt.graph.dataflow.definer.get(base)

    def _op(self, node: Node) -> Box:
        excerpt = self._excerpt
        shown = node.outputs or node.writes
        results = [f"{excerpt.names[value]}: {type_text(value)}" for value in shown]
        inside = [node.module, node.function, node.region.name if node.region else ""]
        if node.recompute:
            inside.append("recompute")
        remarks = excerpt.remarks(node)
        op = op_text(node.op).removeprefix("aten.")
        first = results[0] if results else ""
        if len(results) > 1:
            first += f" +{len(results) - 1}"
        lines = [op, first, " | ".join(filter(None, inside)), *remarks[:1]]
        source = node.source and f"{excerpt.place(node.source)}: {(node.source.text or '').strip()}"
        tooltip = [f"node {node.id}: {node.op}", listed(results), lines[2], excerpt.differentiates(node), source]
        name = excerpt.names[shown[0]] if shown else f"{op} (node {node.id})"
        return Box(_kind(node), lines, "\n".join(printable(line) for line in (*tooltip, *remarks) if line), name)

    def _named(self, kind: str, name: str, snapshot: Snapshot) -> None:
        stats = stats_text(snapshot)
        lines = [name, type_text(snapshot.value), stats.partition(", mean")[0]]
        sources = self._sources(snapshot, [snapshot.value])
        self._add(Box(kind, lines, f"{printable(name)}\n{stats}".strip(), name), sources)


def _kind(node: Node) -> str:
    if not node.finished:
        return "unfinished"
    if node.collective or node.wait:
        return "collective"
    return node.phase
