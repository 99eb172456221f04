"""One op as a statement of the `code` format."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from gradcapture.ir import Constant, Node, Value
from gradcapture.ir.memory import is_contiguous
from gradcapture.ir.value import values_in
from gradcapture.render.names import LONG_LIST, VariableNames
from gradcapture.render.shown_graph import ShownGraph
from gradcapture.text.notation import constant_text, listed, op_text, printable, quoted, type_text

WIDTH = 120
INDENT = "    "
_DEFAULTS = {
    "pin_memory": False,
    "layout": Constant("layout", "strided"),
    "memory_format": Constant("memory_format", "preserve_format"),
}


def literal(item: Any, names: VariableNames) -> str:
    """An argument as Python would spell it."""
    if isinstance(item, Value):
        return names[item]
    if isinstance(item, Constant):
        return constant_text(item)
    if isinstance(item, str):
        return quoted(item)
    if isinstance(item, list | tuple):
        parts = [literal(part, names) for part in item]
        return f"[{parts[0]}] * {len(parts)}" if _repeats(parts) else f"[{', '.join(parts)}]"
    if isinstance(item, dict):
        return "{" + ", ".join(f"{literal(key, names)}: {literal(part, names)}" for key, part in item.items()) + "}"
    return repr(item)


def worth_showing(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without the defaults that torch's factories spell out."""
    return {key: item for key, item in kwargs.items() if key not in _DEFAULTS or _DEFAULTS[key] != item}


def filled(parts: Iterable[str], width: int) -> list[str]:
    """Comma-separated parts, as many to a line as fit."""
    lines = []
    line = ""
    for part in parts:
        if not line:
            line = f"{part},"
        elif len(line) + len(part) + 2 <= width:
            line = f"{line} {part},"
        else:
            lines.append(line)
            line = f"{part},"
    lines.append(line)
    return lines


def commented(code: str, remarks: Iterable[str]) -> str:
    text = "; ".join(filter(None, remarks))
    return f"{code}  # {printable(text)}" if text else code


class Statements:
    """Spells the ops of one excerpt in order, declaring long lists and hidden views before their first use."""

    def __init__(self, shown_graph: ShownGraph) -> None:
        self._shown_graph = shown_graph
        self._names = shown_graph.names
        self._lists: dict[tuple[Value, ...], str] = {}
        self._declared: set[str] = set()
        self._alike = True
        self._literals: dict[int, str] = {}
        """By the id of an argument. Like nodes share theirs, and the graph keeps them alive."""

    def lines(self, nodes: list[Node], width: int) -> tuple[list[str], bool]:
        """The nodes' statements, and whether they read the same whatever has been declared before.

        This loop is most of the cost of a capture's readable files, so the usual statement is spelled in line.
        """
        shown_graph = self._shown_graph
        names = self._names
        made = self._names.made
        literals = self._literals
        lines: list[str] = []
        self._alike = True
        for node in nodes:
            if shown_graph.hidden_views:
                lines += self.declare(shown_graph.graph.dataflow.inputs[node])
            arguments = []
            for item in node.args:
                if type(item) is Value:
                    arguments.append(names[item])
                else:
                    arguments.append(literals.get(id(item)) or self._argument(item, node, lines, width))
            if node.kwargs:
                for key, item in worth_showing(node.kwargs).items():
                    text = literals.get(id(item)) or self._argument(item, node, lines, width)
                    arguments.append(_keyword(key) + text)
            remarks = shown_graph.remarks(node)
            after = None
            if node not in made:
                start = op_text(node.op)
            elif type(result := node.result) is Value:
                start = f"{names[result]}: {type_text(result)} = {op_text(node.op)}"
            else:
                target, types, after = self._targets(node, made[node])
                start = f"{target} = {op_text(node.op)}"
                remarks = [types, *remarks]
            line = f"{start}({', '.join(arguments)})"
            if len(line) <= width:
                lines.append(commented(line, remarks) if remarks else line)
            else:
                lines.append(commented(f"{start}(", remarks) if remarks else f"{start}(")
                wrapped = _spread(arguments) if "\n" in line else filled(arguments, width - len(INDENT))
                for text in wrapped:
                    lines.append(INDENT + text)
                lines.append(")")
            if after:
                lines += after
        return lines, self._alike

    def declare(self, values: Iterable[Value]) -> list[str]:
        """Statements for those of these values that are views which no op took."""
        lines = []
        for value in values:
            if value in self._shown_graph.hidden_views:
                self._alike = False
                if self._names[value] not in self._declared:
                    self._declared.add(self._names[value])
                    code = f"{self._names[value]}: {type_text(value)} = {view_text(value, self._names)}"
                    lines.append(commented(code, ["shares memory"]))
        return lines

    def _argument(self, item: Any, node: Node, before: list[str], width: int) -> str:
        """A long list of tensors is declared in `before`. A long list of other things may take several lines."""
        if not isinstance(item, list | tuple) or len(item) < LONG_LIST:
            text = self._literals[id(item)] = literal(item, self._names)
            return text
        if all(isinstance(part, Value) for part in item):
            self._alike = False
            if tuple(item) not in self._lists:
                name = self._lists[tuple(item)] = self._list_name(item, node)
                line = f"{name} = {literal(item, self._names)}"
                parts = filled((self._names[value] for value in item), width - len(INDENT))
                wrapped = [f"{name} = [  # {len(item)} tensors", *(INDENT + text for text in parts), "]"]
                before += [line] if len(line) <= width else wrapped
            return self._lists[tuple(item)]
        text = literal(item, self._names)
        if len(text) <= width - 2 * len(INDENT):
            return text
        parts = filled((literal(part, self._names) for part in item), width - 2 * len(INDENT))
        return "\n".join(["[", *(INDENT + text for text in parts), "]"])

    def _list_name(self, values: Sequence[Value], node: Node) -> str:
        """ "parameters_812", "exp_avg_812": after what all the tensors are, and the node that first takes them."""
        roles = [self._names.roles.get(value, ("tensor", "")) for value in values]
        kinds = {name.rpartition(".")[2] if role == "optimizer state" else f"{role}s" for role, name in roles}
        return self._names.shared((node, tuple(values)), f"{kinds.pop() if len(kinds) == 1 else 'tensors'}_{node.id}")

    def _targets(self, node: Node, new: Sequence[Value]) -> tuple[str, str, list[str]]:
        """For several results: the left side of the assignment, their types, and statements to follow."""
        names = self._names
        types = [type_text(value) for value in new]
        if node not in names.lists:
            summary = f"{types[0]} each" if _same(types) else ", ".join(types)
            return self._pattern(node.result, set(new)), summary, []
        whole = self._lists[tuple(node.result)] = names.lists[node]
        self._alike = False
        elements = ((names[value], value, f"{whole}[{index}]") for index, value in enumerate(node.result))
        after = [f"{name}: {type_text(value)} = {element}" for name, value, element in elements if name != element]
        return whole, listed(types), after

    def _pattern(self, result: Any, new: set[Value], nested: bool = False) -> str:
        if isinstance(result, Value):
            return self._names[result] if result in new else "_"
        if not isinstance(result, list | tuple) or new.isdisjoint(values_in(result)):
            return "_"
        parts = ", ".join([self._pattern(part, new, nested=True) for part in result])
        return f"[{parts}]" if nested or len(result) == 1 else parts


def _spread(arguments: list[str]) -> list[str]:
    """Each argument on lines of its own."""
    return [line for argument in arguments for line in f"{argument},".split("\n")]


@functools.lru_cache(maxsize=1024)
def _keyword(key: str) -> str:
    return op_text(key).replace(".", "_") + "="


def view_text(value: Value, names: VariableNames) -> str:
    """How a view that no op took lies in its base: `bucket_3[32:64].view(4, 8)`."""
    base = names.bases[value]
    text = names[base]
    if value.dtype != base.dtype:
        text += f".view({constant_text(Constant('dtype', value.dtype))})"
    elif (value.shape, value.strides, value.offset) == (base.shape, base.strides, base.offset):
        return f"{text}.data"
    if not (is_contiguous(base.shape, base.strides) and is_contiguous(value.shape, value.strides)):
        return f"{text}.as_strided({list(value.shape)}, {list(value.strides)}, {value.offset})"
    if value.nbytes != base.nbytes:
        start = value.offset - base.offset * base.itemsize // value.itemsize
        if len(base.shape) != 1:
            text += ".view(-1)"
        text += f"[{start}:{start + value.numel}]"
        if len(value.shape) == 1:
            return text
    return f"{text}.view({', '.join(map(str, value.shape)) or '[]'})"


def _same(parts: Sequence[str]) -> bool:
    return len(parts) > 1 and len(set(parts)) == 1


def _repeats(parts: Sequence[str]) -> bool:
    return len(parts) > LONG_LIST and _same(parts)
