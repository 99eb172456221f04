"""Compares each parameter's gradient, and what the update made of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from gradcapture.checks.diff.flow import own_gradient, unfinished
from gradcapture.checks.diff.values.layouts import SUM, Fit, arrangements, best_fit, poolings
from gradcapture.checks.diff.values.pairing import Pairing, after, before, gradient
from gradcapture.checks.diff.values.start import Start, slack
from gradcapture.checks.diff.values.tensors import Tensor, distance
from gradcapture.checks.diff.values.tolerance import storage_rtol


@dataclass
class Gradients:
    """Names are in the order in which the reference's backward finished them, so nearest the loss first."""

    agreeing: list[str] = field(default_factory=list)
    differing: dict[str, Fit] = field(default_factory=dict)
    unreduced: dict[str, Fit] = field(default_factory=dict)
    """Replicated parameters of which each rank has only its own term of the gradient."""
    missing: list[str] = field(default_factory=list)
    """Only the reference has a gradient for them."""
    extra: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    before_sync: bool = False
    """The ranks' gradients were added up here, because the capture shows no sync and no harm from its absence."""
    bit_for_bit: bool = True


class Noise:
    """The reference's gradients, and how much of each may be rounding."""

    def __init__(self, pairing: Pairing) -> None:
        places = {
            name: (own_gradient(graph, name).at, position)
            for graph in pairing.reference
            for position, name in enumerate(graph.gradients)
            if name in pairing.states
        }
        self.order = sorted(places, key=places.__getitem__)
        self.wholes = {name: whole for name in self.order if (whole := pairing.whole(gradient, name))}
        self.floor = pairing.tolerance.noise(self.wholes, {name: s.module for name, s in pairing.states.items()})
        self.names = {name for name, floor in self.floor.items() if self.wholes[name].stats.norm <= floor}
        """The parameters whose gradient is nothing else."""


def _fit(whole: Tensor, pieces: list[Tensor], unordered: bool, rtol: float, atol: float) -> Fit | None:
    ways = poolings(whole.numel, pieces) if unordered else arrangements(whole.shape, pieces)
    return best_fit(whole, ways, rtol, atol)


def compare_gradients(pairing: Pairing, start: Start, noise: Noise) -> Gradients:
    found, rtol = Gradients(), start.rtol(pairing)
    for name in noise.order:
        whole, held, floor = noise.wholes.get(name), pairing.held(gradient, name), noise.floor.get(name, 0.0)
        if name not in pairing.holders or (whole is not None and not whole.numel):
            continue
        if not held:
            if name not in noise.names and pairing.group.whole and not any(map(unfinished, pairing.run)):
                found.missing.append(name)
            continue
        pieces = pairing.tensors(held)
        fit = _fit(whole, pieces, name in start.unordered, rtol, floor) if whole else None
        if whole is None or fit is None:
            found.unchecked.append(name)
        elif fit.agrees or (whole.stats.nonfinite and all(piece.stats.nonfinite for piece in pieces)):
            found.agreeing += [name] * (name not in noise.names)
            found.bit_for_bit &= fit.error == 0
        elif terms := None if fit.ratio and _copies_agree(pieces, rtol, floor) else _terms(whole, pieces, rtol, floor):
            found.unreduced[name] = terms
        else:
            found.differing[name] = fit
    _excuse_late_sync(pairing, found)
    for name in pairing.holders if not any(map(unfinished, pairing.reference)) else ():
        if name not in noise.wholes and not any(name in graph.gradients for graph in pairing.reference):
            found.extra += [name] * any(piece.stats.norm > 0 for piece in pairing.pieces(gradient, name))
    return found


def _copies_agree(pieces: list[Tensor], rtol: float, atol: float) -> bool:
    first = pieces[0]
    return all(p.shape == first.shape and distance(first, p) <= rtol * first.stats.norm + atol for p in pieces[1:])


def _terms(whole: Tensor, pieces: list[Tensor], rtol: float, atol: float) -> Fit | None:
    """The fit, if the pieces' sum or mean is the reference's gradient."""
    ways = (way for way in arrangements(whole.shape, pieces, sums=True) if SUM in way[0].roles)
    fit = best_fit(whole, ways, rtol, atol)
    if fit is None or fit.agrees:
        return fit
    return fit if fit.ratio and math.isclose(fit.ratio, _terms_in(fit), rel_tol=2 * rtol) else None


def _terms_in(fit: Fit) -> int:
    return math.prod(size for size, role in zip(fit.layout.sizes, fit.layout.roles, strict=True) if role == SUM)


def _excuse_late_sync(pairing: Pairing, found: Gradients) -> None:
    """A sharded optimizer reduces gradients out of sight of `.grad`, and a capture block may end before the sync."""
    some_synced = bool(found.unreduced) and any(_is_replicated(pairing, name) for name in found.agreeing)
    for name, fit in list(found.unreduced.items()):
        old, new = ([piece.stats.hash for piece in pairing.pieces(table, name)] for table in (before, after))
        if new and old != new:
            # Adam's first step depends only on signs, so equal weights alone do not show that the ranks spoke.
            harmless = len(set(new)) <= len(new) // _terms_in(fit) and _communicates_later(pairing, name)
        else:
            harmless = not some_synced and not _promises_sync(pairing, name)
        if harmless:
            del found.unreduced[name]
            found.agreeing.append(name)
            found.before_sync = True


def _is_replicated(pairing: Pairing, name: str) -> bool:
    pieces = pairing.pieces(before, name)
    return len(pieces) > 1 and all(piece.shape == pairing.states[name].shape for piece in pieces)


def _promises_sync(pairing: Pairing, name: str) -> bool:
    states = (graph.parameters[own] for graph, own in pairing.holders[name])
    return any(state.sharding or "ddp" in state.attributes for state in states)


def _communicates_later(pairing: Pairing, name: str) -> bool:
    graph, own = pairing.holders[name][0]
    finished = own_gradient(graph, own).at if own in graph.gradients else 0
    return any(node.collective and node.id >= finished for node in reversed(graph.nodes))


def compare_updates(pairing: Pairing, start: Start, noise: Noise) -> dict[str, Fit] | None:
    """The parameters that end the step apart, by their relative distance. None if a side made no update."""
    moved = [False, False]
    apart: dict[str, Fit] = {}
    for name in dict.fromkeys([*noise.order, *pairing.holders]):
        old, new = pairing.whole(before, name), pairing.whole(after, name)
        olds, news = pairing.pieces(before, name), pairing.pieces(after, name)
        if old is None or new is None or not news or len(olds) != len(news):
            continue
        changed = old.stats.hash != new.stats.hash
        followed = [a.stats.hash != b.stats.hash for a, b in zip(olds, news, strict=True)]
        moved = [moved[0] or changed, moved[1] or any(followed)]
        if name in noise.names:
            continue
        rtol, unordered = storage_rtol(new.dtype, news[0].dtype), name in start.unordered
        first = _fit(old, olds, unordered, math.inf, 0.0)
        head_start = first.error * old.stats.norm if first and math.isfinite(first.error) else 0.0
        allowed = slack(pairing, name) if any(followed) else 0.0
        fit = _fit(new, news, unordered, rtol, allowed + 2 * head_start)
        if fit and not fit.agrees:
            apart[name] = fit
    return apart if all(moved) or (pairing.alike and not apart) else None
