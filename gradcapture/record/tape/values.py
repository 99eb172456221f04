"""Turns live tensors into Values, without keeping any of them alive."""

from __future__ import annotations

import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct

from gradcapture.ir import Gap, Sharding, Storage, Value
from gradcapture.ir.memory import span
from gradcapture.record.tape.interest import Interest
from gradcapture.store import records
from gradcapture.store.records import NEXT, StorageRecord, ValueRecord
from gradcapture.store.writer import GraphWriter
from gradcapture.torchapi.private import Facts, facts, hidden, subclass_facts
from gradcapture.torchapi.tensors import assemble, has_data, is_quantized, parts_of, short_name, view_of


class LiveStorage(weakref.ref[Any]):
    """A live storage, with the values that have been seen on it."""

    __slots__ = ("storage", "values")
    storage: Storage
    """Its id is `_UNDECLARED` until its record is written."""
    values: dict[tuple[Any, ...], Value]
    """The first of each type and offset, which also stands for tensors made out of sight; later ones by tensor too."""


RawTensor = tuple[LiveStorage, Facts, tuple[int, ...], Any]
"""A tensor at one moment, with its strides and offset."""
_UNDECLARED = -1
_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}


class _Type(Struct, eq=False, gc=False):
    """What many tensors share. Hashing it is free, unlike a shape and strides."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    numbers: list[int | None]
    """Those of its TypeRecords, without and with `requires_grad`."""


class ValueTable:
    def __init__(self, writer: GraphWriter, interest: Interest) -> None:
        self._writer = writer
        self._interest = interest
        self.known: dict[int, LiveStorage] = {}
        """By the id of the storage's Python object. A dead entry stays until its id is used again."""
        self._live: dict[Storage, LiveStorage] = {}
        self._types: dict[tuple[Any, ...], _Type] = {}
        self._with_parts: dict[tuple[Any, ...], Value] = {}
        self._unreadable: set[str] = set()
        self._values = 0
        self.storages = 0
        """How many storages have been declared: any with this id or a higher one is yet to come."""
        self.queue: deque[Any] = deque()
        """The backlog's ops, and between them the storages that died, at any moment and on any thread."""
        self._enqueue = self.queue.append
        self.freed: list[int] = []
        """The storages that have died since the last node."""
        self.departed: list[LiveStorage] | None = None
        """While this is a list, the storages that die are added to it."""
        self.has_complex = False
        self._special: set[Storage] = set()
        """Those whose tensors may be more than `look` sees: lazily conjugated or negated, or a part of a flat one."""
        self._unnamed: set[Storage] = set()
        """External storages that have no name."""
        interest.reasons += self._special, self._unnamed
        interest.names.add("_neg_view")

    def find(self, tensor: torch.Tensor, made: bool = False) -> Value:
        """The value of a plain tensor. With `made`, an op has just returned it, so what is new about it is the op's."""
        if tensor.layout is not torch.strided or tensor.is_nested:
            return self._find_unstrided(tensor, made)
        raw = self.look(tensor, made, subclass_facts)
        neg = tensor.is_neg()
        if not neg and raw[1][0] not in _COMPLEX:
            return self.resolve(raw, made)
        self._note_lazy(raw[0].storage)
        return self.resolve(raw, made, tensor.is_conj(), neg)

    def look(self, tensor: torch.Tensor, made: bool, facts: Callable[[torch.Tensor], Facts] = facts) -> RawTensor:
        """The part of `find` that cannot wait. It needs no lock, and raises if the tensor is not strided."""
        seen = facts(tensor)
        memory = tensor.untyped_storage()
        known = self.known.get(id(memory))
        if known is None or known() is not memory:
            known = self._meet(memory, memory.nbytes(), "cpu" if tensor.is_cpu else str(tensor.device), not made)
        if seen[0] in _COMPLEX:
            self._note_lazy(known.storage)
        return known, seen, tensor.stride(), tensor.storage_offset()

    def resolve(self, raw: RawTensor, made: bool, conj: bool = False, neg: bool = False) -> Value:
        known, (dtype, shape, tensor, grad), strides, offset = raw
        layout = dtype, shape, strides, conj, neg
        type = self._types.get(layout) or self._type(*layout)
        storage = known.storage
        key = (type, offset)
        values = known.values
        if storage.id == _UNDECLARED:
            self._live[self._declare_storage(storage)] = known
        elif not made and key in values:
            return (len(values) > 1 and values.get((tensor, key))) or values[key]
        id = self._values
        self._values = self._values + 1
        value = Value(id, type.dtype, type.itemsize, type.shape, type.strides, offset, storage, grad)
        if conj or neg:
            value.conj = conj
            value.neg = neg
        number = type.numbers[grad]
        if number is None:
            number = type.numbers[grad] = self._writer.type(value)
        self._writer.add(ValueRecord(number, NEXT if storage.id + 1 == self.storages else storage.id, offset))
        values[(tensor, key) if key in values else key] = value
        return value

    def _note_lazy(self, storage: Storage) -> None:
        self.has_complex = True
        self._note_special(storage)

    def _note_special(self, storage: Storage) -> None:
        self._special.add(storage)
        self._interest.storages.add(storage)

    def named(self, storage: Storage) -> None:
        if storage in self._unnamed:
            self._unnamed.remove(storage)
            self._interest.review(storage)

    def _type(self, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], conj: bool, neg: bool) -> _Type:
        type = _Type(short_name(dtype), dtype.itemsize, tuple(shape), strides, [None, None])
        if is_quantized(type.dtype):
            self.unreadable(f"tensors of dtype {type.dtype} cannot be measured or saved")
        return self._types.setdefault((dtype, shape, strides, conj, neg), type)

    def _meet(self, memory: object, nbytes: int, device: str, external: bool) -> LiveStorage:
        known = LiveStorage(memory, self._enqueue)
        known.storage = Storage(_UNDECLARED, nbytes, device, external)
        known.values = {}
        if external:
            self._unnamed.add(known.storage)
            self._interest.storages.add(known.storage)
        self.known[id(memory)] = known
        return known

    def _declare_storage(self, storage: Storage) -> Storage:
        storage.id = self.storages
        self.storages += 1
        self._writer.add(StorageRecord(storage.nbytes, storage.device, storage.external))
        return storage

    def _declare(self, value: Value) -> Value:
        """Add a value that `resolve` has no quick way for."""
        self._values += 1
        storage = NEXT if value.storage.id + 1 == self.storages else value.storage.id
        self._writer.add(ValueRecord(self._writer.type(value), storage, value.offset, tuple(p.id for p in value.parts)))
        return value

    def is_still(self, value: Value, tensor: torch.Tensor) -> bool:
        """Whether an op has left one of its arguments the shape and storage that it had."""
        if value.layout != "strided" or self.storage_of(tensor) is not value.storage:
            return False
        return (value.shape, value.strides, value.offset) == (tensor.size(), tensor.stride(), tensor.storage_offset())

    def _find_unstrided(self, tensor: torch.Tensor, made: bool) -> Value:
        with hidden():
            inner = parts_of(tensor)
        if not inner:
            return self._find_sealed(tensor, made)
        first_new = self.storages
        parts = []
        for part in inner:
            new = made and self.storage_of(part) is None
            parts.append(self.find(part, new))
        layout = "nested" if tensor.is_nested else short_name(tensor.layout)
        shape = (tensor.numel(),) if tensor.is_nested else tuple(tensor.shape)
        key = (layout, shape, *((p.storage, p.offset, p.shape) for p in parts))
        if key not in self._with_parts or made:
            external = not made and self.storages > first_new
            storage = self._declare_storage(Storage(_UNDECLARED, 0, str(tensor.device), external))
            value = Value(self._values, short_name(tensor.dtype), tensor.itemsize, shape, (0,) * len(shape), 0, storage)
            value.layout = layout
            value.parts = tuple(parts)
            self._with_parts[key] = self._declare(value)
        return self._with_parts[key]

    def _find_sealed(self, tensor: torch.Tensor, made: bool) -> Value:
        """A oneDNN tensor shows no storage, so it counts as a flat one of its own."""
        known = self.known.get(id(tensor))
        if known is None or known() is not tensor:
            numel = tensor.numel()
            known = self._meet(tensor, numel * tensor.itemsize, str(tensor.device), external=not made)
            self._live[self._declare_storage(known.storage)] = known
            value = Value(self._values, short_name(tensor.dtype), tensor.itemsize, (numel,), (1,), 0, known.storage)
            value.layout = short_name(tensor.layout)
            known.values[()] = self._declare(value)
            self.unreadable(f"tensors of layout {value.layout} cannot be measured or saved")
        return known.values[()]

    def unreadable(self, message: str) -> None:
        """List the gap that a tensor leaves whose contents cannot be had, unless it is listed already."""
        if message not in self._unreadable:
            self._unreadable.add(message)
            self._writer.add(records.GapRecord(Gap("unreadable_tensor", message)))

    def live_storages(self) -> list[Storage]:
        return list(self._live)

    def storage_of(self, tensor: torch.Tensor) -> Storage | None:
        """A strided tensor's storage, if it has been seen."""
        memory = tensor.untyped_storage()
        known = self.known.get(id(memory))
        return known.storage if known is not None and known() is memory and known.storage.id != _UNDECLARED else None

    def same_as(self, stand_in: torch.Tensor, real: torch.Tensor) -> None:
        """Make a fake tensor, and all views of it, count as the real one."""
        value = self.find(real)
        memory = stand_in.untyped_storage()
        known = self.known[id(memory)] = LiveStorage(memory)
        known.storage = value.storage
        known.values = self._live[value.storage].values
        type = self._type(real.dtype, real.shape, value.strides, False, False)
        known.values[facts(stand_in)[2], (type, value.offset)] = value

    def window(self, whole: Value, start: int, shape: tuple[int, ...]) -> Value:
        """A contiguous part of a flat value, whose memory may be freed just now."""
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        offset = whole.offset + start
        return self._declare(Value(self._values, whole.dtype, whole.itemsize, shape, strides, offset, whole.storage))

    def shard(self, value: Value, sharding: Sharding | None) -> None:
        if sharding is not None and sharding != value.sharding:
            value.sharding = sharding
            if sharding.flat:
                self._note_special(value.storage)
            self._writer.add(records.ShardingRecord(value.id, sharding))

    def memory(self, storage: Storage) -> torch.UntypedStorage | None:
        """The live memory of a storage, unless it has been freed or holds no data."""
        known = self._live.get(storage)
        memory = known() if known is not None else None
        return memory if isinstance(memory, torch.UntypedStorage) and has_data(memory) else None

    def tensor(self, value: Value) -> torch.Tensor | None:
        """A value's contents right now, or None if its memory is gone. Call it, and use the result, when hidden."""
        if value.parts:
            parts = [self.tensor(part) for part in value.parts]
            return None if any(part is None for part in parts) else assemble(value, parts)
        memory = self.memory(value.storage)
        # FSDP frees a tensor by shrinking its storage.
        if memory is None or memory.nbytes() < span(value)[1]:
            return None
        return view_of(memory, value)

    def resized(self, memory: torch.UntypedStorage, before: int) -> None:
        known = self.known.get(id(memory))
        if known is None or known() is not memory or known.storage.id == _UNDECLARED:
            return
        storage = known.storage
        if not storage.sizes:
            storage.sizes = ((0, before),)
            self._writer.add(records.SizeRecord(storage.id, before, 0))
        self._writer.add(records.SizeRecord(storage.id, memory.nbytes(), self._writer.next_node))

    def died(self, known: LiveStorage) -> None:
        if self._live.pop(known.storage, None) is not None:
            self.freed.append(known.storage.id)
            if self.departed is not None:
                self.departed.append(known)

    def made_since(self, first: int) -> list[Value]:
        """The first value on each storage from this id on: on the live ones, and on those in `departed`."""
        live = itertools.takewhile(lambda known: known.storage.id >= first, reversed(self._live.values()))
        recent = [known for known in (*live, *(self.departed or ())) if known.storage.id >= first]
        recent.sort(key=lambda known: known.storage.id)
        return [next(iter(known.values.values())) for known in recent]

    def write_freed(self) -> None:
        self._writer.add(records.FreedRecord(self.freed))
        self.freed = []

    def close(self) -> None:
        self.known.clear()
        self._live.clear()
        self.queue.clear()
