"""Who wrote what each node reads, worked out from storages and byte ranges."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gradcapture.ir.named import Snapshot
from gradcapture.ir.node import Node
from gradcapture.ir.ranges import RangeMap, byte_ranges
from gradcapture.ir.value import Storage, Value


class Memory:
    """The last writers of every byte, as nodes are applied in order."""

    def __init__(self) -> None:
        self._writers: dict[Storage, RangeMap[tuple[Node, ...]]] = defaultdict(lambda: RangeMap(()))

    def write(self, value: Value, node: Node) -> None:
        for part in value.parts or (value,):
            ranges, exact = byte_ranges(part)
            writers = self._writers[part.storage]
            for start, stop in ranges:
                if exact:
                    writers.set(start, stop, (node,))
                else:  # Only some of these bytes change, so the earlier writers still count.
                    for low, high, earlier in list(writers.get(start, stop)):
                        writers.set(low, high, (*earlier, node))

    def writers(self, value: Value) -> set[Node]:
        return {
            node
            for part in value.parts or (value,)
            if part.storage in self._writers
            for start, stop in byte_ranges(part)[0]
            for _, _, nodes in self._writers[part.storage].get(start, stop)
            for node in nodes
        }


class Dataflow:
    """The edges of a graph."""

    def __init__(self, nodes: Sequence[Node], snapshots: Iterable[Snapshot]) -> None:
        self.definer: dict[Value, Node] = {}
        """The node that made each value. External values, and views taken out of sight, have none."""
        self.allocator: dict[Storage, Node] = {}
        self.writers: dict[Node | Snapshot, set[Node]] = {}
        """The nodes that last wrote the bytes that a node reads or a snapshot holds."""
        memory = Memory()
        waiting = sorted(snapshots, key=lambda snapshot: -snapshot.at)
        for node in nodes:
            while waiting and waiting[-1].at <= node.id:
                snapshot = waiting.pop()
                self.writers[snapshot] = memory.writers(snapshot.value)
            self.writers[node] = {writer for value in node.reads for writer in memory.writers(value)}
            self._define(node)
            for value in node.writes:
                memory.write(value, node)
        for snapshot in waiting:
            self.writers[snapshot] = memory.writers(snapshot.value)

    def _define(self, node: Node) -> None:
        inputs = set(node.inputs)
        for output in (*node.outputs, *node.writes):
            for value in (output, *output.parts):
                if value not in inputs:
                    self.definer.setdefault(value, node)
                    if not value.storage.external:
                        self.allocator.setdefault(value.storage, node)

    def makers(self, values: Iterable[Value]) -> set[Node]:
        """The nodes without which these values would not exist, whatever they hold."""
        found = (
            self.definer.get(value) or self.allocator.get(value.storage)
            for whole in values
            for value in ((whole,) if whole in self.definer else whole.parts or (whole,))
        )
        return {node for node in found if node is not None}
