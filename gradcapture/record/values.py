"""Turns live tensors into Values, without keeping any of them alive."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from msgspec import Struct
from torch import strided

from gradcapture.ir import Sharding, Storage, Value
from gradcapture.ir.ranges import hull
from gradcapture.record.interest import Interest
from gradcapture.record.tensors import SPARSE_PARTS, assemble, short_name, sparse_parts, view_of
from gradcapture.record.torch_private import hidden, identity
from gradcapture.store import records
from gradcapture.store.records import NEXT, StorageRecord, TypeRecord, ValueRecord
from gradcapture.store.writer import GraphWriter


class _Known(weakref.ref[Any]):
    """A live storage, with the values that have been seen on it."""

    __slots__ = ("address", "storage", "values")
    address: int
    storage: Storage
    values: dict[tuple[Any, ...], Value]
    """By tensor, type and offset; and for tensors made out of sight, the first of each type and offset."""


class _Type(Struct, eq=False, gc=False):
    """What many tensors share. Hashing it is free, unlike a shape and strides."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conj: bool
    neg: bool
    complex: bool
    numbers: list[int | None]
    """Those of its TypeRecords, without and with `requires_grad`."""


class ValueTable:
    def __init__(self, writer: GraphWriter, interest: Interest) -> None:
        self._writer, self._interest = writer, interest
        self._known: dict[int, _Known] = {}
        self._live: dict[Storage, _Known] = {}
        self._types: dict[tuple[Any, ...], _Type] = {}
        self._sparse: dict[tuple[Any, ...], Value] = {}
        self._values = 0
        self.storages = 0
        """How many storages have been seen: any with this id or a higher one is yet to come."""
        self.dead: list[_Known] = []
        """Filled by weak-reference callbacks, at any moment and on any thread."""
        self._died = self.dead.append

    def find(self, tensor: torch.Tensor, made: bool = False) -> Value:
        """The value of a plain tensor. With `made`, an op has just returned it, so what is new about it is the op's."""
        if tensor.layout is not strided or tensor.is_nested:
            return self._find_unstrided(tensor, made)
        dtype = tensor.dtype
        layout = tensor.size(), tensor.stride(), dtype, dtype.is_complex and tensor.is_conj(), tensor.is_neg()
        type = self._types.get(layout) or self._type(layout)
        memory, offset = tensor.untyped_storage(), tensor.storage_offset()
        key = identity(tensor), type, offset
        known = self._known.get(id(memory))
        if known is None or known() is not memory:
            known = self._add(memory, memory.nbytes(), "cpu" if tensor.is_cpu else str(tensor.device), not made)
        elif not made:
            value = known.values.get(key) or known.values.get((type, offset))
            if value is not None:
                return value
        storage, grad = known.storage, tensor.requires_grad
        shape, strides, conj, neg = type.shape, type.strides, type.conj, type.neg
        value = Value(
            self._values, type.dtype, type.itemsize, shape, strides, offset, storage, grad, "strided", (), conj, neg
        )
        self._values += 1
        number = type.numbers[grad]
        if number is None:
            number = type.numbers[grad] = self._type_number(value)
        self._writer.add(ValueRecord(number, NEXT if storage.id + 1 == self.storages else storage.id, offset))
        known.values[key] = value
        known.values.setdefault((type, offset), value)
        if type.complex:
            self._interest.storages.add(storage)
        return value

    def _type(self, layout: tuple[Any, ...]) -> _Type:
        shape, strides, dtype, conj, neg = layout
        type = _Type(
            short_name(dtype), dtype.itemsize, tuple(shape), strides, conj, neg, dtype.is_complex, [None, None]
        )
        return self._types.setdefault(layout, type)

    def _type_number(self, v: Value) -> int:
        record = TypeRecord(v.dtype, v.itemsize, v.shape, v.strides, v.requires_grad, v.layout, v.conj, v.neg)
        return self._writer.type(record)

    def _add(self, memory: object, nbytes: int, device: str, external: bool) -> _Known:
        known = _Known(memory, self._died)
        known.address, known.storage, known.values = id(memory), self._storage(nbytes, device, external), {}
        self._known[known.address] = self._live[known.storage] = known
        return known

    def _storage(self, nbytes: int, device: str, external: bool) -> Storage:
        self.storages += 1
        self._writer.add(StorageRecord(nbytes, device, external))
        return Storage(self.storages - 1, nbytes, device, external)

    def _declare(self, value: Value) -> Value:
        """Add a value that `find` has no quick way for."""
        self._values += 1
        storage = NEXT if value.storage.id + 1 == self.storages else value.storage.id
        self._writer.add(ValueRecord(self._type_number(value), storage, value.offset, tuple(p.id for p in value.parts)))
        if value.layout != "strided":
            self._interest.storages.add(value.storage)
        return value

    def is_still(self, value: Value, tensor: torch.Tensor) -> bool:
        """Whether an op has left one of its arguments the shape and storage that it had."""
        if value.layout != "strided" or self.storage_of(tensor) is not value.storage:
            return False
        return (value.shape, value.strides, value.offset) == (tensor.size(), tensor.stride(), tensor.storage_offset())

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
        type = self._type((real.shape, value.strides, real.dtype, False, False))
        known.values[identity(stand_in), type, value.offset] = value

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
