"""Writes a graph file record by record, giving numbers to what repeats."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from gradcapture.ir import Storage, Value
from gradcapture.store import records
from gradcapture.store.records import NEXT, Context, Detail, Record, Signature, SourceRecord, TypeRecord
from gradcapture.store.stream import ChunkWriter


def complex_argument(number: complex) -> dict[str, float]:
    """How a complex number stands in a signature."""
    return {"real": number.real, "imag": number.imag}


def positions(values: list[Value], wanted: Sequence[Value]) -> list[int]:
    """Where each wanted value stands in a node's list of values, which gains those that it lacks."""
    index = {value: position for position, value in enumerate(values)}
    for value in wanted:
        if index.setdefault(value, len(values)) == len(values):
            values.append(value)
    return [index[value] for value in wanted]


class GraphWriter:
    """Buffers records until `flush`. Callers keep it to one thread at a time."""

    def __init__(self, path: Path, header: records.Header) -> None:
        self._file = ChunkWriter(path)
        self.pending: list[Record] = [header]
        self.add = self.pending.append
        self.next_node = 0
        self._next_value = 0
        self._next_storage = 0
        self._last_storage: Storage | None = None
        self._sources: dict[SourceRecord, int] = {}
        self._contexts: dict[Context, int] = {}
        self._types: dict[TypeRecord, int] = {}
        self._signatures: dict[bytes, int] = {}
        self._encode = msgspec.msgpack.Encoder().encode

    def _number(self, table: dict[Any, int], key: Any, record: Record) -> int:
        number = table.get(key)
        if number is None:
            self.add(record)
            number = table[key] = len(table)
        return number

    def source(self, source: SourceRecord) -> int:
        return self._number(self._sources, source, source)

    def context(self, context: Context) -> int:
        return self._contexts.get(context) or self._number(self._contexts, context, context)

    def type(self, v: Value) -> int:
        type = TypeRecord(v.dtype, v.itemsize, v.shape, v.strides, v.requires_grad, v.layout, v.conj, v.neg, v.symbolic)
        return self._number(self._types, type, type)

    def signature(self, signature: Signature) -> int:
        # Keyed by its encoding, because as dict keys 1, 1.0 and True are the same, and so are 0.0 and -0.0.
        return self._number(self._signatures, self._encode(signature), signature)

    def storage(self, storage: Storage) -> None:
        """Declare a storage of any id. The recorder, whose ids are in order, adds these records and values' itself."""
        id = NEXT if storage.id == self._next_storage else storage.id
        self._next_storage = max(self._next_storage, storage.id + 1)
        self._last_storage = storage
        self.add(records.StorageRecord(storage.nbytes, storage.device, storage.external, id))

    def value(self, v: Value) -> None:
        """Declare a value, after its storage and its parts."""
        id = NEXT if v.id == self._next_value else v.id
        self._next_value = max(self._next_value, v.id + 1)
        storage = NEXT if v.storage is self._last_storage else v.storage.id
        parts = tuple(part.id for part in v.parts) if v.parts else ()
        self.add(records.ValueRecord(self.type(v), storage, v.offset, parts, id))

    def node(
        self,
        signature: Signature,
        context: Context,
        values: list[Value],
        forward: int | None = None,
        detail: Detail | None = None,
        id: int | None = None,
    ) -> int:
        """Add a node, or replace the one with this id. Returns its id."""
        id = self.next_node if id is None else id
        ids = [value.id for value in values]
        written = NEXT if id == self.next_node else id
        self.add(records.NodeRecord(self.signature(signature), self.context(context), ids, forward, detail, written))
        self.next_node = max(self.next_node, id + 1)
        return id

    def flush(self) -> None:
        if self.pending:
            chunk = self.pending.copy()
            self.pending.clear()  # first, so that an interrupted write is never repeated
            self._file.write(chunk)

    def close(self) -> None:
        """Close the file without writing what is pending."""
        self._file.close()
