"""Sets of parameters as the bits of an integer, and such a set for every byte."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gradcapture.ir import Storage, Value
from gradcapture.ir.ranges import RangeMap, byte_ranges

Span = tuple[Storage, int, int, int]
"""Bytes [start, stop) of a storage, and their mask."""


class MaskedBytes:
    """Many `Bytes` in one: bit i of a byte's mask says whether the byte is in set i."""

    def __init__(self) -> None:
        self._masks: dict[Storage, RangeMap[int]] = defaultdict(lambda: RangeMap(0))

    def add(self, value: Value, mask: int) -> None:
        for part in value.parts or (value,):
            for start, stop in byte_ranges(part)[0]:
                self.mark(part.storage, start, stop, mask)

    def mark(self, storage: Storage, start: int, stop: int, mask: int) -> None:
        masks = self._masks[storage]
        for low, high, before in list(masks.get(start, stop)):
            masks.set(low, high, before | mask)

    def remove(self, value: Value, mask: int = -1) -> None:
        """As with `Bytes`, a view too scattered to describe exactly removes nothing."""
        for part in value.parts or (value,):
            if masks := self._masks.get(part.storage):
                ranges, exact = byte_ranges(part)
                for start, stop in ranges if exact else ():
                    for low, high, before in list(masks.get(start, stop)):
                        masks.set(low, high, before & ~mask)

    def within(self, values: Iterable[Value]) -> list[Span]:
        """The bytes of these values that are in some set."""
        return [
            (part.storage, *piece)
            for value in values
            for part in value.parts or (value,)
            if part.storage in self._masks
            for start, stop in byte_ranges(part)[0]
            for piece in self._masks[part.storage].get(start, stop)
            if piece[2]
        ]

    def spans(self) -> Iterator[Span]:
        for storage, masks in self._masks.items():
            yield from ((storage, *piece) for piece in masks.get(0, 1 << 63) if piece[2])


def classes(masks: Iterable[int]) -> list[int]:
    """The coarsest split of the masks' bits such that each part is wholly inside or outside each mask."""
    parts: list[int] = []
    seen = 0
    for mask in dict.fromkeys(masks):
        if mask & seen:
            parts = [half for part in parts for half in (part & mask, part & ~mask) if half]
        if mask & ~seen:
            parts.append(mask & ~seen)
        seen |= mask
    return parts


def edges(mask: int) -> list[int]:
    """Where runs of set bits start and stop: 0b1101 gives [0, 1, 2, 4]."""
    found, changes = [], mask ^ (mask << 1)
    while changes:
        lowest = changes & -changes
        found.append(lowest.bit_length() - 1)
        changes ^= lowest
    return found
