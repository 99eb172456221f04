"""Recognises a line of the user's code in two captures. Its number does not serve: any edit above it changes that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable

from gradcapture.ir import Graph, Source

LineKey = Callable[[Source], Hashable]


def line_keys(reference: Graph, run: Graph) -> tuple[LineKey, LineKey]:
    """A key for each side's lines. Both are of one kind, also if only one capture has source text."""
    if _has_text(reference) and _has_text(run):
        return _by_text, _by_text
    return _by_ops(reference), _by_ops(run)


def _has_text(graph: Graph) -> bool:
    return any(node.source and node.source.text for node in graph.nodes)


def _by_text(source: Source) -> Hashable:
    """Generated code has no text in any capture."""
    return source.text or source.line


def _by_ops(graph: Graph) -> LineKey:
    """In place of its text, a line is known by the ops that it runs in forward."""
    ops: dict[tuple[str, int], set[str]] = defaultdict(set)
    for node in graph.nodes:
        if node.source and node.phase == "forward":
            ops[node.source.file, node.source.line].add(node.op)
    keys = {line: frozenset(names) for line, names in ops.items()}
    return lambda source: keys.get((source.file, source.line))
