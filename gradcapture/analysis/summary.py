"""What is kept of a graph for comparing ranks: a `Structure` for each kind of graph, and a `Summary` for each rank."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from msgspec import Struct

from gradcapture.analysis.calls import Call, compact, find_calls, shared
from gradcapture.analysis.flow import UNSCALE, Flow, owner
from gradcapture.analysis.hints import ParallelHints, feeding_call, find_hints
from gradcapture.checks.rule import Draft
from gradcapture.ir import Collective, Graph, Sharding, Snapshot
from gradcapture.ir.location import Location, location_of
from gradcapture.ir.ops import stem

_ROUNDING = {"float64": 1e-10, "float32": 1e-5, "complex64": 1e-5}
"""Kernels that add in no fixed order leave replicas this far apart, relative to their norm."""
_HALF_ROUNDING = 4e-3


class Digest(Struct, frozen=True, gc=False):
    """The part of a fingerprint that tells tensors apart."""

    hash: int
    norm: float
    sketch: complex
    constant: bool

    def near(self, other: Digest, dtype: str) -> bool:
        apart = max(abs(self.sketch - other.sketch), abs(self.norm - other.norm))
        return self.hash == other.hash or apart < _ROUNDING.get(dtype, _HALF_ROUNDING) * self.norm


class RankParameter(Struct, frozen=True, gc=False):
    """One rank's copy or shard of a parameter."""

    before: Digest | None
    gradient: Digest | None
    after: Digest | None
    part: object
    """Tells apart the shards that torch knows of."""
    ddp: tuple[int, ...]
    copies: tuple[tuple[int, ...], ...]
    """The ranks along each mesh axis on which it is a Replicate DTensor."""
    shards: tuple[tuple[int, ...], ...]
    """The same for the other axes."""


_NO_PARAMETER = RankParameter(None, None, None, None, (), (), ())
_Axes = tuple[tuple[tuple[int, ...], ...], tuple[tuple[int, ...], ...]]


class ParameterInfo(Struct, frozen=True):
    """What all ranks with the same graph have in common about a parameter."""

    shape: tuple[int, ...]
    dtype: str
    trainable: bool
    optimized: bool
    written: bool
    has_gradient: bool
    pending: bool
    """Its gradient is a Partial DTensor, which is meant to differ by rank."""
    flags: dict[str, int]
    """Megatron's."""
    hints: ParallelHints


@dataclass(eq=False)
class Structure:
    traits: dict[str, ParameterInfo]
    calls: list[Call]
    feeding: int | None
    ended: bool
    """The step ran to its end."""
    updated: bool
    skipped: bool
    """A GradScaler left out the update."""
    last: Location
    """The op that raised or hung, or else the last one."""
    drafts: dict[str, list[Draft]] = field(default_factory=dict)

    @cached_property
    def names(self) -> list[str]:
        return list(self.traits)

    def siblings(self, name: str) -> list[str]:
        """The parameters of the module that holds this one."""
        return self._by_owner[owner(name)]

    @cached_property
    def _by_owner(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.traits:
            found.setdefault(owner(name), []).append(name)
        return found


@dataclass(eq=False)
class Summary:
    structure: Structure
    holdings: dict[str, RankParameter]
    collectives: list[Collective]
    """One for each of `structure.calls`."""
    fed_by: int | None
    """The pipeline stage before this one; -1 if it receives from anyone."""


def structure_key(graph: Graph, ops: bytes) -> int:
    """Graphs with the same key get the same answers from `find_structure` and from each rule's `structure`."""
    edges = hash(tuple(value.storage.id for node in graph.nodes for value in (*node.reads, *node.writes)))
    states = [(name, s.shape, s.trainable, s.optimizers, *s.attributes) for name, s in graph.parameters.items()]
    gaps = [(gap.kind, gap.node) for gap in graph.gaps]
    return hash((ops, edges, *states, *gaps, *graph.gradients))


def find_structure(flow: Flow) -> Structure:
    graph = flow.graph
    hints = find_hints(flow) if graph.world_size > 1 else {}
    traits = {}
    for name, state in graph.parameters.items():
        gradient = graph.gradients.get(name)
        placements = gradient.sharding.placements if gradient and gradient.sharding else ()
        traits[name] = ParameterInfo(
            shape=state.shape,
            dtype=gradient.dtype if gradient else state.dtype,
            trainable=state.trainable,
            optimized=bool(state.optimizers),
            written=name in flow.updates,
            has_gradient=gradient is not None,
            pending=any(placement.startswith("Partial") for placement in placements),
            flags={flag: value for flag, value in state.attributes.items() if isinstance(value, int)},
            hints=hints.get(name) or ParallelHints(),
        )
    stuck = [node for node in graph.nodes if not node.finished]
    return Structure(
        traits=traits,
        calls=find_calls(flow),
        feeding=feeding_call(flow),
        ended=graph.ended,
        updated=bool(flow.updates) or any(trait.optimized for trait in traits.values()),
        skipped=not flow.updates and any(stem(node.op) == UNSCALE for node in graph.nodes),
        last=location_of((stuck or graph.nodes)[-1] if graph.nodes else None),
    )


def summarise(graph: Graph, structure: Structure, previous: Summary | None) -> Summary:
    """What equals an earlier rank's is shared with it, so that a thousand replicas take the room of one."""
    holdings, real, gradients = {}, graph.origin == "recorded", graph.gradients
    twins = previous.holdings if previous else {}
    groups: dict[object, tuple[int, ...]] = {}
    meshes: dict[object, _Axes] = {}
    for name, state in graph.parameters.items():
        ddp, sharding, twin = state.attributes.get("ddp", ()), state.sharding, twins.get(name, _NO_PARAMETER)
        key = len(ddp), *ddp[:2], *ddp[-2:]  # enough to tell apart one rank's groups, and quick for large ones
        if key not in groups:
            groups[key] = shared(tuple(ddp))
        mesh = sharding and (id(sharding.groups), sharding.placements)  # by identity, for the same reason
        if mesh not in meshes:
            meshes[mesh] = _axes(sharding)
        holding = RankParameter(
            _digest(state, twin.before) if real else None,
            _digest(gradients.get(name), twin.gradient) if real else None,
            _digest(state.after, twin.after) if real else None,
            sharding and (sharding.offset, sharding.flat),
            groups[key],
            *meshes[mesh],
        )
        holdings[name] = twin if twin == holding else holding
    collectives = [compact(graph.nodes[call.index].collective) for call in structure.calls]
    feed = None if structure.feeding is None else graph.nodes[structure.feeding].collective
    return Summary(structure, holdings, collectives, None if feed is None else -1 if feed.peer is None else feed.peer)


def _digest(snapshot: Snapshot | None, twin: Digest | None) -> Digest | None:
    stats = snapshot.stats if snapshot else None
    if stats is None:
        return None
    found = Digest(stats.hash, stats.norm, stats.sketches[0], stats.min >= stats.max)
    return twin if found == twin else found


def _axes(sharding: Sharding | None) -> _Axes:
    """`RankParameter.copies` and `RankParameter.shards`."""
    axes: dict[bool, list[tuple[int, ...]]] = {True: [], False: []}
    for placement, ranks in zip(sharding.placements, sharding.groups, strict=False) if sharding else ():
        axes[placement == "Replicate"].append(shared(ranks))
    return tuple(axes[True]), tuple(axes[False])
