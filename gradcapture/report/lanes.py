"""One step's collectives on every rank, matched, for the view that puts the ranks side by side."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any

from gradcapture.ir import Graph, Node
from gradcapture.ir.matching import Match, match_collectives
from gradcapture.report.columns import Table
from gradcapture.text.notation import collective_text, printable


class Lanes:
    """Takes the graphs one at a time, and keeps only their collectives."""

    def __init__(self) -> None:
        self._graphs: list[Graph] = []
        self._lanes: dict[int, dict[str, Any]] = {}
        self._stuck: set[Node] = set()

    def add(self, graph: Graph) -> None:
        calls = [node for node in graph.nodes if node.collective]
        self._graphs.append(Graph(nodes=calls, rank=graph.rank))
        unfinished = {node.wait.collective if node.wait else node.id for node in graph.nodes if not node.finished}
        self._stuck.update(node for node in calls if node.id in unfinished)
        runs = (list(nodes) for _, nodes in itertools.groupby(graph.nodes, lambda node: (node.phase, node.microbatch)))
        self._lanes[graph.rank] = {
            "rank": graph.rank,
            "phases": [(run[0].phase, run[0].microbatch, run[0].id, run[-1].id + 1) for run in runs],
            "stopped": bool(unfinished) or not graph.ended,
        }

    def data(self, drawn: Collection[int], blamed: Collection[tuple[int, int]]) -> dict[str, Any]:
        """The lanes of the `drawn` ranks. `blamed` has the rank and node of each error that `check` found."""
        matches = match_collectives(self._graphs)
        numbers = {node: number for number, match in enumerate(matches) for node in match.nodes.values()}
        texts = Table[str]()

        def call(node: Node) -> tuple[Any, ...]:
            assert node.collective is not None
            words = node.collective.kind, collective_text(node.collective), node.module, str(node.source or "")
            return node.id, numbers[node], node in self._stuck, *(texts(printable(word)) for word in words)

        graphs = (graph for graph in self._graphs if graph.rank in drawn)
        return {
            "lanes": [{**self._lanes[graph.rank], "calls": list(map(call, graph.nodes))} for graph in graphs],
            "matches": [self._match(match, blamed) for match in matches],
            "texts": texts.rows,
        }

    def _match(self, match: Match, blamed: Collection[tuple[int, int]]) -> tuple[str, list[int]]:
        """What is wrong with it, and the captured ranks that never came."""
        absent = [rank for rank in match.missing if rank in self._lanes]
        kinds = {node.collective.kind for node in match.nodes.values() if node.collective}
        faulted = any((rank, node.id) in blamed for rank, node in match.nodes.items())
        if absent:
            return "absent", absent
        if faulted or (len(kinds) > 1 and kinds != {"send", "recv"}):
            return "mismatch", []
        if not self._stuck.isdisjoint(match.nodes.values()):
            return "stuck", []
        return "", []
