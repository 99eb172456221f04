"""Works out which of the reference's parameters a rank's parameter is, when their names differ.

A pipeline stage or an expert numbers its layers from 0 again, so names can also be the same and mean another layer.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from difflib import SequenceMatcher

from msgspec import structs

from gradcapture.checks.diff.values.shards import wholes_by_rank
from gradcapture.checks.diff.values.tensors import TensorSummary, snapshot_summary
from gradcapture.ir import Graph, State

Renaming = dict[str, str]
"""The reference's name for each of one rank's parameters that it has too."""


def renamings(reference: dict[str, State], graphs: Sequence[Graph]) -> dict[int, Renaming]:
    """By rank. Best taken from the earliest step, when the weights are still equal to the last bit."""
    names_by_alias = {alias: name for name, state in reference.items() for alias in state.aliases}
    names_by_alias.update({name: name for name in reference})
    found = {}
    for rank, held in _with_shards_joined(graphs).items():
        by_name = _by_name(names_by_alias, held)
        found[rank] = _corrected_by_value(by_name, reference, held)
    _add_matches_by_shards(reference, graphs, found)
    return found


def _with_shards_joined(graphs: Sequence[Graph]) -> dict[int, dict[str, State]]:
    """Each rank's parameters, with the whole's shape and fingerprint where a part of the job shares out a tensor.

    One that all the ranks share out has the same meaning on each, and is left as it is.
    """
    held = {graph.rank: dict(graph.parameters) for graph in graphs}
    pieces: dict[str, list[TensorSummary]] = defaultdict(list)
    for graph in graphs:
        for name, state in graph.parameters.items():
            sharding = state.sharding
            if sharding is None or math.prod(map(len, sharding.groups)) == graph.world_size:
                continue
            if piece := snapshot_summary(graph, state):
                pieces[name].append(piece)
    for name, shards in pieces.items():
        for rank, whole in wholes_by_rank(shards).items():
            state = held[rank][name]
            value = structs.replace(state.value, shape=whole.shape, sharding=None)
            held[rank][name] = structs.replace(state, value=value, stats=whole.stats)
    return held


def _by_name(names_by_alias: dict[str, str], held: dict[str, State]) -> Renaming:
    renaming = {}
    for name, state in held.items():
        for alias in (name, *state.aliases):
            if alias in names_by_alias:
                renaming[name] = names_by_alias[alias]
                break
    return renaming


def _corrected_by_value(by_name: Renaming, reference: dict[str, State], held: dict[str, State]) -> Renaming:
    """If some weight says that its name misleads, the weights decide wherever they can."""
    confirmed = {name for name, match in by_name.items() if _value_key(held[name]) == _value_key(reference[match])}
    if len(confirmed) == len(held):
        return by_name
    by_value = _by_value(reference, held)
    informative = [name for name in by_value if name not in confirmed and not _constant(held[name])]
    if all(by_value[name] == by_name.get(name) for name in informative):
        return by_name
    taken = set(by_value.values())
    kept = {name: match for name, match in by_name.items() if match not in taken}
    return kept | by_value


def _constant(state: State) -> bool:
    return state.stats is None or state.stats.min >= state.stats.max


def _value_key(state: State) -> Hashable:
    """Coarse enough to survive the rounding of a few steps. Unique for a shard, or without a fingerprint."""
    stats = state.stats
    if stats is None or (state.sharding and state.sharding.shape != state.shape):
        return state
    numbers = [stats.norm, stats.min, stats.max, *map(abs, stats.sketches[:1])]
    return state.shape, " ".join(f"{number:.2e}" for number in numbers)


def _by_value(reference: dict[str, State], held: dict[str, State]) -> Renaming:
    """Stretches of equal weights. Those that start as constants, as norms do, are told apart by their neighbours."""
    own_states = list(held.values())
    reference_states = list(reference.values())
    positions_by_key = defaultdict(list)
    for position, state in enumerate(reference_states):
        positions_by_key[_value_key(state)].append(position)

    matches: dict[int, int] = {}  # from a position among the rank's parameters to one among the reference's
    for position, state in enumerate(own_states):
        equal = positions_by_key.get(_value_key(state), [])
        if len(equal) == 1 and not _constant(state):
            matches[position] = equal[0]
    for direction in (1, -1):
        _match_neighbours(matches, own_states, reference_states, direction, within_module=True)
    for direction in (-1, 1):
        _match_neighbours(matches, own_states, reference_states, direction, within_module=False)

    own_names = list(held)
    reference_names = list(reference)
    return {own_names[position]: reference_names[match] for position, match in matches.items()}


def _match_neighbours(
    matches: dict[int, int], own_states: list[State], reference_states: list[State], direction: int, within_module: bool
) -> None:
    """From each match, go on along both lists for as long as the next two parameters are free and alike."""
    taken = set(matches.values())
    for position, match in list(matches.items()):
        module = own_states[position].module
        while True:
            position += direction
            match += direction
            if not (0 <= position < len(own_states) and 0 <= match < len(reference_states)):
                break
            if position in matches or match in taken or not _near(own_states[position], reference_states[match]):
                break
            if within_module and own_states[position].module != module:
                break
            matches[position] = match
            taken.add(match)


def _near(state: State, other: State) -> bool:
    if state.shape != other.shape or state.stats is None or other.stats is None:
        return False
    return math.isclose(state.stats.norm, other.stats.norm, rel_tol=1e-2)


def _add_matches_by_shards(reference: dict[str, State], graphs: Sequence[Graph], found: dict[int, Renaming]) -> None:
    """Match what is left, such as the shards of a layer that has another name, by the norm of all its pieces."""
    used = {match for renaming in found.values() for match in renaming.values()}
    free = {name: state for name, state in reference.items() if name not in used and state.stats}
    if not free:
        return
    by_mean_square: dict[str, list[str]] = defaultdict(list)
    for name, state in free.items():
        by_mean_square[_mean_square([state])].append(name)

    shards_by_name: dict[str, dict[int, State]] = defaultdict(dict)
    for graph in graphs:
        for name, state in graph.parameters.items():
            if name not in found[graph.rank]:
                shards_by_name[name][graph.rank] = state

    for name, shards in shards_by_name.items():
        numel = sum(state.value.numel for state in shards.values())
        candidates = [each for each in by_mean_square[_mean_square(list(shards.values()))] if each in free]
        candidates = [each for each in candidates if numel and numel % max(free[each].value.numel, 1) == 0]
        if candidates:  # among constants the most similar name wins, and then the earliest
            match = max(candidates[:16], key=lambda each: SequenceMatcher(None, name, each).ratio())
            del free[match]
            for rank in shards:
                found[rank][name] = match


def _mean_square(states: Sequence[State]) -> str:
    """Of all their elements, rounded so that it can serve as a key."""
    total = sum(state.stats.norm * state.stats.norm if state.stats else math.nan for state in states)
    numel = sum(state.value.numel for state in states)
    return f"{total / max(numel, 1):.4e}"


def module_renaming(
    reference: dict[str, State], graph: Graph, renaming: Renaming, users: Callable[[str], Collection[str]]
) -> dict[str, str]:
    """The reference's names for the modules that hold renamed parameters, and for those around them.

    `users` gives the reference's modules that compute with a parameter. A last stage's head has its own copy of a
    weight that the reference keeps in its embedding, and is not for that reason the embedding.
    """
    modules: dict[str, str] = {}
    for name, match in renaming.items():
        if name not in graph.parameters or match not in reference:
            continue
        if name == match or name in reference[match].aliases:
            continue
        own_path = graph.parameters[name].module.split(".")
        reference_path = reference[match].module.split(".")
        if own_path[-1] != reference_path[-1]:
            namesakes = (user.split(".") for user in users(match) if user.rpartition(".")[2] == own_path[-1])
            reference_path = next(namesakes, reference_path)
        modules.setdefault(".".join(own_path), ".".join(reference_path))
        while own_path and reference_path and own_path[-1] == reference_path[-1]:
            own_path.pop()
            reference_path.pop()
            modules.setdefault(".".join(own_path), ".".join(reference_path))
    return modules
