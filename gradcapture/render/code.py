"""The `code` format: a graph as a Python function to read. It parses, but only `--format py` runs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradcapture.ir import Node, Snapshot, Source, Value
from gradcapture.render.blocks import Block, timeline
from gradcapture.render.excerpt import JOINT, Excerpt
from gradcapture.render.notation import (
    clipped,
    counted,
    identifier,
    printable,
    quoted,
    sharding_text,
    size_text,
    stats_text,
    type_text,
)
from gradcapture.render.statements import INDENT, WIDTH, Statements, commented, filled, view_text

_GROUPS = {
    "input": "inputs",
    "parameter": "parameters",
    "gathered parameter": "whole parameters, which FSDP gathers",
    "buffer": "buffers",
    "optimizer state": "optimizer state",
    "": "from outside the step",
}


def render_code(excerpt: Excerpt) -> str:
    lines = [*header(excerpt), "", "", *_signature(excerpt), *_Body(excerpt).lines()]
    return "\n".join(lines) + "\n"


def header(excerpt: Excerpt) -> list[str]:
    """Comment lines. Python reads an encoding from the first two, so those hold none of the user's text."""
    used = {node.source.file for node in excerpt.nodes if node.source}
    files = [f"{short} is {path}" for path, short in excerpt.files.items() if path in used and short != path]
    lines = [excerpt.title, "", *excerpt.summary(), *([""] if files else []), *files]
    return [f"# {printable(line)}".rstrip() for line in lines]


def _signature(excerpt: Excerpt) -> list[str]:
    names, definer = excerpt.names, excerpt.graph.dataflow.definer
    groups: dict[str, list[Value]] = {title: [] for title in _GROUPS.values()}
    for value in excerpt.takes:
        if value in definer:
            phase = definer[value].phase
            title = "from other modules" if excerpt.phase in (JOINT, phase) else f"from {_phase_text(phase)}"
        else:
            title = _GROUPS.get(names.roles.get(value, ("",))[0], _GROUPS[""])
        groups.setdefault(title, []).append(value)
    lines: list[str] = []
    for title, values in groups.items():
        if values:
            lines.append(f"# {title}: {_amount(values)}")
            lines += dict.fromkeys(_parameter(value, excerpt) for value in values)
    name = {JOINT: "selected" if excerpt.graph.selection else "step"}.get(excerpt.phase, excerpt.phase)
    return [f"def {name}(", *(INDENT + line for line in lines), "):"] if lines else [f"def {name}():"]


def _parameter(value: Value, excerpt: Excerpt) -> str:
    names = excerpt.names
    whole, element, _ = names[value].partition("[")
    if element:
        return f"{whole}: list,"
    role, name = names.roles.get(value, ("", whole))
    state = excerpt.graph.parameters.get(name) if role == "parameter" else None
    maker = excerpt.graph.dataflow.definer.get(value)
    remarks = [
        _origin(maker, value, excerpt) if maker else name if name != whole else "",
        f"tied to {', '.join(state.aliases)}" if state and state.aliases else "",
        "frozen" if state and not state.trainable else "",
        sharding_text(value.sharding) if value.sharding else "",
        f"is {view_text(value, names)}" if value in names.bases else "",
        f"on {value.device}" if value.device != excerpt.device else "",
    ]
    return commented(f"{whole}: {type_text(value)},", remarks)


def _origin(maker: Node, value: Value, excerpt: Excerpt) -> str:
    weight = excerpt.weights.get(value.storage)
    return maker.module if weight is None or weight is value else f"a view of {excerpt.names[weight]}"


def _amount(values: list[Value]) -> str:
    """Views of one storage count once."""
    held: dict[object, int] = {}
    for value in values:
        total = held.get(value.storage, 0) + value.nbytes
        held[value.storage] = total if value.parts else min(total, value.storage.nbytes)
    return f"{counted(len(values), 'tensor')}, {size_text(sum(held.values()))}"


def _scope(node: Node) -> str:
    """The label of a `record_function`, unless it is the one that a wrapper puts around the whole model."""
    return "" if node.scope.endswith("DataParallel.forward") else node.scope


def _phase_text(phase: str) -> str:
    return {"optimizer": "the optimizer", "other": "other work"}.get(phase, f"the {phase} pass")


class _Body:
    """Writes the statements under comments that say where they come from, inside `with` blocks."""

    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt, self._names = excerpt, excerpt.names
        self._statements = Statements(excerpt)
        self._lines: list[str] = []
        self._open: list[Block] = []
        self._banner: str | None = None
        self._heading: tuple[str, object] | None = None
        self._quoted: object = None
        self._microbatches = any(node.microbatch for node in excerpt.graph.nodes)
        self._shown = {*excerpt.takes, *(value for node in excerpt.nodes for value in node.outputs)}

    def lines(self) -> list[str]:
        for item, blocks in timeline(self._excerpt.graph):
            if not self._excerpt.has(item):
                continue
            self._enter(item, blocks)
            self._head(item)
            if isinstance(item, Node):
                self._add(self._statements.lines(item, WIDTH - len(INDENT) * (len(self._open) + 1)))
            else:
                self._add(self._statements.declare([item.value]))
                code = f"log_tensor({self._names[item.value]}, {quoted(item.name)})"
                self._add([commented(code, [type_text(item.value), stats_text(item)])])
        self._close(0)
        self._space()
        self._add(self._ending())
        return self._lines

    def _add(self, lines: Iterable[str]) -> None:
        indent = INDENT * (len(self._open) + 1)
        self._lines += (indent + line for line in lines)

    def _space(self) -> None:
        if self._lines and self._lines[-1] and not self._lines[-1].endswith("):"):
            self._lines.append("")

    def _enter(self, item: Node | Snapshot, blocks: tuple[Block, ...]) -> None:
        kept = 0
        while kept < min(len(blocks), len(self._open)) and blocks[kept] == self._open[kept]:
            kept += 1
        self._close(kept)
        parts: list[str] = [item.phase] if self._excerpt.phase == JOINT else []
        if self._microbatches and item.phase in ("forward", "backward"):
            parts.append(f"micro-batch {item.microbatch}")
        if parts and ", ".join(parts) != self._banner:
            self._banner, self._heading, self._quoted = ", ".join(parts), None, None
            self._space()
            self._add([f"# ======== {self._banner} ".ljust(80, "=")])
        for block in blocks[kept:]:
            self._space()
            self._add([f"with {self._opening(block)}:"])
            self._open.append(block)
            self._heading = None

    def _opening(self, block: Block) -> str:
        if block.call:
            given = block.call.inputs if block.kind == "forward" else block.call.grad_outputs
            return f"{identifier(block.call.name)}.{block.kind}({self._tensors(given, '...')})"
        return f"{identifier(block.region.kind)}({quoted(block.region.name)})" if block.region else "recompute()"

    def _close(self, depth: int) -> None:
        while len(self._open) > depth:
            kind, call, _ = self._open[-1]
            if call and kind == "forward":
                saved = [f"ctx.save_for_backward({self._tensors(call.saved)})"] if call.saved else []
                kept = (f"ctx.{identifier(key)} = {self._tensors([value])}" for key, value in call.attributes.items())
                self._add([*saved, *kept])
            returned = () if call is None else call.outputs if kind == "forward" else call.grad_inputs
            if call and returned:
                self._add([f"# {printable(call.name)}.{kind} returns {self._tensors(returned)}"])
            self._open.pop()
            self._heading = None

    def _tensors(self, values: Iterable[Value | None], otherwise: str = "None") -> str:
        """A selection may have cut away some of a Function's tensors."""
        if self._excerpt.graph.selection:
            return ", ".join(self._names[value] if value and value in self._shown else "..." for value in values)
        return ", ".join(otherwise if value is None else self._names[value] for value in values)

    def _head(self, item: Node | Snapshot) -> None:
        """Say where the next statements come from, if that has changed. A line's text is not repeated at once."""
        source = item.source
        line = source and (source.file, source.line)
        what, caller = [item.module], None
        if isinstance(item, Node):
            what += ["" if item.recompute else self._excerpt.differentiates(item), _scope(item)]
            caller = source.caller if source and item.collective else None
        elif self._heading and self._heading[1] == line:
            return
        title = " | ".join(filter(None, what))
        if (title, line) != self._heading:
            self._heading = title, line
            place = (
                "" if source is None else self._excerpt.place(source) if line == self._quoted else self._quote(source)
            )
            self._quoted = line or self._quoted
            lines = (
                [title, place] if len(title) + len(place) > WIDTH - 12 else [" | ".join(filter(None, (title, place)))]
            )
            self._space()
            self._add(f"# {printable(text)}" for text in lines if text)
        if caller:
            self._add([f"# called from {printable(self._quote(caller))}"])

    def _quote(self, source: Source) -> str:
        return self._excerpt.place(source) + (f": {clipped(source.text.strip(), 160)}" if source.text else "")

    def _ending(self) -> Iterator[str]:
        excerpt, names = self._excerpt, self._names
        lists = [(f"used later by {_phase_text(phase)}", values) for phase, values in excerpt.hands_on.items()]
        for title, values in [*lists, ("updated in place", excerpt.updates)]:
            if values:
                yield f"# {title}: {_amount(values)}"
                wholes = dict.fromkeys(names[value].partition("[")[0] for value in values)
                yield from (f"#   {line}" for line in filled(wholes, WIDTH - 8))
        yield from self._statements.declare(snapshot.value for snapshot in excerpt.results.values())
        if not excerpt.results:
            yield "return"
            return
        yield "return {"
        for name, snapshot in excerpt.results.items():
            code = f"{INDENT}{quoted(name)}: {names[snapshot.value]},"
            yield commented(code, [type_text(snapshot.value), stats_text(snapshot)])
        yield "}"
