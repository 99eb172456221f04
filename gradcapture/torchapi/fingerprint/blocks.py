"""How a tensor is cut into blocks to be fingerprinted, so that the extra memory stays small."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

_MAX_SIDE = 4096
"""A block is a matrix with at most this many rows and columns, which bounds its tables of weights."""

Shape = tuple[int, ...]
Axis = tuple[int, int, int]
"""A block's dim: its size, the tensor's dim that it runs along (from the last), and the step in that dim."""


def blocks(shape: Shape, limit: int, offset: Shape | None = None) -> Iterator[tuple[Shape, Shape]]:
    """The offset and shape of each block: a small matrix, or one long row whose length `_MAX_SIDE` divides."""
    numel = math.prod(shape)
    offset = offset or (0,) * len(shape)
    if numel <= _MAX_SIDE:
        if numel:
            yield offset, shape
        return
    dim = next(dim for dim, size in enumerate(shape) if size > 1)
    if dim == len(shape) - 1:
        fits = numel <= limit and numel % _MAX_SIDE == 0
        step = min(limit, numel - numel % _MAX_SIDE)
    else:
        columns = math.prod(shape[_columns_from(shape) :])
        most = min(limit, columns * _MAX_SIDE) if columns <= _MAX_SIDE else 0
        fits = numel <= most
        step = max(1, most // (numel // shape[dim]))
    if fits:
        yield offset, shape
        return
    for start in range(0, shape[dim], step):
        part = (*shape[:dim], min(step, shape[dim] - start), *shape[dim + 1 :])
        yield from blocks(part, limit, (*offset[:dim], offset[dim] + start, *offset[dim + 1 :]))


def window(offset: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


@functools.lru_cache(maxsize=1024)
def axes(shape: Shape) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Those of a block's rows, and those of its columns."""
    if shape and shape[-1] > _MAX_SIDE:
        return ((shape[-1] // _MAX_SIDE, 0, _MAX_SIDE),), ((_MAX_SIDE, 0, 1),)
    every = tuple((size, len(shape) - 1 - dim, 1) for dim, size in enumerate(shape))
    first = _columns_from(shape)
    return every[:first], every[first:]


def _columns_from(shape: Shape) -> int:
    """The first of the trailing dims that make up a block's columns."""
    first = len(shape) - 1
    while first > 0 and math.prod(shape[first - 1 :]) <= 256:
        first -= 1
    return max(first, 0)
