"""Reads the graphs of many ranks quickly, by building one graph for all whose files hold the same program.

Building a graph costs far more than comparing bytes. So a file's records are compared with those of a graph already
built, and if they differ only in statistics, groups and offsets, that graph is changed to stand for the new rank.
"""

from __future__ import annotations

import itertools
import operator
from collections import ChainMap, defaultdict
from typing import Any

import msgspec
from msgspec import structs

from gradcapture.checks.programs import Program, decode, read_program
from gradcapture.ir import Graph, Node, Run, Snapshot, Value
from gradcapture.store import records
from gradcapture.store.confined import check_inside
from gradcapture.store.folder import GRAPH, rank_folders, step_folder
from gradcapture.store.reader import read_graph

_MAX_GRAPHS, _MAX_NODES = 16, 200_000
"""How much is kept, for jobs in which a few kinds of rank alternate."""
_MAY_DIFFER: dict[type, tuple[str, ...]] = {
    records.Header: ("rank", "step", "global_step", "environment"),
    records.StatsRecord: ("data",),
    records.ShardingRecord: ("sharding",),
    records.TraitsRecord: ("attributes",),
    records.ValueRecord: ("offset",),
    records.Signature: ("args", "kwargs", "result"),
    records.NodeRecord: ("detail",),
}


class Twins:
    """A graph that this hands out is good until the next call. Its offsets and numeric arguments may be another's."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._templates: list[_Template] = []
        self._folders = {folder.name: folder for folder in rank_folders(run.path)} if run.path else {}

    def graph(self, rank: int, step: int) -> Graph:
        if f"rank{rank}" not in self._folders:
            return self._run.graph(rank, step)
        path = step_folder(self._folders[f"rank{rank}"], step) / GRAPH
        check_inside(path, self._folders[f"rank{rank}"])
        own = read_program(path, ChainMap(*(template.program.chunks for template in self._templates)))
        if own is None:
            return self._run.graph(rank, step)
        for template in self._templates:
            if template.adopt(own):
                return template.graph
        graph = read_graph(path, rank, step)
        self._templates.insert(0, _Template(graph, own))
        while self._templates[_MAX_GRAPHS:] or (
            self._templates[1:] and sum(len(each.graph.nodes) for each in self._templates) > _MAX_NODES
        ):
            self._templates.pop()
        return graph


def _fits(old: Any, new: Any) -> bool:
    kind = type(old)
    if kind is not type(new) or kind not in _MAY_DIFFER:
        return False
    if kind is records.StatsRecord:
        return old.slot == new.slot and len(old.data) == len(new.data)
    if kind is records.NodeRecord:
        a, b = old.detail, new.detail
        if not (a and b and structs.replace(b, collective=a.collective, rng=a.rng, saved=a.saved) == a):
            return False
        if (a.collective is None) != (b.collective is None):
            return False
    if kind is records.TraitsRecord and {**new.attributes, "ddp": 0} != {**old.attributes, "ddp": 0}:
        return False
    return structs.replace(new, **{field: getattr(old, field) for field in _MAY_DIFFER[kind]}) == old


class _Template:
    def __init__(self, graph: Graph, program: Program) -> None:
        self.graph, self.program = graph, program
        self._counts: tuple[int, int] | None = None
        """How many records have a collective, and how many a sharding."""

    def _index(self) -> tuple[int, int]:
        """Finds where in the graph each record ended up. Put off until a twin turns up."""
        graph = self.graph
        self._node_ids: dict[int, int] = {}
        self._node_slots: dict[int, list[tuple[int, str, int]]] = defaultdict(list)
        self._prefixes: dict[int | None, str] = {None: ""}
        slots, next_id = {}, 0
        launches: list[int] = []
        sharded: list[int] = []
        for position, record in enumerate(map(decode, self.program.records)):
            if type(record) is records.NodeRecord:
                id = self._node_ids[position] = next_id if record.id == records.NEXT else record.id
                next_id = max(next_id, id + 1)
                if record.detail and record.detail.collective:
                    launches.append(id)
                for field in ("stats", "sent") if record.detail else ():
                    for index, slot in enumerate(getattr(record.detail, field)):
                        self._node_slots[slot].append((id, field, index))
            elif type(record) is records.NamedRecord and record.stats is not None:
                slots[record.value, record.at] = record.stats
            elif type(record) is records.ShardingRecord:
                sharded.append(record.value)
            elif type(record) is records.ModelRecord:
                self._prefixes[record.model] = record.prefix
        self._snapshots: dict[int | None, list[Snapshot]] = defaultdict(list)
        for snapshot in graph.snapshots():
            if snapshot.stats:
                self._snapshots[slots.get((snapshot.value.id, snapshot.at))].append(snapshot)
        self._values = {snapshot.value.id: snapshot.value for snapshot in graph.snapshots()}
        # Of several records about one node or value, the last counts.
        self._final = set({id: position for position, id in self._node_ids.items()}.values())
        self._launches: dict[Node, int] = {graph.node(id): index for index, id in enumerate(launches)}
        self._sharded: dict[Value, int] = {self._values[id]: i for i, id in enumerate(sharded) if id in self._values}
        return len(launches), len(sharded)

    def adopt(self, own: Program) -> bool:
        """Make the graph stand for this program, if it is the same."""
        before = self.program.records
        if len(own.records) != len(before):
            return False
        changed = []
        for position in itertools.compress(itertools.count(), map(operator.ne, before, own.records)):
            try:
                record = decode(own.records[position])
            except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
                return False
            if not _fits(decode(before[position]), record):
                return False
            changed.append((position, record))
        self._counts = self._counts or self._index()
        if self._counts != (len(own.ranks), len(own.groups)):
            return False
        for position, record in changed:
            self._apply(position, record)
        self._regroup(own)
        self.program = own
        return True

    def _regroup(self, own: Program) -> None:
        for node, index in self._launches.items():
            if node.collective:
                node.collective = structs.replace(node.collective, ranks=own.ranks[index])
        for value, index in self._sharded.items():
            if value.sharding:
                value.sharding = structs.replace(value.sharding, groups=own.groups[index])

    def _apply(self, position: int, record: Any) -> None:
        graph, kind = self.graph, type(record)
        if kind is records.StatsRecord:
            stats = records.unpack_stats(record.data)
            for snapshot in self._snapshots.get(record.slot, ()):
                snapshot.stats = stats
            for id, field, index in self._node_slots.get(record.slot, ()):
                each = getattr(graph.node(id), field)
                setattr(graph.node(id), field, (*each[:index], stats, *each[index + 1 :]))
        elif kind is records.NodeRecord:
            if position in self._final:
                node = graph.node(self._node_ids[position])
                node.collective, node.rng = record.detail.collective, record.detail.rng
        elif kind is records.ShardingRecord and record.value in self._values:
            self._values[record.value].sharding = record.sharding
        elif kind is records.TraitsRecord:
            name = ".".join(filter(None, (self._prefixes[record.model], record.name)))
            getattr(graph, record.table)[name].attributes = record.attributes
        elif kind is records.Header:
            graph.rank, graph.step, graph.global_step = record.rank, record.step, record.global_step
