"""Fingerprints on the tensors' own device, with one read for all of them. `host` does the same for the CPU."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from gradcapture.ir.fingerprint import Fingerprint, join
from gradcapture.torchapi.fingerprint import host, kernels
from gradcapture.torchapi.fingerprint.blocks import blocks, window
from gradcapture.torchapi.fingerprint.pieces import FlatPart, Piece, pieces_of
from gradcapture.torchapi.tensors import short_name

_BLOCK = 1 << 23
"""Elements at a time. On a device, few launches matter more than the cache. A block needs up to 24 bytes for each."""
_SMALL = 1 << 18
"""Blocks of up to this many elements are copied aside, and those of one shape measured together."""


class _Owner(NamedTuple):
    """Whose block it is, and where in that tensor."""

    slot: int
    offset: Sequence[int]


class _Stack(NamedTuple):
    owners: list[_Owner]
    copies: list[torch.Tensor]


class DeviceMeter:
    """Measures tensors on one stream of one device. Only `read_back` synchronises."""

    def __init__(self, stream: int = 0) -> None:
        self._stream = stream
        self._slots: list[int] = []
        self._stacks: dict[tuple[torch.dtype, tuple[int, ...]], _Stack] = {}
        self._stacked_elements = 0
        self._owners: list[_Owner] = []
        self._rows: list[torch.Tensor] = []

    def add(self, slot: int, pieces: list[Piece]) -> None:
        """Call it with that stream current. If it raises, the slot gets no result."""
        for piece, start in pieces:
            for offset, shape in blocks(tuple(piece.shape), _BLOCK):
                block = piece if shape == piece.shape else piece[window(offset, shape)]
                self._add_block(_Owner(slot, list(map(operator.add, start, offset))), block)
        self._slots.append(slot)

    def _add_block(self, owner: _Owner, block: torch.Tensor) -> None:
        if block.numel() > _SMALL:
            self._rows.append(kernels.measure(block[None], self._stream))
            self._owners.append(owner)
            return
        if self._stacked_elements + block.numel() > _BLOCK:
            self._measure_stacks(self._stream)
            self._stacks.clear()
            self._stacked_elements = 0
        copy = block.clone(memory_format=torch.contiguous_format)
        stack = self._stacks.setdefault((block.dtype, tuple(block.shape)), _Stack([], []))
        stack.owners.append(owner)
        stack.copies.append(copy)
        self._stacked_elements += block.numel()

    def _measure_stacks(self, stream: int) -> None:
        for owners, copies in self._stacks.values():
            if owners:
                self._rows.append(kernels.measure(torch.stack(copies), stream))
                self._owners += owners
                owners.clear()


def read_back(meters: Iterable[DeviceMeter], stream: int = 0) -> dict[int, Fingerprint]:
    """The results, by slot, of some meters of one device. The current stream must have waited for theirs.

    They hold their memory until this has returned, so no other stream can be given it too early.
    """
    owners: list[_Owner] = []
    rows: list[torch.Tensor] = []
    parts: dict[int, list[Fingerprint]] = {}
    for meter in meters:
        meter._measure_stacks(stream)
        owners += meter._owners
        rows += meter._rows
        parts |= {slot: [] for slot in meter._slots}
    measured = kernels.unpack(torch.cat(rows).cpu().numpy()) if rows else []
    for owner, stats in zip(owners, measured, strict=True):
        if owner.slot in parts:
            parts[owner.slot].append(stats.shifted(owner.offset))
    return {slot: _joined(found) for slot, found in parts.items()}


def fingerprint(tensor: torch.Tensor, flat_part_of: FlatPart | None = None) -> Fingerprint | None:
    """At once, on any device. None if the tensor has no ordinary elements."""
    pieces = None if tensor.is_meta else pieces_of(tensor, flat_part_of)
    if pieces is None:
        return None
    if all(piece.is_cpu and short_name(piece.dtype) in host.DTYPES for piece, _ in pieces):
        return _joined([_on_host(piece).shifted(offset) for piece, offset in pieces])
    meter = DeviceMeter()
    meter.add(0, pieces)
    return read_back([meter])[0]


def _on_host(piece: torch.Tensor) -> Fingerprint:
    address = piece.untyped_storage().data_ptr() + int(piece.storage_offset()) * piece.itemsize
    return host.Meter().whole(address, host.layout_of(short_name(piece.dtype), tuple(piece.shape), piece.stride()))


def _joined(parts: list[Fingerprint]) -> Fingerprint:
    return parts[0] if len(parts) == 1 else join(parts)
