"""Works out which of the reference's parameters a rank's parameter is, when their names differ.

A pipeline stage or an expert numbers its layers from 0 again, so names can also be the same and mean another layer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from difflib import SequenceMatcher

from gradcapture.ir import Graph, State

Renaming = dict[str, str]
"""The reference's name for each of one rank's parameters that it has too."""


def renamings(reference: dict[str, State], graphs: Sequence[Graph]) -> dict[int, Renaming]:
    """By rank. Best taken from the earliest step, when the weights are still equal to the last bit."""
    known = {alias: name for name, state in reference.items() for alias in state.aliases} | {n: n for n in reference}
    found = {}
    for graph in graphs:
        by_name = {}
        for name, state in graph.parameters.items():
            if each := next((each for each in (name, *state.aliases) if each in known), None):
                by_name[name] = known[each]
        equal = {name for name, to in by_name.items() if _key(graph.parameters[name]) == _key(reference[to])}
        if len(equal) < len(graph.parameters):
            by_value = _by_value(reference, graph.parameters)
            telling = [name for name in by_value if not _constant(graph.parameters[name])]
            if any(name not in equal and by_value[name] != by_name.get(name) for name in telling):
                taken = set(by_value.values())
                by_name = {name: to for name, to in by_name.items() if to not in taken} | by_value
        found[graph.rank] = by_name
    _by_shards(reference, graphs, found)
    return found


def _constant(state: State) -> bool:
    return state.stats is None or state.stats.min >= state.stats.max


def _key(state: State) -> Hashable:
    """Coarse enough to survive the rounding of a few steps. Unique for a shard, or without a fingerprint."""
    stats = state.stats
    if stats is None or (state.sharding and state.sharding.shape != state.shape):
        return state
    numbers = [stats.norm, stats.min, stats.max, *map(abs, stats.sketches[:1])]
    return state.shape, " ".join(f"{number:.2e}" for number in numbers)


def _by_value(reference: dict[str, State], held: dict[str, State]) -> Renaming:
    """Stretches of equal weights. Those that start as constants, as norms do, are told apart by their neighbours."""
    names, others = list(held), list(reference)
    places = defaultdict(list)
    for position, state in enumerate(reference.values()):
        places[_key(state)].append(position)
    anchors = {
        position: found[0]
        for position, state in enumerate(held.values())
        if not _constant(state) and len(found := places.get(_key(state), [])) == 1
    }
    if not anchors:
        return {}
    taken = set(anchors.values())
    for step in (1, -1):  # first within modules, then across them
        _extend(anchors, taken, held, reference, step, within_module=True)
    for step in (-1, 1):
        _extend(anchors, taken, held, reference, step, within_module=False)
    return {names[position]: others[to] for position, to in anchors.items()}


def _extend(
    anchors: dict[int, int],
    taken: set[int],
    held: dict[str, State],
    reference: dict[str, State],
    step: int,
    within_module: bool,
) -> None:
    states, others = list(held.values()), list(reference.values())
    for position, to in list(anchors.items()):
        while 0 <= position + step < len(states) and 0 <= to + step < len(others):
            state, other = states[position + step], others[to + step]
            if position + step in anchors or to + step in taken or state.shape != other.shape:
                break
            if within_module and state.module != states[position].module:
                break
            if not _near(state, other):
                break
            position, to = position + step, to + step
            anchors[position] = to
            taken.add(to)


def _near(state: State, other: State) -> bool:
    return bool(state.stats and other.stats and math.isclose(state.stats.norm, other.stats.norm, rel_tol=1e-2))


def _by_shards(reference: dict[str, State], graphs: Sequence[Graph], found: dict[int, Renaming]) -> None:
    """Match what is left, such as the shards of a layer that has another name, by the norm of all its pieces."""
    used = {to for renaming in found.values() for to in renaming.values()}
    free = {name: state for name, state in reference.items() if name not in used and state.stats}
    pieces: dict[str, list[tuple[int, State]]] = defaultdict(list)
    for graph in graphs if free else ():
        for name, state in graph.parameters.items():
            if name not in found[graph.rank]:
                pieces[name].append((graph.rank, state))
    by_square: dict[str, list[str]] = defaultdict(list)
    for name, state in free.items():
        by_square[_mean_square([state])].append(name)
    for name, holders in pieces.items():
        states = [state for _, state in holders]
        numel = sum(state.value.numel for state in states)
        candidates = [each for each in by_square[_mean_square(states)] if each in free]
        candidates = [each for each in candidates if numel and numel % max(free[each].value.numel, 1) == 0]
        if candidates:  # among constants the most similar name wins, and then the earliest
            to = max(candidates[:16], key=lambda each: SequenceMatcher(None, name, each).ratio())
            del free[to]
            for rank, _ in holders:
                found[rank][name] = to


def _mean_square(states: Sequence[State]) -> str:
    total = sum(state.stats.norm * state.stats.norm if state.stats else math.nan for state in states)
    return f"{total / max(sum(state.value.numel for state in states), 1):.4e}"


def module_renaming(reference: dict[str, State], graph: Graph, renaming: Renaming) -> dict[str, str]:
    """The reference's names for the modules that hold renamed parameters, and for those around them."""
    modules: dict[str, str] = {}
    for name, to in renaming.items():
        if name in graph.parameters and to in reference and name not in (to, *reference[to].aliases):
            path, other = graph.parameters[name].module.split("."), reference[to].module.split(".")
            modules.setdefault(".".join(path), ".".join(other))
            while path and other and path[-1] == other[-1]:
                path, other = path[:-1], other[:-1]
                modules.setdefault(".".join(path), ".".join(other))
    return modules
