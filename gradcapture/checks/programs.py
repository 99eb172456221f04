"""A graph file's records, still encoded, in a form in which those of two ranks are quickly compared."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gradcapture.errors import FormatError
from gradcapture.store import records
from gradcapture.store.stream import CutShort, read_chunks

decode = msgspec.msgpack.Decoder(records.AnyRecord).decode
_split = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_UNUSED = {kind.__struct_config__.tag for kind in (records.FreedRecord, records.ContentsRecord, records.SizeRecord)}


class Program(NamedTuple):
    """The members of groups are taken out of the records. They differ by rank, and are most of a large job's bytes."""

    records: list[bytes]
    ranks: list[tuple[int, ...]]
    """For each record that has a collective, its group."""
    groups: list[tuple[tuple[int, ...], ...]]
    """For each sharding record, its groups."""
    chunks: dict[bytes, list[bytes]]
    """The records of each chunk."""


def read_program(path: Path, known: Mapping[bytes, list[bytes]]) -> Program | None:
    """`known` chunks are not taken apart again. Anything unusual gives None, and the reader says what is wrong."""
    ranks, groups = _Field("ranks", "bytes", tuple[int, ...]), _Field("groups", "offset", tuple[tuple[int, ...], ...])
    program = Program([], ranks.values, groups.values, {})
    try:
        for chunk in read_chunks(path):
            chunk = ranks.take_from(groups.take_from(chunk))
            # A record is a short array whose first item is its tag.
            found = known.get(chunk) or [each for each in map(bytes, _split(chunk)) if each[1] not in _UNUSED]
            program.chunks[chunk] = found
            program.records.extend(found)
        return program if isinstance(decode(program.records[-1]), records.End) else None
    except (CutShort, FormatError, IndexError, RecursionError, ValueError, msgspec.DecodeError):
        return None


class _Field:
    """A list in a `Collective` or `Sharding`. These are encoded as maps, so it lies between its key and the next."""

    def __init__(self, name: str, following: str, kind: Any) -> None:
        self.values: list[Any] = []
        self._key, self._following, self._empty = map(msgspec.msgpack.encode, (name, following, ()))
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._decoded: dict[bytes, Any] = {}

    def take_from(self, chunk: bytes) -> bytes:
        """Adds the chunk's lists to `values`, and leaves them empty. Raises if the key's bytes are anything else."""
        strided_parts, last, value, position = [], b"", None, 0
        while (start := chunk.find(self._key, position)) >= 0:
            strided_parts.append(chunk[position:start])
            start += len(self._key)
            if not (last and chunk.startswith(last, start)):
                last = chunk[start : chunk.index(self._following, start)]
                if last not in self._decoded:
                    self._decoded[last] = self._decode(last)
                value = self._decoded[last]
            self.values.append(value)
            position = start + len(last)
        return (self._key + self._empty).join([*strided_parts, chunk[position:]])
