"""Replays the ranks of a step together, so that each collective is computed and not read back."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence

import torch

from gradcapture.errors import ConfigError
from gradcapture.execute.replay.compare import (
    MatchCriterion,
    as_recorded,
    criterion_for,
    tolerance_for,
)
from gradcapture.execute.replay.connected_machine import ConnectedMachine, Transfer, transfers_of
from gradcapture.execute.replay.one_rank import Replay, Replayer
from gradcapture.ir import Graph, Run
from gradcapture.passes.part import Part

Handed = Mapping[int, Mapping[str, torch.Tensor]]
"""By rank, the contents of inputs that the capture does not hold."""


class Replays(list[Replay]):
    """What replaying a Run gave: one Replay for each step and rank, in that order."""

    @property
    def ok(self) -> bool:
        return all(replay.ok for replay in self)

    def of(self, rank: int | None = None, step: int | None = None) -> Replay:
        """One rank's replay of one step; by default the first of each, as in `Run.graph`."""
        for replay in self:
            if rank in (None, replay.rank) and step in (None, replay.step):
                return replay
        ranks, steps = (sorted({getattr(replay, key) for replay in self}) for key in ("rank", "step"))
        raise ConfigError(f"rank {rank}, step {step} was not replayed; there are ranks {ranks} and steps {steps}")

    def verdict(self) -> str:
        failed = [replay for replay in self if not replay.ok]
        return "; ".join(f"rank {each.rank}, step {each.step}: {each.verdict()}" for each in (failed or self)[:4])


def replay_run(run: Run) -> Replays:
    if not run.steps:
        raise ConfigError("this capture has no step to replay; `gradcapture info` says why")
    return Replays(replay for step in run.steps for replay in replay_together(run.graphs(step)))


def replay_together(graphs: Sequence[Graph], handed: Handed | None = None) -> list[Replay]:
    """A collective with a rank that is not among the graphs is read from the capture, and listed as not recomputed.

    Parts of a step get their inputs from `handed`, or else from a replay of the graphs that they were cut from.
    """
    parts = [graph for graph in graphs if isinstance(graph, Part)]
    if handed is None and any(part.sources for part in parts):
        earlier = _replay([dataclasses.replace(part.whole, outputs=part.sources) for part in parts], {})
        replays = _replay(graphs, {replay.rank: replay.outputs for replay in earlier}, _loosest(earlier))
        for first, replay in zip(earlier, replays, strict=True):
            if replay.mismatches and first.first_node:
                replay.first_node = first.first_node
        return replays
    return _replay(graphs, handed or {})


def _loosest(items: Sequence[MatchCriterion | Replay]) -> MatchCriterion:
    found = max(items, key=lambda item: item.tolerance)
    return MatchCriterion(found.tolerance, found.reason)


def _replay(graphs: Sequence[Graph], handed: Handed, least: MatchCriterion | None = None) -> list[Replay]:
    transfers = transfers_of(graphs)
    with contextlib.ExitStack() as stack:
        criteria = [least or MatchCriterion()]
        for graph in graphs:
            stack.enter_context(as_recorded(graph))
            criteria.append(criterion_for(graph))
        unique = {transfer for launched in transfers.values() for transfer in launched.values()}
        if summed := max((len(transfer.senders) for transfer in unique if transfer.depends_on_order), default=0):
            reason = f"the backend added up {summed} ranks in an order of its own"
            criteria.append(MatchCriterion(max(map(tolerance_for, graphs)), reason))
        ranks = []
        for graph in graphs:
            # A graph that is replayed alone is expected to read its collectives back.
            machine = ConnectedMachine(graph, transfers[graph.rank] if len(graphs) > 1 else {})
            ranks.append(_Rank(machine, Replayer(graph, machine, _loosest(criteria))))
            for name, tensor in handed.get(graph.rank, {}).items():
                machine.put(graph.inputs[name].value, tensor)
        _take_turns(ranks)
        return [rank.replayer.finish() for rank in ranks]


class _Rank:
    def __init__(self, machine: ConnectedMachine, replayer: Replayer) -> None:
        self.machine = machine
        self.replayer = replayer
        self.nodes = deque(machine.graph.nodes)

    def advance(self, force: bool = False) -> Transfer | None:
        """Run up to a wait for a collective that some rank has yet to launch, and return that collective."""
        torch.set_num_threads(min(max(self.machine.graph.threads, 1), 1024))
        while self.nodes and not self.replayer.stopped:
            transfer = self.machine.awaited(self.nodes[0])
            if transfer and transfer.pending and not force:
                return transfer
            self.replayer.run(self.nodes.popleft())
        return None


def _take_turns(ranks: Sequence[_Rank]) -> None:
    blocked: dict[_Rank, Transfer] = {}
    ready = list(ranks)
    while ready:
        blocked |= {rank: transfer for rank in ready if (transfer := rank.advance())}
        ready = [rank for rank, transfer in blocked.items() if not transfer.pending]
        for rank in ready:
            del blocked[rank]
    for rank in blocked:  # Each reports the collective that will never complete.
        rank.advance(force=True)
