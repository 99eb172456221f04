"""Builds a Graph from a graph file."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gradcapture.errors import FormatError
from gradcapture.ir import Constant, Fingerprint, FunctionCall, Gap, Graph, Node, Region, Snapshot, Source, State
from gradcapture.ir.ranges import hull
from gradcapture.ir.value import Storage, Value
from gradcapture.passes.excerpts import Excerpts
from gradcapture.store import records
from gradcapture.store.records import NEXT
from gradcapture.store.stream import CutShort, read_records
from gradcapture.store.tensors import SavedTensors

_MAX_NODES = 6_000_000
_MAX_NESTING = 16
_NO_DETAIL = records.Detail()


def read_graph(path: Path, rank: int = 0, step: int = 0) -> Graph:
    """Read as much as the file holds. `rank` and `step` serve if it was cut short before it could name its own."""
    reader = _Reader(Graph(rank=rank, step=step, saved=Excerpts(SavedTensors(path.parent / "tensors"))))
    last, cut = None, None
    try:
        try:
            for last in read_records(path):
                reader.take(last)
        except CutShort as error:
            cut = f"{path}: {error}"
        graph = reader.finish()
    except (LookupError, TypeError, ValueError, RecursionError, struct.error) as error:
        raise FormatError(f"{path} is damaged: its records do not fit together ({error!r})") from None
    if isinstance(last, records.End) and cut is None:
        graph.replayable = last.replayable
        graph.gaps += _changed_unseen(graph)
    else:
        graph.gaps.append(_unfinished(graph, cut))
    return graph


def _changed_unseen(graph: Graph) -> list[Gap]:
    """Fingerprints show a weight that changed although no op wrote to it, as under an optimizer in C++."""
    written = {value.storage for node in graph.nodes for value in node.writes}
    names = [
        name
        for name, state in graph.parameters.items()
        if state.stats and state.after and state.after.stats and state.stats.hash != state.after.stats.hash
        if state.after.value.storage not in written
    ]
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


class _Reader:
    """Nodes and names are built last, because later records can complete them: statistics, prefixes, results."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sources: list[Source] = []
        self.contexts: list[records.Context] = []
        self.signatures: list[records.Signature] = []
        self.types: list[records.TypeRecord] = []
        self.storages: dict[int, Storage] = {}
        self.values: dict[int, Value] = {}
        self.nodes: dict[int, records.NodeRecord] = {}
        self.stats: dict[int | None, Fingerprint] = {}
        self.named: list[records.NamedRecord] = []
        self.traits: list[records.TraitsRecord] = []
        self.prefixes: dict[int | None, str] = {None: ""}
        self.calls: dict[int, FunctionCall] = {}
        self.regions: dict[int, Region] = {}
        self.next = {"storage": 0, "value": 0, "node": 0}
        self.last_storage = NEXT

    def id(self, kind: str, written: int) -> int:
        id = self.next[kind] if written == NEXT else written
        self.next[kind] = max(self.next[kind], id + 1)
        return id

    def take(self, record: records.AnyRecord) -> None:
        match record:
            case records.NodeRecord():
                self.nodes[self.id("node", record.id)] = record
                if len(self.nodes) > _MAX_NODES:
                    raise ValueError(f"it is over the limit of {_MAX_NODES:,} ops")
            case records.ValueRecord():
                self.value(record)
            case records.StorageRecord():
                id = self.last_storage = self.id("storage", record.id)
                self.storages[id] = Storage(id, record.nbytes, record.device, record.external)
            case records.FreedRecord():
                for id in record.storages:
                    self.storages[id].freed = self.next["node"] if record.at == NEXT else record.at
            case records.StatsRecord():
                self.stats[record.slot] = records.unpack_stats(record.data)
            case records.Context():
                self.contexts.append(record)
            case records.Signature():
                _check_template([record.args, list(record.kwargs.values()), record.result])
                self.signatures.append(record)
            case records.TypeRecord():
                self.types.append(record)
            case records.SourceRecord():
                caller = None if record.caller is None else self.sources[record.caller]
                self.sources.append(Source(record.file, record.line, record.function, record.text, caller))
            case records.NamedRecord():
                self.named.append(record)
            case records.TraitsRecord():
                self.traits.append(record)
            case records.ModelRecord():
                self.prefixes[record.model] = record.prefix
            case records.CallRecord():
                self.call(record)
            case records.RegionRecord():
                self.regions[record.id] = Region(record.id, record.kind, record.name)
            case records.ShardingRecord():
                self.values[record.value].sharding = record.sharding
            case records.ContentsRecord():
                self.storages[record.storage].saved += ((record.offset, record.key),)
            case records.SizeRecord():
                self.storages[record.storage].sizes += ((record.at, record.nbytes),)
            case records.GapRecord():
                self.graph.gaps.append(record.gap)
            case records.Header():
                for field in record.__struct_fields__:
                    setattr(self.graph, field, getattr(record, field))

    def value(self, record: records.ValueRecord) -> None:
        id, t = self.id("value", record.id), self.types[record.type]
        if len(t.shape) != len(t.strides) or min((*t.shape, *t.strides, record.offset, t.itemsize - 1)) < 0:
            raise ValueError(f"value {id} has shape {t.shape} and strides {t.strides}")
        storage = self.storages[self.last_storage if record.storage == NEXT else record.storage]
        parts = tuple(self.values[part] for part in record.parts)
        if not parts and 0 not in t.shape:  # FSDP empties its storages between uses, and `resize_` grows one
            storage.nbytes = max(storage.nbytes, hull(t.shape, t.strides, record.offset, t.itemsize)[1])
        place = t.shape, t.strides, record.offset, storage
        self.values[id] = Value(id, t.dtype, t.itemsize, *place, t.requires_grad, t.layout, parts, t.conj, t.neg)
        self.values[id].symbolic = t.symbolic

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
        places = [self.place(context) for context in self.contexts]
        details = [{**place, **self.node_place(c)} for place, c in zip(places, self.contexts, strict=True)]
        graph.nodes = [self.node(id, record, details[record.context]) for id, record in sorted(self.nodes.items())]
        graph.calls, graph.regions = list(self.calls.values()), list(self.regions.values())
        for named in self.named:
            self.name(named, places[named.context])
        for occurrences in graph.markers.values():
            occurrences.sort(key=lambda snapshot: snapshot.occurrence)
        for traits in self.traits:
            state = getattr(graph, traits.table)[self.qualified(traits.model, traits.name)]
            state.trainable, state.optimizers, state.attributes = traits.trainable, traits.optimizers, traits.attributes
            state.aliases = tuple(self.qualified(*alias) for alias in traits.aliases)
            state.gathered = tuple(self.values[id] for id in traits.gathered)
        return graph

    def place(self, context: records.Context) -> dict[str, Any]:
        """The fields that nodes and named tensors share."""
        return {
            "phase": context.phase,
            "microbatch": context.microbatch,
            "module": self.qualified(context.model, context.module),
            "source": None if context.source is None else self.sources[context.source],
            "call": None if context.call is None else self.calls[context.call],
            "recompute": context.recompute,
        }

    def node_place(self, context: records.Context) -> dict[str, Any]:
        return {
            "autograd": context.autograd,
            "grad_enabled": context.grad_enabled,
            "scope": context.scope,
            "annotations": dict(json.loads(context.annotations or "{}")),
            "stream": context.stream,
            "region": None if context.region is None else self.regions[context.region],
        }

    def node(self, id: int, record: records.NodeRecord, place: dict[str, Any]) -> Node:
        signature, detail = self.signatures[record.signature], record.detail or _NO_DETAIL
        values = [self.values[value] for value in record.values]
        supply = iter(values)
        return Node(
            id=id,
            op=signature.op,
            args=tuple(_fill(signature.args, supply)),
            kwargs={key: _fill(item, supply) for key, item in signature.kwargs.items()},
            result=_fill(signature.result, supply),
            reads=tuple(values[position] for position in signature.reads),
            writes=tuple(values[position] for position in signature.writes),
            opaque=signature.opaque,
            forward=record.forward,
            collective=detail.collective,
            wait=detail.wait,
            finished=detail.finished,
            stats=tuple(map(self.stats.get, detail.stats)),
            sent=tuple(map(self.stats.get, detail.sent)),
            saved=detail.saved,
            rng=detail.rng,
            symbolic=detail.symbolic,
            **place,
        )

    def name(self, record: records.NamedRecord, place: dict[str, Any]) -> None:
        table, name = getattr(self.graph, record.table), self.qualified(record.model, record.name)
        kind = State if record.table in records.STATE_TABLES and not record.after else Snapshot
        snapshot = kind(
            name=name,
            value=self.values[record.value],
            at=record.at,
            stats=self.stats.get(record.stats),
            saved=record.saved,
            occurrence=record.occurrence,
            **place,
        )
        if record.after:
            table[name].after = snapshot
        elif record.table == "markers":
            table.setdefault(name, []).append(snapshot)
        else:
            table[name] = snapshot


def _check_template(template: Any, depth: int = 0) -> None:
    if type(template) is list:
        if depth > _MAX_NESTING:
            raise ValueError(f"an op's arguments nest more than {_MAX_NESTING} deep")
        for item in template:
            _check_template(item, depth + 1)
    elif template is not None and type(template) not in (bool, int, float, str, dict):
        raise ValueError(f"an op has an argument of type {type(template).__name__}")


def _fill(template: Any, values: Iterator[Value]) -> Any:
    if type(template) is list:
        return [_fill(item, values) for item in template]
    if type(template) is not dict:
        return template
    if "kind" in template:
        return Constant(str(template["kind"]), str(template["name"]))
    if template:
        return complex(template["real"], template["imag"])
    value = next(values, None)
    if value is None:
        raise ValueError("a node has fewer values than its signature")
    return value
