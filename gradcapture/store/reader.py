"""Builds a Graph from a graph file."""

from __future__ import annotations

import functools
import json
import struct
from operator import itemgetter
from pathlib import Path
from typing import Any, get_args

from msgspec import structs

from gradcapture.errors import FormatError
from gradcapture.ir import Fingerprint, FunctionCall, Gap, Graph, Node, Region, Snapshot, Source, State
from gradcapture.ir.collector import collector_paused
from gradcapture.ir.memory import hull
from gradcapture.ir.value import Storage, Value
from gradcapture.store import records
from gradcapture.store.excerpts import Excerpts
from gradcapture.store.records import NEXT, NamedRecord, NodeRecord, StorageRecord, TypeRecord, ValueRecord
from gradcapture.store.stream import CutShort, read_batches
from gradcapture.store.templates import Template, prepare
from gradcapture.store.tensors import SavedTensors

_MAX_NODES = 6_000_000
_SNAPSHOT_PLACE = 6
"""How many of the fields that a context gives a node are also a named tensor's."""


@collector_paused()
def read_graph(path: Path, rank: int = 0, step: int = 0) -> Graph:
    """Read as much as the file holds. `rank` and `step` serve if it was cut short before it could name its own."""
    reader = _Reader(Graph(rank=rank, step=step, saved=Excerpts(SavedTensors(path.parent / "tensors"))))
    last, cut = None, None
    try:
        try:
            for batch in read_batches(path):
                reader.take(batch)
                last = batch[-1] if batch else last
        except CutShort as error:
            cut = f"{path}: {error}"
        graph = reader.finish()
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, struct.error) as error:
        raise FormatError(f"{path} is damaged: its records do not fit together ({error!r})") from None
    if isinstance(last, records.End) and cut is None:
        graph.replayable = last.replayable
        graph.gaps += _changed_unseen(graph)
    else:
        graph.gaps.append(_unfinished(graph, cut))
    return graph


def _changed_unseen(graph: Graph) -> list[Gap]:
    """Fingerprints show a weight that changed although no op wrote to it, as under an optimizer in C++."""
    changed = {
        name: state.after.value.storage
        for name, state in graph.parameters.items()
        if state.stats and state.after and state.after.stats and state.stats.hash != state.after.stats.hash
    }
    unwritten = set(changed.values())
    for node in reversed(graph.nodes):  # The optimizer comes last, so this seldom goes far.
        if not unwritten:
            break
        for value in node.writes:
            unwritten.discard(value.storage)
    names = [name for name, storage in changed.items() if storage in unwritten]
    if not names or graph.selection:
        return []
    others = f" and {len(names) - 1} more" if len(names) > 1 else ""
    gap = Gap("unseen_write", f"parameter {names[0]}{others} changed, and no op in this graph changed it")
    return [] if gap in graph.gaps else [gap]


def _unfinished(graph: Graph, cut: str | None) -> Gap:
    stuck = [node for node in graph.nodes if not node.finished]
    node = next(reversed(stuck or graph.nodes), None)
    where = "before its first op" if node is None else f"{'in' if stuck else 'after'} {node.describe()}"
    why = cut or "the job hung, was killed or is still running, or the capture was stopped"
    return Gap("unfinished", f"the recording ends {where}: {why}", None if node is None else node.id)


@functools.lru_cache(maxsize=64)
def _one_copy(members: tuple[Any, ...]) -> tuple[Any, ...]:
    """Every rank's file repeats its groups throughout, so copies would take room for the ranks squared."""
    return members


class _Reader:
    """Nodes and names are built last, because later records can complete them: statistics, prefixes, results.

    Numbered records are kept in dicts, since a list would answer to a negative number.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sources: dict[int, Source] = {}
        self.contexts: list[records.Context] = []
        self.templates: dict[int, Template] = {}
        self.types: dict[int, tuple[TypeRecord, int]] = {}
        """Each with the bytes that it spans."""
        self.storages: dict[int, Storage] = {}
        self.values: dict[int, Value] = {}
        self.nodes: dict[int, NodeRecord] = {}
        self.stats: dict[int | None, Fingerprint] = {}
        self.named: list[NamedRecord] = []
        self.traits: list[records.TraitsRecord] = []
        self.prefixes: dict[int | None, str] = {None: ""}
        self.calls: dict[int, FunctionCall] = {}
        self.regions: dict[int, Region] = {}
        self.no_symbols: dict[str, str] = {}
        self.counters = 0, 0, 0, NEXT

    def take(self, batch: list[records.AnyRecord]) -> None:
        """The records that every op has are handled in line: a call for each would double the time."""
        nodes, values, storages, types = self.nodes, self.values, self.storages, self.types
        next_node, next_value, next_storage, last_storage = self.counters
        for record in batch:
            if type(record) is NodeRecord:
                id = next_node if record.id == NEXT else record.id
                next_node = next_node if id < next_node else id + 1
                nodes[id] = record
            elif type(record) is ValueRecord:
                id = next_value if record.id == NEXT else record.id
                next_value = next_value if id < next_value else id + 1
                (t, span), offset = types[record.type], record.offset
                if offset < 0:
                    raise ValueError(f"value {id} has offset {offset}")
                storage = storages[last_storage if record.storage == NEXT else record.storage]
                parts = tuple(values[part] for part in record.parts) if record.parts else ()
                # FSDP empties its storages between uses, and `resize_` grows one.
                if span and not parts and storage.nbytes < offset * t.itemsize + span:
                    storage.nbytes = offset * t.itemsize + span
                values[id] = Value(
                    id, t.dtype, t.itemsize, t.shape, t.strides, offset, storage,
                    t.requires_grad, t.layout, parts, t.conj, t.neg, None, t.symbolic,
                )  # fmt: skip
            elif type(record) is StorageRecord:
                id = last_storage = next_storage if record.id == NEXT else record.id
                next_storage = next_storage if id < next_storage else id + 1
                storages[id] = Storage(id, record.nbytes, record.device, record.external)
            elif type(record) is NamedRecord:
                self.named.append(record)
            elif type(record) is records.Context:
                self.contexts.append(record)
            elif type(record) is records.FreedRecord:
                for id in record.storages:
                    storages[id].freed = next_node if record.at == NEXT else record.at
            elif type(record) is records.TraitsRecord:
                self.traits.append(record)
            elif type(record) is records.StatsRecord:
                self.stats[record.slot] = records.unpack_stats(record.data)
            else:
                self.take_rare(record)
        self.counters = next_node, next_value, next_storage, last_storage
        if len(nodes) > _MAX_NODES:
            raise ValueError(f"it is over the limit of {_MAX_NODES:,} ops")

    def take_rare(self, record: records.AnyRecord) -> None:
        match record:
            case records.Signature():
                self.templates[len(self.templates)] = prepare(record)
            case TypeRecord(shape=shape, strides=strides):
                if len(shape) != len(strides) or min((*shape, *strides, record.itemsize - 1)) < 0:
                    raise ValueError(f"a type has shape {shape}, strides {strides} and itemsize {record.itemsize}")
                self.types[len(self.types)] = record, hull(shape, strides, 0, record.itemsize)[1]
            case records.SourceRecord():
                caller = None if record.caller is None else self.sources[record.caller]
                self.sources[len(self.sources)] = Source(record.file, record.line, record.function, record.text, caller)
            case records.ModelRecord():
                self.prefixes[record.model] = record.prefix
            case records.CallRecord():
                self.call(record)
            case records.RegionRecord():
                self.regions[record.id] = Region(record.id, record.kind, record.name)
            case records.ShardingRecord():
                groups = _one_copy(record.sharding.groups)
                self.values[record.value].sharding = structs.replace(record.sharding, groups=groups)
            case records.ContentsRecord():
                self.storages[record.storage].saved += ((record.offset, record.key),)
            case records.SizeRecord():
                self.storages[record.storage].sizes += ((record.at, record.nbytes),)
            case records.GapRecord():
                self.graph.gaps.append(record.gap)
            case records.Header():
                for field in record.__struct_fields__:
                    setattr(self.graph, field, getattr(record, field))

    def call(self, record: records.CallRecord) -> None:
        parent = None if record.parent is None else self.calls[record.parent]
        call = self.calls.setdefault(record.id, FunctionCall(record.id, record.name, parent))
        call.attributes = {name: self.values[id] for name, id in record.attributes.items()}
        for field in ("inputs", "outputs", "saved", "grad_outputs", "grad_inputs"):
            setattr(call, field, tuple(None if id is None else self.values[id] for id in getattr(record, field)))

    def qualified(self, model: int | None, name: str) -> str:
        prefix = self.prefixes[model]
        return f"{prefix}.{name}" if prefix and name else prefix or name

    def finish(self) -> Graph:
        graph = self.graph
        places = dict(enumerate(map(self.place, self.contexts)))
        graph.nodes = self.build_nodes(places)
        graph.calls, graph.regions = list(self.calls.values()), list(self.regions.values())
        self.build_names(places)
        for occurrences in graph.markers.values():
            occurrences.sort(key=lambda snapshot: snapshot.occurrence)
        replicas = None
        for traits in self.traits:
            if "ddp" in traits.attributes:  # Every parameter lists all the ranks; one list serves.
                own = traits.attributes["ddp"]
                replicas = traits.attributes["ddp"] = replicas if own == replicas else own
            state = getattr(graph, traits.table)[self.qualified(traits.model, traits.name)]
            state.trainable, state.optimizers, state.attributes = traits.trainable, traits.optimizers, traits.attributes
            state.aliases = traits.aliases and tuple(self.qualified(*alias) for alias in traits.aliases)
            state.gathered = traits.gathered and tuple(self.values[id] for id in traits.gathered)
        return graph

    def place(self, context: records.Context) -> tuple[Any, ...]:
        """A node's fields from `phase` to `role`."""
        if not 0 <= context.microbatch <= _MAX_NODES:  # checks keep a bit for each
            raise ValueError(f"micro-batch {context.microbatch} is outside the limit")
        return (
            context.phase,
            context.microbatch,
            self.qualified(context.model, context.module),
            None if context.source is None else self.sources[context.source],
            None if context.call is None else self.calls[context.call],
            context.recompute,
            context.autograd,
            context.grad_enabled,
            context.scope,
            dict(json.loads(context.annotations)) if context.annotations else {},
            context.stream,
            None if context.region is None else self.regions[context.region],
            self.no_symbols,
            context.role,
        )

    def build_nodes(self, places: dict[int, tuple[Any, ...]]) -> list[Node]:
        nodes, values, templates, waiting = [], self.values, self.templates, self.nodes
        for id in sorted(waiting):
            record = waiting.pop(id)  # so that a large step is never in memory twice
            op, opaque, constants, size, args, kwargs, result, reads, writes = templates[record.signature]
            ids = record.values
            pool = constants + (itemgetter(*ids)(values) if len(ids) > 1 else tuple(map(values.__getitem__, ids)))
            if len(pool) < size:
                raise ValueError("a node has fewer values than its signature")
            keywords = kwargs(pool) if kwargs else {}
            own = id, op, args(pool), keywords, result(pool), reads(pool), writes(pool), opaque, record.forward
            fields: tuple[Any, ...] = own + places[record.context]
            node = Node(*fields)
            if record.detail:
                self.add_detail(node, record.detail)
            nodes.append(node)
        return nodes

    def add_detail(self, node: Node, detail: records.Detail) -> None:
        node.collective, node.wait, node.finished = detail.collective, detail.wait, detail.finished
        if detail.collective:
            node.collective = structs.replace(detail.collective, ranks=_one_copy(detail.collective.ranks))
        node.stats, node.sent = tuple(map(self.stats.get, detail.stats)), tuple(map(self.stats.get, detail.sent))
        node.saved, node.rng, node.symbolic = detail.saved, detail.rng, detail.symbolic

    def build_names(self, places: dict[int, tuple[Any, ...]]) -> None:
        tables = {table: getattr(self.graph, table) for table in get_args(records.Table)}
        shared = {context: places[context][:_SNAPSHOT_PLACE] for context in {each.context for each in self.named}}
        for record in self.named:
            table, name = tables[record.table], self.qualified(record.model, record.name)
            value, stats, place = self.values[record.value], self.stats.get(record.stats), shared[record.context]
            fields: tuple[Any, ...] = (name, value, record.at, stats, record.saved, record.occurrence, *place)
            if record.after:
                table[name].after = Snapshot(*fields)
            elif record.table in records.STATE_TABLES:
                table[name] = State(*fields)
            elif record.table == "markers":
                table.setdefault(name, []).append(Snapshot(*fields))
            else:
                table[name] = Snapshot(*fields)
