"""How a tensor is cut into blocks to be fingerprinted, so that the extra memory stays small.

A block is measured as a matrix, with one table of weights for its rows and one for its columns. A dim that is too long
for either is folded: its runs of some length go to the columns, and the number of the run to the rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

_MAX_SIDE = 4096
"""Of a matrix that needs no fold."""
_MAX_COLUMNS = 1024
"""Of a large block, so that the columns' weights stay in the CPU's cache."""
_SMALL = 1 << 15
_FEW_COLUMNS = 256

Shape = tuple[int, ...]
Axis = tuple[int, int, int]
"""A block's dim: its size, the tensor's dim that it runs along (from the last), and the step in that dim."""


def blocks(shape: Shape, limit: int, offset: Shape | None = None) -> Iterator[tuple[Shape, Shape]]:
    """The offset and shape of each block. None has more than `limit` elements, which is at least `_MAX_SIDE`."""
    numel = math.prod(shape)
    offset = offset or (0,) * len(shape)
    if numel <= limit and _first_column_dim(shape) is not None:
        if numel:
            yield offset, shape
        return
    dim, run = _fold(shape)
    if shape[dim] % run:
        step = shape[dim] - shape[dim] % run
    elif numel <= limit:
        yield offset, shape
        return
    else:
        outermost = next(each for each, size in enumerate(shape) if size > 1)
        step = max(1, limit // (numel // shape[outermost]))
        if outermost == dim:
            step -= step % run
        dim = outermost
    for start in range(0, shape[dim], step):
        part = (*shape[:dim], min(step, shape[dim] - start), *shape[dim + 1 :])
        yield from blocks(part, limit, (*offset[:dim], offset[dim] + start, *offset[dim + 1 :]))


def is_one_block(shape: Shape, limit: int) -> bool:
    return next(blocks(shape, limit), ((), None))[1] == shape


def window(offset: Shape, shape: Shape) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


@functools.lru_cache(maxsize=1024)
def axes(shape: Shape) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    """Those of a block's rows, and those of its columns."""
    every = tuple((size, len(shape) - 1 - dim, 1) for dim, size in enumerate(shape))
    first = _first_column_dim(shape)
    if first is not None:
        return every[:first], every[first:]
    dim, run = _fold(shape)
    size, from_last, _ = every[dim]
    return (*every[:dim], (size // run, from_last, run)), ((run, from_last, 1), *every[dim + 1 :])


def _first_column_dim(shape: Shape) -> int | None:
    """Where the dims part into rows and columns with no fold. None if they do not."""
    if math.prod(shape) == 0:
        return 0
    first = max(len(shape) - 1, 0)
    while first > 0 and math.prod(shape[first - 1 :]) <= _FEW_COLUMNS:
        first -= 1
    rows = math.prod(shape[:first])
    columns = math.prod(shape[first:])
    most_columns = _MAX_SIDE if rows * columns <= _SMALL else _MAX_COLUMNS
    return first if rows <= _MAX_SIDE and columns <= most_columns else None


def _fold(shape: Shape) -> tuple[int, int]:
    """The dim in which the columns pass `_MAX_COLUMNS`, and the length of its runs. The tensor is larger than that."""
    dim = len(shape) - 1
    while math.prod(shape[dim:]) <= _MAX_COLUMNS:
        dim -= 1
    longest = _MAX_COLUMNS // math.prod(shape[dim + 1 :])
    even_runs = (run for run in range(longest, longest // 2, -1) if shape[dim] % run == 0)
    return dim, next(even_runs, longest)
