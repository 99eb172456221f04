"""All ranks' summaries of one step, and what several rules work out from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache

from gradcapture.analysis.flow import Flow
from gradcapture.analysis.pairing import Mismatch, find_mismatches
from gradcapture.analysis.replicas import Drift, Replicas
from gradcapture.analysis.summary import Structure, Summary
from gradcapture.analysis.traffic import Traffic
from gradcapture.ir import Run


class StepSummary:
    def __init__(self, run: Run, number: int, summaries: dict[int, Summary], replicas: Replicas) -> None:
        self.run = run
        self.number = number
        self.summaries = summaries
        self.replicas = replicas
        self.flow: Callable[[int], Flow] = lru_cache(maxsize=2)(lambda rank: Flow(run.graph(rank, number)))
        """Reads a rank's graph again, to explain a fault that the summaries have shown."""

    def structures(self) -> Iterator[tuple[Structure, list[int]]]:
        """Each kind of graph, with the ranks that have it."""
        ranks: dict[Structure, list[int]] = {}
        for rank, summary in self.summaries.items():
            ranks.setdefault(summary.structure, []).append(rank)
        return iter(ranks.items())

    @cached_property
    def drifts(self) -> list[Drift]:
        """The replicas that disagree."""
        return self.replicas.compare(self.number, self.summaries)

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic(self.run, self.number, self.summaries)

    @cached_property
    def mismatches(self) -> list[Mismatch]:
        """Where the ranks' collectives first fail to pair up, for each group or pair of ranks."""
        return find_mismatches(self.traffic)
