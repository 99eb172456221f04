"""Sets of numbered parameters, and such a set for every byte."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator

from gradcapture.ir import Storage, Value
from gradcapture.ir.memory import RangeMap, byte_ranges, mark_range

Mask = tuple[int, ...]
"""Where runs of members start and stop: {0, 2, 3} is (0, 1, 2, 4).

The sets that a model gives rise to are a few runs each. As bits, each would take room for all the parameters.
"""
NOBODY: Mask = ()
EVERYBODY: Mask = (0, sys.maxsize)

Span = tuple[Storage, int, int, Mask]
"""Bytes [start, stop) of a storage, and their mask."""


def only(number: int) -> Mask:
    return number, number + 1


def members(mask: Mask) -> Iterator[int]:
    for start, stop in zip(mask[::2], mask[1::2], strict=True):
        yield from range(start, stop)


def union(a: Mask, b: Mask) -> Mask:
    if not a or not b or a == b:
        return a or b
    return _with_runs(a, b, inside=True) if len(a) >= len(b) else _with_runs(b, a, inside=True)


def without(a: Mask, b: Mask) -> Mask:
    if not a or b is EVERYBODY or a == b:
        return NOBODY
    return _with_runs(a, b, inside=False)


def intersection(a: Mask, b: Mask) -> Mask:
    return a if a == b else without(a, without(a, b))


def _with_runs(mask: Mask, runs: Mask, inside: bool) -> Mask:
    edges = list(mask)
    for index in range(0, len(runs), 2):
        mark_range(edges, runs[index], runs[index + 1], inside)
    return tuple(edges)


def classes(masks: Iterable[Mask]) -> dict[Mask, list[Mask]]:
    """The coarsest split of the members such that each part is wholly inside or outside each mask.

    With each part come the masks that it is inside.
    """
    distinct = [mask for mask in dict.fromkeys(masks) if mask]
    if len(distinct) < 2:
        return {mask: [mask] for mask in distinct}
    toggled: dict[int, set[int]] = defaultdict(set)
    for number, mask in enumerate(distinct):
        for edge in mask:
            toggled[edge].add(number)
    parts: dict[frozenset[int], list[int]] = defaultdict(list)
    inside: frozenset[int] = frozenset()
    for edge in sorted(toggled):
        parts[inside].append(edge)
        inside ^= toggled[edge]
        parts[inside].append(edge)
    return {tuple(edges): [distinct[number] for number in numbers] for numbers, edges in parts.items() if numbers}


class MaskedBytes:
    """Many `Bytes` in one: a byte's mask has the numbers of the sets that it is in."""

    def __init__(self) -> None:
        self._masks: dict[Storage, RangeMap[Mask]] = {}

    def add(self, value: Value, mask: Mask) -> None:
        for part in value.parts or (value,):
            for start, stop in byte_ranges(part)[0]:
                self.mark(part.storage, start, stop, mask)

    def mark(self, storage: Storage, start: int, stop: int, mask: Mask) -> None:
        masks = self._masks.get(storage)
        if masks is None:
            masks = self._masks[storage] = RangeMap(NOBODY)
            masks.set(start, stop, mask)
            return
        for low, high, before in list(masks.get(start, stop)):
            if (after := union(before, mask)) != before:
                masks.set(low, high, after)

    def remove(self, value: Value, mask: Mask = EVERYBODY) -> None:
        """As with `Bytes`, a view too scattered to describe exactly removes nothing."""
        for part in value.parts or (value,):
            masks = self._masks.get(part.storage)
            if masks is None:
                continue
            ranges, exact = byte_ranges(part)
            if not exact:
                continue
            for start, stop in ranges:
                if mask is EVERYBODY:
                    masks.set(start, stop, NOBODY)
                else:
                    for low, high, before in list(masks.get(start, stop)):
                        masks.set(low, high, without(before, mask))

    def within(self, values: Iterable[Value]) -> list[Span]:
        """The bytes of these values that are in some set."""
        found = []
        for value in values:
            for part in value.parts or (value,):
                masks = self._masks.get(part.storage)
                if masks is None:
                    continue
                for start, stop in byte_ranges(part)[0]:
                    for low, high, mask in masks.get(start, stop):
                        if mask:
                            found.append((part.storage, low, high, mask))
        return found

    def spans(self) -> Iterator[Span]:
        for storage, masks in self._masks.items():
            for start, stop, mask in masks.get(0, sys.maxsize):
                if mask:
                    yield storage, start, stop, mask
