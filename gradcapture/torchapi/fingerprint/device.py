"""Computes fingerprints on the tensor's own device. `host` does the same for the CPU, at less cost."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence

import torch

from gradcapture.ir.fingerprint import SKETCHES, WORD, Fingerprint, frequency, join, multiplier
from gradcapture.torchapi.fingerprint.blocks import Axis, axes, blocks, window
from gradcapture.torchapi.fingerprint.host import DTYPES, Meter, layout_of
from gradcapture.torchapi.tensors import short_name

_BLOCK = 1 << 22
"""Elements at a time: on a device, few launches matter more than the cache."""
_MAX_DENSIFIED = 1 << 26
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class PendingFingerprint:
    """A fingerprint whose numbers are still on the device. Making one does not synchronise."""

    def __init__(self, pieces: list[tuple[torch.Tensor, list[int]]], stream: int) -> None:
        self._done: list[Fingerprint] = []
        self._parts: list[tuple[torch.Tensor, torch.Tensor, Sequence[int]]] = []
        for piece, start in pieces:
            shape = tuple(piece.shape)
            dtype = short_name(piece.dtype)
            if piece.is_cpu and dtype in DTYPES:
                address = piece.untyped_storage().data_ptr() + int(piece.storage_offset()) * piece.itemsize
                self._done.append(Meter().whole(address, layout_of(dtype, shape, piece.stride())).shifted(start))
                continue
            for offset, size in blocks(shape, _BLOCK):
                block = piece if size == shape else piece[window(offset, size)]
                self._parts.append((*_measure(block, stream), list(map(operator.add, start, offset))))

    def result(self) -> Fingerprint:
        found = self._done.copy()
        for floats, ints, offset in self._parts:
            low, high, norm, total, _, *parts = floats.tolist()
            hash, nans, posinfs, neginfs = ints.tolist()
            sketches = tuple(map(complex, parts[::2], parts[1::2]))
            found.append(
                Fingerprint(hash % WORD, norm, total, low, high, nans, posinfs, neginfs, sketches).shifted(offset)
            )
        return found[0] if len(found) == 1 else join(found)


def start_fingerprint(
    tensor: torch.Tensor, flat_part_of: tuple[Sequence[int], int] | None = None, stream: int = 0
) -> PendingFingerprint | None:
    """None if it has no ordinary elements. `flat_part_of` is (shape, start) for a slice of a flattened tensor.

    Packed and sub-byte dtypes have no arithmetic, and raise NotImplementedError.
    """
    if tensor.device.type in ("meta", "mps") or tensor.is_quantized:
        return None
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = tensor.contiguous().values()[: tensor.numel()]
    elif tensor.layout != torch.strided:
        if tensor.numel() > _MAX_DENSIFIED:
            return None
        tensor = tensor.to_dense()
    tensor = tensor.resolve_conj().resolve_neg()
    pieces = [(tensor, [0] * tensor.dim())] if flat_part_of is None else list(_unflatten(tensor, *flat_part_of))
    if tensor.is_complex():
        pieces = [(torch.view_as_real(piece).movedim(-1, 0), [0, *offset]) for piece, offset in pieces]
    return PendingFingerprint(pieces, stream)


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
        flat = flat[taken:]
        start = start + taken


@functools.lru_cache(maxsize=64)
def _weights(along: tuple[Axis, ...], device: torch.device, stream: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each position along these axes: its complex weights (1 first, for the plain sum) and its hash factor.

    Built on the device, because a copy from the host would synchronise; one set per stream, for the same reason.
    """
    angles = torch.zeros(1, SKETCHES + 1, dtype=torch.float64, device=device)
    factors = torch.ones(1, dtype=torch.int64, device=device)
    for size, dim, step in along:
        index = torch.arange(size, dtype=torch.float64, device=device) * step
        turns = torch.stack([index * 0, *(index * frequency(k, dim) for k in range(SKETCHES))], dim=1)
        angles = (angles[:, None] + turns).flatten(0, 1)
        factor = pow(multiplier(dim), step, WORD)
        powers = torch.full((size,), factor - WORD * (factor >= WORD // 2), dtype=torch.int64, device=device)
        powers[:1].fill_(1)
        factors = (factors[:, None] * powers.cumprod(0)).flatten()
    return torch.complex(angles.cos(), angles.sin()), factors


def _measure(block: torch.Tensor, stream: int) -> tuple[torch.Tensor, torch.Tensor]:
    row_axes, column_axes = axes(tuple(block.shape))
    rows, row_factors = _weights(row_axes, block.device, stream)
    columns, column_factors = _weights(column_axes, block.device, stream)
    block = block.reshape(len(row_factors), len(column_factors))

    # Folding the high bits down keeps a changed sign or exponent from being multiplied out of the 64 bits.
    bits = block.view(_BITS[block.element_size()]).long()
    if block.element_size() == 8:
        bits = bits + (bits >> 32)
    ints = [(bits >> 21).add_(bits).mul_(column_factors).sum(1).mul_(row_factors).sum()]

    x = block.double()
    ints += [x.isnan().sum(), x.isposinf().sum(), x.isneginf().sum()]
    bad = ~x.isfinite()
    low, high = x.masked_fill(bad, math.inf).min(), x.masked_fill(bad, -math.inf).max()
    x = x.masked_fill(bad, 0)
    by_row = torch.view_as_complex((x @ torch.view_as_real(columns).flatten(1)).view(len(rows), -1, 2))
    sums = torch.view_as_real(by_row.mul_(rows).sum(0)).flatten()
    return torch.cat([torch.stack([low, high, torch.linalg.vector_norm(x)]), sums]), torch.stack(ints)
