"""Parts of tensors, and sets of bytes."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence

from gradcapture.ir import Storage, Value
from gradcapture.ir.memory import Range, byte_ranges, is_contiguous_value, mark_range

UNNUMBERED = -1
"""The id of a window until it enters a graph."""


def window(value: Value, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Value:
    """Another view of a value's storage, which starts `skip` elements after it."""
    return Value(
        id=UNNUMBERED,
        dtype=value.dtype,
        itemsize=value.itemsize,
        shape=tuple(shape),
        strides=tuple(strides),
        offset=value.offset + skip,
        storage=value.storage,
        conj=value.conj,
        neg=value.neg,
    )


def narrowed(value: Value, dim: int, start: int, length: int) -> Value:
    """What `Tensor.narrow` gives; the value itself if that is all of it."""
    if length == value.shape[dim]:
        return value
    shape = list(value.shape)
    shape[dim] = length
    return window(value, shape, value.strides, start * value.strides[dim])


def is_flat(value: Value) -> bool:
    """Whether it is one row of adjacent elements, as buckets and flat parameters are."""
    return len(value.shape) == 1 and is_contiguous_value(value)


class Bytes:
    """A set of bytes in any number of storages."""

    def __init__(self, values: Iterable[Value] = ()) -> None:
        self._edges: dict[Storage, list[int]] = {}  # start, stop, start, stop, ...
        for value in values:
            self.add(value)

    def add(self, value: Value) -> None:
        for part in value.parts or (value,):
            for start, stop in byte_ranges(part)[0]:
                self.mark(part.storage, start, stop, inside=True)

    def remove(self, value: Value, *, roughly: bool = False) -> None:
        """A view too scattered to describe exactly removes nothing, or with `roughly` all that it spans."""
        for part in value.parts or (value,):
            if self._edges.get(part.storage):
                ranges, exact = byte_ranges(part)
                if exact or roughly:
                    for start, stop in ranges:
                        self.mark(part.storage, start, stop, inside=False)

    def mark(self, storage: Storage, start: int, stop: int, *, inside: bool) -> None:
        mark_range(self._edges.setdefault(storage, []), start, stop, inside)

    def within(self, value: Value) -> Iterator[tuple[Storage, int, int]]:
        """The value's bytes that are in the set."""
        for part in value.parts or (value,):
            edges = self._edges.get(part.storage)
            if not edges:
                continue
            for start, stop in byte_ranges(part)[0]:
                index = bisect.bisect_right(edges, start) & ~1
                while index < len(edges) and edges[index] < stop:
                    yield part.storage, max(start, edges[index]), min(stop, edges[index + 1])
                    index += 2

    def meets(self, storage: Storage, start: int, stop: int) -> bool:
        edges = self._edges.get(storage, ())
        index = bisect.bisect_right(edges, start) & ~1
        return index < len(edges) and edges[index] < stop

    def touches(self, value: Value) -> bool:
        if not value.parts and not self._edges.get(value.storage):
            return False
        return next(self.within(value), None) is not None

    def covers(self, value: Value) -> bool:
        whole = sum(stop - start for part in value.parts or (value,) for start, stop in byte_ranges(part)[0])
        return sum(stop - start for _, start, stop in self.within(value)) == whole

    def elements(self, value: Value) -> list[Range]:
        """Which elements of a flat value are in the set. Any other value counts as a whole."""
        if not is_flat(value):
            return [(0, value.numel)] if self.touches(value) else []
        size = value.itemsize
        found = []
        for _, start, stop in self.within(value):
            first = start // size
            past = (stop + size - 1) // size
            found.append((first - value.offset, past - value.offset))
        return found

    def spans(self) -> Iterator[tuple[Storage, int, int]]:
        for storage, edges in self._edges.items():
            yield from ((storage, start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True))

    def counts(self) -> dict[Storage, int]:
        return {storage: sum(edges[1::2]) - sum(edges[::2]) for storage, edges in self._edges.items()}

    @property
    def count(self) -> int:
        return sum(self.counts().values())


def parts_at(value: Value, elements: Sequence[Range]) -> list[Value]:
    """The windows that hold these elements of a flat value. Any other value is given whole."""
    if not is_flat(value):
        return [value] if elements else []
    return [
        narrowed(value, 0, start, min(stop, value.numel) - start) for start, stop in elements if start < value.numel
    ]
