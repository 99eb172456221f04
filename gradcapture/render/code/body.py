"""The body of the function that the `code` format writes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from gradcapture.ir import FunctionCall, Node, Snapshot, Source, Value
from gradcapture.render.blocks import EnclosingBlock
from gradcapture.render.code.paragraphs import Paragraph
from gradcapture.render.code.statements import INDENT, WIDTH, Statements, commented
from gradcapture.render.excerpt import JOINT, Excerpt
from gradcapture.text.notation import clipped, identifier, printable, quoted, stats_text, type_text


class FunctionBody:
    """Writes the statements under comments that say where they come from, inside `with` blocks."""

    def __init__(self, excerpt: Excerpt, statements: Statements) -> None:
        self._excerpt = excerpt
        self._names = excerpt.names
        self._statements = statements
        self._lines: list[str] = []
        self._open: tuple[EnclosingBlock, ...] = ()
        self._indent = INDENT
        self._banner: str | None = None
        self._heading: tuple[str, object] | None = None
        self._quoted: object = None
        self._project_line: object = None
        self._sources: dict[int, tuple[object, str, str]] = {id(None): (None, "", "")}
        """By the id of a Source, which is slow to hash: what `_source` gives."""

    def lines(self, paragraphs: list[Paragraph]) -> list[str]:
        """The excerpt's share of its graph's paragraphs. One item may hold several lines."""
        microbatches = any(paragraph.first.microbatch for paragraph in paragraphs if paragraph.nodes)
        phase = None
        microbatch = None
        for paragraph in self._own(paragraphs):
            first = paragraph.first
            if paragraph.blocks != self._open or first.phase != phase or first.microbatch != microbatch:
                phase = first.phase
                microbatch = first.microbatch
                self._enter(first, paragraph.blocks, microbatches)
            if isinstance(first, Node):
                if paragraph.title is None:
                    paragraph.title = self._title(first)
                self._head(paragraph.title, first.source)
                if first.source and first.source.caller:
                    self._name_callers(first.source, first.collective is not None)
                self._lines.append(paragraph.text or self._spell(paragraph))
            else:
                self._mark(first)
        self._close(0)
        self._space()
        return self._lines

    def _own(self, paragraphs: list[Paragraph]) -> list[Paragraph]:
        excerpt = self._excerpt
        phase = excerpt.phase
        own = paragraphs if phase == JOINT else [each for each in paragraphs if each.first.phase == phase]
        return own if excerpt.module is None else [each for each in own if excerpt.has(each.first)]

    def _name_callers(self, source: Source, is_collective: bool) -> None:
        """A collective's caller; and for an installed package's line, the project's, where that has changed."""
        callers = [source.caller] if is_collective else []
        project = source.project
        if project is not None and project is not source:
            line = self._source(project)[0]
            if line != self._project_line and project not in callers:
                callers.append(project)
            self._project_line = line
        self._add([f"# called from {printable(self._source(caller)[2])}" for caller in callers])

    def _spell(self, paragraph: Paragraph) -> str:
        lines, alike = self._statements.lines(paragraph.nodes, WIDTH - len(self._indent))
        text = self._indent + f"\n{self._indent}".join(lines)
        if alike:
            paragraph.text = text
        return text

    def _mark(self, marker: Snapshot) -> None:
        if not (self._heading and self._heading[1] == self._source(marker.source)[0]):
            self._head(marker.module, marker.source)
        self._add(self._statements.declare([marker.value]))
        code = f"log_tensor({self._names[marker.value]}, {quoted(marker.name)})"
        self._add([commented(code, [type_text(marker.value), stats_text(marker)])])

    def _add(self, lines: Iterable[str]) -> None:
        self._lines += [self._indent + line for line in lines]

    def _space(self) -> None:
        if self._lines and self._lines[-1] and not self._lines[-1].endswith("):"):
            self._lines.append("")

    def _nest(self, blocks: tuple[EnclosingBlock, ...]) -> None:
        self._open = blocks
        self._indent = INDENT * (len(blocks) + 1)
        self._heading = None

    def _enter(self, item: Node | Snapshot, blocks: tuple[EnclosingBlock, ...], microbatches: bool) -> None:
        kept = 0
        while kept < min(len(blocks), len(self._open)) and blocks[kept] == self._open[kept]:
            kept += 1
        self._close(kept)
        parts: list[str] = [item.phase] if self._excerpt.phase == JOINT else []
        if microbatches and item.phase in ("forward", "backward"):
            parts.append(f"micro-batch {item.microbatch}")
        if parts and ", ".join(parts) != self._banner:
            self._banner = ", ".join(parts)
            self._heading = None
            self._quoted = None
            self._space()
            self._add([f"# ======== {self._banner} ".ljust(80, "=")])
        for block in blocks[kept:]:
            self._space()
            self._add([f"with {self._opening(block)}:"])
            self._nest((*self._open, block))

    def _opening(self, block: EnclosingBlock) -> str:
        if block.call:
            given = block.call.inputs if block.kind == "forward" else block.call.grad_outputs
            return f"{identifier(block.call.name)}.{block.kind}({self._tensors(given, '...')})"
        return f"{identifier(block.region.kind)}({quoted(block.region.name)})" if block.region else "recompute()"

    def _close(self, depth: int) -> None:
        while len(self._open) > depth:
            kind, call, _ = self._open[-1]
            if call:
                self._end_call(call, kind)
            self._nest(self._open[:-1])

    def _end_call(self, call: FunctionCall, kind: str) -> None:
        """The last lines of a Function's block: what it kept for backward, and what it returned."""
        if kind == "forward":
            if call.saved:
                self._add([f"ctx.save_for_backward({self._tensors(call.saved)})"])
            for key, value in call.attributes.items():
                self._add([f"ctx.{identifier(key)} = {self._tensors([value])}"])
        returned = call.outputs if kind == "forward" else call.grad_inputs
        if returned:
            self._add([f"# {printable(call.name)}.{kind} returns {self._tensors(returned)}"])

    def _tensors(self, values: Iterable[Value | None], otherwise: str = "None") -> str:
        """A selection may have cut away some of a Function's tensors."""
        if self._excerpt.graph.selection:
            return ", ".join(self._names[value] if value and value in self._shown else "..." for value in values)
        return ", ".join(otherwise if value is None else self._names[value] for value in values)

    @cached_property
    def _shown(self) -> set[Value]:
        return {*self._excerpt.takes, *(value for node in self._excerpt.nodes for value in node.outputs)}

    def _title(self, node: Node) -> str:
        """The label that a data-parallel wrapper puts around the whole model says nothing."""
        if node.forward is None and not (node.autograd or node.scope):
            return node.module
        differentiates = "" if node.recompute else self._excerpt.differentiates(node)
        is_wrapper_label = node.in_model_call
        scope = "" if is_wrapper_label else node.scope
        return " | ".join(filter(None, (node.module, differentiates, scope)))

    def _head(self, title: str, source: Source | None) -> None:
        """Say where the next statements come from, if that has changed. A line's text is not repeated at once."""
        line, place, quote = self._sources.get(id(source)) or self._source(source)
        if (title, line) == self._heading:
            return
        self._heading = title, line
        if line and line != self._quoted:
            self._quoted = line
            place = quote
        self._space()
        if title and place and len(title) + len(place) <= WIDTH - 12:
            self._lines.append(f"{self._indent}# {printable(f'{title} | {place}')}")
            return
        for text in (title, place):
            if text:
                self._lines.append(f"{self._indent}# {printable(text)}")

    def _source(self, source: Source | None) -> tuple[object, str, str]:
        """What tells its line from others, its place, and its place with its text."""
        if source is not None and id(source) not in self._sources:
            place = self._excerpt.place(source)
            quote = f"{place}: {clipped(source.text.strip(), 160)}" if source.text else place
            self._sources[id(source)] = (source.file, source.line), place, quote
        return self._sources[id(source)]
