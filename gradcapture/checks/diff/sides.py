"""Chooses which graphs are compared with which."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from gradcapture.analysis.training import microbatch_count
from gradcapture.checks.diff.old_names import named_like
from gradcapture.errors import ConfigError
from gradcapture.ir import Graph, Run
from gradcapture.text.notation import numbers_text


@dataclass(eq=False)
class GraphGroup:
    """Graphs of one step whose tensors are compared with each other."""

    reference: list[Graph]
    run: list[Graph]
    same_plan: bool
    """One graph a side, both with the same share of the work. Otherwise each side's ranks are put together."""

    @property
    def whole(self) -> bool:
        """No rank that may hold a part of a tensor is missing."""
        return self.same_plan or all(len(side) == side[0].world_size for side in (self.reference, self.run))


class DiffSide:
    """A run, one rank of it, or one graph."""

    def __init__(self, source: Run | Graph, label: str, rank: int | None) -> None:
        if not isinstance(source, Run | Graph):
            raise ConfigError(
                f"diff compares Runs or Graphs, and the {label} is a {type(source).__name__}; "
                "gradcapture.load(folder) gives a Run"
            )
        self._source = source
        self.label = label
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


class DiffPlan:
    """The pairs of steps to compare, and for each the groups of graphs."""

    def __init__(
        self, reference: Run | Graph, run: Run | Graph, ranks: Sequence[int] | None, steps: Sequence[int] | None
    ) -> None:
        reference_rank = run_rank = None
        if ranks is not None:
            reference_rank, run_rank = _two("ranks", ranks)
        self.reference = DiffSide(reference, "reference", reference_rank)
        self.run = DiffSide(run, "run", run_rank)
        self.steps_chosen = steps is not None
        self.steps = self._default_steps() if steps is None else [self._checked_steps(steps)]
        ids = self.reference.run_id, self.run.run_id
        self._one_job = ids[0] == ids[1] or None in ids

    def _checked_steps(self, chosen: Sequence[int]) -> tuple[int, int]:
        steps = _two("steps", chosen)
        for side, step in zip((self.reference, self.run), steps, strict=True):
            if step not in side.steps:
                raise ConfigError(f"the {side.label} has no step {step}; it has {numbers_text(side.steps)}")
        return steps

    def _default_steps(self) -> list[tuple[int, int]]:
        if common := sorted(set(self.reference.steps) & set(self.run.steps)):
            return [(step, step) for step in common]
        if self.reference.run_id is None and self.run.run_id is None:  # two graphs
            return [(self.reference.steps[0], self.run.steps[0])]
        raise ConfigError(
            f"the reference has steps {numbers_text(self.reference.steps)} "
            f"and the run has {numbers_text(self.run.steps)}; "
            "capture the same steps, or choose a pair with --steps A B"
        )

    def groups(self, steps: tuple[int, int]) -> list[GraphGroup]:
        references = self.reference.graphs(steps[0])
        runs = self.run.graphs(steps[1])
        references, runs = named_like(references, runs), named_like(runs, references)
        if self.reference.chosen and self.run.chosen:
            pairs = [(references[0], runs[0])]
        else:
            by_rank = {graph.rank: graph for graph in references}
            pairs = [(by_rank[graph.rank], graph) for graph in runs if graph.rank in by_rank]
        if pairs and all(self.within_one_job(*pair) or _same_share(*pair) for pair in pairs):
            return [GraphGroup([reference], [run], same_plan=True) for reference, run in pairs]
        return [GraphGroup(references, runs, same_plan=False)]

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
    if reference.world_size != run.world_size or _parallel_styles(reference) != _parallel_styles(run):
        return False
    if run.world_size > 1:
        shared = reference.parameters.keys() & run.parameters.keys()
        if any(reference.parameters[name].shape != run.parameters[name].shape for name in shared):
            return False
    if not reference.ended or not run.ended:
        return True
    return microbatch_count(reference) == microbatch_count(run)


def _parallel_styles(graph: Graph) -> set[Hashable]:
    """The ways in which parameters are spread over ranks: their placements, and whether DDP has them."""
    styles: set[Hashable] = set()
    for state in graph.parameters.values():
        axes = state.sharding.mesh_axes if state.sharding else []
        under_ddp = "ddp" in state.attributes
        if axes or under_ddp:
            styles.add((tuple(axis.placement for axis in axes), under_ddp))
    return styles
