"""Turns live tensors into Values, without keeping any of them alive."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch

from gradcapture.ir import Sharding, Storage, Value
from gradcapture.ir.ranges import hull
from gradcapture.record.tensors import SPARSE_PARTS, assemble, short_name, sparse_parts, view_of
from gradcapture.record.torch_private import hidden, identity
from gradcapture.store import records
from gradcapture.store.writer import GraphWriter


class _Known(weakref.ref[Any]):
    """A live storage, with the values that have been seen on it."""

    __slots__ = ("address", "storage", "values")
    address: int
    storage: Storage
    values: dict[tuple[Any, ...], Value]


class ValueTable:
    def __init__(self, writer: GraphWriter) -> None:
        self._writer = writer
        self._known: dict[int, _Known] = {}
        self._live: dict[Storage, _Known] = {}
        self._sparse: dict[tuple[Any, ...], Value] = {}
        self._values = 0
        self.storages = 0
        """How many storages have been seen: any with this id or a higher one is yet to come."""
        self.dead: list[_Known] = []
        """Filled by weak-reference callbacks, at any moment and on any thread."""

    def find(self, tensor: torch.Tensor, made: bool = False) -> Value:
        """The value of a plain tensor. With `made`, an op has just returned it, so what is new about it is the op's."""
        if tensor.layout is not torch.strided or tensor.is_nested:
            return self._find_unstrided(tensor, made)
        memory = tensor.untyped_storage()
        known = self._known.get(id(memory))
        if known is None or known() is not memory:
            known = self._add(memory, memory.nbytes(), str(tensor.device), external=not made)
        place: Any
        place = tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
        key = identity(tensor), place
        value = None if made else known.values.get(key) or known.values.get(place)
        if value is None:
            offset, shape, strides, dtype, conj, neg = place
            layout = short_name(dtype), dtype.itemsize, tuple(shape), strides, offset
            value = Value(self._values, *layout, known.storage, tensor.requires_grad, "strided", (), conj, neg)
            known.values[key] = self._declare(value)
            known.values.setdefault(place, value)
        return value

    def _add(self, memory: object, nbytes: int, device: str, external: bool) -> _Known:
        known = self._known[id(memory)] = _Known(memory, self.dead.append)
        known.address, known.storage, known.values = id(memory), self._storage(nbytes, device, external), {}
        self._live[known.storage] = known
        return known

    def _storage(self, nbytes: int, device: str, external: bool) -> Storage:
        storage = Storage(self.storages, nbytes, device, external)
        self.storages += 1
        self._writer.storage(storage)
        return storage

    def _declare(self, value: Value) -> Value:
        self._values += 1
        self._writer.value(value)
        return value

    def _find_unstrided(self, tensor: torch.Tensor, made: bool) -> Value:
        dtype, layout, device = short_name(tensor.dtype), short_name(tensor.layout), str(tensor.device)
        if tensor.layout in SPARSE_PARTS:
            first_new, parts = self.storages, []
            with hidden():
                inner = sparse_parts(tensor)
            for part in inner:
                new = made and self.storage_of(part) is None
                parts.append(self.find(part, new))
            shape, key = tuple(tensor.shape), (layout, tensor.shape, *((p.storage, p.offset, p.shape) for p in parts))
            if key not in self._sparse or made:
                storage = self._storage(0, device, not made and self.storages > first_new)
                value = Value(self._values, dtype, tensor.itemsize, shape, (0,) * len(shape), 0, storage)
                value.layout, value.parts = layout, tuple(parts)
                self._sparse[key] = self._declare(value)
            return self._sparse[key]
        # Nested and oneDNN tensors show no storage, so each counts as a flat one of its own.
        known = self._known.get(id(tensor))
        if known is None or known() is not tensor:
            known = self._add(tensor, tensor.numel() * tensor.itemsize, device, external=not made)
            value = Value(self._values, dtype, tensor.itemsize, (tensor.numel(),), (1,), 0, known.storage)
            value.layout = "nested" if tensor.is_nested else layout
            known.values[()] = self._declare(value)
        return known.values[()]

    def storage_of(self, tensor: torch.Tensor) -> Storage | None:
        """A strided tensor's storage, if it has been seen."""
        memory = tensor.untyped_storage()
        known = self._known.get(id(memory))
        return known.storage if known is not None and known() is memory else None

    def same_as(self, stand_in: torch.Tensor, real: torch.Tensor) -> None:
        """Make a fake tensor, and all views of it, count as the real one."""
        value, memory = self.find(real), stand_in.untyped_storage()
        known = self._known[id(memory)] = _Known(memory)
        known.address, known.storage, known.values = id(memory), value.storage, self._live[value.storage].values
        known.values[identity(stand_in), (value.offset, real.shape, value.strides, real.dtype, False, False)] = value

    def window(self, whole: Value, start: int, shape: tuple[int, ...]) -> Value:
        """A contiguous part of a flat value, whose memory may be freed just now."""
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        place = shape, strides, whole.offset + start, whole.storage
        return self._declare(Value(self._values, whole.dtype, whole.itemsize, *place))

    def shard(self, value: Value, sharding: Sharding | None) -> None:
        if sharding is not None and sharding != value.sharding:
            value.sharding = sharding
            self._writer.add(records.ShardingRecord(value.id, sharding))

    def memory(self, storage: Storage) -> torch.UntypedStorage | None:
        """The live memory of a storage, unless it has been freed or holds no data."""
        known = self._live.get(storage)
        memory = known() if known is not None else None
        return memory if isinstance(memory, torch.UntypedStorage) and memory.device.type != "meta" else None

    def tensor(self, value: Value) -> torch.Tensor | None:
        """A value's contents right now, or None if its memory is gone. Call it, and use the result, when hidden."""
        if value.parts:
            parts = [self.tensor(part) for part in value.parts]
            return None if any(part is None for part in parts) else assemble(value, parts)
        memory = self.memory(value.storage)
        # FSDP frees a tensor by shrinking its storage.
        if memory is None or memory.nbytes() < hull(value.shape, value.strides, value.offset, value.itemsize)[1]:
            return None
        return view_of(memory, value)

    def resized(self, memory: torch.UntypedStorage, before: int) -> None:
        known = self._known.get(id(memory))
        if known is None or known() is not memory:
            return
        storage = known.storage
        if not storage.sizes:
            storage.sizes = ((0, before),)
            self._writer.add(records.SizeRecord(storage.id, before, 0))
        self._writer.add(records.SizeRecord(storage.id, memory.nbytes(), self._writer.next_node))

    def note_frees(self) -> None:
        freed = []
        while self.dead:
            known = self.dead.pop()
            if self._known.get(known.address) is known:
                del self._known[known.address]
            if self._live.pop(known.storage, None) is not None:
                freed.append(known.storage.id)
        self._writer.add(records.FreedRecord(freed))

    def close(self) -> None:
        self._known.clear()
        self._live.clear()
        self.dead.clear()
