"""Narrows down where, between the tensors that agree and the first that does not, a run goes wrong."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from gradcapture.checks.diff.flow import liveness
from gradcapture.checks.diff.structure.alignment import Alignment
from gradcapture.checks.diff.values.layouts import Fit, arrangements, best_fit, poolings
from gradcapture.checks.diff.values.markers import is_share
from gradcapture.checks.diff.values.pairing import Pairing
from gradcapture.checks.diff.values.start import Start
from gradcapture.checks.diff.values.tensors import Tensor, written
from gradcapture.ir import Graph, Node

_CANDIDATES = 64
"""How many of the reference's tensors of one module and size a result is tried against."""


@dataclass
class Culprit:
    graph: Graph
    node: Node
    fit: Fit | None = None
    twin: Node | None = None
    reordered: bool = False


def has_op_stats(graphs: Iterable[Graph]) -> bool:
    """Random ops have fingerprints under any setting, so a few do not count."""
    counts = Counter(bool(node.stats) for graph in graphs for node in graph.nodes if node.writes)
    return counts[True] > counts[False]


def functions_among(suspects: Iterable[Node]) -> list[list[Node]]:
    """The backward ops of each custom Function among them. Those that communicate come first."""
    calls: dict[Hashable, list[Node]] = defaultdict(list)
    for node in sorted(suspects, key=lambda node: node.id):
        if node.call is not None and node.phase == "backward" and not node.recompute:
            calls[node.call.name, node.module].append(node)
    return sorted(calls.values(), key=lambda nodes: not any(node.collective for node in nodes))


def _results(graph: Graph, node: Node) -> list[Tensor | None]:
    return [written(graph, v, stats, node.microbatch) for v, stats in zip(node.writes, node.stats, strict=False)]


def first_unlike_op(alignment: Alignment, suspects: set[Node], rtol: float) -> Culprit | None:
    """Where both graphs do the same work: the first of the suspects whose result is not its counterpart's."""
    for node in sorted(suspects, key=lambda node: node.id):
        twin = alignment.in_reference.get(node)
        if twin is None or "all_gather_copy_in" in node.op:  # its result is partly uninitialised
            continue
        for whole, piece in zip(_results(alignment.reference, twin), _results(alignment.run, node), strict=False):
            fit = whole and piece and best_fit(whole, arrangements(whole.shape, [piece]), rtol)
            if fit and not fit.agrees:
                return Culprit(alignment.run, node, fit, twin)
    return None


class _Search:
    """Where the run's ops are not the reference's: looks for each result, put together, among the reference's."""

    def __init__(self, pairing: Pairing, start: Start, graph: Graph) -> None:
        self._pairing, self._start, self._graph = pairing, start, graph
        self._keys: dict[Node, Hashable] = {}
        self._peers: dict[Hashable, list[tuple[Graph, Node]]] = defaultdict(list)
        for each in pairing.run:
            uses: Counter[Hashable] = Counter()
            for node in each.nodes:
                if node.stats and not liveness(each).in_idle_call(node):
                    kind = node.phase, node.recompute, pairing.module(each, node.module), node.op, node.source
                    uses[kind, node.microbatch] += 1
                    self._keys[node] = key = kind, uses[kind, node.microbatch]
                    self._peers[key].append((each, node))
        self._known: dict[str, dict[int, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
        for node in pairing.reference[0].nodes:
            for tensor in _results(pairing.reference[0], node) if node.phase != "optimizer" else ():
                if tensor and not tensor.constant:
                    self._known[node.module][tensor.numel].append(tensor)

    def verdict(self, node: Node) -> str | None:
        """One of "agrees", "reordered" (in the reference's shape), "scattered" (in another) and "differs"."""
        peers = self._peers.get(self._keys.get(node), [])
        if (node.wait or node.collective) and len(node.writes) > 1:
            return None  # a list of the ranks' parts, which the next op has yet to put together
        verdicts = set()
        for position in range(len(node.stats) if node.reads and peers else 0):
            results = [_results(graph, peer)[position : position + 1] or [None] for graph, peer in peers]
            pieces = self._pairing.joined([result[0] for result in results], placements=False)
            if any(not piece.constant and "float" in piece.dtype for piece in pieces):
                verdicts.add(self._find(node, pieces))
        return next((each for each in ("differs", "reordered", "scattered", "agrees") if each in verdicts), None)

    def _find(self, node: Node, pieces: list[Tensor]) -> str:
        rtol, total = self._start.rtol(self._pairing), sum(piece.numel for piece in pieces)
        # What a module passes on was made in its neighbour, as far as the reference is concerned.
        near = [node, *self._graph.producers(node), *self._graph.consumers(node)]
        modules = {self._pairing.module(self._graph, each.module) for each in near}
        modules |= {module.rpartition(".")[0] for module in modules}
        sized = [self._known[module].get(total // n, ()) for module in modules for n in _divisors(len(pieces), total)]

        def right(fit: Fit | None) -> bool:
            scaled = fit and node.phase == "backward" and is_share(fit.ratio, self._start.batch_parts, rtol)
            return bool(fit and (fit.agrees or scaled))

        verdict = "differs"
        for whole in (tensor for tensors in sized for tensor in tensors[:_CANDIDATES]):
            fit = best_fit(whole, arrangements(whole.shape, pieces, sums=True), rtol)
            if right(fit):
                return "agrees"
            if right(best_fit(whole, poolings(whole.numel, pieces), rtol)):
                if not self._start.batch_in_order:
                    return "agrees"
                # Flattening interleaves the parts of a sequence, which is no fault.
                flattened = len(whole.shape) <= 2 and pieces[0].shape != whole.shape and node.call is None
                verdict = "reordered" if (fit and not flattened) or verdict == "reordered" else "scattered"
        return verdict


def _divisors(most: int, of: int) -> list[int]:
    return [each for each in range(1, most + 1) if most % each == 0 and of % each == 0]


def first_stray_op(pairing: Pairing, start: Start, graph: Graph, suspects: set[Node]) -> Culprit | None:
    """The first of the suspects that gives something the reference does not have, and leads to nothing that it has."""
    search, writers = _Search(pairing, start, graph), graph.dataflow.writers
    cleared: set[Node] = set()
    scattered: set[Node] = set()
    first: Culprit | None = None
    for node in sorted(suspects, key=lambda node: -node.id):
        verdict = "agrees" if node in cleared else search.verdict(node)
        if verdict == "agrees":
            cleared |= writers[node]
        elif verdict in ("differs", "reordered"):
            first = Culprit(graph, node, reordered=verdict == "reordered")
        elif verdict == "scattered":
            scattered.add(node)
    if first is not None and first.node.call is not None:
        # If it read the right elements in a layout of the Function's own, the fault is in making that layout.
        for layout in sorted(writers[first.node] & scattered, key=lambda node: node.id):
            if layout.call is first.node.call and not first.reordered:
                views = [node for node in _views_before(graph, [first.node], suspects) if node.id > layout.id]
                views = [node for node in views if node.inputs and node.inputs[0].storage is layout.writes[0].storage]
                return Culprit(
                    graph, min(views, key=lambda n: n.id) if layout.wait and views else layout, reordered=True
                )
        return first
    # A wrong slice or reshape writes nothing, so it shows only in the op that reads it.
    views = _views_before(graph, [first.node], suspects) if first else [n for n in suspects if not n.writes]
    inside = [node for node in views if node.call is not None and node.collective is None and node.inputs]
    return Culprit(graph, max(inside, key=lambda node: node.id)) if inside else first


def _views_before(graph: Graph, nodes: Sequence[Node], suspects: set[Node]) -> list[Node]:
    found: set[Node] = set()
    stack = list(nodes)
    while stack:
        for maker in graph.dataflow.makers(stack.pop().inputs):
            if maker in suspects and not maker.writes and maker not in found:
                found.add(maker)
                stack.append(maker)
    return list(found)
