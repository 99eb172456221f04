"""Graphs that start in the middle of a step, from tensors that the rest of the step hands them."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from msgspec import structs

from gradcapture.ir import Graph, Node, Snapshot, State, Storage, Value
from gradcapture.ir.dataflow import Memory
from gradcapture.ir.matching import match_collectives
from gradcapture.ir.traversal import in_time_order
from gradcapture.ir.windows import UNNUMBERED, Bytes, window
from gradcapture.passes.relink import TABLES, all_values, relink, with_values

if TYPE_CHECKING:  # The select package imports this module.
    from gradcapture.passes.select.liveness import Goal


@dataclass(eq=False, repr=False, kw_only=True)
class Selection(Graph):
    gradient_scale: float = 0.0
    """That of the step from which it was cut."""

    @classmethod
    def of(cls, graph: Graph, **changes: Any) -> Self:
        fields = {item.name: getattr(graph, item.name) for item in dataclasses.fields(Graph)}
        return cls(**(fields | changes), gradient_scale=gradient_scale(graph))


def gradient_scale(graph: Graph) -> float:
    """The largest norm among a step's gradients. Beside it, one that should be zero shows as rounding noise."""
    if isinstance(graph, Selection):
        return graph.gradient_scale
    return max((gradient.stats.norm for gradient in graph.gradients.values() if gradient.stats), default=0.0)


@dataclass(eq=False, repr=False, kw_only=True)
class Part(Selection):
    """Some nodes of `whole`, under the same ids. Replay runs `whole` to get the inputs that no capture holds."""

    whole: Graph
    sources: dict[str, Snapshot] = field(default_factory=dict)
    """For each of `inputs` that `whole` computes, that tensor in `whole`."""


def outside_backward(graphs: Sequence[Graph]) -> list[set[int]]:
    """For each rank, the ids of its forward ops and of all that ran before backward began.

    A collective is on the same side on every rank, and so are its waits.
    """
    outside = {}
    for graph in graphs:
        start = next((node.id for node in graph.nodes if node.phase == "backward"), None)
        outside[graph.rank] = {
            node.id for node in graph.nodes if node.phase == "forward" or start is None or node.id < start
        }
    for match in match_collectives(graphs):
        backward = any(node.phase == "backward" for node in match.nodes.values())
        out = not backward and any(node.id in outside[rank] for rank, node in match.nodes.items())
        for rank, node in match.nodes.items():
            if out:
                outside[rank].add(node.id)
            else:
                outside[rank].discard(node.id)
    for graph in graphs:
        ids = outside[graph.rank]
        for node in graph.nodes:
            if node.wait is None or node.wait.collective is None:
                continue
            if node.wait.collective in ids:
                ids.add(node.id)
            else:
                ids.discard(node.id)
    return list(outside.values())


def cut_out(pruned: Graph, goal: Goal, wanted: Collection[Snapshot], taken: Collection[str] = ()) -> Part:
    """Give a pruned graph inputs for what it reads of the nodes that `goal` left to others.

    They get names that are not `taken`.
    """
    cutter = _Cutter(goal.graph, {*goal.graph.inputs, *taken})
    own = {node.id: node for node in pruned.nodes}
    # Among those of one moment the wanted come first, because reading them can make the others available.
    snapshots = sorted(pruned.snapshots(), key=lambda snapshot: snapshot in wanted)[::-1]
    nodes = []
    moved = {}
    for item in in_time_order(goal.graph.nodes, snapshots):
        if isinstance(item, Snapshot):
            if item in wanted:
                cutter.read(item.value, item.at)
            if not cutter.foreign.touches(item.value):
                moved[item] = structs.replace(item, value=cutter.current(item.value))
            continue
        node = own.get(item.id)
        if node:
            nodes.append(cutter.run(node))
        for value in goal.written_by_others(item):
            if node is None or value not in node.writes:
                cutter.written_by_others(value, item)
    for snapshot in moved.values():
        if isinstance(snapshot, State):
            snapshot.gathered = tuple(copy for value in snapshot.gathered for copy in cutter.copies[value].values())
    tables: dict[str, Any] = {
        table: {name: moved[item] for name, item in getattr(pruned, table).items() if item in moved} for table in TABLES
    }
    markers = {name: [moved[item] for item in items if item in moved] for name, items in pruned.markers.items()}
    tables["markers"] = {name: items for name, items in markers.items() if items}
    tables["inputs"] |= cutter.inputs
    return relink(Part.of(pruned, **tables, nodes=nodes, whole=goal.graph, sources=cutter.sources))


class _Cutter:
    """Inputs hold their contents from the start. So a storage that others fill more than once becomes several."""

    def __init__(self, whole: Graph, taken: Collection[str]) -> None:
        self.foreign = Bytes()
        """Last written by others, and not yet an input."""
        self.used = Bytes()
        """Read or written by the part, in the storage's current version."""
        self.written = Bytes()
        self.memory = Memory()
        self.inputs: dict[str, Snapshot] = {}
        self.sources: dict[str, Snapshot] = {}
        self.versions: dict[Storage, Storage] = {}
        self.copies: dict[Value, dict[Storage, Value]] = defaultdict(dict)
        self.storage_ids = itertools.count(max((value.storage.id for value in all_values(whole)), default=0) + 1)
        self.names = (name for n in itertools.count() if (name := f"saved{n}") not in taken)

    def written_by_others(self, value: Value, node: Node) -> None:
        self.foreign.add(value)
        self.memory.write(value, node)

    def current(self, value: Value) -> Value:
        storage = self.versions.get(value.storage, value.storage)
        copies = self.copies[value]
        if storage not in copies:
            parts = tuple(map(self.current, value.parts))
            same = storage is value.storage and parts == value.parts
            copies[storage] = value if same else structs.replace(value, id=UNNUMBERED, storage=storage, parts=parts)
        return copies[storage]

    def run(self, node: Node) -> Node:
        for value in node.reads:
            self.read(value, node.id)
        given = {value.storage for value in node.inputs}
        for value in node.outputs:
            if value.storage not in given:
                self.used.mark(value.storage, 0, value.storage.nbytes, inside=True)
        for value in node.writes:
            self.foreign.remove(value)
            self.used.add(value)
            self.written.add(value)
        return with_values(node, self.current)

    def read(self, whole: Value, at: int) -> None:
        for value in whole.parts or (whole,):
            for part in self.missing(value):
                self.hand_over(part, at)
            self.used.add(value)

    def missing(self, value: Value) -> list[Value]:
        """What must be handed over before the value can be read."""
        runs = [(start, stop) for _, start, stop in self.foreign.within(value)]
        if not runs:
            return []
        size = value.itemsize
        partly_ours = self.written.touches(value)
        refilled = any(self.used.meets(value.storage, start, stop) for start, stop in runs)
        splits_elements = partly_ours and any(start % size or stop % size for start, stop in runs)
        if refilled or splits_elements:
            self.start_again(value.storage)
        elif partly_ours:
            return [
                window(value, ((stop - start) // size,), (1,), start // size - value.offset) for start, stop in runs
            ]
        return self.as_written(value)

    def as_written(self, value: Value) -> list[Value]:
        """The same bytes as the op that wrote them returned them, or at least without repeats."""
        read = Bytes([value])
        for node in self.memory.writers(value):
            for written in node.writes:
                if read.covers(written) and Bytes([written]).covers(value):
                    return [written]
        if 0 not in value.strides:
            return [value]
        shape = [size if stride else 1 for size, stride in zip(value.shape, value.strides, strict=True)]
        return [window(value, shape, value.strides)]

    def start_again(self, storage: Storage) -> None:
        self.versions[storage] = structs.replace(storage, id=next(self.storage_ids), external=True, saved=())
        self.foreign.mark(storage, 0, storage.nbytes, inside=True)
        self.used.mark(storage, 0, storage.nbytes, inside=False)
        self.written.mark(storage, 0, storage.nbytes, inside=False)

    def hand_over(self, value: Value, at: int) -> None:
        name = next(self.names)
        source = Snapshot(name=name, value=value, at=at)
        if maker := max(self.memory.writers(value), key=lambda node: node.id, default=None):
            place = {key: getattr(maker, key) for key in ("phase", "microbatch", "module", "source")}
            source = structs.replace(source, **place)
        self.sources[name] = source
        self.inputs[name] = structs.replace(source, value=self.current(value), at=0)
        self.foreign.remove(value, roughly=True)
