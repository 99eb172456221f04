"""Whether both sides began a step from the same weights, inputs and random draws."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from gradcapture.checks.diff.flow import liveness
from gradcapture.checks.diff.values.draws import unequal_draws
from gradcapture.checks.diff.values.layouts import Fit, arrangements, best_fit, poolings
from gradcapture.checks.diff.values.pairing import Found, Pairing, after, before, fit_in_any_order, of_batch
from gradcapture.checks.diff.values.tensors import Tensor, distance
from gradcapture.checks.diff.values.tolerance import MAX_RTOL, storage_rtol
from gradcapture.ir import Graph, Node, Snapshot

_AMPLIFICATION = 30
"""How much further apart gradients may lie than the weights that they were computed from."""


@dataclass
class Start:
    weights: list[str] = field(default_factory=list)
    """The parameters that differ by more than earlier steps' rounding explains."""
    buffers: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    doubtful: list[str] = field(default_factory=list)
    """Data that seems to differ, and may only be laid out in a way that we do not know."""
    draws: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """Inputs of which a part is on a rank that was not captured."""
    drift: float = 0.0
    """The relative distance between the two sets of weights."""
    unordered: set[str] = field(default_factory=set)
    """The parameters whose shards interleave, so that only order-free statistics can be compared."""
    batch_in_order: bool = True
    batch_parts: int = 1
    """Into how many different parts the run cut the reference's batch."""

    @property
    def differs(self) -> bool:
        return bool(self.weights or self.inputs)

    @property
    def may_differ(self) -> bool:
        return bool(self.differs or self.buffers or self.doubtful or self.draws)

    def rtol(self, pairing: Pairing) -> float:
        return min(MAX_RTOL, pairing.tolerance.rtol + (0.0 if self.weights else _AMPLIFICATION * self.drift))


def compare_start(pairing: Pairing, noisy: set[str]) -> Start:
    """`noisy` are the parameters whose gradients are rounding noise, which Adam follows like any other."""
    start = Start()
    _weights(pairing, noisy, start)
    _buffers(pairing, start)
    _inputs(pairing, start)
    _externals(pairing, start)
    start.draws = list(unequal_draws(pairing))
    return start


def slack(pairing: Pairing, name: str) -> float:
    """How far apart one update may leave two correct copies of a parameter."""
    old, new = pairing.whole(before, name), pairing.whole(after, name)
    if old is None or new is None or not math.isfinite(moved := distance(old, new)):
        return 0.0
    plain = all(each.startswith("SGD") for each in pairing.states[name].optimizers)
    # A whole stretch of a bias can have a gradient of pure noise, as the keys' third of a fused attention bias does.
    return moved * (pairing.tolerance.of_update if plain or len(old.shape) > 1 else 2.0)


def _weights(pairing: Pairing, noisy: set[str], start: Start) -> None:
    graphs = pairing.reference[0], pairing.run[0]
    updates = max(max(graph.step, graph.global_step or 0) for graph in graphs)
    apart, sizes = [], []
    for name in pairing.holders:
        whole, pieces = pairing.whole(before, name), pairing.pieces(before, name)
        if whole is None or not pieces or (updates and name in noisy):
            continue
        rtol, atol = storage_rtol(whole.dtype, pieces[0].dtype), updates * slack(pairing, name) if updates else 0.0
        fit = fit_in_any_order(whole, pieces, rtol * (1 + updates), atol)
        if not (fit and fit.agrees) and not pairing.alike:  # a row-parallel layer's bias, divided among the ranks
            summed = best_fit(whole, arrangements(whole.shape, pieces, sums=True), rtol, atol)
            fit = summed if summed and summed.agrees else fit
        if fit and fit.agrees:
            start.unordered.update([name] * (not fit.ordered))
            if pieces[0].dtype == whole.dtype and math.isfinite(fit.error):
                apart.append(fit.error * whole.stats.norm)
                sizes.append(whole.stats.norm)
        elif fit or pairing.group.whole:
            start.weights.append(name)
    start.drift = math.hypot(*apart) / math.hypot(*sizes) if any(sizes) else 0.0


def _buffers(pairing: Pairing, start: Start) -> None:
    """Only those that the step reads and leaves alone: running statistics follow each rank's own data."""
    reference = pairing.reference[0]
    for name, state in reference.buffers.items():
        kept = state.stats and state.after and state.after.stats and state.after.stats.hash == state.stats.hash
        pieces = pairing.tensors((graph, graph.buffers[name]) for graph in pairing.run if name in graph.buffers)
        if (kept or pairing.alike) and pieces and (whole := of_batch(pairing.tensors([(reference, state)]))):
            fit = fit_in_any_order(whole, pieces, start.rtol(pairing))
            start.buffers += [name] * bool(fit and not fit.agrees)


def given_inputs(graph: Graph) -> Iterator[Snapshot]:
    """The model's arguments that come from the data, not from another pipeline stage or another model."""
    for name, snapshot in graph.inputs.items():
        writers = graph.dataflow.writers[snapshot]
        if writers and (name in graph.input_gradients or any(node.module for node in writers)):
            continue
        if not any(_receives(graph, node) for node in writers) and not liveness(graph).idle(snapshot):
            yield snapshot


def _receives(graph: Graph, node: Node) -> bool:
    sources = [node, *graph.producers(node)] if node.wait else [node]
    return any(each.collective and each.collective.kind == "recv" for each in sources)


def _by_argument(graphs: Sequence[Graph]) -> dict[str, list[Found]]:
    found = defaultdict(list)
    for graph in graphs:
        for snapshot in given_inputs(graph):
            found[snapshot.name.partition("@")[0]].append((graph, snapshot))
    return found


def _same_data(pairing: Pairing, whole: Tensor, pieces: list[Tensor]) -> Fit | None:
    if not pieces:
        return None
    rtol = storage_rtol(whole.dtype, pieces[0].dtype)
    if pairing.alike:
        return best_fit(whole, arrangements(whole.shape, pieces), rtol)
    fit = fit_in_any_order(whole, pieces, rtol)
    if not (fit and fit.agrees) and all(piece.shape != whole.shape for piece in pieces):
        padded = best_fit(whole, poolings(None, pieces), rtol)  # each part may be padded with zeros to its own length
        return padded if padded and padded.agrees else fit
    return fit


def _inputs(pairing: Pairing, start: Start) -> None:
    references, runs = _by_argument(pairing.reference), _by_argument(pairing.run)
    for name, found in references.items():
        if pairing.alike:
            mine, theirs = pairing.tensors(found), pairing.tensors(runs.get(name, ()))
            fits = [_same_data(pairing, a, [b]) for a, b in zip(mine, theirs, strict=False)]
            start.inputs += [name] * (not all(fit and fit.agrees for fit in fits))
            continue
        if (whole := of_batch(pairing.tensors(found))) is None:
            continue
        order = sorted(runs, key=lambda other: other != name)
        tried = {other: _same_data(pairing, whole, pairing.tensors(runs[other])) for other in order}
        if fit := next((fit for fit in tried.values() if fit and fit.agrees), None):
            start.batch_in_order &= fit.ordered
            start.batch_parts = max(start.batch_parts, fit.layout.parts)
        elif not pairing.group.whole and not tried.get(name):
            start.unchecked.append(name)
        elif pairing.tensors(runs.get(name, ())) or any(tried.values()):
            start.inputs.append(name)


def _outside(graph: Graph) -> Iterator[Snapshot]:
    """Labels, masks and the like. A literal such as `torch.tensor(0.5)` belongs to the program."""
    literals = {value for node in graph.nodes if "lift_fresh" in node.op for value in node.inputs}
    read = {value.storage for node in liveness(graph).nodes for value in node.reads}
    read -= {snapshot.value.storage for snapshot in graph.inputs.values()}
    for snapshot in graph.externals.values():
        small = snapshot.value in literals and snapshot.value.numel == 1
        if snapshot.stats and snapshot.value.storage in read and not small:
            yield snapshot


def _externals(pairing: Pairing, start: Start) -> None:
    """They have no names to go by. One counts as different if the run has one like it, and none equal to it."""
    groups: list[dict[Hashable, list[Found]]] = [defaultdict(list), defaultdict(list)]
    for side, graphs in zip(groups, (pairing.reference, pairing.run), strict=True):
        for graph in graphs:
            uses: Counter[Hashable] = Counter()
            for snapshot in _outside(graph):
                kind = snapshot.module, snapshot.source, snapshot.dtype, len(snapshot.shape)
                uses[kind, snapshot.microbatch] += 1
                side[kind, uses[kind, snapshot.microbatch]].append((graph, snapshot))
    hashes = [
        {(s.shape, s.stats.hash) for g in graphs for s in (*g.externals.values(), *g.inputs.values()) if s.stats}
        for graphs in (pairing.reference, pairing.run)
    ]

    def novel(found: list[Found], known: set[tuple[tuple[int, ...], int]]) -> bool:
        return any(snapshot.stats and (snapshot.shape, snapshot.stats.hash) not in known for _, snapshot in found)

    candidates = defaultdict(list)
    together: dict[tuple[tuple[str, int], str], list[Found]] = defaultdict(list)
    for found in groups[1].values():
        if novel(found, hashes[0]):
            graph, first = found[0]
            place = pairing.module(graph, first.module), len(first.shape)
            candidates[place].append(pairing.tensors(found))
            together[place, first.dtype] += found
    for (place, _), found in together.items():  # the parts of one batch may be first read on different lines
        candidates[place].append(pairing.tensors(sorted(found, key=lambda each: (each[0].rank, each[1].at))))
    for found in groups[0].values():
        first, whole = found[0][1], of_batch(pairing.tensors(found))
        if whole is None or not novel(found, hashes[1]) or (whole.numel == 1 and not pairing.alike):
            continue
        alike = candidates[first.module, len(first.shape)]
        alike = [[joined] for pieces in alike if (joined := of_batch(pieces))] if pairing.alike else alike
        fits = [fit for pieces in alike if (fit := _same_data(pairing, whole, pieces))]
        if fits and not any(fit.agrees for fit in fits):
            where = f" at {first.source}" if first.source else ""
            start.doubtful.append(f"the {first.dtype}{list(whole.shape)} tensor that forward first reads{where}")
