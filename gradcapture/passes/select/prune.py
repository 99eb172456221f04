"""Builds the graphs that hold just what `find_needs` found to be needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from msgspec import structs

from gradcapture.ir import Constant, Graph, Node, Snapshot, State, Storage, Value
from gradcapture.ir.memory import contiguous_strides
from gradcapture.ir.ops import family
from gradcapture.ir.traversal import in_time_order
from gradcapture.ir.windows import Bytes
from gradcapture.passes.part import Selection
from gradcapture.passes.select.collectives import Cut, Lanes, lanes_to_keep, narrow_collective, narrow_wait
from gradcapture.passes.select.liveness import Exchange, Needs
from gradcapture.passes.select.targets import Targets
from gradcapture.store.excerpts import Excerpts

S = TypeVar("S", bound=Snapshot)

# Ops that take only the shape of their first argument, each with the op that is told the shape instead.
_FACTORIES = {
    "aten.zeros_like": "aten.zeros.default",
    "aten.new_zeros": "aten.zeros.default",
    "aten.ones_like": "aten.ones.default",
    "aten.new_ones": "aten.ones.default",
    "aten.full_like": "aten.full.default",
    "aten.new_full": "aten.full.default",
    "aten.empty_like": "aten.empty_strided.default",
    "aten.new_empty": "aten.empty_strided.default",
    "aten.new_empty_strided": "aten.empty_strided.default",
}


def prune(needs: Sequence[Needs], targets: Sequence[Targets]) -> list[Graph]:
    """One graph for each rank. Nodes keep their ids. The graphs have yet to go through `relink`."""
    exchanges = {exchange for need in needs for exchange in need.exchanges.values() if exchange.needed}
    lanes = {exchange: lanes_to_keep(exchange) for exchange in exchanges}
    return [_prune(need, wanted, lanes) for need, wanted in zip(needs, targets, strict=True)]


def _prune(needs: Needs, targets: Targets, lanes: dict[Exchange, Lanes | None]) -> Graph:
    graph = needs.goal.graph
    working = {**needs.computed, **_communication(needs, lanes)}
    working = {id: _with_valid_records(node, graph.node(id), needs) for id, node in working.items()}
    nodes = _with_makers(needs, working, [snapshot.value for snapshot in targets.snapshots()])
    used = {value for node in nodes for value in node.inputs}
    storages = {value.storage for value in used}
    unchanged = _unchanged_snapshots(needs)

    def passed(table: dict[str, S], also: Iterable[Value] = ()) -> dict[str, S]:
        return {name: s for name, s in table.items() if s in unchanged and (s in needs.passed or s.value in also)}

    def states(table: dict[str, State]) -> dict[str, State]:
        return {
            name: structs.replace(state, after=None, gathered=tuple(v for v in state.gathered if v.storage in storages))
            for name, state in passed(table, used).items()
        }

    markers = {
        name: [s for s in found if s in unchanged and s in needs.passed] for name, found in graph.markers.items()
    }
    local = {name: s for name, s in passed(graph.local_gradients).items() if name in targets.gradients}
    return Selection.of(
        graph,
        nodes=nodes,
        parameters=states(graph.parameters),
        buffers=states(graph.buffers),
        optimizer_state=states(graph.optimizer_state),
        inputs=passed(graph.inputs, used),
        externals=passed(graph.externals, used),
        outputs=passed(graph.outputs),
        gradients=dict(targets.gradients),
        local_gradients=local,
        input_gradients=dict(targets.input_gradients),
        markers={name: found for name, found in (markers | targets.markers).items() if found},
        saved=Excerpts(graph.saved),
    )


def _communication(needs: Needs, lanes: dict[Exchange, Lanes | None]) -> dict[int, Node]:
    kept: dict[int, Node] = {}
    cuts: dict[int | None, list[Cut]] = {}
    for node in needs.goal.graph.nodes:
        if node.id in needs.goal.outside:
            continue
        exchange = needs.exchanges.get(node.id)
        if exchange and exchange.needed:
            kept[node.id] = node
            if chosen := lanes[exchange]:
                kept[node.id], cuts[node.id] = narrow_collective(node, chosen)
        elif node.wait and node.wait.collective in cuts:
            narrow = narrow_wait(node, cuts[node.wait.collective])
            if narrow.writes:
                kept[node.id] = narrow
        elif node.wait and node.wait.collective in kept:
            kept[node.id] = node
    return kept


def _with_valid_records(node: Node, original: Node, needs: Needs) -> Node:
    """Keep the fingerprints and saved results that still describe what the node does."""
    if not (node.stats or node.sent or node.saved):
        return node
    valid = _valid_results(node, needs)
    if node is original and valid == list(node.writes) and not node.sent:
        return node

    def kept(records: Sequence[Any], before: Sequence[Value], after: Sequence[Value], unchanged: list[Value]) -> Any:
        by_value = dict(zip(before, records, strict=False))
        exact = Bytes(unchanged)
        found = tuple(by_value.get(value) if exact.covers(value) else None for value in after)
        return found if any(found) else ()

    saved = node.saved if node.wait else kept(node.saved, original.writes, node.writes, list(node.writes))
    stats = kept(node.stats, original.writes, node.writes, valid)
    sent = kept(node.sent, original.reads, node.reads, needs.sent.get(node.id, []))
    return structs.replace(node, stats=stats, sent=sent, saved=saved)


def _valid_results(node: Node, needs: Needs) -> list[Value]:
    """What a node writes as the job did. A wait has those of its collective."""
    if node.id in needs.valid:
        return needs.valid[node.id]
    if node.wait and node.wait.collective is not None:
        return needs.valid.get(node.wait.collective, [])
    return []


def _with_makers(needs: Needs, working: dict[int, Node], wanted: Sequence[Value]) -> list[Node]:
    """Add the views and allocations that make the tensors of the working nodes."""
    filled = {value.storage for node in working.values() for value in node.writes}
    read = (*wanted, *(value for node in working.values() for value in node.reads))
    holding = filled | {part.storage for value in read for part in (value, *value.parts)}
    allocator = allocators(needs.goal.graph)
    values = set(wanted)
    nodes = []
    for original in reversed(needs.goal.graph.nodes):
        node = working.get(original.id, original)
        if node.id not in working:
            if node.reads or node.writes or node.collective or node.wait or node.id in needs.goal.outside:
                continue
            made = set(node.outputs).difference(node.inputs)
            allocated = {value.storage for value in made if allocator.get(value.storage) is node}
            viewed = {value.storage for value in made if value in values} - allocated
            if not (allocated & filled or viewed & holding):
                continue
        if (bare := without_template(node)) and node.args[0].storage not in filled:
            node = bare
        nodes.append(node)
        values.update(node.inputs, node.reads)
    return nodes[::-1]


def allocators(graph: Graph) -> dict[Storage, Node]:
    """For each storage, the first node that returns a tensor on it without being given one."""
    first: dict[Storage, Node] = {}
    for node in graph.nodes:
        if new := [value.storage for value in node.outputs if value.storage not in first and not value.parts]:
            given = {value.storage for value in node.inputs}
            for storage in new:
                if storage not in given:
                    first[storage] = node
    return first


def without_template(node: Node) -> Node | None:
    """`ones_like(loss)` as `ones([])`, so that the gradient does not need the loss. None if there is no such form."""
    op = _FACTORIES.get(family(node.op))
    if op is None:
        return None
    result = node.outputs[0]
    if result.layout != "strided" or "out" in node.kwargs:
        return None
    args: tuple[Any, ...]
    if op == "aten.empty_strided.default":
        args = list(result.shape), list(result.strides)
    elif result.strides == contiguous_strides(result.shape):
        args = (list(result.shape),)
        if op == "aten.full.default":
            args += (node.args[-1],)
    else:
        return None
    kwargs = {"dtype": Constant("dtype", result.dtype), "device": Constant("device", result.device)}
    return structs.replace(node, op=op, args=args, kwargs=kwargs)


def _unchanged_snapshots(needs: Needs) -> set[Snapshot]:
    """The named tensors that hold what they held in the job."""
    graph = needs.goal.graph
    unchanged = set()
    stale = Bytes()
    for item in in_time_order(graph.nodes, graph.snapshots()):
        if isinstance(item, Snapshot):
            if not stale.touches(item.value):
                unchanged.add(item)
            continue
        for value in item.writes:
            stale.add(value)
        for value in (*needs.goal.written_by_others(item), *_valid_results(item, needs)):
            stale.remove(value, roughly=True)
    return unchanged
