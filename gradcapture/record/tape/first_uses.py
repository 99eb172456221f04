"""Holds back the reading of tensors until the job uses them, which shows that it has waited for them.

A side stream or a collective of the step before may still be writing the model, and that step may not be recorded.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradcapture.ir import Storage, Value
from gradcapture.ir.memory import overlap, strided_parts
from gradcapture.record.tape.interest import Interest
from gradcapture.record.tape.streams import Streams
from gradcapture.store.records import Table


class _Reading(NamedTuple):
    table: Table
    value: Value
    read: Callable[[], object]


class FirstUses:
    def __init__(self, streams: Streams, written: dict[Storage, int], interest: Interest) -> None:
        self._streams = streams
        self._written = written
        self._interest = interest
        self._tables: set[Table] = {"parameters", "buffers"}
        self._waiting: dict[Storage, list[_Reading]] = {}
        interest.reasons.append(self._waiting)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def must_wait(self, table: Table, value: Value) -> bool:
        if table not in self._tables or self._streams.device(value.device) is None:
            return False
        return value.storage.external and value.storage not in self._written and not value.parts

    def add(self, table: Table, value: Value, read: Callable[[], object]) -> None:
        self._waiting.setdefault(value.storage, []).append(_Reading(table, value, read))
        self._interest.storages.add(value.storage)

    def used(self, values: Iterable[Value]) -> None:
        """The job is about to read or write these."""
        if self._waiting:
            for value in strided_parts(values):
                on_storage = self._waiting.get(value.storage, ())
                self._read([each for each in on_storage if each.value is value or overlap(each.value, value)])

    def training_begins(self) -> None:
        """Buffers wait no longer. A forward pass may change them out of sight, which only an earlier reading shows."""
        self._tables.discard("buffers")
        self._read([each for readings in self._waiting.values() for each in readings if each.table == "buffers"])

    def read_all(self) -> None:
        """What no op has used by now, a kernel out of our sight may be about to change."""
        self._read([each for readings in self._waiting.values() for each in readings])

    def _read(self, readings: list[_Reading]) -> None:
        for reading in readings:
            storage = reading.value.storage
            self._waiting[storage].remove(reading)
            if not self._waiting[storage]:
                del self._waiting[storage]
                self._interest.review(storage)
            reading.read()
