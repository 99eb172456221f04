"""Reads the graphs of many ranks quickly, by building one graph for all whose files hold the same program.

Building a graph costs far more than comparing bytes. So a file's records are compared with those of a graph already
built, and if they differ only in statistics, groups and offsets, that graph is changed to stand for the new rank.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from gradcapture.errors import FormatError
from gradcapture.ir import Graph, Run, Snapshot
from gradcapture.store import records
from gradcapture.store.folder import GRAPH, step_folder
from gradcapture.store.reader import read_graph
from gradcapture.store.stream import CutShort, read_chunks

_MAX_GRAPHS, _MAX_NODES = 4, 200_000
"""How much is kept, for jobs in which a few kinds of rank alternate."""
_split = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode = msgspec.msgpack.Decoder(records.AnyRecord).decode
_UNUSED = {kind.__struct_config__.tag for kind in (records.FreedRecord, records.ContentsRecord, records.SizeRecord)}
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

    def graph(self, rank: int, step: int) -> Graph:
        root = self._run.path
        path = root and step_folder(root / f"rank{rank}", step) / GRAPH
        own = _encoded_records(path) if path else None
        if own is None or path is None:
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


def _encoded_records(path: Path) -> list[bytes] | None:
    """A whole file's records, still encoded. For anything unusual it gives None, and the reader says what is wrong."""
    try:
        every = [record for chunk in read_chunks(path) for record in map(bytes, _split(chunk))]
        # A record is a short array whose first item is its tag.
        found = [record for record in every if record[1] not in _UNUSED]
        return found if isinstance(_decode(found[-1]), records.End) else None
    except (CutShort, FormatError, IndexError, RecursionError, ValueError, msgspec.DecodeError):
        return None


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
    if kind is records.TraitsRecord and {**new.attributes, "ddp": 0} != {**old.attributes, "ddp": 0}:
        return False
    return structs.replace(new, **{field: getattr(old, field) for field in _MAY_DIFFER[kind]}) == old


class _Template:
    def __init__(self, graph: Graph, own: list[bytes]) -> None:
        self.graph, self._records = graph, own
        self._indexed = False

    def _index(self) -> None:
        """Finds where in the graph each record ended up. Put off until a twin turns up."""
        graph, self._indexed = self.graph, True
        self._node_ids: dict[int, int] = {}
        self._node_slots: dict[int, list[tuple[int, str, int]]] = defaultdict(list)
        self._prefixes: dict[int | None, str] = {None: ""}
        slots, next_id = {}, 0
        for position, record in enumerate(map(_decode, self._records)):
            if type(record) is records.NodeRecord:
                id = self._node_ids[position] = next_id if record.id == records.NEXT else record.id
                next_id = max(next_id, id + 1)
                for field in ("stats", "sent") if record.detail else ():
                    for index, slot in enumerate(getattr(record.detail, field)):
                        self._node_slots[slot].append((id, field, index))
            elif type(record) is records.NamedRecord and record.stats is not None:
                slots[record.value, record.at] = record.stats
            elif type(record) is records.ModelRecord:
                self._prefixes[record.model] = record.prefix
        self._snapshots: dict[int | None, list[Snapshot]] = defaultdict(list)
        for snapshot in graph.snapshots():
            if snapshot.stats:
                self._snapshots[slots.get((snapshot.value.id, snapshot.at))].append(snapshot)
        self._values = {snapshot.value.id: snapshot.value for snapshot in graph.snapshots()}

    def adopt(self, own: list[bytes]) -> bool:
        """Make the graph stand for these records, if they hold the same program."""
        if len(own) != len(self._records):
            return False
        changed = []
        for position in itertools.compress(itertools.count(), map(operator.ne, self._records, own)):
            try:
                record = _decode(own[position])
            except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
                return False
            if not _fits(_decode(self._records[position]), record):
                return False
            changed.append((position, record))
        if not self._indexed:
            self._index()
        for position, record in changed:
            self._records[position] = own[position]
            self._apply(position, record)
        return True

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
            node = graph.node(self._node_ids[position])
            node.collective, node.rng = record.detail.collective, record.detail.rng
        elif kind is records.ShardingRecord and record.value in self._values:
            self._values[record.value].sharding = record.sharding
        elif kind is records.TraitsRecord:
            name = ".".join(filter(None, (self._prefixes[record.model], record.name)))
            getattr(graph, record.table)[name].attributes = record.attributes
        elif kind is records.Header:
            graph.rank, graph.step, graph.global_step = record.rank, record.step, record.global_step
