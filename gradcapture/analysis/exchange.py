"""Jobs whose ranks send each other weights: gossip, elastic averaging, a parameter server."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from gradcapture.analysis.flow import COPIES, Flow
from gradcapture.ir import Collective, Node, Snapshot, Storage
from gradcapture.ir.matching import is_point_to_point
from gradcapture.ir.ops import stem
from gradcapture.ir.traversal import reachable


def exchanges_weight(flow: Flow, name: str, ranks: Collection[int]) -> bool:
    """Whether these ranks send each other a weight once it is updated, and what comes back has a say in its value."""
    state = flow.graph.parameters[name]
    if name not in flow.updates or state.after is None:
        return False
    received = _received_for_weight(flow, name, ranks)
    if not received:
        return False
    # By storage, since what arrives in one step may move the weight only in the next.
    updating = reachable([state.after], flow.writers, within=_is_outside_passes)
    return any(value.storage in received for node in updating for value in node.reads)


def receives_weight(flow: Flow, name: str, ranks: Collection[int]) -> bool:
    """Whether a weight ends the step as a plain copy of what one of these ranks sent."""

    def sources(item: Node | Snapshot) -> Iterable[Node]:
        if isinstance(item, Node) and not item.wait and stem(item.op) not in COPIES:
            return ()
        return flow.writers(item)

    after = flow.graph.parameters[name].after
    reached = reachable([after], sources) if after else ()
    return any(node.collective and _joins(node.collective, ranks) for node in reached)


def _is_outside_passes(node: Node) -> bool:
    return node.phase in ("other", "optimizer")


def _received_for_weight(flow: Flow, name: str, ranks: Collection[int]) -> set[Storage]:
    """The storages that take in other ranks' data in return for the whole weight, not for a measure of it."""
    weight = flow.graph.parameters[name].value
    own = {weight.storage}
    received: set[Storage] = set()
    from_peers: set[Storage] = set()
    is_sent = False
    for node in flow.graph.nodes:
        if node.id < flow.updates[name].id or not _is_outside_passes(node):
            continue
        read = {value.storage for value in node.reads}
        written = {value.storage for value in node.writes if value.numel >= weight.numel}
        if node.collective is None:
            for holders in (own, received, from_peers):
                if not holders.isdisjoint(read):
                    holders |= written
        elif not _joins(node.collective, ranks):
            continue
        elif node.collective.kind == "recv":
            from_peers |= written
        elif not own.isdisjoint(read):
            is_sent |= node.collective.kind == "send"
            received |= written
    return received | from_peers if is_sent else received


def _joins(collective: Collective, ranks: Collection[int]) -> bool:
    if is_point_to_point(collective):
        return collective.peer in ranks
    return set(ranks) <= set(collective.ranks)
