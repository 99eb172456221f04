"""Splits records into the program, which many ranks have in common, and the part that is one rank's own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import structs

from gradcapture.ir import Sharding
from gradcapture.store import records
from gradcapture.store.records import NEXT, Detail, NodeRecord, RankPart, Record, ValueRecord

_RARE_KINDS = {records.Header, records.Signature, records.ShardingRecord, records.TraitsRecord, records.ContentsRecord}


class Splitter:
    """Serves one file, a chunk at a time. It changes no record that it is given."""

    def __init__(self) -> None:
        self._next_node = 0
        self._next_value = 0
        self._groups: dict[tuple[int, ...], int] = {}
        self._layouts: dict[Sharding, int] = {}

    def split(self, chunk: Iterable[Any]) -> tuple[RankPart, list[Record]]:
        """The records that every op has are handled in line, because a recording job waits for this."""
        part = RankPart()
        program: list[Record] = []
        next_node = self._next_node
        next_value = self._next_value
        for record in chunk:
            kind = type(record)
            if kind is NodeRecord:
                id = next_node if record.id == NEXT else record.id
                if id >= next_node:
                    next_node = id + 1
                if record.detail is not None:
                    record = structs.replace(record, detail=self._split_detail(id, record.detail, part))
            elif kind is ValueRecord:
                id = next_value if record.id == NEXT else record.id
                if id >= next_value:
                    next_value = id + 1
                if record.offset:
                    part.offsets[id] = record.offset
                    record = ValueRecord(record.type, record.storage, 0, record.parts, record.id)
            elif kind is records.FreedRecord:
                at = next_node if record.at == NEXT else record.at
                for storage in record.storages:
                    part.freed[storage] = at
                continue
            elif kind is records.StatsRecord:
                part.stats[record.slot] = record.data
                continue
            elif kind in _RARE_KINDS:
                self._split_rare(record, part, program)
                continue
            program.append(record)
        self._next_node = next_node
        self._next_value = next_value
        return part, program

    def _split_detail(self, node: int, detail: Detail, part: RankPart) -> Detail:
        if detail.rng is not None:
            part.rng[node] = detail.rng
            detail = structs.replace(detail, rng=None)
        collective = detail.collective
        if collective is None:
            return detail
        if collective.peer is not None:
            part.peers[node] = collective.peer
        group = self._group_number(collective.ranks, part)
        return structs.replace(detail, collective=structs.replace(collective, ranks=(), peer=None), group=group)

    def _split_rare(self, record: Record, part: RankPart, program: list[Record]) -> None:
        match record:
            case records.Header():
                part.header = record
            case records.Signature():
                part.signatures.append(msgspec.Raw(msgspec.msgpack.encode(record)))
            case records.ContentsRecord():
                part.contents.append(record)
            case records.ShardingRecord():
                layout = self._layout_number(record.sharding, part, program)
                program.append(records.ShardedRecord(record.value, layout))
            case records.TraitsRecord(attributes={"ddp": replicas}):
                attributes = {**record.attributes, "ddp": self._group_number(tuple(replicas), part)}
                program.append(structs.replace(record, attributes=attributes))
            case _:
                program.append(record)

    def _layout_number(self, sharding: Sharding, part: RankPart, program: list[Record]) -> int:
        number = self._layouts.get(sharding)
        if number is None:
            number = self._layouts[sharding] = len(self._layouts)
            groups = tuple(self._group_number(members, part) for members in sharding.groups)
            program.append(records.LayoutRecord(sharding.shape, sharding.placements, sharding.axes, groups))
            part.shards.append(records.Shard(sharding.offset, sharding.flat))
        return number

    def _group_number(self, members: tuple[int, ...], part: RankPart) -> int:
        number = self._groups.get(members)
        if number is None:
            number = self._groups[members] = len(self._groups)
            part.groups.append(members)
        return number
