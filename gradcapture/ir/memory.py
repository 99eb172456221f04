"""Which bytes of its storage a value covers, and sets of such bytes."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from gradcapture.ir.value import Value

T = TypeVar("T")
Range = tuple[int, int]

MAX_RUNS = 4096
"""A view with more separate runs of bytes than this is described by its hull."""


def hull(shape: Sequence[int], strides: Sequence[int], offset: int, itemsize: int) -> Range:
    """From the first byte of a strided view to just past its last."""
    if 0 in shape:
        return offset * itemsize, offset * itemsize
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return offset * itemsize, (last + 1) * itemsize


def span(value: Value) -> Range:
    """From a value's first byte to just past its last. A sparse value spans nothing; its parts hold the data."""
    if value.layout != "strided":
        return 0, 0
    return hull(value.shape, value.strides, value.offset, value.itemsize)


def span_nbytes(value: Value) -> int:
    start, stop = span(value)
    return stop - start


def span_contains(outer: Value, inner: Value) -> bool:
    """Whether one value's span lies within another's. Their storages are not compared."""
    outer_start, outer_stop = span(outer)
    inner_start, inner_stop = span(inner)
    return outer_start <= inner_start and inner_stop <= outer_stop


def strided_parts(values: Iterable[Value]) -> Iterator[Value]:
    """The strided values that hold the data of these."""
    return (part for value in values for part in value.parts or (value,))


def overlap(a: Value, b: Value) -> bool:
    """Whether two strided values share a byte. One of more than `MAX_RUNS` runs counts as all that it spans."""
    if a.storage is not b.storage:
        return False
    a_start, a_stop = span(a)
    b_start, b_stop = span(b)
    if max(a_start, b_start) >= min(a_stop, b_stop):
        return False
    if a_start == b_start or (is_one_run(a) and is_one_run(b)):
        return True
    runs = sorted([*byte_ranges(a)[0], *byte_ranges(b)[0]])
    return any(later[0] < earlier[1] for earlier, later in itertools.pairwise(runs))


def byte_ranges(value: Value) -> tuple[list[Range], bool]:
    """The sorted, disjoint byte ranges of a strided value, and whether they are exact rather than a superset."""
    if value.parts or 0 in value.shape:
        return [], True
    run, dims = _runs(value.shape, value.strides)
    if not dims:
        return [(value.offset * value.itemsize, (value.offset + run) * value.itemsize)], True
    if math.prod(size for _, size in dims) > MAX_RUNS:
        return [span(value)], False
    starts = [value.offset]
    for stride, size in dims:
        starts = [start + i * stride for i in range(size) for start in starts]
    return merged([(start * value.itemsize, (start + run) * value.itemsize) for start in starts]), True


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides that torch gives a new tensor of this shape."""
    strides = []
    stride = 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def is_contiguous(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements lie in row-major order, with no gaps."""
    dims = zip(shape, strides, contiguous_strides(shape), strict=True)
    return all(size <= 1 or stride == wanted for size, stride, wanted in dims)


def is_contiguous_value(value: Value) -> bool:
    return value.layout == "strided" and is_contiguous(value.shape, value.strides)


def mark_range(edges: list[int], start: int, stop: int, inside: bool) -> None:
    """Add [start, stop) to a set of numbers, or take it out. The set is a sorted list: start, stop, start, ..."""
    first = bisect.bisect_left(edges, start)
    past = bisect.bisect_right(edges, stop)
    new_edges = []
    if first % 2 != inside:  # An odd position lies within a range of the set.
        new_edges.append(start)
    if past % 2 != inside:
        new_edges.append(stop)
    edges[first:past] = new_edges


def is_one_run(value: Value) -> bool:
    """Whether `byte_ranges` is known to be a single exact range."""
    return not (value.parts or 0 in value.shape or _runs(value.shape, value.strides)[1])


@functools.lru_cache(maxsize=4096)
def _runs(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, tuple[tuple[int, int], ...]]:
    """The length of a view's runs of adjacent elements, and the (stride, size) of the dims that repeat them."""
    dims = sorted((stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1 and stride)
    run = 1
    while dims and dims[0][0] <= run:
        stride, size = dims.pop(0)
        run += (size - 1) * stride
    return run, tuple(dims)


def merged(ranges: list[Range]) -> list[Range]:
    """The same bytes as sorted ranges that neither overlap nor touch."""
    result: list[Range] = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result


class RangeMap(Generic[T]):
    """Maps each byte of one storage to an item; `default` where nothing was set."""

    def __init__(self, default: T) -> None:
        self._starts = [0]
        self._items = [default]

    def get(self, start: int, stop: int) -> Iterator[tuple[int, int, T]]:
        """The pieces of [start, stop), each with its item."""
        index = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            end = min(stop, self._starts[index + 1]) if index + 1 < len(self._starts) else stop
            yield start, end, self._items[index]
            start = end
            index += 1

    def set(self, start: int, stop: int, item: T) -> None:
        if start >= stop:
            return
        first = bisect.bisect_left(self._starts, start)
        past = bisect.bisect_right(self._starts, stop)
        self._items[first:past] = [item, self._items[past - 1]]
        self._starts[first:past] = [start, stop]
