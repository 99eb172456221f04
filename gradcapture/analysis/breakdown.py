"""A graph's cost by phase, by module and by process group."""

from __future__ import annotations

from collections import defaultdict

from msgspec import Struct

from gradcapture.analysis.cost import Cost, node_costs, total
from gradcapture.ir import Graph


class Breakdown(Struct):
    """A saved activation counts for the op that made it. A part's `peak_bytes` is the most that is live during it."""

    total: Cost
    phases: dict[str, Cost]
    modules: dict[str, Cost]
    """Each module's own ops, without its submodules'."""
    groups: dict[tuple[tuple[int, ...], str], Cost]
    """The collectives of each group, by its ranks and mesh axis."""
    purposes: dict[str, Cost]
    """The parts of the phase "other" that sync and clip."""


def breakdown(graph: Graph) -> Breakdown:
    costs = node_costs(graph)
    phases, modules, groups = defaultdict(list), defaultdict(list), defaultdict(list)
    purposes = defaultdict(list)
    for node, each in zip(graph.nodes, costs, strict=True):
        phases[str(node.phase)].append(each)
        modules[node.module].append(each)
        if node.id in graph.purposes:
            purposes[str(graph.purposes[node.id])].append(each)
        if node.collective:
            groups[node.collective.ranks, node.collective.axis].append(each)
    return Breakdown(
        total(costs),
        {phase: total(parts) for phase, parts in phases.items()},
        {module: total(parts) for module, parts in modules.items()},
        {group: total(parts) for group, parts in groups.items()},
        {purpose: total(parts) for purpose, parts in purposes.items()},
    )
