"""Compares markers, their gradients, the gradients of the model's inputs, and losses."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradcapture.checks.diff.flow import liveness, losses_of
from gradcapture.checks.diff.values.layouts import COPY, Fit, arrangements, best_fit, poolings
from gradcapture.checks.diff.values.pairing import Found, Pairing, of_batch
from gradcapture.checks.diff.values.start import Start, given_inputs
from gradcapture.checks.diff.values.tensors import Tensor
from gradcapture.ir import Graph, Snapshot

Key = tuple[str, str, str, int]
"""What it is ("marker", "input" or "loss"), its name, its module, and which use of the name it is there."""


@dataclass(eq=False)
class Marker:
    """One tensor of the reference, and the run's pieces of it."""

    kind: str
    name: str
    reference: Found
    pieces: list[Found]
    fit: Fit | None
    """None if no way of putting the pieces together gives the reference's shape."""
    reordered: bool = False
    """The pieces hold the right elements in another order."""
    certain: bool = True
    """If it does not agree, that cannot be because we put it together wrongly."""
    trivial: bool = False

    @property
    def backward(self) -> bool:
        snapshot = self.reference[1]
        return (snapshot.phase == "backward" and not snapshot.recompute) or self.name.endswith(".grad")

    @property
    def label(self) -> str:
        if self.kind == "input":
            return f"the gradient of input {self.name.removesuffix('.grad')}"
        return "the loss" if self.kind == "loss" else f"marker {self.name}"


def is_share(ratio: float | None, parts: int, rtol: float) -> bool:
    """A mean over a part of the batch gives its activations gradients that are larger by the number of parts."""
    factors = (factor for factor in range(1, parts + 1) if parts % factor == 0)
    return ratio is not None and any(math.isclose(max(ratio, 1 / ratio), f, rel_tol=2 * rtol) for f in factors)


def _entries(graph: Graph) -> Iterator[tuple[str, str, Snapshot]]:
    for name, snapshots in graph.markers.items():
        is_gradient = name.endswith(".grad") and name.removesuffix(".grad") in graph.markers
        forward = {each.occurrence: each for each in graph.markers[name.removesuffix(".grad")]} if is_gradient else {}
        for snapshot in sorted(snapshots, key=lambda each: each.occurrence):
            if (is_gradient or not snapshot.recompute) and not _idle(graph, forward.get(snapshot.occurrence, snapshot)):
                yield "marker", name, snapshot
    for snapshot in given_inputs(graph):
        if snapshot.name in graph.input_gradients:
            name = snapshot.name.partition("@")[0]
            yield "input", name, snapshot
            yield "input", f"{name}.grad", graph.input_gradients[snapshot.name]
    yield from (("loss", "loss", snapshot) for snapshot in losses_of(graph))


def _idle(graph: Graph, snapshot: Snapshot) -> bool:
    return bool(graph.gradients) and liveness(graph).idle(snapshot)


def _table(pairing: Pairing, graphs: Sequence[Graph]) -> dict[Key, list[Found]]:
    table = defaultdict(list)
    for graph in graphs:
        uses: Counter[object] = Counter()
        for kind, name, snapshot in _entries(graph):
            module = pairing.module(graph, snapshot.module) if kind == "marker" else ""
            turn = None if pairing.alike else snapshot.microbatch
            uses[kind, name, module, turn] += 1
            use = 1 if kind == "loss" and not pairing.alike else uses[kind, name, module, turn]
            table[kind, name, module, use].append((graph, snapshot))
    return table


def _counterparts(references: dict[Key, list[Found]], runs: dict[Key, list[Found]]) -> dict[Key, Key]:
    """By module; where the modules have other names, by order, provided that the name is used equally often."""
    pairs = {key: key for key in references if key in runs}
    left: dict[tuple[str, str], tuple[list[Key], list[Key]]] = defaultdict(lambda: ([], []))
    for side, table in enumerate((references, runs)):
        for key in table:
            if key not in pairs:
                left[key[:2]][side].append(key)
    for mine, theirs in left.values():
        if len(mine) == len(theirs):
            pairs.update(zip(mine, theirs, strict=True))
    return pairs


def compare_markers(pairing: Pairing, start: Start) -> tuple[list[Marker], list[str]]:
    """In the reference's order, and the names of its markers that the run lacks."""
    references, runs = _table(pairing, pairing.reference), _table(pairing, pairing.run)
    pairs = _counterparts(references, runs)
    done: dict[Key, Marker] = {}
    for key in sorted(pairs, key=lambda key: key[1].endswith(".grad")):
        kind, name, module, use = key
        mine = pairing.tensors(references[key])
        if whole := of_batch(mine):
            marker = Marker(kind, name, references[key][0], runs[pairs[key]], None, trivial=whole.constant)
            forward = done.get((kind, name.removesuffix(".grad"), module, use))
            _judge(pairing, start, marker, whole, forward)
            marker.certain &= pairing.alike or whole.shape == mine[0].shape or bool(forward and forward.certain)
            done[key] = marker
    markers = [marker for marker in done.values() if marker.kind != "input" or marker.backward]
    lacking = [key[1] for key in references if key not in pairs and key[0] == "marker"]
    return sorted(markers, key=lambda marker: marker.reference[1].at), list(dict.fromkeys(lacking))


def _judge(pairing: Pairing, start: Start, marker: Marker, whole: Tensor, forward: Marker | None) -> None:
    rtol = start.rtol(pairing)
    pieces = pairing.tensors(marker.pieces) or pairing.tensors(marker.pieces, placements=False)
    ways = arrangements(whole.shape, pieces, sums=True)
    known = forward.fit if forward and forward.fit and forward.fit.agrees and not forward.trivial else None
    if known and known.ordered:  # a gradient is cut as its tensor is
        ways = (way for way in ways if way[0].cuts == known.layout.cuts)
    fit = marker.fit = best_fit(whole, ways, rtol)
    if pairing.alike or (fit and (fit.agrees or fit.ratio)):
        return
    unordered = best_fit(whole, poolings(whole.numel, pieces), rtol)
    if unordered and (unordered.agrees or (marker.backward and unordered.ratio)):
        gathered = all(piece.shape == whole.shape for piece in pieces)
        order_known = known.ordered if known else gathered and start.batch_in_order and forward is None
        if fit and order_known:
            marker.reordered = True
        else:
            marker.fit = unordered
        return
    if fit is None:
        marker.fit = unordered
    copies = len({piece.stats.hash for piece in pieces}) == 1 and start.batch_parts == 1
    marker.certain = bool(known or copies or (fit and set(fit.layout.roles) != {COPY} and whole.numel > 1))
    marker.certain &= forward is None or bool(forward.fit and forward.fit.agrees)
