"""Tells when the named gradients are not what the update used, as under a ZeRO that no adapter knows.

An optimizer that holds a parameter reads its `.grad`. For any other update, the collectives are the evidence: the job
reduced a copy of the gradients and never wrote it back, or scattered them, so that only a part is valid.
"""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from gradcapture.ir import Storage, Value
from gradcapture.ir.ops import family
from gradcapture.record.tape.ops import Op
from gradcapture.torchapi.collectives import FORMS

_SCATTERING = ("reduce_scatter", "reduce", "all_to_all")
_COMPLETING = ("all_gather", "broadcast")


class NamedGradient(Struct, frozen=True, gc=False):
    value: Value
    writer: int
    """The last node that had written to its storage, or -1."""
    is_saved: bool


class _Sync(NamedTuple):
    node: int
    kind: str
    storages: frozenset[Storage]
    numel: int
    may_be_bucket: bool
    """It ran within backward, or was seen to read a copy of gradients. Otherwise it may well be logging."""


class SyncLog:
    """The collectives that may carry gradients: those that belong to no forward op, nor to its derivative."""

    def __init__(self) -> None:
        self._syncs: list[_Sync] = []

    def note(self, op: Op, node: int, carriers: set[Storage]) -> None:
        """`carriers` are the storages known to hold gradients, or copies of them."""
        origin, context = op.where
        form = FORMS.get(family(op.effects.op))
        if form is None or origin is not None or context.phase == "forward" or context.recompute:
            return
        storages = frozenset(value.storage for value in op.values)
        numel = sum(value.numel for value in op.reads if "float" in value.dtype and value.shape)
        may_be_bucket = context.phase == "backward" or not storages.isdisjoint(carriers)
        self._syncs.append(_Sync(node, form.kind, storages, numel, may_be_bucket))

    def doubt(self, named: list[NamedGradient], unheld: list[NamedGradient]) -> str | None:
        """Why the gradients of parameters that no optimizer holds may not be the final ones."""
        if not unheld:
            return None
        if self._were_scattered({gradient.value.storage for gradient in unheld}):
            return "they were scattered over ranks, so only a part of each is final here"
        last = max(named, key=lambda gradient: gradient.writer)
        storages = {gradient.value.storage for gradient in named}
        reduced_elsewhere = 0
        largest = max(gradient.value.numel for gradient in unheld)
        for sync in self._syncs:
            if not sync.may_be_bucket and sync.numel < largest:
                continue
            reduces = sync.kind == "all_reduce" or sync.kind in _SCATTERING
            if reduces and sync.node > last.writer and sync.storages.isdisjoint(storages):
                reduced_elsewhere += sync.numel
        if reduced_elsewhere >= max(last.value.numel, 1):
            return "a copy of them was reduced over ranks, and not written back"
        return None

    def _were_scattered(self, storages: set[Storage]) -> bool:
        scattered: set[Storage] = set()
        for sync in self._syncs:
            if sync.kind in _SCATTERING:
                scattered |= sync.storages & storages
            elif sync.kind in _COMPLETING:
                scattered -= sync.storages
        return bool(scattered)
