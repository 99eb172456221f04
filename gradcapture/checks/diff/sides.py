"""Chooses which graphs are compared with which."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradcapture.checks.diff.flow import passes, unfinished
from gradcapture.errors import ConfigError
from gradcapture.ir import Graph, Run
from gradcapture.text.notation import numbers_text


@dataclass(eq=False)
class Group:
    """Graphs of one step whose tensors are compared with each other."""

    reference: list[Graph]
    run: list[Graph]
    alike: bool
    """One graph a side, both with the same share of the work. Otherwise each side's ranks are put together."""

    @property
    def whole(self) -> bool:
        """No rank that may hold a part of a tensor is missing."""
        return self.alike or all(len(side) == side[0].world_size for side in (self.reference, self.run))


class Side:
    """A run, one rank of it, or one graph."""

    def __init__(self, source: Run | Graph, label: str, rank: int | None) -> None:
        if not isinstance(source, Run | Graph):
            raise ConfigError(
                f"diff compares Runs or Graphs, and the {label} is a {type(source).__name__}; "
                "gradcapture.load(folder) gives a Run"
            )
        self._source, self.label = source, label
        if isinstance(source, Graph):
            held = {source.rank: [source.step]}
            self.run_id = None
        else:
            held = {number: info.steps for number, info in source.info.items()}
            self.run_id = source.info[source.ranks[0]].run_id
        if rank is not None and rank not in held:
            raise ConfigError(f"the {label} has no rank {rank}; it has ranks {numbers_text(held)}")
        self._held = held if rank is None else {rank: held[rank]}
        self.chosen = rank is not None or isinstance(source, Graph)
        self.steps = sorted({step for steps in self._held.values() for step in steps})
        if not self.steps:
            raise ConfigError(f"the {label} has no captured step; `gradcapture info` says why")

    def graphs(self, step: int) -> list[Graph]:
        if isinstance(self._source, Graph):
            return [self._source]
        return [self._source.graph(rank, step) for rank, steps in self._held.items() if step in steps]


class Plan:
    def __init__(
        self, reference: Run | Graph, run: Run | Graph, ranks: Sequence[int] | None, steps: Sequence[int] | None
    ) -> None:
        first, second = (None, None) if ranks is None else _two("ranks", ranks)
        self.reference, self.run = Side(reference, "reference", first), Side(run, "run", second)
        self.steps, self.steps_chosen = self._steps(steps), steps is not None
        ids = self.reference.run_id, self.run.run_id
        self._one_job = ids[0] == ids[1] or None in ids

    def _steps(self, chosen: Sequence[int] | None) -> list[tuple[int, int]]:
        sides = self.reference, self.run
        if chosen is not None:
            for side, step in zip(sides, _two("steps", chosen), strict=True):
                if step not in side.steps:
                    raise ConfigError(f"the {side.label} has no step {step}; it has {numbers_text(side.steps)}")
            return [_two("steps", chosen)]
        if common := sorted(set(sides[0].steps) & set(sides[1].steps)):
            return [(step, step) for step in common]
        if all(side.run_id is None for side in sides):
            return [(sides[0].steps[0], sides[1].steps[0])]
        raise ConfigError(
            f"the reference has steps {numbers_text(sides[0].steps)} and the run has {numbers_text(sides[1].steps)}; "
            "capture the same steps, or choose a pair with --steps A B"
        )

    def groups(self, steps: tuple[int, int]) -> list[Group]:
        references, runs = self.reference.graphs(steps[0]), self.run.graphs(steps[1])
        if self.reference.chosen and self.run.chosen:
            pairs = [(references[0], runs[0])]
        else:
            by_rank = {graph.rank: graph for graph in references}
            pairs = [(by_rank[graph.rank], graph) for graph in runs if graph.rank in by_rank]
        if pairs and all(self.within_one_job(*pair) or _same_share(*pair) for pair in pairs):
            return [Group([reference], [run], alike=True) for reference, run in pairs]
        return [Group(references, runs, alike=False)]

    def within_one_job(self, reference: Graph, run: Graph) -> bool:
        """Two ranks or steps of one job, which are not meant to hold the same data."""
        apart = (reference.rank, reference.step) != (run.rank, run.step)
        return self._one_job and apart and reference.world_size == run.world_size


def _two(name: str, numbers: Sequence[int]) -> tuple[int, int]:
    if not isinstance(numbers, list | tuple) or len(numbers) != 2 or not all(type(each) is int for each in numbers):
        raise ConfigError(f"{name} takes two numbers, the reference's and the run's, and got {numbers!r}")
    return numbers[0], numbers[1]


def _same_share(reference: Graph, run: Graph) -> bool:
    """Whether both jobs are parallel in the same way, so that a rank of one should do what that of the other does."""
    if reference.world_size != run.world_size or _spread(reference) != _spread(run):
        return False
    if run.world_size > 1:
        shared = reference.parameters.keys() & run.parameters.keys()
        if any(reference.parameters[name].shape != run.parameters[name].shape for name in shared):
            return False
    return unfinished(reference) or unfinished(run) or passes(reference) == passes(run)


def _spread(graph: Graph) -> set[tuple[tuple[str, ...], bool]]:
    states = graph.parameters.values()
    return {(each.sharding.placements if each.sharding else (), "ddp" in each.attributes) for each in states} - {
        ((), False)
    }
