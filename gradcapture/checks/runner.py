"""Runs the rules over a capture, with one graph in memory at a time."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from weakref import WeakKeyDictionary

from msgspec import structs

from gradcapture.analysis.flow import Flow
from gradcapture.analysis.groups import Groups, op_hashes
from gradcapture.analysis.replicas import Replicas
from gradcapture.analysis.summary import Structure, Summary, find_structure, structure_key, summarise
from gradcapture.checks.finding import Finding
from gradcapture.checks.folding import Silencer, fold
from gradcapture.checks.rule import Draft
from gradcapture.checks.rules import RULES
from gradcapture.checks.step import StepSummary
from gradcapture.checks.twins import Twins
from gradcapture.errors import ConfigError, nearest
from gradcapture.ir import Graph, Run
from gradcapture.ir.collector import collector_paused
from gradcapture.store.folder import load

Capture = Run | str | os.PathLike[str]
MANY_RANKS = 4
"""From this many on, ranks that ran the same program share one graph."""


def check(
    run: Capture, *, ignore: Iterable[str] = (), replicated: Iterable[str] = (), reference: Capture | None = None
) -> list[Finding]:
    """Look for faults in a capture. Errors come first, then warnings, advice and notes.

    `ignore` silences "RULE" or "RULE:GLOB". `replicated` has globs of parameters that all ranks should agree on, and
    `reference` is a one-process run that shows which are whole; both only add to what the capture itself shows.

    >>> [(finding.rule, finding.parameters) for finding in gradcapture.check(gradcapture.load("out"))]
    [('unreduced-gradient', ['router.weight'])]
    """
    return Checker(run, ignore, replicated, reference).findings()


def _as_run(capture: Capture) -> Run:
    if isinstance(capture, str | os.PathLike):
        return load(capture)
    if not isinstance(capture, Run):
        raise ConfigError(f"check takes a run, not a {type(capture).__name__}; pass gradcapture.load(DIR)")
    return capture


def _as_list(patterns: Iterable[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


class Checker:
    def __init__(
        self, run: Capture, ignore: Iterable[str] = (), replicated: Iterable[str] = (), reference: Capture | None = None
    ) -> None:
        self.run = _as_run(run)
        self.groups = Groups()
        self._rules = {rule.name: rule() for rule in RULES}
        self._silencer = Silencer(_as_list(ignore), list(self._rules))
        self._declared = _as_list(replicated)
        self._replicas = Replicas(self._declared, {} if reference is None else _whole_shapes(_as_run(reference)))
        self._structures: dict[int, Structure] = {}
        self._names: set[str] = set()
        self._read = Twins(self.run).graph if len(self.run.ranks) >= MANY_RANKS else self.run.graph
        self._keys: WeakKeyDictionary[Graph, tuple[bytes, int]] = WeakKeyDictionary()
        self._first: Graph | None = None
        """Held until its turn, so that it is read only once."""

    def findings(self, advance: Callable[[], object] = lambda: None) -> list[Finding]:
        """`advance` is called after each graph."""
        drafts: dict[str, list[Draft]] = defaultdict(list)
        self._first = self.run.graph(self._first_rank()) if self.run.steps else None
        if self._first and self._first.selection:
            raise ConfigError("check needs whole steps, and this run is a selection; check the run that it came from")
        for number in self.run.steps:
            for name, draft in self._step(number, advance):
                drafts[name].append(structs.replace(draft, step=number))
        for pattern in self._declared if self._names else ():
            if not any(fnmatchcase(name, pattern) for name in self._names):
                close = ", ".join(nearest(pattern, self._names))
                raise ConfigError(f"the replicated pattern {pattern!r} matches no parameter; the nearest are {close}")
        kept = (
            self._silencer.filter(structs.replace(draft, rule=name))
            for name, rule in self._rules.items()
            for draft in rule.finish(self.run, drafts[name])
        )
        return fold([draft for draft in kept if draft], self._rules)

    def _first_rank(self) -> int:
        return next(rank for rank, info in self.run.info.items() if info.steps)

    def _step(self, number: int, advance: Callable[[], object]) -> Iterator[tuple[str, Draft]]:
        summaries: dict[int, Summary] = {}
        drafts: dict[str, list[Draft]] = defaultdict(list)
        latest: dict[Structure, Summary] = {}
        for rank in (rank for rank, info in self.run.info.items() if number in info.steps):
            with collector_paused():
                summaries[rank] = self._take(self._read(rank, number), latest, drafts)
                self._first = None
            advance()
        step = StepSummary(self.run, number, summaries, self._replicas)
        # Steps tend to repeat the one before; anything older only takes room.
        current = {structure for structure, _ in step.structures()}
        self._structures = {key: structure for key, structure in self._structures.items() if structure in current}
        for structure, ranks in step.structures():
            self._names.update(structure.traits)
            for name, found in structure.drafts.items():
                drafts[name] += _on(ranks, found)
        for name, rule in self._rules.items():
            yield from ((name, draft) for draft in rule.across(step, drafts[name]))

    def _take(self, graph: Graph, latest: dict[Structure, Summary], drafts: dict[str, list[Draft]]) -> Summary:
        if graph not in self._keys:
            ops = op_hashes(graph)
            self._keys[graph] = ops, structure_key(graph, ops)
        ops, key = self._keys[graph]
        self.groups.add(graph, ops)
        if key not in self._structures:
            flow = Flow(graph)
            self._structures[key] = structure = find_structure(flow)
            whole = graph.origin in ("recorded", "simulated")  # a compiler's graph is only a part of a step
            structure.drafts = {name: list(rule.structure(flow) if whole else ()) for name, rule in self._rules.items()}
        for name, rule in self._rules.items():
            if graph.origin == "recorded" or not rule.needs_real_values:
                drafts[name] += _on([graph.rank], rule.values(graph))
        structure = self._structures[key]
        latest[structure] = summarise(graph, structure, latest.get(structure))
        return latest[structure]


def _on(ranks: Sequence[int], drafts: Iterable[Draft]) -> list[Draft]:
    own = tuple(ranks)
    return [structs.replace(draft, ranks=own) for draft in drafts]


def _whole_shapes(reference: Run) -> dict[str, tuple[int, ...]]:
    if reference.world_size > 1:
        raise ConfigError(f"the reference must be a one-process run, and this one has {reference.world_size} ranks")
    return {name: state.shape for name, state in reference.graph().parameters.items()}
