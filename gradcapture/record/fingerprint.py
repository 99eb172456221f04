"""Computes fingerprints on the tensor's own device, a block at a time so that the extra memory stays small."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from gradcapture.ir.fingerprint import SKETCHES, WORD, Fingerprint, frequency, join, multiplier

_MAX_SIDE = 4096
"""A block is a matrix with at most this many rows and columns, which bounds its tables of weights."""
_BLOCK = {"cpu": 1 << 16}
"""Elements per block. On the CPU a block should fit the cache; elsewhere, few launches matter more."""
_DEVICE_BLOCK = 1 << 22
_MAX_DENSIFIED = 1 << 26
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Axis = tuple[int, int, int]
"""A block's dim: its size, the tensor's dim that it runs along (from the last), and the step in that dim."""


class PendingFingerprint:
    """A fingerprint whose numbers are still on the device. Making one does not synchronise."""

    def __init__(self, blocks: Iterator[tuple[torch.Tensor, list[int]]], stream: int) -> None:
        self._parts = [(*_measure(block, stream), offset) for block, offset in blocks]

    def result(self) -> Fingerprint:
        blocks = []
        for floats, ints, offset in self._parts:
            low, high, norm, total, _, *parts = floats.tolist()
            hash, nans, posinfs, neginfs = [*ints.tolist(), 0, 0, 0][:4]
            sketches = tuple(map(complex, parts[::2], parts[1::2]))
            blocks.append(
                Fingerprint(hash % WORD, norm, total, low, high, nans, posinfs, neginfs, sketches).shifted(offset)
            )
        return blocks[0] if len(blocks) == 1 else join(blocks)


def start_fingerprint(
    tensor: torch.Tensor, flat_part_of: tuple[Sequence[int], int] | None = None, stream: int = 0
) -> PendingFingerprint | None:
    """None if it has no ordinary elements. `flat_part_of` is (shape, start) for a slice of a flattened tensor."""
    if tensor.device.type in ("meta", "mps") or tensor.is_quantized or tensor.is_nested:
        return None
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        if tensor.numel() > _MAX_DENSIFIED:
            return None
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    pieces = [(tensor, [0] * tensor.dim())] if flat_part_of is None else list(_unflatten(tensor, *flat_part_of))
    if tensor.is_complex():
        pieces = [(torch.view_as_real(piece).movedim(-1, 0), [0, *offset]) for piece, offset in pieces]
    limit = _BLOCK.get(tensor.device.type, _DEVICE_BLOCK)
    try:
        return PendingFingerprint((block for piece in pieces for block in _blocks(*piece, limit)), stream)
    except NotImplementedError:  # packed and sub-byte dtypes have no arithmetic
        return None


def fingerprint(tensor: torch.Tensor, flat_part_of: tuple[Sequence[int], int] | None = None) -> Fingerprint | None:
    pending = start_fingerprint(tensor, flat_part_of)
    return None if pending is None else pending.result()


def forget_tables() -> None:
    _weights.cache_clear()


def _unflatten(flat: torch.Tensor, shape: Sequence[int], start: int) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Cut a run of a flattened tensor into rectangular pieces of the original shape, with their offsets."""
    shape = list(shape) or [1]
    spans = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while flat.numel():
        index = [start // span % size for span, size in zip(spans, shape, strict=True)]
        dim = next(dim for dim, span in enumerate(spans) if start % span == 0 and span <= flat.numel())
        count = min(flat.numel() // spans[dim], shape[dim] - index[dim])
        taken = count * spans[dim]
        yield flat[:taken].view(*[1] * dim, count, *shape[dim + 1 :]), index
        flat, start = flat[taken:], start + taken


def _columns_from(shape: Sequence[int]) -> int:
    """The first of the trailing dims that make up a block's columns."""
    first = len(shape) - 1
    while first > 0 and math.prod(shape[first - 1 :]) <= 256:
        first -= 1
    return max(first, 0)


def _blocks(tensor: torch.Tensor, offset: list[int], limit: int) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Split until each block is a small matrix, or one long row whose length `_MAX_SIDE` divides."""
    shape, numel = tensor.shape, tensor.numel()
    if numel <= _MAX_SIDE:
        if numel:
            yield tensor, offset
        return
    dim = next(dim for dim, size in enumerate(shape) if size > 1)
    if dim == len(shape) - 1:
        fits = numel <= limit and numel % _MAX_SIDE == 0
        step = min(limit, numel - numel % _MAX_SIDE)
    else:
        columns = math.prod(shape[_columns_from(shape) :])
        most = min(limit, columns * _MAX_SIDE) if columns <= _MAX_SIDE else 0
        fits, step = numel <= most, max(1, most // (numel // shape[dim]))
    if fits:
        yield tensor, offset
        return
    for start in range(0, shape[dim], step):
        moved = [*offset[:dim], offset[dim] + start, *offset[dim + 1 :]]
        yield from _blocks(tensor.narrow(dim, start, min(step, shape[dim] - start)), moved, limit)


@functools.lru_cache(maxsize=1024)
def _axes(shape: tuple[int, ...]) -> tuple[tuple[Axis, ...], tuple[Axis, ...]]:
    if shape and shape[-1] > _MAX_SIDE:
        return ((shape[-1] // _MAX_SIDE, 0, _MAX_SIDE),), ((_MAX_SIDE, 0, 1),)
    axes = tuple((size, len(shape) - 1 - dim, 1) for dim, size in enumerate(shape))
    first = _columns_from(shape)
    return axes[:first], axes[first:]


@functools.lru_cache(maxsize=64)
def _weights(axes: tuple[Axis, ...], device: torch.device, stream: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each position along these axes: its complex weights (1 first, for the plain sum) and its hash factor.

    Built on the device, because a copy from the host would synchronise; one set per stream, for the same reason.
    """
    angles = torch.zeros(1, SKETCHES + 1, dtype=torch.float64, device=device)
    factors = torch.ones(1, dtype=torch.int64, device=device)
    for size, dim, step in axes:
        index = torch.arange(size, dtype=torch.float64, device=device) * step
        along = torch.stack([index * 0, *(index * frequency(k, dim) for k in range(SKETCHES))], dim=1)
        angles = (angles[:, None] + along).flatten(0, 1)
        factor = pow(multiplier(dim), step, WORD)
        powers = torch.full((size,), factor - WORD * (factor >= WORD // 2), dtype=torch.int64, device=device)
        powers[:1].fill_(1)
        factors = (factors[:, None] * powers.cumprod(0)).flatten()
    return torch.complex(angles.cos(), angles.sin()), factors


def _measure(block: torch.Tensor, stream: int) -> tuple[torch.Tensor, torch.Tensor]:
    row_axes, column_axes = _axes(tuple(block.shape))
    rows, row_factors = _weights(row_axes, block.device, stream)
    columns, column_factors = _weights(column_axes, block.device, stream)
    block = block.reshape(len(row_factors), len(column_factors))

    # Folding the high bits down keeps a changed sign or exponent from being multiplied out of the 64 bits.
    bits = block.view(_BITS[block.element_size()]).long()
    if block.element_size() == 8:
        bits = bits + (bits >> 32)
    ints = [(bits >> 21).add_(bits).mul_(column_factors).sum(1).mul_(row_factors).sum()]

    x = block.double()
    low, high = torch.aminmax(x)
    if not _known_finite(low, high):
        ints += [x.isnan().sum(), x.isposinf().sum(), x.isneginf().sum()]
        bad = ~x.isfinite()
        low, high = x.masked_fill(bad, math.inf).min(), x.masked_fill(bad, -math.inf).max()
        x = x.masked_fill(bad, 0)
    by_row = torch.view_as_complex((x @ torch.view_as_real(columns).flatten(1)).view(len(rows), -1, 2))
    sums = torch.view_as_real(by_row.mul_(rows).sum(0)).flatten()
    return torch.cat([torch.stack([low, high, torch.linalg.vector_norm(x)]), sums]), torch.stack(ints)


def _known_finite(low: torch.Tensor, high: torch.Tensor) -> bool:
    """Looking is free on the CPU. On other devices it would synchronise."""
    return low.is_cpu and math.isfinite(low.item() + high.item())
