"""The ops that fingerprint blocks on their own device. None of them synchronises."""

from __future__ import annotations

import functools
import math

import numpy as np
import torch

from gradcapture.ir.fingerprint import SKETCHES, WORD, Fingerprint, frequency, multiplier
from gradcapture.torchapi.fingerprint.blocks import Axis, axes

_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
_FLOATS = ("float64", "float32", "float16", "bfloat16")
_INTEGERS = ("int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8", "bool")
DTYPES = frozenset((*_FLOAT8, *_FLOATS, *_INTEGERS))
"""To convert any other, such as packed fp4, is a device assert, which would end the job."""

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INTEGER_COLUMNS = 4


def measure(blocks: torch.Tensor, stream: int) -> torch.Tensor:
    """For blocks that are stacked along the first dim, a row of int64 each, which `unpack` reads."""
    row_axes, column_axes = axes(tuple(blocks.shape[1:]))
    rows, row_factors = _weights(row_axes, blocks.device, stream)
    columns, column_factors = _weights(column_axes, blocks.device, stream)
    matrices = blocks.reshape(-1, len(rows), len(columns))
    hashes = _hashes(matrices, row_factors, column_factors)

    x = matrices.flatten(1)
    if not x.is_floating_point() or x.itemsize == 1:
        x = x.double()
    counts = [test(x).sum(1, keepdim=True) for test in (torch.isnan, torch.isposinf, torch.isneginf)]
    low = x.nan_to_num(math.inf, math.inf, math.inf).amin(1, keepdim=True)
    high = x.nan_to_num(-math.inf, -math.inf, -math.inf).amax(1, keepdim=True)
    x = x.nan_to_num(0, 0, 0).double()
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    by_row = (x.view(matrices.shape) @ columns.view(torch.float64)).view(torch.complex128)
    sums = by_row.mul_(rows).sum(1).view(torch.float64)
    floats = torch.cat([low, high, norms, sums], dim=1)
    return torch.cat([hashes, *counts, floats.view(torch.int64)], dim=1)


def _hashes(matrices: torch.Tensor, row_factors: torch.Tensor, column_factors: torch.Tensor) -> torch.Tensor:
    """Folding the high bits down keeps a changed sign or exponent from being multiplied out of the 64 bits."""
    bits = matrices.view(_BITS[matrices.itemsize]).long()
    if matrices.itemsize == 8:
        bits = bits + (bits >> 32)
    return (bits >> 21).add_(bits).mul_(column_factors).sum(2).mul_(row_factors).sum(1, keepdim=True)


def unpack(rows: np.ndarray) -> list[Fingerprint]:
    integers = rows[:, :_INTEGER_COLUMNS].tolist()
    floats = rows.view(np.float64)[:, _INTEGER_COLUMNS:].tolist()
    found = []
    for (hash, *counts), (low, high, norm, total, _, *parts) in zip(integers, floats, strict=True):
        nans, posinfs, neginfs = counts
        sketches = tuple(map(complex, parts[::2], parts[1::2]))
        found.append(Fingerprint(hash % WORD, norm, total, low, high, nans, posinfs, neginfs, sketches))
    return found


def forget_tables() -> None:
    _weights.cache_clear()


@functools.lru_cache(maxsize=256)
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
