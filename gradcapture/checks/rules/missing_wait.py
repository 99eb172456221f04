"""An async collective's tensor is read or written before the wait, or it is never waited for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from gradcapture.analysis.flow import Flow
from gradcapture.checks.rule import HERE, NAMES, Draft, Rule
from gradcapture.ir import Node, Storage, Value
from gradcapture.ir.location import location_of
from gradcapture.ir.memory import overlap, strided_parts
from gradcapture.text.wording import op_at, where

_BARE_CALL = re.compile(r"[\w.]+\.(i?send|irecv|all_\w+|reduce\w*|broadcast|gather|scatter|barrier)\(.*\)\s*(#.*)?")
"""A statement that is only the call, and so throws its handle away."""


class MissingWait(Rule):
    name = "missing-wait"

    def structure(self, flow: Flow) -> Iterable[Draft]:
        flying: dict[int, Node] = {}
        buffers: dict[Storage, list[tuple[Node, Value, bool]]] = defaultdict(list)
        clashes: dict[Node, tuple[Node, str]] = {}
        waits: dict[Node, Node] = {}
        for node in flow.graph.nodes:
            if node.wait:
                for launch in _ended_by(node, flying):
                    waits[flying.pop(launch.id)] = node
                    for value in strided_parts((*launch.reads, *launch.writes)):
                        buffers[value.storage] = [each for each in buffers[value.storage] if each[0] is not launch]
                continue
            for verb, values in (("reads", node.reads), ("writes", node.writes)) if flying else ():
                for value in strided_parts(values):
                    for launch, buffer, receives in buffers.get(value.storage, ()):
                        if (receives or verb == "writes") and overlap(value, buffer) and not _queued(launch, node):
                            clashes.setdefault(launch, (node, "writes" if value in node.writes else verb))
            if node.collective and node.finished and len(node.collective.ranks) > 1:
                flying[node.id] = node
                sent = node.reads if node.op.startswith("c10d.") else ()
                for values, receives in ((node.writes, True), (sent, False)):
                    for value in strided_parts(values):
                        buffers[value.storage].append((node, value, receives))
        for launch, (node, verb) in clashes.items():
            wait = waits.get(launch)
            if wait is not None and _greetings(flow, launch, node):
                continue
            if wait is None or (wait.wait and wait.wait.observed):  # an inferred wait may have come earlier
                yield _too_early(flow, launch, node, verb, wait)
        for launch in flying.values() if flow.graph.ended else ():
            if launch not in clashes and launch.op.startswith("c10d."):
                yield _forgotten(flow, launch)


def _ended_by(wait: Node, flying: dict[int, Node]) -> list[Node]:
    assert wait.wait is not None
    launch = flying.get(-1 if wait.wait.collective is None else wait.wait.collective)
    if launch is None or launch.collective is None:
        return []
    if launch.collective.kind != "barrier":
        return [launch]
    # A barrier returns only when the earlier collectives of its group have.
    return [each for each in flying.values() if each.id <= launch.id and _same_group(each, launch)]


def _same_group(a: Node, b: Node) -> bool:
    first, second = a.collective, b.collective
    return bool(first and second and (first.ranks, first.group) == (second.ranks, second.group))


def _queued(launch: Node, node: Node) -> bool:
    """NCCL runs a group's collectives one after the other."""
    return bool(launch.collective and "nccl" in launch.collective.backend and _same_group(launch, node))


def _greetings(flow: Flow, launch: Node, node: Node) -> bool:
    """Pipeline stages open their connections by receiving into one scratch element, which nothing then reads."""
    receives = all(each.collective and each.collective.kind == "recv" for each in (launch, node))
    if not receives or sum(value.numel for value in launch.writes) != 1:
        return False
    scratch = launch.writes[0].storage
    return not any(value.storage is scratch for each in flow.graph.nodes if not each.wait for value in each.reads)


def _names(flow: Flow, launch: Node) -> tuple[str, ...]:
    values = (*launch.reads, *launch.writes)
    return tuple(flow.gradients.names(values) or flow.weights.names(values))


def _too_early(flow: Flow, launch: Node, node: Node, verb: str, wait: Node | None) -> Draft:
    assert launch.collective is not None
    names = _names(flow, launch)
    when = f"before the wait {where('', wait.source)}" if wait else "and nothing ever waits for it"
    text = (
        f"the async {launch.collective.kind} {HERE}{f', for {NAMES},' if names else ''} is still under way when "
        f"{op_at(node)} {verb} its tensor, {when}. The result depends on timing."
    )
    fix = "Call wait() on its handle before that op."
    key = str(launch.source), wait is None, bool(names)
    place = location_of(launch)
    return Draft(severity="error", text=text, fix=fix, key=key, place=place, parameters=names, spreads=not names)


def _forgotten(flow: Flow, launch: Node) -> Draft:
    assert launch.collective is not None
    dropped = bool(launch.source and launch.source.text and _BARE_CALL.fullmatch(launch.source.text))
    text = f"the async {launch.collective.kind} {HERE} "
    if dropped:
        text += "is never waited for: the line throws its handle away."
        fix = "Keep the handle, and call wait() on it before the tensor is used or freed."
    else:
        text += "is not waited for within the step, and nothing in the step uses its tensor."
        fix = "Make sure that wait() follows; with capture.steps=all, what runs between steps is captured too."
    place, names = location_of(launch), _names(flow, launch)
    return Draft(
        severity="warning" if dropped else "note",
        text=text,
        fix=fix,
        key=str(launch.source),
        place=place,
        parameters=names,
    )
