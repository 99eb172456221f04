"""The `table` format: one line an op, for `grep` and `less -S`."""

from __future__ import annotations

from gradcapture.ir import Node, Snapshot, Value
from gradcapture.render.blocks import EnclosingBlock, timeline
from gradcapture.render.code.statements import literal, worth_showing
from gradcapture.render.excerpt import Excerpt
from gradcapture.render.names import LONG_LIST, VariableNames
from gradcapture.text.notation import listed, op_text, printable, quoted, stats_text, type_text

_COLUMNS = ("node", "phase", "module", "source", "op", "result", "arguments", "notes")
_WIDEST = 48
"""A longer cell pushes the rest of its own row aside, and not the whole column."""


def render_table(excerpt: Excerpt) -> str:
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for item, blocks in timeline(excerpt.graph):
        if excerpt.has(item):
            inside = [_block_name(block) for block in blocks]
            rows.append(tuple(map(printable, _row(item, inside, excerpt))))
    widths = [min(_WIDEST, max(map(len, column))) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows)
    return "\n".join([excerpt.title, *map(printable, excerpt.summary()), "", *lines]) + "\n"


def _block_name(block: EnclosingBlock) -> str:
    if block.call:
        return f"{block.call.name}.{block.kind}"
    if block.region:
        return block.region.name
    return block.kind


def _row(item: Node | Snapshot, inside: list[str], excerpt: Excerpt) -> tuple[str, ...]:
    names = excerpt.names
    where = (
        item.phase + (f" {item.microbatch}" if item.microbatch else ""),
        item.module,
        excerpt.place(item.source) if item.source else "",
    )
    if isinstance(item, Snapshot):
        arguments = f"{names[item.value]}, {quoted(item.name)}"
        return "", *where, "log_tensor", type_text(item.value), arguments, _joined([*inside, stats_text(item)])
    results = [f"{names[value]}: {type_text(value)}" for value in item.outputs or item.writes]
    parts = [_short(part, names) for part in item.args]
    parts += [f"{key}={_short(part, names)}" for key, part in worth_showing(item.kwargs).items()]
    purpose = excerpt.graph.purposes.get(item.id, "")
    notes = _joined([*inside, purpose, excerpt.differentiates(item), *excerpt.remarks(item)])
    return str(item.id), *where, op_text(item.op), listed(results, 3), ", ".join(parts), notes


def _short(item: object, names: VariableNames) -> str:
    if isinstance(item, list | tuple) and len(item) >= LONG_LIST and isinstance(item[0], Value | float):
        return f"[{listed([literal(part, names) for part in item], 3)}]"
    return literal(item, names)


def _joined(notes: list[str]) -> str:
    return "; ".join(filter(None, notes))
