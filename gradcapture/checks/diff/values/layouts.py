"""Puts pieces of a tensor together, from their placements or from their shapes, and judges the result."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gradcapture.checks.diff.values.tensors import Tensor, added, distance, likely_ratio, placed, pooled, stacked
from gradcapture.ir import Sharding

COPY, SUM, POOL = "copy", "sum", "pool"
Role = str | int
"""How the pieces along one axis of the job relate: copies, terms of a sum, unordered parts, or parts along a dim."""


@dataclass(frozen=True)
class Layout:
    sizes: tuple[int, ...]
    """The grid in which the pieces lie: one or two axes of ranks, then one of micro-batches."""
    roles: tuple[Role, ...]
    turns_outside: bool = False
    """A dim is cut among micro-batches first and among ranks second."""

    @property
    def cuts(self) -> object:
        """What a tensor's gradient must share with it. Copies and sums may trade places."""
        cut = [(axis, role) for axis, role in enumerate(self.roles) if role not in (COPY, SUM)]
        strides = [(math.prod(self.sizes[axis + 1 :]), self.sizes[axis], role) for axis, role in cut]
        return tuple(strides), self.turns_outside

    @property
    def parts(self) -> int:
        return math.prod(size for size, role in zip(self.sizes, self.roles, strict=True) if role != COPY)


@dataclass(frozen=True)
class Fit:
    """How near the pieces come to the reference under one layout."""

    layout: Layout
    agrees: bool
    ratio: float | None
    """Set if they do not agree, and are the reference times this."""
    error: float
    """The norm of the difference over that of the reference, for the worst copy."""
    wrong: tuple[int, ...] = ()
    """The lowest rank of each copy that does not agree."""
    worst_element: str = ""
    """Where saved tensors allow it, a description of the element that is furthest off."""

    @property
    def ordered(self) -> bool:
        return POOL not in self.layout.roles


def by_placements(pieces: Sequence[Tensor]) -> list[Tensor]:
    """Join the pieces that carry placements. Gives each copy of the whole, and nothing for one that lacks a shard."""
    meshes = _meshes(pieces)
    copies: dict[object, dict[object, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    wholes = []
    for piece in pieces:
        sharding = piece.sharding
        if sharding is None:
            wholes.append(piece)
        elif sharding.flat == (0, math.prod(sharding.shape)):
            wholes.append(placed([(piece, [0])], sharding.shape, flat=True))
        else:
            copy = piece.turn, meshes[piece.rank], sharding.shape, _position(piece.rank, sharding, "Replicate")
            copies[copy][_position(piece.rank, sharding, "Partial")].append(piece)
    wholes += filter(None, (_whole(list(terms.values())) for terms in copies.values()))
    return sorted(wholes, key=lambda whole: (whole.rank, whole.turn))


def _meshes(pieces: Sequence[Tensor]) -> dict[int, int]:
    """For each rank, a number that it shares with the ranks of its mesh."""
    leader: dict[int, int] = {}

    def find(rank: int) -> int:
        while leader.setdefault(rank, rank) != rank:
            rank = leader[rank]
        return rank

    for piece in pieces:
        for group in piece.sharding.groups if piece.sharding else ():
            low, high = sorted((find(piece.rank), find(group[0])))
            leader[high] = low
    return {piece.rank: find(piece.rank) for piece in pieces}


def _position(rank: int, sharding: Sharding, placement: str) -> tuple[int, ...]:
    axes = zip(sharding.placements, sharding.groups, strict=True)
    return tuple(group.index(rank) for name, group in axes if name.startswith(placement) and rank in group)


def _whole(terms: list[list[Tensor]]) -> Tensor | None:
    sharding = terms[0][0].sharding
    assert sharding is not None
    partial = {name: len(group) for name, group in zip(sharding.placements, sharding.groups, strict=True)}
    partial = {name: size for name, size in partial.items() if name.startswith("Partial")}
    axes = zip(sharding.placements, sharding.groups, strict=True)
    if len(terms) != math.prod(len(group) for name, group in axes if name in partial):
        return None
    if len(partial) > 1 or not partial.keys() <= {"Partial(sum)", "Partial(avg)"}:
        return None
    joined = []
    for blocks in terms:
        places = [(block, block.sharding) for block in blocks if block.sharding and block.numel]
        if not places or sum(block.numel for block in blocks) != math.prod(sharding.shape):
            return None
        if sharding.flat:
            joined.append(placed([(block, (at.flat or ())[:1]) for block, at in places], sharding.shape, flat=True))
        elif all(at.offset is not None for _, at in places):
            joined.append(placed([(block, at.offset or ()) for block, at in places], sharding.shape))
        else:
            joined.append(replace(pooled(blocks), shape=sharding.shape))
    return added(joined, mean="Partial(avg)" in partial) if partial else joined[0]


def _grids(pieces: Sequence[Tensor]) -> Iterator[tuple[int, ...]]:
    counts = [len(list(same)) for _, same in itertools.groupby(pieces, key=lambda piece: piece.rank)]
    ranks, turns = (len(counts), counts[0]) if len(set(counts)) == 1 else (len(pieces), 1)
    yield ranks, turns
    yield from ((outer, ranks // outer, turns) for outer in range(2, ranks) if ranks % outer == 0)


def _layouts(shape: tuple[int, ...], pieces: Sequence[Tensor], sums: bool, pools: bool) -> Iterator[Layout]:
    """Simplest first. Pieces stay in the order of ranks and micro-batches: any order at all would excuse a fault."""
    dims: list[int] = []
    if not pools:
        if any(len(piece.shape) != len(shape) for piece in pieces):
            return
        dims = [dim for dim, size in enumerate(shape) if any(piece.shape[dim] != size for piece in pieces)]
    options: list[Role] = [COPY, POOL] if pools else [COPY, *dims, *[SUM] * sums]
    for sizes in _grids(pieces):
        for roles in itertools.product(*(options if size > 1 else [COPY] for size in sizes)):
            if (len(sizes) == 2 or roles[0] != roles[1]) and set(dims) <= set(roles):
                yield Layout(sizes, roles)
                if isinstance(roles[-1], int) and roles[-1] in roles[:-1]:
                    yield Layout(sizes, roles, turns_outside=True)


def _arrange(pieces: Sequence[Tensor], layout: Layout) -> list[Tensor]:
    """Every copy of the whole, or nothing if the pieces do not fit together."""
    cells = dict(zip(itertools.product(*map(range, layout.sizes)), pieces, strict=True))
    axes = list(reversed(range(len(layout.sizes))))
    for axis in [*axes[1:], axes[0]] if layout.turns_outside else axes:
        role = layout.roles[axis]
        if role == COPY:
            continue
        lines = defaultdict(list)
        for index, cell in cells.items():
            lines[(*index[:axis], 0, *index[axis + 1 :])].append(cell)
        cells = {}
        for index, line in lines.items():
            whole = stacked(line, role) if isinstance(role, int) else added(line) if role == SUM else pooled(line)
            if whole is None:
                return []
            cells[index] = whole
    return list(cells.values())


Arrangement = tuple[Layout, list[Tensor]]


def arrangements(shape: tuple[int, ...], pieces: Sequence[Tensor], sums: bool = False) -> Iterator[Arrangement]:
    """The ways in which the pieces make tensors of this shape."""
    for layout in _layouts(shape, pieces, sums, pools=False) if pieces else ():
        copies = _arrange(pieces, layout)
        if copies and all(copy.shape == shape for copy in copies):
            yield layout, copies


def poolings(numel: int | None, pieces: Sequence[Tensor]) -> Iterator[Arrangement]:
    """The ways in which they make this many elements (any number for None), regardless of order."""
    for layout in _layouts((), pieces, sums=False, pools=True) if pieces else ():
        copies = [replace(copy, ordered=False) for copy in _arrange(pieces, layout)]
        if all(numel in (None, copy.numel) and not copy.summed for copy in copies):
            yield replace(layout, roles=(*layout.roles, POOL), sizes=(*layout.sizes, 1)), copies


def best_fit(reference: Tensor, ways: Iterator[Arrangement], rtol: float, atol: float = 0.0) -> Fit | None:
    """The first way that agrees, or else the first with a constant ratio, or else the nearest."""
    best: tuple[Fit, list[Tensor]] | None = None
    for layout, copies in ways:
        fit = _judge(reference, layout, copies, rtol, atol)
        if fit.agrees or best is None or _better(fit, best[0]):
            best = fit, copies
        if fit.agrees:
            break
    return best and _exactly(reference, *best, rtol, atol)


def _better(fit: Fit, than: Fit) -> bool:
    return than.ratio is None and (fit.ratio is not None or fit.error < than.error)


def _judge(reference: Tensor, layout: Layout, copies: list[Tensor], rtol: float, atol: float) -> Fit:
    size = reference.stats.norm
    allowed = rtol * size + atol
    apart = [0.0 if _identical(reference, copy) else distance(reference, copy) for copy in copies]
    wrong = [copy for copy, each in zip(copies, apart, strict=True) if not each <= allowed]
    ratio = likely_ratio(reference, wrong[0]) if wrong and size > 2 * atol else None
    if ratio and not all(distance(reference, copy, ratio) <= allowed for copy in wrong):
        ratio = None
    return Fit(layout, not wrong, ratio, _relative(max(apart), size), tuple(sorted({copy.rank for copy in wrong})))


def _identical(a: Tensor, b: Tensor) -> bool:
    known = a.ordered and b.ordered and not a.summed and not b.summed
    return known and a.dtype == b.dtype and a.stats.hash == b.stats.hash and math.isclose(a.stats.norm, b.stats.norm)


def _relative(apart: float, size: float) -> float:
    return apart / size if size and not math.isnan(apart / size) else math.inf if apart else 0.0


def _exactly(reference: Tensor, fit: Fit, copies: list[Tensor], rtol: float, atol: float) -> Fit:
    """Judge again from the elements, if they were saved. This also sees one wrong element among very many."""
    if not reference.elements or not fit.ordered or not 0 < fit.error < math.inf:
        return fit
    import numpy as np

    arrays = {copy: copy.elements() for copy in copies if copy.elements}
    if len(arrays) < len(copies):
        return fit
    expected, size = reference.elements(), reference.stats.norm
    per_element = 4 * (rtol * np.abs(expected).max() + atol / math.sqrt(expected.size))

    def near(array: np.ndarray) -> bool:
        apart = array - expected
        return bool(np.linalg.norm(apart) <= rtol * size + atol and np.abs(apart).max() <= per_element)

    wrong = {copy: array for copy, array in arrays.items() if not near(array)}
    worst = max((wrong or arrays).values(), key=lambda array: float(np.linalg.norm(array - expected)))
    ratio = fit.ratio if wrong and fit.ratio and all(near(array / fit.ratio) for array in wrong.values()) else None
    index = np.unravel_index(np.abs(worst - expected).argmax(), expected.shape)
    element = f"element {[int(each) for each in index]} is {worst[index]:.6g} for {expected[index]:.6g}"
    error = _relative(float(np.linalg.norm(worst - expected)), size)
    return Fit(fit.layout, not wrong, ratio, error, tuple(sorted({copy.rank for copy in wrong})), element)
