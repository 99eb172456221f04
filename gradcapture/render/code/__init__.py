"""The `code` format: a graph as a Python function to read. It parses, but only `--format py` runs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradcapture.ir import Value
from gradcapture.ir.collector import collector_paused
from gradcapture.render.code.body import FunctionBody
from gradcapture.render.code.paragraphs import paragraphs
from gradcapture.render.code.statements import INDENT, WIDTH, Statements, commented, filled, view_text
from gradcapture.render.excerpt import JOINT, Excerpt
from gradcapture.render.shown_graph import ShownGraph
from gradcapture.text.notation import counted, printable, quoted, sharding_text, size_text, stats_text, type_text

_GROUPS = {
    "input": "inputs",
    "parameter": "parameters",
    "gathered parameter": "whole parameters, which FSDP gathers",
    "buffer": "buffers",
    "optimizer state": "optimizer state",
    "": "from outside the step",
}
_PHASES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "other": "other work",
}
_FROM = {phase: f"from {text}" for phase, text in _PHASES.items()}


@collector_paused()
def render_code(excerpt: Excerpt) -> str:
    return Listing(excerpt.shown_graph).render(excerpt)


def header(excerpt: Excerpt) -> list[str]:
    """Comment lines. Python reads an encoding from the first two, so those hold none of the user's text."""
    used = excerpt.node_group.paths
    files = [f"{short} is {path}" for path, short in excerpt.files.items() if path in used and short != path]
    lines = [excerpt.title, "", *excerpt.summary()]
    if files:
        lines += ["", *files]
    return [f"# {printable(line)}".rstrip() for line in lines]


class Listing:
    """Renders excerpts of one graph, and spells only once the lines that they have in common."""

    def __init__(self, shown_graph: ShownGraph) -> None:
        self._shown_graph = shown_graph
        self._names = shown_graph.names
        self._definer = shown_graph.graph.dataflow.definer
        self._paragraphs = paragraphs(shown_graph.graph)
        self._parameters: dict[Value, str] = {}
        self._returns: dict[str, str] = {}

    def render(self, excerpt: Excerpt) -> str:
        statements = Statements(self._shown_graph)
        lines = [*header(excerpt), "", "", *self._signature(excerpt)]
        lines += FunctionBody(excerpt, statements).lines(self._paragraphs)
        lines += [INDENT + line for line in self._ending(excerpt, statements)]
        lines.append("")
        return "\n".join(lines)

    def _signature(self, excerpt: Excerpt) -> list[str]:
        groups: dict[str, list[Value]] = {title: [] for title in _GROUPS.values()}
        definer = self._definer
        roles = self._names.roles
        known = self._parameters
        for value in excerpt.takes:
            if value in definer:
                phase = definer[value].phase
                title = "from other modules" if excerpt.phase in (JOINT, phase) else _FROM[phase]
                groups.setdefault(title, []).append(value)
            else:
                role = roles[value][0] if value in roles else ""
                groups[_GROUPS[role if role in _GROUPS else ""]].append(value)
        lines: list[str] = []
        for title, values in groups.items():
            if values:
                lines.append(f"{INDENT}# {title}: {_amount(values)}")
                lines += dict.fromkeys([known.get(value) or self._parameter(value) for value in values])
        name = excerpt.phase
        if name == JOINT:
            name = "selected" if excerpt.graph.selection else "step"
        return [f"def {name}(", *lines, "):"] if lines else [f"def {name}():"]

    def _parameter(self, value: Value) -> str:
        name = self._names[value]
        if "[" in name:
            line = f"{INDENT}{name.partition('[')[0]}: list,"
        else:
            line = commented(f"{INDENT}{name}: {type_text(value)},", self._remarks(value, name))
        self._parameters[value] = line
        return line

    def _remarks(self, value: Value, variable: str) -> list[str]:
        shown_graph = self._shown_graph
        names = self._names
        role, name = names.roles.get(value) or ("", variable)
        if value in self._definer:
            weight = shown_graph.weights.get(value.storage)
            module = self._definer[value].module
            remarks = [module if weight is None or weight is value else f"a view of {names[weight]}"]
        else:
            remarks = [name if name != variable else ""]
        if role == "parameter" and (state := shown_graph.graph.parameters.get(name)):
            if state.aliases:
                remarks.append(f"tied to {', '.join(state.aliases)}")
            if not state.trainable:
                remarks.append("frozen")
        if value.sharding:
            remarks.append(sharding_text(value.sharding))
        if value in names.bases:
            remarks.append(f"is {view_text(value, names)}")
        if value.storage.device != shown_graph.device:
            remarks.append(f"on {value.device}")
        return remarks

    def _ending(self, excerpt: Excerpt, statements: Statements) -> Iterator[str]:
        names = self._names
        lists = [(f"used later by {_PHASES[phase]}", values) for phase, values in excerpt.hands_on.items()]
        for title, values in [*lists, ("updated in place", excerpt.updates)]:
            if values:
                yield f"# {title}: {_amount(values)}"
                wholes = dict.fromkeys([names[value].partition("[")[0] for value in values])
                yield from [f"#   {line}" for line in filled(wholes, WIDTH - 8)]
        yield from statements.declare([snapshot.value for snapshot in excerpt.results.values()])
        if not excerpt.results:
            yield "return"
            return
        yield "return {"
        for name, snapshot in excerpt.results.items():
            if name not in self._returns:
                code = f"{INDENT}{quoted(name)}: {names[snapshot.value]},"
                self._returns[name] = commented(code, [type_text(snapshot.value), stats_text(snapshot)])
            yield self._returns[name]
        yield "}"


def _amount(values: list[Value]) -> str:
    """Views of one storage count once."""
    held: dict[object, int] = {}
    for value in values:
        storage = value.storage
        if value.parts:
            held[storage] = held.get(storage, 0) + value.nbytes
        else:
            total = held.get(storage, 0) + math.prod(value.shape) * value.itemsize
            held[storage] = total if total < storage.nbytes else storage.nbytes
    return f"{counted(len(values), 'tensor')}, {size_text(sum(held.values()))}"
