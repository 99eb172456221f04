"""Who wrote what each node reads, worked out from storages and byte ranges."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from gradcapture.ir.collector import collector_paused
from gradcapture.ir.memory import RangeMap, byte_ranges, is_one_run, overlap, strided_parts
from gradcapture.ir.named import Snapshot
from gradcapture.ir.node import Node
from gradcapture.ir.traversal import in_time_order
from gradcapture.ir.value import Storage, Value, collect_values


class Memory:
    """The last writers of every byte, as nodes are applied in order."""

    def __init__(self) -> None:
        # Most storages are only ever written through one value that has no holes, and need no map.
        self._simple: dict[Storage, tuple[Value, Node]] = {}
        self._mapped: dict[Storage, RangeMap[tuple[Node, ...]]] = {}

    def write(self, value: Value, node: Node) -> None:
        for part in value.parts or (value,):
            storage = part.storage
            last = self._simple.get(storage)
            if last[0] is part if last else storage not in self._mapped and is_one_run(part):
                self._simple[storage] = part, node
                continue
            if storage not in self._mapped:
                self._mapped[storage] = RangeMap(())
            if last:
                self._map(*self._simple.pop(storage))
            self._map(part, node)

    def _map(self, value: Value, node: Node) -> None:
        writers = self._mapped[value.storage]
        ranges, exact = byte_ranges(value)
        for start, stop in ranges:
            if exact:
                writers.set(start, stop, (node,))
            else:  # Only some of these bytes change, so the earlier writers still count.
                for low, high, earlier in list(writers.get(start, stop)):
                    writers.set(low, high, (*earlier, node))

    def writers(self, *values: Value) -> set[Node]:
        found: set[Node] = set()
        for value in values:
            for part in value.parts or (value,):
                if last := self._simple.get(part.storage):
                    if last[0] is part or overlap(part, last[0]):
                        found.add(last[1])
                elif writers := self._mapped.get(part.storage):
                    for start, stop in byte_ranges(part)[0]:
                        for _, _, nodes in writers.get(start, stop):
                            found.update(nodes)
        return found


class Dataflow:
    """The edges of a graph. Each table is worked out when it is first asked for."""

    def __init__(self, nodes: Iterable[Node], snapshots: Iterable[Snapshot]) -> None:
        self._nodes, self._snapshots = list(nodes), list(snapshots)

    @cached_property
    @collector_paused()
    def inputs(self) -> dict[Node, tuple[Value, ...]]:
        """`Node.inputs`, for those who go over the nodes more than once."""
        inputs = {}
        for node in self._nodes:
            found = collect_values(node.args, [])
            inputs[node] = tuple(collect_values(node.kwargs.values(), found) if node.kwargs else found)
        return inputs

    @cached_property
    def definer(self) -> dict[Value, Node]:
        """The node that made each value, in order. External values, and views taken out of sight, have none."""
        definer: dict[Value, Node] = {}
        for node, inputs in self.inputs.items():
            result, writes = node.result, node.writes
            if type(result) is Value and not result.parts and (not writes or writes == (result,)):
                if result not in inputs and result not in definer:
                    definer[result] = node
                continue
            given = set(inputs)
            for output in (*node.outputs, *writes):
                for value in (output, *output.parts):
                    if value not in given:
                        definer.setdefault(value, node)
        return definer

    @cached_property
    def allocator(self) -> dict[Storage, Node]:
        allocator: dict[Storage, Node] = {}
        for value, node in self.definer.items():
            if not value.storage.external:
                allocator.setdefault(value.storage, node)
        return allocator

    @cached_property
    @collector_paused()
    def writers(self) -> dict[Node | Snapshot, set[Node]]:
        """The nodes that last wrote the bytes that a node reads or a snapshot holds."""
        writers: dict[Node | Snapshot, set[Node]] = {}
        memory = Memory()
        for item in in_time_order(self._nodes, self._snapshots):
            if isinstance(item, Snapshot):
                writers[item] = memory.writers(item.value)
                continue
            writers[item] = memory.writers(*item.reads)
            for value in item.writes:
                memory.write(value, item)
        return writers

    @cached_property
    @collector_paused()
    def snapshot_writers(self) -> dict[Snapshot, set[Node]]:
        """The snapshots' share of `writers`, which needs only the writes to their own storages."""
        if "writers" in vars(self):
            return {snapshot: self.writers[snapshot] for snapshot in self._snapshots}
        writers: dict[Snapshot, set[Node]] = {}
        memory = Memory()
        storages = {part.storage for part in strided_parts(snapshot.value for snapshot in self._snapshots)}
        for item in in_time_order(self._nodes, self._snapshots):
            if isinstance(item, Snapshot):
                writers[item] = memory.writers(item.value)
                continue
            for value in item.writes:
                if value.storage in storages or value.parts:
                    memory.write(value, item)
        return writers

    def makers(self, values: Iterable[Value]) -> set[Node]:
        """The nodes without which these values would not exist, whatever they hold."""
        definer, found = self.definer, set()
        for whole in values:
            for value in (whole,) if whole in definer else whole.parts or (whole,):
                if maker := definer.get(value) or self.allocator.get(value.storage):
                    found.add(maker)
        return found
