"""What fingerprints say about writes: two of the same tensor that differ, with no op between them, show one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gradcapture.ir import Storage, Value

ZEROS = 0
"""The slot that stands for a tensor of zeros, whose hash is 0 in any shape."""

Sighting = tuple[Value, int, int]
"""A value, the slot of its fingerprint, and the first node that may have changed it since."""


class Doubt(NamedTuple):
    """Two fingerprints that must be equal, and the gap to list if they are not."""

    earlier: int
    later: int
    message: str
    node: int | None = None


def _window(value: Value) -> tuple[Any, ...]:
    """Values have the same fingerprint if they agree in this. A named flat shard is measured in another shape."""
    flat = value.sharding if value.sharding and value.sharding.flat else None
    return value.storage, value.dtype, value.shape, value.strides, value.offset, value.conj, value.neg, flat


class Evidence:
    def __init__(self, written: dict[Storage, int]) -> None:
        self._written = written
        self.hashes: dict[int, int] = {ZEROS: 0}
        """By slot, those that are known so far."""
        self.results: dict[Storage, Sighting] = {}
        """The last result that was measured on each storage."""
        self._sightings: dict[tuple[Any, ...], Sighting] = {}
        """By window, the last fingerprint that was taken for another reason."""
        self.doubts: list[Doubt] = []

    def _holds(self, sighting: Sighting) -> bool:
        """A storage that was freed and grown again, as FSDP's are, holds whatever the allocator gave it."""
        value, _, since = sighting
        return self._written.get(value.storage, -1) < since and not (value.parts or value.storage.sizes)

    def last_result(self, storage: Storage) -> Sighting | None:
        """What the last op that wrote to a storage left there, if that was measured and is still comparable."""
        sighting = self.results.get(storage)
        if sighting is None or not self._holds(sighting):
            return None
        sharding = sighting[0].sharding
        return None if sharding and sharding.flat else sighting

    def see(self, value: Value, slot: int, at: int) -> int | None:
        """Note a fingerprint that is no op's result. Returns the slot of an earlier one that it has to equal."""
        window = _window(value)
        earlier = self._sightings.get(window)
        self._sightings[window] = value, slot, at
        if earlier is not None and self._holds(earlier):
            return earlier[1]
        result = self.last_result(value.storage)
        return result[1] if result is not None and _window(result[0]) == window else None

    def confirmed(self) -> Iterator[Doubt]:
        """The doubts whose fingerprints differ. All hashes must be known by now."""
        doubts = self.doubts
        self.doubts = []
        return (doubt for doubt in doubts if self.hashes[doubt.earlier] != self.hashes[doubt.later])
