"""Narrows down where, between the tensors that agree and the first that does not, a run goes wrong."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from gradcapture.analysis.training import training_work
from gradcapture.checks.diff.structure.alignment import Alignment
from gradcapture.checks.diff.values.fit import LayoutFit, best_fit
from gradcapture.checks.diff.values.layouts import arrangements, poolings
from gradcapture.checks.diff.values.markers import is_batch_factor
from gradcapture.checks.diff.values.pairing import PairedTensors
from gradcapture.checks.diff.values.start import StartComparison
from gradcapture.checks.diff.values.tensors import TensorSummary, value_summary
from gradcapture.ir import Graph, Node, Snapshot
from gradcapture.ir.ops import stem
from gradcapture.ir.traversal import by_id, reachable

_CANDIDATES = 64
"""How many of the reference's tensors of one module and size a result is tried against."""


Verdict = Literal["differs", "reordered", "scattered", "agrees"]
"""A "reordered" result has the right elements in the reference's shape, and a "scattered" one in another shape."""

_WORST_FIRST: tuple[Verdict, ...] = ("differs", "reordered", "scattered", "agrees")


@dataclass
class WrongOp:
    graph: Graph
    node: Node
    fit: LayoutFit | None = None
    """How its result compares with its counterpart's, if it has one."""
    counterpart: Node | None = None
    reordered: bool = False


def has_op_stats(graphs: Iterable[Graph]) -> bool:
    """Random ops have fingerprints under any setting, so a few do not count."""
    counts = Counter(bool(node.stats) for graph in graphs for node in graph.nodes if node.writes)
    return counts[True] > counts[False]


def functions_among(suspects: Iterable[Node]) -> list[list[Node]]:
    """The backward ops of each custom Function among them. Those that communicate come first."""
    calls: dict[Hashable, list[Node]] = defaultdict(list)
    for node in by_id(suspects):
        if node.call is not None and node.phase == "backward" and not node.recompute:
            calls[node.call.name, node.module].append(node)
    return sorted(calls.values(), key=lambda nodes: not any(node.collective for node in nodes))


def _results(graph: Graph, node: Node) -> list[TensorSummary | None]:
    written = zip(node.writes, node.stats, strict=False)
    return [value_summary(graph, value, stats, node.microbatch) for value, stats in written]


def first_wrong_paired_op(alignment: Alignment, suspects: set[Node], rtol: float) -> WrongOp | None:
    """Where both graphs do the same work: the first of the suspects whose result is not its counterpart's."""
    for node in by_id(suspects):
        counterpart = alignment.in_reference.get(node)
        if counterpart is None or stem(node.op) == "all_gather_copy_in":  # its result is partly uninitialised
            continue
        results = zip(_results(alignment.reference, counterpart), _results(alignment.run, node), strict=False)
        for expected, found in results:
            if expected is None or found is None:
                continue
            fit = best_fit(expected, arrangements(expected.shape, [found]), rtol)
            if fit and not fit.agrees:
                return WrongOp(alignment.run, node, fit, counterpart)
    return None


class _ResultSearch:
    """Where the run's ops are not the reference's: looks for each result, put together, among the reference's."""

    def __init__(self, pairing: PairedTensors, start: StartComparison, graph: Graph) -> None:
        self._pairing = pairing
        self._inputs = start.inputs
        self._rtol = start.rtol(pairing)
        self._graph = graph
        self._peers = _peers(pairing)
        self._reference_results = _results_by_module_and_size(pairing.reference[0])

    def verdict(self, node: Node) -> Verdict | None:
        """That of its worst result. None if no result tells anything."""
        peers = self._peers.get(node)
        if not peers or not node.reads:
            return None
        if (node.wait or node.collective) and len(node.writes) > 1:
            return None  # a list of the ranks' parts, which the next op has yet to put together
        results_by_peer = [_results(graph, peer) for graph, peer in peers]
        verdicts: list[Verdict] = []
        for position in range(len(node.stats)):
            found = [results[position] if position < len(results) else None for results in results_by_peer]
            pieces = self._pairing.joined(found, placements=False)
            if any(not piece.constant and "float" in piece.dtype for piece in pieces):
                verdicts.append(self._find(node, pieces))
        return min(verdicts, key=_WORST_FIRST.index, default=None)

    def _find(self, node: Node, pieces: list[TensorSummary]) -> Verdict:
        verdict: Verdict = "differs"
        for whole in self._candidates(node, pieces):
            in_order = best_fit(whole, arrangements(whole.shape, pieces, sums=True), self._rtol)
            if self._is_right(node, in_order):
                return "agrees"
            if not self._is_right(node, best_fit(whole, poolings(whole.numel, pieces), self._rtol)):
                continue
            if not self._inputs.in_order:
                return "agrees"
            # Flattening interleaves the parts of a sequence, which is no fault.
            flattened = len(whole.shape) <= 2 and pieces[0].shape != whole.shape and node.call is None
            if in_order and not flattened:
                verdict = "reordered"
            elif verdict != "reordered":
                verdict = "scattered"
        return verdict

    def _candidates(self, node: Node, pieces: list[TensorSummary]) -> Iterator[TensorSummary]:
        """The reference's results from nearby modules that have a size which the pieces can make."""
        # What a module passes on was made in its neighbour, as far as the reference is concerned.
        near = [node, *self._graph.producers(node), *self._graph.consumers(node)]
        modules = {self._pairing.module(self._graph, each.module) for each in near}
        modules |= {module.rpartition(".")[0] for module in modules}
        total = sum(piece.numel for piece in pieces)
        sizes = [total // copies for copies in _common_divisors(len(pieces), total)]
        for module in modules:
            for size in sizes:
                yield from self._reference_results.get((module, size), [])[:_CANDIDATES]

    def _is_right(self, node: Node, fit: LayoutFit | None) -> bool:
        if fit is None:
            return False
        return fit.agrees or (node.phase == "backward" and is_batch_factor(fit.ratio, self._inputs.parts, self._rtol))


def _peers(pairing: PairedTensors) -> dict[Node, list[tuple[Graph, Node]]]:
    """For each of the run's nodes, the same op on all ranks and in all micro-batches."""
    groups: dict[Hashable, list[tuple[Graph, Node]]] = defaultdict(list)
    peers = {}
    for graph in pairing.run:
        uses: Counter[Hashable] = Counter()
        for node in graph.nodes:
            if node.stats and not training_work(graph).in_idle_call(node):
                kind = node.phase, node.recompute, pairing.module(graph, node.module), node.op, node.source
                uses[kind, node.microbatch] += 1
                group = groups[kind, uses[kind, node.microbatch]]
                group.append((graph, node))
                peers[node] = group
    return peers


def _results_by_module_and_size(graph: Graph) -> dict[tuple[str, int], list[TensorSummary]]:
    found = defaultdict(list)
    for node in graph.nodes:
        if node.phase == "optimizer":
            continue
        for tensor in _results(graph, node):
            if tensor and not tensor.constant:
                found[node.module, tensor.numel].append(tensor)
    return found


def _common_divisors(a: int, b: int) -> list[int]:
    return [each for each in range(1, a + 1) if a % each == 0 and b % each == 0]


def first_wrong_unpaired_op(
    pairing: PairedTensors, start: StartComparison, graph: Graph, suspects: set[Node]
) -> WrongOp | None:
    """The first of the suspects that gives something the reference does not have, and leads to nothing that it has."""
    search = _ResultSearch(pairing, start, graph)
    cleared: set[Node] = set()
    scattered: set[Node] = set()
    first: WrongOp | None = None
    for node in reversed(by_id(suspects)):
        verdict = "agrees" if node in cleared else search.verdict(node)
        if verdict == "agrees":
            cleared |= graph.dataflow.writers[node]
        elif verdict in ("differs", "reordered"):
            first = WrongOp(graph, node, reordered=verdict == "reordered")
        elif verdict == "scattered":
            scattered.add(node)
    if first is not None and first.node.call is not None:
        return _wrong_layout(first, scattered, suspects) or first

    # A wrong slice or reshape writes nothing, so it shows only in the op that reads it.
    views = _views_before(graph, first.node, suspects) if first else by_id(node for node in suspects if not node.writes)
    in_functions = [node for node in views if node.call is not None and node.collective is None and node.inputs]
    return WrongOp(graph, in_functions[-1]) if in_functions else first


def _wrong_layout(wrong: WrongOp, scattered: set[Node], suspects: set[Node]) -> WrongOp | None:
    """If an op read the right elements in a layout of its Function's own, the fault is in making that layout."""
    if wrong.reordered:
        return None
    graph = wrong.graph
    for maker in by_id(graph.dataflow.writers[wrong.node] & scattered):
        if maker.call is not wrong.node.call:
            continue
        if maker.wait:  # A collective only delivers the parts. The first view of them lays them out.
            for view in _views_before(graph, wrong.node, suspects):
                if view.id > maker.id and view.inputs and view.inputs[0].storage is maker.writes[0].storage:
                    return WrongOp(graph, view, reordered=True)
        return WrongOp(graph, maker, reordered=True)
    return None


def _views_before(graph: Graph, reader: Node, suspects: set[Node]) -> list[Node]:
    """The chains of suspects that write nothing and lead to a node's arguments, in execution order."""

    def makers(item: Node | Snapshot) -> set[Node]:
        assert isinstance(item, Node)
        return graph.dataflow.makers(item.inputs)

    return by_id(reachable([reader], makers, within=lambda node: node in suspects and not node.writes))
