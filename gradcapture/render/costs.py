"""The costs that `gradcapture info` gives, as data and as tables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from gradcapture.analysis.breakdown import breakdown
from gradcapture.analysis.cost import Cost, total
from gradcapture.ir import Graph
from gradcapture.text.notation import numbers_text, size_text

_MODULE_ROWS = 12
_HEADINGS = ["ops", "FLOPs", "saved activations", "peak memory", "communication"]


def cost_data(graph: Graph) -> dict[str, Any]:
    parts = breakdown(graph)
    groups = [
        {"ranks": list(ranks), "axis": axis, **structs.asdict(each)} for (ranks, axis), each in parts.groups.items()
    ]
    return {
        **structs.asdict(parts.total),
        "phases": {phase: structs.asdict(each) for phase, each in parts.phases.items()},
        "purposes": {purpose: structs.asdict(each) for purpose, each in parts.purposes.items()},
        "modules": {module: structs.asdict(each) for module, each in parts.modules.items()},
        "groups": groups,
    }


def cost_lines(graphs: list[dict[str, Any]]) -> Iterator[str]:
    """Tables for the last step: one for each set of ranks that cost the same."""
    last = max((graph["step"] for graph in graphs), default=None)
    tables: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for graph in graphs:
        if graph["step"] == last:
            tables[tuple(_table(graph["cost"]))].append(graph["rank"])
    for number, (table, ranks) in enumerate(tables.items()):
        if number:
            yield ""
        yield f"cost of step {last} on {'each of ranks' if len(ranks) > 1 else 'rank'} {numbers_text(ranks)}"
        yield from table


def _cost(data: dict[str, Any]) -> Cost:
    return Cost(**{name: data[name] for name in Cost.__struct_fields__})


def _table(data: dict[str, Any]) -> Iterator[str]:
    named = [("total", _cost(data))]
    for phase, each in data["phases"].items():
        named.append((f"phase {phase}", _cost(each)))
        if phase == "other":
            named += [(f"  of which {purpose}", _cost(part)) for purpose, part in data["purposes"].items()]
    named += [(f"module {name}", each) for name, each in _folded(data["modules"])]
    for group in data["groups"]:
        if group["axis"]:
            name = f"{group['axis']}, {len(group['ranks'])} ranks"
        else:
            name = f"of ranks {numbers_text(group['ranks'])}"
        named.append((f"group {name}", _cost(group)))
    rows = [["", *_HEADINGS]]
    for name, each in named:
        row = [name, f"{each.ops:,}", _flops_text(each.flops)]
        for size in (each.saved_activation_bytes, each.peak_bytes, each.communication_bytes):
            row.append(size_text(size) if size else "-")
        rows.append(row)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *cells in rows:
        yield "  ".join(
            ["", first.ljust(widths[0]), *(cell.rjust(w) for cell, w in zip(cells, widths[1:], strict=True))]
        )


def _folded(modules: dict[str, Any]) -> list[tuple[str, Cost]]:
    """Repeated layers as one row, down to the depth that still fits the table."""
    paths = {module: re.sub(r"(?<=\.)\d+(?=\.|$)", "*", module).split(".") for module in modules if module}
    for depth in range(max(map(len, paths.values()), default=1), 0, -1):
        rows = defaultdict(list)
        for module, path in paths.items():
            rows[".".join(path[:depth])].append(_cost(modules[module]))
        if len(rows) <= _MODULE_ROWS:
            break
    folded = [(name, total(parts)) for name, parts in rows.items()]
    shown = folded[:_MODULE_ROWS]
    if rest := folded[_MODULE_ROWS:]:
        shown.append((f"({len(rest)} more)", total([each for _, each in rest])))
    return shown


def _flops_text(flops: float) -> str:
    for unit in ("", " k", " M", " G", " T", " P"):
        if flops < 999.5 or unit == " P":
            break
        flops /= 1000
    return f"{flops:.3g}{unit}" if flops else "-"


def saving_lines(whole: Cost, part: Cost) -> list[str]:
    """What a selection needs, and saves, of its step."""
    rows = (
        ("ops", whole.ops, part.ops, "{:,}".format),
        ("FLOPs", whole.flops, part.flops, "{:,}".format),
        ("saved activations", whole.saved_activation_bytes, part.saved_activation_bytes, size_text),
        ("communication", whole.communication_bytes, part.communication_bytes, size_text),
    )
    lines = ["Against the whole step:"]
    for title, all_of_it, needed, spell in rows:
        saved = f", saves {(all_of_it - needed) / all_of_it:.0%}" if all_of_it else ""
        lines.append(f"  {title}: {spell(needed)} of {spell(all_of_it)}{saved}")
    return lines
