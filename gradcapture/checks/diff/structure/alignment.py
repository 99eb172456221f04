"""Pairs the nodes of two graphs, by module and dataflow."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gradcapture.checks.diff.flow import liveness
from gradcapture.checks.diff.structure.sequences import common
from gradcapture.ir import Constant, Graph, Node, Value
from gradcapture.ir.collector import collector_paused

Token = Callable[[Graph, Node], Hashable]
Origins = Callable[[Node], tuple[Node | str | None, ...]]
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
    def origins(self) -> tuple[Origins, Origins]:
        """Where the arguments of the reference's nodes come from, and those of the run's."""
        return _origins(self.reference), _origins(self.run)

    def pair(self, reference: Node, run: Node) -> None:
        self.in_run[reference], self.in_reference[run] = run, reference

    def unpaired(self) -> tuple[list[Node], list[Node]]:
        return (
            [node for node in self.reference.nodes if node not in self.in_run],
            [node for node in self.run.nodes if node not in self.in_reference],
        )


def constants(node: Node) -> list[Any]:
    """The arguments that are not tensors, without those that only say where the op runs."""
    if node.collective is not None:
        return [node.collective.reduce_op, len(node.collective.ranks)]
    found = _take_constants(node.args, [])
    return _take_constants([node.kwargs[name] for name in sorted(node.kwargs)], found) if node.kwargs else found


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


def _op(graph: Graph, node: Node) -> Hashable:
    return node.op, node.function


def _with_text(graph: Graph, node: Node) -> Hashable:
    """The line's text and not its number, which any edit above it changes."""
    return _op(graph, node), node.source and (node.source.text or node.source.line)


def _with_constants(graph: Graph, node: Node) -> Hashable:
    return _op(graph, node), repr(constants(node))


def _with_both(graph: Graph, node: Node) -> Hashable:
    return _with_text(graph, node), repr(constants(node))


def _with_shapes(graph: Graph, node: Node) -> Hashable:
    return _with_both(graph, node), *[value.shape for value in graph.dataflow.inputs[node]]


def _with_makers(graph: Graph, node: Node) -> Hashable:
    makers = (graph.dataflow.definer.get(value) for value in node.inputs)
    return _with_constants(graph, node), tuple(maker and (maker.op, maker.module) for maker in makers)


_TOKENS: tuple[Token, ...] = (_with_shapes, _with_both, _with_makers, _with_constants, _with_text, _op)
"""From the surest sign that two nodes are the same to the weakest. Each fills the gaps that the one before left."""


@collector_paused()
def align(reference: Graph, run: Graph) -> Alignment:
    alignment = Alignment(reference, run)
    sides = [[node for node in graph.nodes if not _follows_forward(node)] for graph in (reference, run)]
    if reference.step != run.step:  # A first step may make a trial pass, which must not take a real one's place.
        live = liveness(reference), liveness(run)
        real = [
            [node for node in sides[i] if node.phase != "forward" or not live[i].in_idle_call(node)] for i in (0, 1)
        ]
        _by_key(alignment, real[0], real[1], _place)
    _by_key(alignment, *_left(alignment, sides), _place)
    _moved(alignment, *_left(alignment, sides))
    _untangle(alignment)
    _backward(alignment)
    _by_key(alignment, *alignment.unpaired(), lambda node: (_place(node), node.autograd))
    _moved(alignment, *alignment.unpaired())
    _untangle(alignment)
    return alignment


def _follows_forward(node: Node) -> bool:
    return node.forward is not None and not node.recompute


def _place(node: Node) -> Hashable:
    return node.phase, node.recompute, node.module


def _left(alignment: Alignment, sides: Sequence[Iterable[Node]]) -> tuple[list[Node], list[Node]]:
    return (
        [node for node in sides[0] if node not in alignment.in_run],
        [node for node in sides[1] if node not in alignment.in_reference],
    )


def _buckets(nodes: Iterable[Node], key: Callable[[Node], Hashable]) -> dict[Any, list[Node]]:
    buckets = defaultdict(list)
    for node in nodes:
        buckets[key(node)].append(node)
    return buckets


def _by_key(alignment: Alignment, references: list[Node], runs: list[Node], key: Callable[[Node], Hashable]) -> None:
    others = _buckets(runs, key)
    for name, nodes in _buckets(references, key).items():
        _in_order(alignment, nodes, others.get(name, []))


def _backward(alignment: Alignment) -> None:
    """A backward op goes with the backward ops of its forward op's counterpart."""
    others = _buckets(filter(_follows_forward, alignment.run.nodes), lambda node: node.forward)
    by_id = {node.id: node for node in alignment.reference.nodes}
    references = _buckets(filter(_follows_forward, alignment.reference.nodes), lambda node: node.forward)
    for forward, nodes in references.items():  # in order, since the `forward` of a double backward is a backward op
        if forward in by_id and (counterpart := alignment.in_run.get(by_id[forward])):
            _in_order(alignment, nodes, others.get(counterpart.id, []))


def _in_order(alignment: Alignment, references: list[Node], runs: list[Node], level: int = 0) -> None:
    if not references or not runs or level == len(_TOKENS):
        return
    if len(references) == len(runs) == 1:
        level = len(_TOKENS) - 1
    token = _TOKENS[level]
    xs, ys = [token(alignment.reference, n) for n in references], [token(alignment.run, n) for n in runs]
    if xs == ys:
        alignment.in_run.update(zip(references, runs, strict=True))
        alignment.in_reference.update(zip(runs, references, strict=True))
        return
    i = j = 0
    for x, y in common(xs, ys):
        _in_order(alignment, references[i:x], runs[j:y], level + 1)
        alignment.pair(references[x], runs[y])
        i, j = x + 1, y + 1
    _in_order(alignment, references[i:], runs[j:], level + 1)


def _origins(graph: Graph) -> Origins:
    """Gives, for each tensor argument of a node, the node that made it or the name of the parameter that it is."""
    names = {state.value: name for table in (graph.parameters, graph.buffers) for name, state in table.items()}
    inputs = graph.dataflow.inputs
    # An `empty` says nothing of contents, and a buffer to receive in may be allocated before its step begins.
    makers = {value: node for value, node in graph.dataflow.definer.items() if node.writes or inputs[node]}
    known: dict[Value, Node | str] = {**names, **makers}
    return lambda node: tuple(map(known.get, inputs[node]))


def _in_run(alignment: Alignment, sources: Sequence[Any]) -> tuple[Node | str | None, ...]:
    """Each source's counterpart, or else itself."""
    return tuple(map(alignment.in_run.get, sources, sources))


def _moved(alignment: Alignment, references: list[Node], runs: list[Node]) -> None:
    """Pair ops that changed their order or their module, and still work on the same tensors."""
    if not references or not runs:
        return
    mine, theirs = alignment.origins

    def key(node: Node, sources: Iterable[Node | str | None]) -> Hashable:
        shapes = tuple(value.shape for value in node.inputs)
        makers = tuple(each if isinstance(each, Node) else None for each in sources)  # a moved parameter is renamed
        return node.op, node.phase, node.recompute, repr(constants(node)), shapes, makers

    waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
    for node in runs:
        waiting[key(node, theirs(node))].append(node)
    for node in references:
        if candidates := waiting.get(key(node, _in_run(alignment, mine(node)))):
            alignment.pair(node, candidates.popleft())


def _untangle(alignment: Alignment) -> None:
    """Like ops that ran in another order were paired by their order. Exchange partners where dataflow says so."""
    mine, theirs = alignment.origins
    waiting: dict[Hashable, deque[Node]] | None = None
    for node in alignment.reference.nodes:
        twin = alignment.in_run.get(node)
        if twin is None or (wanted := _in_run(alignment, mine(node))) == theirs(twin):
            continue
        if waiting is None:
            waiting = defaultdict(deque)
            for other in alignment.run.nodes:
                waiting[other.op, _place(other), theirs(other)].append(other)
        candidates = waiting.get((node.op, _place(node), wanted), deque())
        while candidates and any(wanted):
            other = candidates.popleft()
            partner = alignment.in_reference.get(other)
            if partner is not None and partner.id > node.id:
                alignment.pair(node, other)
                alignment.pair(partner, twin)
                break
