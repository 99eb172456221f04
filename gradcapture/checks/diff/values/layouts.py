"""The ways in which pieces without placements can make up a tensor, judging by their shapes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gradcapture.checks.diff.values.tensors import TensorSummary, added, pooled, stacked

COPY = "copy"
SUM = "sum"
POOL = "pool"
Relation = str | int
"""How the pieces along one axis of the job relate: copies, terms of a sum, unordered parts, or parts along a dim."""


@dataclass(frozen=True)
class PieceLayout:
    sizes: tuple[int, ...]
    """The grid in which the pieces lie: one or two axes of ranks, then one of micro-batches."""
    relations: tuple[Relation, ...]
    microbatches_first: bool = False
    """A dim is cut among micro-batches first and among ranks second."""

    @property
    def cuts(self) -> object:
        """What a tensor's gradient must share with it. Copies and sums may trade places."""
        cuts = []
        for axis, relation in enumerate(self.relations):
            if relation not in (COPY, SUM):
                stride = math.prod(self.sizes[axis + 1 :])
                cuts.append((stride, self.sizes[axis], relation))
        return tuple(cuts), self.microbatches_first

    @property
    def parts(self) -> int:
        """How many pieces make one copy of the whole."""
        return math.prod(self.sizes) // self.count(COPY)

    def count(self, relation: Relation) -> int:
        """The product of the sizes of the axes that have this relation."""
        return math.prod(size for size, each in zip(self.sizes, self.relations, strict=True) if each == relation)


def _grids(pieces: Sequence[TensorSummary]) -> Iterator[tuple[int, ...]]:
    """The sizes of each grid in which the pieces may lie."""
    per_rank = [len(list(same)) for _, same in itertools.groupby(pieces, key=lambda piece: piece.rank)]
    microbatches = per_rank[0] if len(set(per_rank)) == 1 else 1
    ranks = len(pieces) // microbatches
    yield ranks, microbatches
    for outer in range(2, ranks):
        if ranks % outer == 0:
            yield outer, ranks // outer, microbatches


def _layouts(pieces: Sequence[TensorSummary], options: list[Relation], cut_dims: list[int]) -> Iterator[PieceLayout]:
    """Simplest first. Pieces stay in the order of ranks and micro-batches: any order at all would excuse a fault."""
    for sizes in _grids(pieces):
        options_by_axis = [options if size > 1 else [COPY] for size in sizes]
        for relations in itertools.product(*options_by_axis):
            same_as_one_axis = len(sizes) == 3 and relations[0] == relations[1]
            if same_as_one_axis or not set(cut_dims) <= set(relations):
                continue
            yield PieceLayout(sizes, relations)
            *among_ranks, among_microbatches = relations
            if isinstance(among_microbatches, int) and among_microbatches in among_ranks:
                yield PieceLayout(sizes, relations, microbatches_first=True)


def _arrange(pieces: Sequence[TensorSummary], layout: PieceLayout) -> list[TensorSummary]:
    """Every copy of the whole, or nothing if the pieces do not fit together."""
    cells = dict(zip(itertools.product(*map(range, layout.sizes)), pieces, strict=True))
    axes = list(reversed(range(len(layout.sizes))))
    if layout.microbatches_first:  # What was cut first is joined last.
        axes.append(axes.pop(0))
    for axis in axes:
        relation = layout.relations[axis]
        if relation == COPY:
            continue
        lines = defaultdict(list)
        for index, cell in cells.items():
            line_start = (*index[:axis], 0, *index[axis + 1 :])
            lines[line_start].append(cell)
        cells = {}
        for index, line in lines.items():
            whole = _join(line, relation)
            if whole is None:
                return []
            cells[index] = whole
    return list(cells.values())


def _join(parts: list[TensorSummary], relation: Relation) -> TensorSummary | None:
    if isinstance(relation, int):
        return stacked(parts, dim=relation)
    return added(parts) if relation == SUM else pooled(parts)


Arrangement = tuple[PieceLayout, list[TensorSummary]]
"""A layout, and each copy of the whole that it makes."""


def arrangements(shape: tuple[int, ...], pieces: Sequence[TensorSummary], sums: bool = False) -> Iterator[Arrangement]:
    """The ways in which the pieces make tensors of this shape. With `sums` they may be terms of a sum."""
    if not pieces or any(len(piece.shape) != len(shape) for piece in pieces):
        return
    cut_dims = [dim for dim, size in enumerate(shape) if any(piece.shape[dim] != size for piece in pieces)]
    options: list[Relation] = [COPY, *cut_dims]
    if sums:
        options.append(SUM)
    for layout in _layouts(pieces, options, cut_dims):
        copies = _arrange(pieces, layout)
        if copies and all(copy.shape == shape for copy in copies):
            yield layout, copies


def poolings(numel: int | None, pieces: Sequence[TensorSummary]) -> Iterator[Arrangement]:
    """The ways in which they make this many elements (any number for None), regardless of order."""
    if not pieces:
        return
    for layout in _layouts(pieces, [COPY, POOL], cut_dims=[]):
        copies = [replace(copy, ordered=False) for copy in _arrange(pieces, layout)]
        if all(numel in (None, copy.numel) and not copy.summed for copy in copies):
            # One more axis, of size 1, marks the layout as unordered even if all the pieces are copies.
            yield PieceLayout((*layout.sizes, 1), (*layout.relations, POOL)), copies
