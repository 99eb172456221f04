"""Pairs the nodes of two graphs, by module and dataflow."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gradcapture.analysis.training import training_work
from gradcapture.checks.diff.structure.sequences import common
from gradcapture.checks.diff.structure.source_lines import LineKey, line_keys
from gradcapture.ir import Constant, Graph, Node, Value
from gradcapture.ir.collector import collector_paused

NodeKey = Callable[[Node], Hashable]

Origin = Node | str | None
"""Where a tensor argument comes from: the node that made it, the name of the parameter or buffer, or neither."""
Origins = Callable[[Node], tuple[Origin, ...]]
_LOCAL_CONSTANTS = ("device", "group", "generator", "object")


@dataclass(eq=False)
class Alignment:
    """Which nodes of a run's graph are the same work as which of the reference's. The rest have no counterpart."""

    reference: Graph
    run: Graph
    in_run: dict[Node, Node] = field(default_factory=dict)
    """By the reference's node."""
    in_reference: dict[Node, Node] = field(default_factory=dict)
    """By the run's node."""

    @cached_property
    def reference_origins(self) -> Origins:
        """Gives the origin of each tensor argument of one of the reference's nodes."""
        return _origins(self.reference)

    @cached_property
    def run_origins(self) -> Origins:
        return _origins(self.run)

    def translated(self, origins: Sequence[Any]) -> tuple[Origin, ...]:
        """The reference's origins in the run's terms: each one's counterpart, or else itself."""
        return tuple(map(self.in_run.get, origins, origins))

    def pair(self, reference: Node, run: Node) -> None:
        self.in_run[reference] = run
        self.in_reference[run] = reference

    def unpair(self, reference: Node, run: Node) -> None:
        """Free each of the two from whatever counterpart it has."""
        if reference in self.in_run:
            del self.in_reference[self.in_run.pop(reference)]
        if run in self.in_reference:
            del self.in_run[self.in_reference.pop(run)]

    def unpaired(self) -> tuple[list[Node], list[Node]]:
        """The reference's nodes that have no counterpart, and the run's."""
        return _still_unpaired(self, self.reference.nodes, self.run.nodes)


def constants(node: Node) -> list[Any]:
    """The arguments that are not tensors, without those that only say where the op runs."""
    if node.collective is not None:
        return [node.collective.reduce_op, len(node.collective.ranks)]
    found = _take_constants(node.args, [])
    if node.kwargs:
        _take_constants([node.kwargs[name] for name in sorted(node.kwargs)], found)
    return found


def _take_constants(items: Iterable[Any], found: list[Any]) -> list[Any]:
    for item in items:
        kind = type(item)
        if kind is Value:
            continue
        if kind is Constant:
            if item.kind not in _LOCAL_CONSTANTS:
                found.append(item.name)
        elif kind is not int and isinstance(item, (list, tuple)):
            _take_constants(item, found)
        else:
            found.append("nan" if item != item else item)
    return found


class _NodeKeys:
    """Keys for one graph's nodes. Two nodes with equal keys are likely to be the same work."""

    def __init__(self, graph: Graph, line_key: LineKey) -> None:
        self._graph = graph
        self._line_key = line_key
        self.levels: tuple[NodeKey, ...] = (
            self._with_shapes,
            self._with_line_and_constants,
            self._with_makers,
            self._with_constants,
            self._with_line,
            self._op,
        )
        """From the surest sign to the weakest. Each fills the gaps that the one before left."""

    def _op(self, node: Node) -> Hashable:
        return node.op, node.function

    def _with_line(self, node: Node) -> Hashable:
        return node.op, node.function, self._line_key(node.source) if node.source else None

    def _with_constants(self, node: Node) -> Hashable:
        return node.op, node.function, repr(constants(node))

    def _with_line_and_constants(self, node: Node) -> Hashable:
        return self._with_line(node), repr(constants(node))

    def _with_shapes(self, node: Node) -> Hashable:
        shapes = [value.shape for value in self._graph.dataflow.inputs[node]]
        return self._with_line_and_constants(node), *shapes

    def _with_makers(self, node: Node) -> Hashable:
        makers = [self._graph.dataflow.definer.get(value) for value in node.inputs]
        described = [(maker.op, maker.module) if maker else None for maker in makers]
        return self._with_constants(node), *described


class _SequenceMatcher:
    """Pairs the nodes of two lists so that both keep their order."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        reference_line_key, run_line_key = line_keys(alignment.reference, alignment.run)
        self._reference_levels = _NodeKeys(alignment.reference, reference_line_key).levels
        self._run_levels = _NodeKeys(alignment.run, run_line_key).levels

    def pair_within_groups(self, references: list[Node], runs: list[Node], group_key: NodeKey) -> None:
        run_groups = _grouped(runs, group_key)
        for key, nodes in _grouped(references, group_key).items():
            self.pair(nodes, run_groups.get(key, []))

    def pair(self, references: list[Node], runs: list[Node], level: int = 0) -> None:
        weakest = len(self._run_levels) - 1
        if not references or not runs or level > weakest:
            return
        if len(references) == len(runs) == 1:
            level = weakest
        reference_keys = list(map(self._reference_levels[level], references))
        run_keys = list(map(self._run_levels[level], runs))
        if reference_keys == run_keys:
            self._alignment.in_run.update(zip(references, runs, strict=True))
            self._alignment.in_reference.update(zip(runs, references, strict=True))
            return
        reference_start = run_start = 0
        for reference_match, run_match in common(reference_keys, run_keys):
            self.pair(references[reference_start:reference_match], runs[run_start:run_match], level + 1)
            self._alignment.pair(references[reference_match], runs[run_match])
            reference_start = reference_match + 1
            run_start = run_match + 1
        self.pair(references[reference_start:], runs[run_start:], level + 1)


@collector_paused()
def align(reference: Graph, run: Graph) -> Alignment:
    alignment = Alignment(reference, run)
    matcher = _SequenceMatcher(alignment)

    # First everything but the backward ops that can follow their forward ops.
    references = [node for node in reference.nodes if not _follows_forward(node)]
    runs = [node for node in run.nodes if not _follows_forward(node)]
    if reference.step != run.step:  # A first step may make a trial pass, which must not take a real one's place.
        matcher.pair_within_groups(_without_idle_calls(reference, references), _without_idle_calls(run, runs), _place)
    matcher.pair_within_groups(*_still_unpaired(alignment, references, runs), _place)
    _pair_moved(alignment, *_still_unpaired(alignment, references, runs))
    _exchange_by_dataflow(alignment)

    # Then those backward ops, and whatever is left.
    _pair_backward(alignment, matcher)
    matcher.pair_within_groups(*alignment.unpaired(), lambda node: (_place(node), node.autograd))
    _pair_moved(alignment, *alignment.unpaired())
    _exchange_by_dataflow(alignment)
    _pair_moved(alignment, *alignment.unpaired())  # those that the exchange has set free
    _pair_waits(alignment)
    return alignment


def _pair_waits(alignment: Alignment) -> None:
    """A wait goes with that of its collective's counterpart. In a job that polls, timing decides where it stands."""
    run_waits = {node.wait.collective: node for node in alignment.run.nodes if node.wait}
    if not run_waits:
        return
    run_launches = {node.id: counterpart.id for node, counterpart in alignment.in_run.items() if node.collective}
    for node in alignment.reference.nodes:
        if node.wait is None or node.wait.collective not in run_launches:
            continue
        if counterpart := run_waits.get(run_launches[node.wait.collective]):
            alignment.unpair(node, counterpart)
            alignment.pair(node, counterpart)


def _without_idle_calls(graph: Graph, nodes: list[Node]) -> list[Node]:
    work = training_work(graph)
    return [node for node in nodes if node.phase != "forward" or not work.in_idle_call(node)]


def _follows_forward(node: Node) -> bool:
    return node.forward is not None and not node.recompute


def _place(node: Node) -> Hashable:
    return node.phase, node.recompute, node.module


def _still_unpaired(alignment: Alignment, references: list[Node], runs: list[Node]) -> tuple[list[Node], list[Node]]:
    return (
        [node for node in references if node not in alignment.in_run],
        [node for node in runs if node not in alignment.in_reference],
    )


def _grouped(nodes: Iterable[Node], key: NodeKey) -> dict[Any, list[Node]]:
    groups = defaultdict(list)
    for node in nodes:
        groups[key(node)].append(node)
    return groups


def _pair_backward(alignment: Alignment, matcher: _SequenceMatcher) -> None:
    """A backward op goes with the backward ops of its forward op's counterpart."""
    references = _grouped(filter(_follows_forward, alignment.reference.nodes), lambda node: node.forward)
    runs = _grouped(filter(_follows_forward, alignment.run.nodes), lambda node: node.forward)
    by_id = {node.id: node for node in alignment.reference.nodes}
    for forward, nodes in references.items():  # in order, since the `forward` of a double backward is a backward op
        if forward in by_id and (counterpart := alignment.in_run.get(by_id[forward])):
            matcher.pair(nodes, runs.get(counterpart.id, []))


def _origins(graph: Graph) -> Origins:
    """Gives, for each tensor argument of a node, the node that made it or the name of the parameter that it is."""
    names = {state.value: name for table in (graph.parameters, graph.buffers) for name, state in table.items()}
    inputs = graph.dataflow.inputs
    # An `empty` says nothing of contents, and a buffer to receive in may be allocated before its step begins.
    makers = {value: node for value, node in graph.dataflow.definer.items() if node.writes or inputs[node]}
    known: dict[Value, Node | str] = {**names, **makers}
    return lambda node: tuple(map(known.get, inputs[node]))


def _pair_moved(alignment: Alignment, references: list[Node], runs: list[Node]) -> None:
    """Pair ops that changed their order or their module, and still work on the same tensors."""
    if not references or not runs:
        return

    def key(node: Node, origins: Iterable[Origin]) -> Hashable:
        shapes = tuple(value.shape for value in node.inputs)
        makers = tuple(each if isinstance(each, Node) else None for each in origins)  # a moved parameter is renamed
        return node.op, node.phase, node.recompute, repr(constants(node)), shapes, makers

    waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
    for node in runs:
        waiting[key(node, alignment.run_origins(node))].append(node)
    for node in references:
        wanted = alignment.translated(alignment.reference_origins(node))
        if candidates := waiting.get(key(node, wanted)):
            alignment.pair(node, candidates.popleft())


def _exchange_by_dataflow(alignment: Alignment) -> None:
    """Like ops that ran in another order were paired by their order. Exchange partners where dataflow says so."""
    waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
    for node in alignment.reference.nodes:
        counterpart = alignment.in_run.get(node)
        if counterpart is None:
            continue
        wanted = alignment.translated(alignment.reference_origins(node))
        if wanted == alignment.run_origins(counterpart) or not any(wanted):
            continue
        if not waiting:  # Most pairs of graphs never need this table.
            for other in alignment.run.nodes:
                waiting[other.op, _place(other), alignment.run_origins(other)].append(other)
        candidates = waiting.get((node.op, _place(node), wanted))
        while candidates:
            other = candidates.popleft()
            partner = alignment.in_reference.get(other)
            if partner is None and other.source == counterpart.source:  # on another line, it is an inserted op
                del alignment.in_reference[counterpart]
                alignment.pair(node, other)
                break
            if partner is not None and partner.id > node.id:
                alignment.pair(node, other)
                alignment.pair(partner, counterpart)
                break
