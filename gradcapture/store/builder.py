"""Makes a graph's values, nodes and named tensors out of a program and one rank's part."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, TypeVar

from msgspec import structs

from gradcapture.ir import Fingerprint, FunctionCall, Node, Region, Sharding, Snapshot, State, Storage, Value
from gradcapture.ir.memory import hull
from gradcapture.store import records
from gradcapture.store.program import Program
from gradcapture.store.records import NodeRecord, RankPart
from gradcapture.store.templates import Template

T = TypeVar("T")
_SNAPSHOT_FIELDS = 6
"""How many of the fields that a context gives a node are also a named tensor's."""

_unpack_stats = functools.lru_cache(maxsize=8192)(records.unpack_stats)
"""Replicas have equal fingerprints."""


@functools.lru_cache(maxsize=64)
def _one_copy(members: tuple[int, ...]) -> tuple[int, ...]:
    """Each member's file lists a group, so copies would take room for the ranks squared."""
    return members


@functools.lru_cache(maxsize=4096)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    return hull(shape, strides, 0, itemsize)[1]


class OnDemand(dict[int, T]):
    """A table whose entries are made when they are first looked up."""

    def __init__(self, make: Callable[[int], T]) -> None:
        self._make = make

    def __missing__(self, number: int) -> T:
        entry = self[number] = self._make(number)
        return entry


class Builder:
    """Builds what it is asked for, and leaves the program as it is. No node, value or storage is in two graphs."""

    def __init__(self, program: Program, part: RankPart, templates: Iterable[Template]) -> None:
        self.program = program
        self.part = part
        self._templates = dict(enumerate(templates))
        self._groups = dict(enumerate(self.groups()))
        self._replica_lists = OnDemand(self.replica_list)
        self._shardings = dict(enumerate(map(self._sharding, program.layouts.values(), part.shards)))
        self._grown_sizes = self._find_grown_sizes()
        self._contents: dict[int, tuple[tuple[int, str], ...]] = {}
        for each in part.contents:
            self._contents[each.storage] = (*self._contents.get(each.storage, ()), (each.offset, each.key))
        self._storages: dict[int, Storage] = OnDemand(self.copy_storage)
        self._values: dict[int, Value] = OnDemand(self._copy_value)
        self._calls = OnDemand(self._call)
        self._regions = {id: Region(id, record.kind, record.name) for id, record in program.regions.items()}
        self._contexts = OnDemand(self._context_fields)
        self._no_symbols: dict[str, str] = {}

    def close(self) -> None:
        """The tables refer back to the builder, so without this only the cycle collector would free them."""
        vars(self).clear()

    def take_over_values(self) -> None:
        """Complete the program's own values and storages, which is quicker than copying but uses the program up."""
        self._values = self.program.values
        self._storages = self.program.storages
        for id, offset in self.part.offsets.items():
            self._values[id].offset = offset
        for id, layout in self.program.layout_of_value.items():
            self._values[id].sharding = self._shardings[layout]
        for id, nbytes in self._grown_sizes.items():
            self._storages[id].nbytes = nbytes
        for id, at in self.part.freed.items():
            self._storages[id].freed = at
        for id, saved in self._contents.items():
            self._storages[id].saved = saved

    def groups(self) -> Iterable[tuple[int, ...]]:
        return map(_one_copy, self.part.groups)

    def replica_list(self, group: int) -> list[int]:
        """A group as the attribute "ddp" has it."""
        return list(self._groups[group])

    def fingerprint(self, slot: int | None) -> Fingerprint | None:
        if slot is None or slot not in self.part.stats:
            return None
        return _unpack_stats(self.part.stats[slot])

    def _sharding(self, layout: records.LayoutRecord, shard: records.Shard) -> Sharding:
        groups = tuple(self._groups[number] for number in layout.groups)
        return Sharding(layout.shape, layout.placements, layout.axes, groups, shard.offset, shard.flat)

    def _find_grown_sizes(self) -> dict[int, int]:
        """The bytes of each storage that a value at an offset shows to be larger than it was declared."""
        sizes: dict[int, int] = {}
        values = self.program.values
        for id, offset in self.part.offsets.items():
            if offset < 0:
                raise ValueError(f"value {id} has offset {offset}")
            value = values[id]
            extent = _extent(value.shape, value.strides, value.itemsize)
            stop = offset * value.itemsize + extent
            if extent and not value.parts and stop > sizes.get(value.storage.id, value.storage.nbytes):
                sizes[value.storage.id] = stop
        return sizes

    def copy_storage(self, id: int) -> Storage:
        bare = self.program.storages[id]
        nbytes = self._grown_sizes.get(id, bare.nbytes)
        saved = self._contents.get(id, ())
        return Storage(id, nbytes, bare.device, bare.external, self.part.freed.get(id), saved, bare.sizes)

    def _copy_value(self, id: int) -> Value:
        bare = self.program.values[id]
        value = bare.__copy__()  # type: ignore[attr-defined]
        value.offset = self.part.offsets.get(id, 0)
        value.storage = self._storages[bare.storage.id]
        if bare.parts:
            value.parts = tuple(self._values[part.id] for part in bare.parts)
        if id in self.program.layout_of_value:
            value.sharding = self._shardings[self.program.layout_of_value[id]]
        return value

    def calls(self) -> list[FunctionCall]:
        return [self._calls[id] for id in self.program.calls]

    def regions(self) -> list[Region]:
        return list(self._regions.values())

    def _call(self, id: int) -> FunctionCall:
        record = self.program.calls[id]
        parent = None if record.parent is None else self._calls[record.parent]
        call = FunctionCall(id, record.name, parent)
        call.attributes = {name: self._values[value] for name, value in record.attributes.items()}
        for field in ("inputs", "outputs", "saved", "grad_outputs", "grad_inputs"):
            values = (None if value is None else self._values[value] for value in getattr(record, field))
            setattr(call, field, tuple(values))
        return call

    def _context_fields(self, number: int) -> tuple[Any, ...]:
        """A node's fields from `phase` to `role`."""
        context = self.program.contexts[number]
        return (
            context.phase,
            context.microbatch,
            self.program.full_name(context.model, context.module),
            None if context.source is None else self.program.sources[context.source],
            None if context.call is None else self._calls[context.call],
            context.recompute,
            context.autograd,
            context.grad_enabled,
            context.scope,
            dict(json.loads(context.annotations)) if context.annotations else {},
            context.stream,
            None if context.region is None else self._regions[context.region],
            self._no_symbols,
            context.role,
        )

    def nodes(self, ids: Iterable[int], record_of: Callable[[int], NodeRecord]) -> list[Node]:
        nodes = []
        values, templates, contexts = self._values, self._templates, self._contexts
        for id in ids:
            record = record_of(id)
            op, opaque, constants, size, args, kwargs, result, reads, writes, _ = templates[record.signature]
            used = record.values
            pool = constants + (itemgetter(*used)(values) if len(used) > 1 else tuple(map(values.__getitem__, used)))
            if len(pool) < size:
                raise ValueError("a node has fewer values than its signature")
            keywords = kwargs(pool) if kwargs else {}
            own = id, op, args(pool), keywords, result(pool), reads(pool), writes(pool), opaque, record.forward
            fields: tuple[Any, ...] = own + contexts[record.context]
            node = Node(*fields)
            if record.detail:
                self._add_detail(node, record.detail)
            nodes.append(node)
        return nodes

    def _add_detail(self, node: Node, detail: records.Detail) -> None:
        if detail.collective:
            if detail.group is None:
                raise ValueError(f"the collective of node {node.id} has no group")
            ranks = self._groups[detail.group]
            node.collective = structs.replace(detail.collective, ranks=ranks, peer=self.part.peers.get(node.id))
        node.wait = detail.wait
        node.finished = detail.finished
        node.stats = tuple(map(self.fingerprint, detail.stats))
        node.sent = tuple(map(self.fingerprint, detail.sent))
        node.saved = detail.saved
        node.rng = self.part.rng.get(node.id)
        node.symbolic = dict(detail.symbolic)

    def table(self, table: str) -> dict[str, Any]:
        """One of a graph's tables of named tensors."""
        entries: dict[str, Any] = {}
        holds_state = table in records.STATE_TABLES
        for record in self.program.named.get(table, ()):
            name = self.program.full_name(record.model, record.name)
            value = self._values[record.value]
            own = name, value, record.at, self.fingerprint(record.stats), record.saved, record.occurrence
            fields: tuple[Any, ...] = own + self._contexts[record.context][:_SNAPSHOT_FIELDS]
            if record.after:
                entries[name].after = Snapshot(*fields)
            elif holds_state:
                entries[name] = State(*fields)
            elif table == "markers":
                entries.setdefault(name, []).append(Snapshot(*fields))
            else:
                entries[name] = Snapshot(*fields)
                entries[name].loss_scale = record.loss_scale
        if table == "markers":
            for occurrences in entries.values():
                occurrences.sort(key=lambda snapshot: snapshot.occurrence)
        for traits in self.program.traits.get(table, {}).values():
            self._add_traits(entries[self.program.full_name(traits.model, traits.name)], traits)
        return entries

    def _add_traits(self, state: State, traits: records.TraitsRecord) -> None:
        state.trainable = traits.trainable
        state.optimizers = traits.optimizers
        state.attributes.update(traits.attributes)
        if "ddp" in traits.attributes:
            state.attributes["ddp"] = self._replica_lists[traits.attributes["ddp"]]
        if traits.aliases:
            state.aliases = tuple(self.program.full_name(*alias) for alias in traits.aliases)
        state.gathered = tuple(map(self._values.__getitem__, traits.gathered))
