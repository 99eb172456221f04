"""The graph of chosen gradients alone."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import overload

from gradcapture.errors import ConfigError
from gradcapture.ir import Graph, Run
from gradcapture.ir.collector import collector_paused
from gradcapture.passes.part import Part, cut_out, outside_backward
from gradcapture.passes.relink import relink
from gradcapture.passes.select.goals import goal_of
from gradcapture.passes.select.liveness import find_needs
from gradcapture.passes.select.local import local_gradients
from gradcapture.passes.select.prune import prune
from gradcapture.passes.select.targets import GradientNames, Targets, no_match, patterns_of, resolve


@overload
def select(source: Graph, /, wrt: str | Iterable[str], *, local: bool = ..., backward_only: bool = ...) -> Graph: ...
@overload
def select(source: Run, /, wrt: str | Iterable[str], *, local: bool = ..., backward_only: bool = ...) -> Run: ...
def select(
    source: Graph | Run, /, wrt: str | Iterable[str], *, local: bool = False, backward_only: bool = False
) -> Graph | Run:
    """Keep only what the gradients of some parameters, markers or inputs need.

        small = gradcapture.select(graph, ["head.weight", "*.attn.*", "input:x"])

    `local` stops at this rank's share of a parameter's gradient, before it is synchronised. `backward_only` leaves
    out the forward pass and takes the saved activations as inputs. Given a Run, it cuts all the ranks together.
    """
    patterns = patterns_of(wrt)
    if isinstance(source, Run):
        return _select_run(source, patterns, local, backward_only)
    if not isinstance(source, Graph):
        raise ConfigError(f"select takes a Graph or a Run, not a {type(source).__name__}; see gradcapture.load")
    names = [GradientNames(source, local)]
    for pattern in patterns:
        if resolve(pattern, names) is None:
            raise no_match(pattern, names, f"on rank {source.rank}" if source.world_size > 1 else "in this step")
    return _select([source], patterns, local, backward_only)[0]


def _select_run(run: Run, patterns: tuple[str, ...], local: bool, backward_only: bool) -> Run:
    """Steps are cut when they are first read. One in which nothing matches has empty graphs."""
    unmatched = list(patterns)
    names = []
    first_graphs = run.graphs(run.steps[0]) if run.steps else []  # Held until the first cut, so read only once.
    for step in run.steps:
        names = [GradientNames(graph, local) for graph in run.graphs(step)]
        unmatched = [pattern for pattern in unmatched if resolve(pattern, names) is None]
        if not unmatched:
            break
    else:
        first = [GradientNames(graph, local) for graph in first_graphs] if len(run.steps) > 1 else []
        where = f"in step {run.steps[0]}" if len(run.steps) == 1 else "in this capture"
        raise no_match(unmatched[0], [*first, *names], where)

    @functools.lru_cache(maxsize=1)
    def cut(step: int) -> dict[int, Graph]:
        graphs = run.graphs(step)
        first_graphs.clear()
        return {graph.rank: graph for graph in _select(graphs, patterns, local, backward_only)}

    return Run(run.info, lambda rank, step, _: cut(step)[rank], run.path)


@collector_paused()
def _select(graphs: Sequence[Graph], patterns: tuple[str, ...], local: bool, backward_only: bool) -> list[Graph]:
    backward_only |= any(isinstance(graph, Part) for graph in graphs)
    graphs = [graph.whole if isinstance(graph, Part) else graph for graph in graphs]
    names = [GradientNames(graph, local) for graph in graphs]
    globs = [found for pattern in patterns if (found := resolve(pattern, names))]
    targets = [_targets(graph, known, globs, local) for graph, known in zip(graphs, names, strict=True)]
    wholes = [dataclasses.replace(graph, selection=patterns) for graph in keep_only(graphs, targets)]
    if not backward_only:
        return wholes
    targets = [chosen.within(whole) for whole, chosen in zip(wholes, targets, strict=True)]
    goals = [
        goal_of(whole, chosen, len(wholes) == whole.world_size, outside)
        for whole, chosen, outside in zip(wholes, targets, outside_backward(wholes), strict=True)
    ]
    pruned = prune(find_needs(goals), targets)
    return [
        cut_out(graph, goal, set(chosen.snapshots()))
        for graph, goal, chosen in zip(pruned, goals, targets, strict=True)
    ]


def keep_only(graphs: Sequence[Graph], targets: Sequence[Targets]) -> list[Graph]:
    pairs = zip(graphs, targets, strict=True)
    goals = [goal_of(graph, chosen, len(graphs) == graph.world_size) for graph, chosen in pairs]
    return [relink(graph) for graph in prune(find_needs(goals), targets)]


def _targets(graph: Graph, names: GradientNames, globs: Sequence[tuple[str, str]], local: bool) -> Targets:
    def keys(kind: str) -> dict[str, None]:
        return {key: None for meant, glob in globs if meant == kind for key in names.gradients(kind, glob)}

    params = keys("param")
    return Targets(
        local_gradients(graph, params) if local else {name: graph.gradients[name] for name in params},
        {name: graph.input_gradients[name] for name in keys("input")},
        {name: list(graph.markers[name]) for name in keys("marker")},
    )
