"""Turns a tensor of any layout into dense, real pieces to be fingerprinted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch

from gradcapture.torchapi.fingerprint import kernels
from gradcapture.torchapi.tensors import short_name

_MAX_DENSIFIED = 1 << 26
_COMPLEX = ("complex32", "complex64", "complex128")

Piece = tuple[torch.Tensor, list[int]]
"""With its offset in the whole."""
FlatPart = tuple[Sequence[int], int]
"""For a slice of a flattened tensor: that tensor's shape, and where the slice starts."""


def pieces_of(tensor: torch.Tensor, flat_part_of: FlatPart | None = None) -> list[Piece] | None:
    """None if it has no ordinary elements. A dtype with no arithmetic raises NotImplementedError, before any op."""
    if tensor.device.type == "mps" or tensor.is_quantized:
        return None
    dtype = short_name(tensor.dtype)
    if dtype not in kernels.DTYPES and dtype not in _COMPLEX:
        raise NotImplementedError(f"tensors of dtype {dtype} cannot be measured")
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
        return [(torch.view_as_real(piece).movedim(-1, 0), [0, *offset]) for piece, offset in pieces]
    return pieces


def _unflatten(flat: torch.Tensor, shape: Sequence[int], start: int) -> Iterator[Piece]:
    """Cut a run of a flattened tensor into rectangular pieces of the original shape."""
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
