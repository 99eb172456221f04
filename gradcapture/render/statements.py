"""One op as a statement of the `code` format."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from gradcapture.ir import Constant, Node, Value
from gradcapture.ir.value import values_in
from gradcapture.render.excerpt import Excerpt
from gradcapture.render.names import LONG_LIST, Names
from gradcapture.render.notation import constant_text, listed, op_text, printable, quoted, type_text

WIDTH = 120
INDENT = "    "
_DEFAULTS = {
    "pin_memory": False,
    "layout": Constant("layout", "strided"),
    "memory_format": Constant("memory_format", "preserve_format"),
}


def literal(item: Any, names: Names) -> str:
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
    lines = [""]
    for part in parts:
        if lines[-1] and len(lines[-1]) + len(part) + 2 > width:
            lines.append("")
        lines[-1] += f" {part}," if lines[-1] else f"{part},"
    return lines


def commented(code: str, remarks: Iterable[str]) -> str:
    text = "; ".join(filter(None, remarks))
    return f"{code}  # {printable(text)}" if text else code


class Statements:
    """Spells the ops of one excerpt in order, declaring long lists and hidden views before their first use."""

    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt, self._names = excerpt, excerpt.names
        self._lists: dict[tuple[Value, ...], str] = {}
        self._declared: set[str] = set()

    def lines(self, node: Node, width: int) -> list[str]:
        before = self.declare(node.inputs)
        arguments = [self._argument(item, node, before, width) for item in node.args]
        for key, item in worth_showing(node.kwargs).items():
            first, *rest = self._argument(item, node, before, width)
            arguments.append([f"{op_text(key).replace('.', '_')}={first}", *rest])
        target, types, after = self._target(node)
        remarks = [types, *self._excerpt.remarks(node)]
        start = f"{target}{op_text(node.op)}("
        line = start + ", ".join(argument[0] for argument in arguments) + ")"
        if all(len(argument) == 1 for argument in arguments):
            if len(line) <= width:
                return [*before, commented(line, remarks), *after]
            body = filled((argument[0] for argument in arguments), width - len(INDENT))
        else:
            body = [text for argument in arguments for text in (*argument[:-1], argument[-1] + ",")]
        return [*before, commented(start, remarks), *(INDENT + text for text in body), ")", *after]

    def declare(self, values: Iterable[Value]) -> list[str]:
        """Statements for those of these values that are views which no op took."""
        lines = []
        for value in values:
            if self._excerpt.is_hidden_view(value) and self._names[value] not in self._declared:
                self._declared.add(self._names[value])
                code = f"{self._names[value]}: {type_text(value)} = {view_text(value, self._names)}"
                lines.append(commented(code, ["shares memory"]))
        return lines

    def _argument(self, item: Any, node: Node, before: list[str], width: int) -> list[str]:
        if not isinstance(item, list | tuple) or len(item) < LONG_LIST:
            return [literal(item, self._names)]
        if all(isinstance(part, Value) for part in item):
            if tuple(item) not in self._lists:
                name = self._lists[tuple(item)] = self._list_name(item, node)
                line = f"{name} = {literal(item, self._names)}"
                parts = filled((self._names[value] for value in item), width - len(INDENT))
                wrapped = [f"{name} = [  # {len(item)} tensors", *(INDENT + text for text in parts), "]"]
                before += [line] if len(line) <= width else wrapped
            return [self._lists[tuple(item)]]
        text = literal(item, self._names)
        if len(text) <= width - 2 * len(INDENT):
            return [text]
        parts = filled((literal(part, self._names) for part in item), width - 2 * len(INDENT))
        return ["[", *(INDENT + text for text in parts), "]"]

    def _list_name(self, values: Sequence[Value], node: Node) -> str:
        """ "parameters_812", "exp_avg_812": after what all the tensors are, and the node that first takes them."""
        roles = [self._names.roles.get(value, ("tensor", "")) for value in values]
        kinds = {name.rpartition(".")[2] if role == "optimizer state" else f"{role}s" for role, name in roles}
        return self._names.shared((node, tuple(values)), f"{kinds.pop() if len(kinds) == 1 else 'tensors'}_{node.id}")

    def _target(self, node: Node) -> tuple[str, str, list[str]]:
        """The left side of the assignment, the types that it has no room for, and statements to follow."""
        names, definer = self._names, self._excerpt.graph.dataflow.definer
        new = [value for value in node.outputs if definer.get(value) is node]
        if not new:
            return "", "", []
        if node in names.lists:
            whole = self._lists[tuple(node.result)] = names.lists[node]
            elements = ((names[value], value, f"{whole}[{index}]") for index, value in enumerate(node.result))
            after = [f"{name}: {type_text(value)} = {element}" for name, value, element in elements if name != element]
            return f"{whole} = ", listed([type_text(value) for value in new]), after
        if isinstance(node.result, Value):
            return f"{names[node.result]}: {type_text(node.result)} = ", "", []
        types = [type_text(value) for value in new]
        return (
            f"{self._pattern(node.result, set(new))} = ",
            types[0] + " each" if _same(types) else ", ".join(types),
            [],
        )

    def _pattern(self, result: Any, new: set[Value], nested: bool = False) -> str:
        if isinstance(result, list | tuple) and any(value in new for value in values_in(result)):
            parts = ", ".join(self._pattern(part, new, nested=True) for part in result)
            return f"[{parts}]" if nested or len(result) == 1 else parts
        return self._names[result] if isinstance(result, Value) and result in new else "_"


def view_text(value: Value, names: Names) -> str:
    """How a view that no op took lies in its base: `bucket_3[32:64].view(4, 8)`."""
    base = names.bases[value]
    text = names[base]
    if value.dtype != base.dtype:
        text += f".view({constant_text(Constant('dtype', value.dtype))})"
    elif (value.shape, value.strides, value.offset) == (base.shape, base.strides, base.offset):
        return f"{text}.data"
    if not (_contiguous(base) and _contiguous(value)):
        return f"{text}.as_strided({list(value.shape)}, {list(value.strides)}, {value.offset})"
    if value.nbytes != base.nbytes:
        start = value.offset - base.offset * base.itemsize // value.itemsize
        text += f"{'' if len(base.shape) == 1 else '.view(-1)'}[{start}:{start + value.numel}]"
        if len(value.shape) == 1:
            return text
    return f"{text}.view({', '.join(map(str, value.shape)) or '[]'})"


def _contiguous(value: Value) -> bool:
    dims = enumerate(zip(value.shape, value.strides, strict=True))
    return all(size == 1 or stride == math.prod(value.shape[dim + 1 :]) for dim, (size, stride) in dims)


def _same(parts: Sequence[str]) -> bool:
    return len(parts) > 1 and len(set(parts)) == 1


def _repeats(parts: Sequence[str]) -> bool:
    return len(parts) > LONG_LIST and _same(parts)
