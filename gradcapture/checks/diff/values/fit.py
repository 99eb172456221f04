"""Judges how near the pieces of a tensor, put together, come to the reference's tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from gradcapture.checks.diff.values.layouts import POOL, Arrangement, PieceLayout, arrangements, poolings
from gradcapture.checks.diff.values.tensors import TensorSummary, distance, likely_ratio


@dataclass(frozen=True)
class LayoutFit:
    """How near the pieces come to the reference under one layout."""

    layout: PieceLayout
    agrees: bool
    ratio: float | None
    """Set if they do not agree, and are the reference times this."""
    error: float
    """The norm of the difference over that of the reference, for the worst copy."""
    wrong_ranks: tuple[int, ...] = ()
    """The lowest rank of each copy that does not agree."""
    worst_element: str = ""
    """Where saved tensors allow it, a description of the element that is furthest off."""

    @property
    def ordered(self) -> bool:
        """The elements were compared in their places, and not as a pool."""
        return POOL not in self.layout.relations


def agrees(fit: LayoutFit | None) -> bool:
    """False also if the pieces could not be put together."""
    return fit is not None and fit.agrees


def best_fit(reference: TensorSummary, ways: Iterator[Arrangement], rtol: float, atol: float = 0.0) -> LayoutFit | None:
    """The first way that agrees, or else the first with a constant ratio, or else the nearest."""
    best: LayoutFit | None = None
    best_copies: list[TensorSummary] = []
    for layout, copies in ways:
        fit = _judge_fingerprints(reference, layout, copies, rtol, atol)
        if fit.agrees or best is None or _is_better(fit, best):
            best = fit
            best_copies = copies
        if fit.agrees:
            break
    if best is None:
        return None
    return _judge_elements(reference, best, best_copies, rtol, atol)


def fit_in_any_order(
    reference: TensorSummary, pieces: Sequence[TensorSummary], rtol: float, atol: float = 0.0
) -> LayoutFit | None:
    """In order if possible. Smaller pieces may also hold the same elements in an order that we cannot see."""
    fit = best_fit(reference, arrangements(reference.shape, pieces), rtol, atol)
    if agrees(fit) or all(piece.shape == reference.shape for piece in pieces):
        return fit
    unordered = best_fit(reference, poolings(reference.numel, pieces), rtol, atol)
    return unordered if fit is None or agrees(unordered) else fit


def _is_better(fit: LayoutFit, than: LayoutFit) -> bool:
    if than.ratio is not None:
        return False
    return fit.ratio is not None or fit.error < than.error


def _judge_fingerprints(
    reference: TensorSummary, layout: PieceLayout, copies: list[TensorSummary], rtol: float, atol: float
) -> LayoutFit:
    norm = reference.stats.norm
    allowed = rtol * norm + atol
    distances = [0.0 if _identical(reference, copy) else distance(reference, copy) for copy in copies]
    # A distance of NaN counts as too far.
    wrong = [copy for copy, apart in zip(copies, distances, strict=True) if not apart <= allowed]
    ratio = None
    if wrong and norm > 2 * atol:
        ratio = likely_ratio(reference, wrong[0])
    if ratio and not all(distance(reference, copy, ratio) <= allowed for copy in wrong):
        ratio = None
    return LayoutFit(layout, not wrong, ratio, _relative(max(distances), norm), _ranks_of(wrong))


def _identical(a: TensorSummary, b: TensorSummary) -> bool:
    if a.summed or b.summed or not a.ordered or not b.ordered:
        return False
    return a.dtype == b.dtype and a.stats.hash == b.stats.hash and math.isclose(a.stats.norm, b.stats.norm)


def _relative(apart: float, norm: float) -> float:
    if norm and not math.isnan(apart / norm):
        return apart / norm
    return math.inf if apart else 0.0


def _ranks_of(copies: Iterable[TensorSummary]) -> tuple[int, ...]:
    return tuple(sorted({copy.rank for copy in copies}))


def _judge_elements(
    reference: TensorSummary, fit: LayoutFit, copies: list[TensorSummary], rtol: float, atol: float
) -> LayoutFit:
    """Judge again from the elements, if they were saved. This also sees one wrong element among very many."""
    if not reference.elements or not fit.ordered or not 0 < fit.error < math.inf:
        return fit
    import numpy as np

    arrays = {copy: copy.elements() for copy in copies if copy.elements}
    if len(arrays) < len(copies):
        return fit
    expected = reference.elements()
    norm = reference.stats.norm
    allowed_per_element = 4 * (rtol * np.abs(expected).max() + atol / math.sqrt(expected.size))

    def apart(array: np.ndarray) -> float:
        return float(np.linalg.norm(array - expected))

    def is_near(array: np.ndarray) -> bool:
        error = array - expected
        return bool(np.linalg.norm(error) <= rtol * norm + atol and np.abs(error).max() <= allowed_per_element)

    wrong = {copy: array for copy, array in arrays.items() if not is_near(array)}
    ratio = None
    if wrong and fit.ratio and all(is_near(array / fit.ratio) for array in wrong.values()):
        ratio = fit.ratio
    worst = max((wrong or arrays).values(), key=apart)
    index = np.unravel_index(np.abs(worst - expected).argmax(), expected.shape)
    element = f"element {[int(each) for each in index]} is {worst[index]:.6g} for {expected[index]:.6g}"
    return LayoutFit(fit.layout, not wrong, ratio, _relative(apart(worst), norm), _ranks_of(wrong), element)
