"""Fingerprints of host memory, with numpy: no mode or profiler sees the work, and small tensors share it.

Tensors are read by address, because `Tensor.numpy` would make a storage refuse FSDP's `resize_`.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradcapture.ir.fingerprint import SKETCHES, WORD, Fingerprint, frequency, join, multiplier
from gradcapture.ir.memory import hull, is_contiguous
from gradcapture.torchapi.fingerprint.blocks import Axis, Shape, axes, blocks, is_one_block, window

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype({"bool": "uint8", "bfloat16": "uint16"}.get(name, name))
    for name in ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool")
}
_BLOCK = 1 << 20
"""A block is copied if its elements are not contiguous."""
_CHUNK = 1 << 18
"""Elements at a time. They fit the cache."""
_PRODUCT = 1 << 15
"""Elements in one matrix product: too few for BLAS to start threads that would compete with torch's."""
_MAX_STAGED = 4 << 20
_Memory: Any = ctypes.c_char * (1 << 56)


class HostLayout(NamedTuple):
    dtype: str
    shape: Shape
    strides: Shape
    """In bytes."""
    span: int
    """The bytes from its first element to just past its last."""
    contiguous: bool
    batch: int
    """How many such tensors are measured together; 0 if one is too large, or several blocks, or empty."""


@functools.lru_cache(maxsize=4096)
def layout_of(dtype: str, shape: Shape, strides: Shape) -> HostLayout:
    itemsize = DTYPES[dtype].itemsize
    numel = math.prod(shape)
    batch = _PRODUCT // numel if is_one_block(shape, _PRODUCT) else 0
    steps = tuple(stride * itemsize for stride in strides)
    return HostLayout(dtype, shape, steps, hull(shape, strides, 0, itemsize)[1], is_contiguous(shape, strides), batch)


Copy = tuple[HostLayout, bytes]
"""A tensor's elements in row-major order."""


def copy_from(address: int, layout: HostLayout) -> Copy:
    return layout, ctypes.string_at(address, layout.span) if layout.contiguous else _array(address, layout).tobytes()


class _RowSums(NamedTuple):
    """What some rows of some matrices give, before the rows' own weights. The first dim is the matrix."""

    hashes: np.ndarray
    sketches: np.ndarray
    """For each row, in the last dim, as are the hashes. The rest is for all the rows."""
    squares: np.ndarray
    low: np.ndarray
    high: np.ndarray
    counts: np.ndarray | None
    """Of NaNs, +inf and -inf, in the first dim. None if there are none."""


class Meter:
    """Measures tensors, for one thread at a time. A result has the same bits whatever else was in its batch."""

    def __init__(self) -> None:
        self._wide = np.empty(_CHUNK, np.int64)
        """Reused, because the allocator would hand back pages that must each be faulted in."""

    def whole(self, address: int, layout: HostLayout) -> Fingerprint:
        if not layout.span:
            return join([])
        array = _array(address, layout)
        parts = [
            self.batch(np.ascontiguousarray(array[window(offset, shape)]), layout.dtype, shape)[0].shifted(offset)
            for offset, shape in blocks(layout.shape, _BLOCK)
        ]
        return parts[0] if len(parts) == 1 else join(parts)

    def batch(self, elements: np.ndarray, dtype: str, shape: Shape) -> list[Fingerprint]:
        """`elements` are those of one block, or of a chunk's worth of blocks of one shape, in row-major order."""
        (rows, row_factors), (columns, column_factors) = map(_weights, axes(shape))
        elements = elements.reshape(-1, len(rows), len(columns))
        weights = columns.view(np.float64).T
        step = _CHUNK // len(columns)
        with np.errstate(all="ignore"):
            chunks = [
                self._sum_rows(elements[:, start : start + step], dtype, weights, column_factors)
                for start in range(0, len(rows), step)
            ]
            found = chunks[0] if len(chunks) == 1 else _joined(chunks)
            hashes = (found.hashes @ row_factors).view(np.uint64).tolist()
            by_row = np.ascontiguousarray(found.sketches.swapaxes(1, 2)).view(np.complex128)
            sums = np.einsum("nrk,rk->nk", by_row, rows)
            norms = np.sqrt(found.squares).tolist()
        totals = sums[:, 0].real.tolist()
        sketches = map(tuple, sums[:, 1:].tolist())
        low = found.low.astype(np.float64).tolist()
        high = found.high.astype(np.float64).tolist()
        counts = [[0] * len(elements)] * 3 if found.counts is None else found.counts.tolist()
        return list(map(Fingerprint, hashes, norms, totals, low, high, *counts, sketches))

    def _sum_rows(self, elements: np.ndarray, dtype: str, weights: np.ndarray, factors: np.ndarray) -> _RowSums:
        wide = self._wide[: elements.size].reshape(elements.shape)
        _mix_bits(elements, wide)
        hashes = np.einsum("nrc,c->nr", wide, factors)

        if dtype == "bfloat16":
            elements = (elements.astype(np.uint32) << 16).view(np.float32)
        x = wide.view(np.float64)
        np.copyto(x, elements)
        flat = x.reshape(len(x), -1)
        narrow = flat if dtype == "float16" else elements.reshape(flat.shape)
        low = np.minimum.reduce(narrow, axis=1)
        high = np.maximum.reduce(narrow, axis=1)
        counts = None
        if not math.isfinite(sum(low.tolist()) + sum(high.tolist())):
            counts = np.stack([test(narrow).sum(1) for test in (np.isnan, np.isposinf, np.isneginf)])
            finite = np.isfinite(narrow)
            low = flat.min(1, where=finite, initial=math.inf)
            high = flat.max(1, where=finite, initial=-math.inf)
            flat[~finite] = 0
        squares = (x[:, :, None] @ x[..., None]).reshape(len(x), -1).sum(1)
        matrices, rows, columns = elements.shape
        sketches = np.empty((matrices, len(weights), rows))
        step = _PRODUCT // columns
        for start in range(0, rows, step):
            np.matmul(weights, x[:, start : start + step].swapaxes(1, 2), out=sketches[..., start : start + step])
        return _RowSums(hashes, sketches, squares, low, high, counts)


def _mix_bits(elements: np.ndarray, out: np.ndarray) -> None:
    """Folding the high bits down keeps a changed sign or exponent from being multiplied out of the 64 bits."""
    bits = elements.view(f"i{elements.itemsize}")
    if elements.itemsize == 8:
        bits = bits + (bits >> 32)
    high = bits >> min(21, 8 * elements.itemsize - 1)
    # A sum in 32 bits is quicker. It can overflow only at the ends of their range, as for -0.0 and NaN.
    if elements.itemsize == 4 and high.min() > -1024 and high.max() < 1023:
        np.copyto(out, np.add(bits, high, out=high))
    else:
        np.add(bits, high, out=out, dtype=np.int64)


def _joined(chunks: list[_RowSums]) -> _RowSums:
    hashes, sketches, squares, low, high, counts = zip(*chunks, strict=True)
    counted = [each for each in counts if each is not None]
    return _RowSums(
        np.concatenate(hashes, axis=1),
        np.concatenate(sketches, axis=2),
        np.sum(squares, axis=0),
        np.min(low, axis=0),
        np.max(high, axis=0),
        np.sum(counted, axis=0) if counted else None,
    )


class Batches:
    """Copies small tensors aside, and measures those of one shape together."""

    def __init__(self, deliver: Callable[[int, Fingerprint], None]) -> None:
        self._deliver = deliver
        self._meter = Meter()
        self._staged: dict[tuple[str, Shape], tuple[list[int], list[bytes]]] = {}
        self._bytes = 0

    def add(self, slot: int, address: int, layout: HostLayout) -> None:
        if layout.batch:
            self.add_copy(slot, copy_from(address, layout))
        else:
            self._deliver(slot, self._meter.whole(address, layout))

    def add_copy(self, slot: int, copy: Copy) -> None:
        layout, data = copy
        key = layout[:2]
        slots, copies = self._staged.get(key) or self._staged.setdefault(key, ([], []))
        slots.append(slot)
        copies.append(data)
        self._bytes += len(data)
        if len(slots) == layout.batch:
            self._measure(key)
        elif self._bytes > _MAX_STAGED:
            self.drain()

    def drain(self) -> None:
        for key in list(self._staged):
            self._measure(key)

    def _measure(self, key: tuple[str, Shape]) -> None:
        slots, copies = self._staged.pop(key)
        data = b"".join(copies)
        self._bytes -= len(data)
        for slot, stats in zip(slots, self._meter.batch(np.frombuffer(data, DTYPES[key[0]]), *key), strict=True):
            self._deliver(slot, stats)


def _array(address: int, layout: HostLayout) -> np.ndarray:
    return np.ndarray(layout.shape, DTYPES[layout.dtype], _Memory.from_address(address), strides=layout.strides)


@functools.lru_cache(maxsize=64)
def _weights(along: tuple[Axis, ...]) -> tuple[np.ndarray, np.ndarray]:
    """For each position along these axes: its complex weights (1 first, for the plain sum) and its hash factor."""
    angles = np.zeros((1, SKETCHES + 1))
    factors = np.ones(1, np.uint64)
    for size, dim, step in along:
        turns = np.outer(np.arange(size) * step, [0, *(frequency(k, dim) for k in range(SKETCHES))])
        angles = (angles[:, None] + turns).reshape(-1, SKETCHES + 1)
        powers = np.full(size, pow(multiplier(dim), step, WORD), np.uint64)
        powers[0] = 1
        factors = np.outer(factors, powers.cumprod()).ravel()
    return np.exp(1j * angles), factors.view(np.int64)
