"""A graph as a function: its arguments, the ops that it needs, what it returns, and what it takes for granted."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from gradcapture.execute.functionalize import functionalize
from gradcapture.execute.functionalize.aliases import LITERAL, entries, with_explicit_aliases
from gradcapture.execute.functionalize.results import results, with_results
from gradcapture.execute.fx.boundary import MAKES_INPUT, Boundary
from gradcapture.execute.fx.guards import has_data_dependent_shape, python_read_text, reads_into_python
from gradcapture.ir import Constant, Graph, Node, Snapshot, State, Storage, Value
from gradcapture.ir.descriptors import UPDATED
from gradcapture.ir.memory import span
from gradcapture.ir.randomness import is_random
from gradcapture.ir.windows import Bytes
from gradcapture.passes.relink import all_values
from gradcapture.render.names import VariableNames
from gradcapture.torchapi.operators import to_torch

_LARGEST_LITERAL = 1024


class Argument(NamedTuple):
    name: str
    """As the graph has it: "head.weight"."""
    identifier: str
    value: Value
    snapshot: Snapshot | None


@dataclass
class FxProgram:
    graph: Graph
    """With explicit aliases."""
    names: dict[int, str]
    """By value id, the variable names of the readable files."""
    nodes: list[Node] = field(default_factory=list)
    arguments: list[Argument] = field(default_factory=list)
    literals: dict[Value, torch.Tensor] = field(default_factory=dict)
    returns: dict[str, Snapshot] = field(default_factory=dict)
    updates: dict[Value, Snapshot] = field(default_factory=dict)
    """The arguments that get new contents when all ops have run."""
    guarded: set[Node] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    """What holds by construction, or is guarded."""
    unguarded: list[str] = field(default_factory=list)
    """What could make a call differ from the job, unnoticed."""


def program_of(original: Graph, *, functional: bool, guards: bool) -> FxProgram:
    original = with_results(original)
    names = VariableNames(original)
    boundary = Boundary(original)
    graph = boundary.run()
    graph = with_explicit_aliases(functionalize(graph) if functional else graph)
    program = FxProgram(graph, {value.id: names[value] for value in all_values(original)}, notes=boundary.notes)
    program.unguarded += (f"the capture has a gap: {gap.message}" for gap in original.gaps)
    _find_results(program)
    _find_decisions(program, guards)
    _find_nodes(program)
    _find_arguments(program, names, {snapshot.name for snapshot in entries(original)})
    return program


def _find_results(program: FxProgram) -> None:
    graph = program.graph
    literals = {node.args[0] for node in graph.nodes if node.op == LITERAL}
    supplied = {
        snapshot.name: snapshot.value
        for snapshot in reversed(entries(graph))
        if snapshot.value not in graph.dataflow.definer and snapshot.value not in literals
    }
    for name, snapshot in results(graph).items():
        if name.endswith(UPDATED) and name.removesuffix(UPDATED) in supplied:
            program.updates[supplied[name.removesuffix(UPDATED)]] = snapshot
        else:
            program.returns[name] = snapshot
    for state in entries(graph):
        if isinstance(state, State) and state.after and state.value not in program.updates:
            before = state.value
            after = state.after.value
            if state.name not in supplied or (before.shape, before.dtype) != (after.shape, after.dtype):
                program.returns[state.name] = state.after  # The step made it, as Adam's first does its moments.
            elif after.storage is not before.storage:
                program.updates[before] = state.after


def _find_decisions(program: FxProgram, guards: bool) -> None:
    """The loss is read to be logged far more often than to be branched on, and a guard on it could never hold."""
    graph = program.graph
    losses = _losses(graph)
    last_work = max((node.id for node in graph.nodes if node.phase != "other"), default=0)
    for node in graph.nodes:
        if reads_into_python(node) or has_data_dependent_shape(node):
            after_the_work = bool(losses) and node.id > last_work
            logged = reads_into_python(node) and (after_the_work or node.reads[0].storage in losses)
            if guards and not logged:
                program.guarded.add(node)
                program.notes.append(python_read_text(node))
            else:
                program.unguarded.append(python_read_text(node))
    if not any(node.phase == "backward" for node in graph.nodes):
        tracked = (call.name for call in graph.calls if any(value and value.requires_grad for value in call.inputs))
        for name in dict.fromkeys(tracked):
            program.unguarded.append(f"the backward of {name} did not run, so no gradient flows through its forward")


def _losses(graph: Graph) -> set[Storage]:
    """What backward started from, and the same number scaled, cast or moved. A comparison with it is a decision."""
    found = {item.value.storage for name, item in graph.outputs.items() if name.partition("@")[0] == "loss"}
    steps = [
        (node.reads[0].storage, node.writes[0].storage)
        for node in graph.nodes
        if len(node.reads) == len(node.writes) == 1
        and all(value.numel == 1 and "float" in value.dtype for value in (*node.reads, *node.writes))
    ]
    for source, result in reversed(steps):
        if result in found:
            found.add(source)
    for source, result in steps:
        if source in found:
            found.add(result)
    return found


def _find_nodes(program: FxProgram) -> None:
    """Besides what the results need: writes to arguments, assertions, and draws, which move the random stream."""
    graph = program.graph
    roots = [
        node
        for node in graph.nodes
        if node in program.guarded
        or any(value.storage.external for value in node.writes)
        or (node.result is None and not node.writes)
        or (is_random(node) and node.role != MAKES_INPUT)
    ]
    needed = {*roots, *graph.ancestors([*roots, *program.returns.values(), *program.updates.values()])}
    program.nodes = [node for node in graph.nodes if node in needed]


def _find_arguments(program: FxProgram, names: VariableNames, original: set[str]) -> None:
    graph = program.graph
    ends = (*program.returns.values(), *program.updates.values())
    values = (*(value for node in program.nodes for value in node.inputs), *(end.value for end in ends))
    made = {part for value in graph.dataflow.definer for part in value.parts}
    used = dict.fromkeys(value for value in (*values, *program.updates) if value not in graph.dataflow.definer)
    for node in program.nodes:
        value = node.args[0] if node.op == LITERAL else None
        if value in used and value and value.nbytes <= _LARGEST_LITERAL:
            tensor = recorded(graph, value)
            if tensor is not None:
                program.literals[value] = tensor
                del used[value]
    always = {*graph.inputs.values(), *graph.parameters.values(), *graph.buffers.values()}
    taken = set(program.literals) | made
    others: list[Argument] = []
    # Those that the capture does not name come last, in an order that functionalizing does not change.
    for snapshot in entries(graph):
        value = snapshot.value
        if value not in graph.dataflow.definer and value not in taken and (value in used or snapshot in always):
            taken.add(value)
            known = snapshot.name in original or program.names.get(value.id) == snapshot.name
            spelled = program.names[value.id] if known and value.id in program.names else names.fresh(snapshot.name)
            argument = Argument(snapshot.name, spelled, value, snapshot)
            if snapshot.name in original:
                program.arguments.append(argument)
            else:
                others.append(argument)
    for value in used:
        if value not in taken:
            spelled = program.names.get(value.id) or names.fresh(f"tensor_{value.id}")
            others.append(Argument(spelled, spelled, value, None))
    program.arguments += sorted(others, key=lambda argument: argument.identifier)


def recorded(graph: Graph, value: Value) -> torch.Tensor | None:
    """What a tensor from outside held when the step began, on the CPU; None if the capture did not keep it."""
    if value.layout != "strided" or value.conj or value.neg or not value.numel:
        return None
    start, stop = span(value)
    data = bytearray(stop - start)
    kept = Bytes()
    for offset, key in value.storage.saved:
        if offset < stop:
            piece = graph.saved[key]
            low = max(start, offset)
            high = min(stop, offset + len(piece))
            if low < high:
                data[low - start : high - start] = piece[low - offset : high - offset]
                kept.mark(value.storage, low, high, inside=True)
    if not kept.covers(value):
        return None
    dtype = to_torch(Constant("dtype", value.dtype))
    return torch.frombuffer(data, dtype=torch.uint8).clone().view(dtype).as_strided(value.shape, value.strides)
