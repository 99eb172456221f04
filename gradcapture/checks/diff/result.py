"""What `diff` returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from gradcapture.checks.diff.sides import DiffPlan
from gradcapture.checks.diff.structure.alignment import Alignment, align
from gradcapture.ir import Graph, Node, Source

Kind = Literal["incomparable", "structure", "op", "marker", "gradient", "update"]


class GraphNodes(Struct, frozen=True):
    """Some nodes of one graph."""

    rank: int
    step: int
    nodes: tuple[int, ...]


def place(graph: Graph, nodes: Iterable[Node | None]) -> list[GraphNodes]:
    """A value for `in_reference` or `in_run`: empty if there is no node."""
    ids = sorted({node.id for node in nodes if node is not None})
    return [GraphNodes(graph.rank, graph.step, tuple(ids))] if ids else []


class Difference(Struct, kw_only=True):
    """One way in which a run departs from its reference, with whatever follows from it."""

    kind: Kind
    message: str
    step: int
    """The first of the run's steps that shows it."""
    parameters: list[str] = []
    """By the reference's names, nearest the loss first."""
    module: str | None = None
    source: Source | None = None
    ratio: float | None = None
    """The run's values over the reference's, when that is one constant."""
    in_reference: list[GraphNodes] = []
    in_run: list[GraphNodes] = []

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "message": self.message,
            "step": self.step,
            "parameters": self.parameters,
            "module": self.module,
            "source": self.source and str(self.source),
            "ratio": self.ratio,
        }


class Diff(list[Difference]):
    """The differences, causes first. It is empty if the two sides agree."""

    def __init__(self, plan: DiffPlan) -> None:
        super().__init__()
        self._plan = plan
        self.notes: list[str] = []
        """What was compared, and what could not be."""

    def alignments(self) -> Iterator[Alignment]:
        """For each graph of the run that was compared, which of its nodes are which of the reference's."""
        for steps in self._plan.steps:
            for group in self._plan.groups(steps):
                yield from (align(group.reference[0], graph) for graph in group.run)
