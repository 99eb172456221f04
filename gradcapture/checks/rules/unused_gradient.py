"""A custom Function's backward computes a gradient that nobody uses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from gradcapture.analysis.flops import flops
from gradcapture.analysis.flow import Flow
from gradcapture.checks.rule import HERE, Draft, Rule
from gradcapture.ir import Node
from gradcapture.ir.location import location_of
from gradcapture.text.notation import counted, size_text


class UnusedGradient(Rule):
    name = "unused-gradient"

    def structure(self, flow: Flow) -> Iterable[Draft]:
        graph = flow.graph
        if not any(call.grad_inputs for call in graph.calls) or not graph.ended:
            return
        idle = _idle(flow)
        waste: dict[tuple[str, int], dict[Node, None]] = defaultdict(dict)
        for call in graph.calls:
            for position, grad in enumerate(call.grad_inputs):
                makers = [
                    node for node in idle[call.id] if grad and any(v.storage is grad.storage for v in node.writes)
                ]
                if makers:
                    needed = flow.upstream(makers, idle[call.id][0].id - 1)
                    waste[call.name, position].update(
                        dict.fromkeys([*makers, *(n for n in idle[call.id] if n in needed)])
                    )
        for (function, position), nodes in waste.items():
            work, written = sum(map(flops, nodes)), sum(value.nbytes for node in nodes for value in node.writes)
            text = (
                f"{function}.backward computes a gradient for its input {position} {HERE}, which nobody uses. That "
                f"wastes {counted(len(nodes), 'op')} a step, with {work:,} FLOPs and {size_text(written)} of results."
            )
            fix = f"Return None unless ctx.needs_input_grad[{position}]."
            place = location_of(max(nodes, key=flops))
            yield Draft(severity="advice", text=text, fix=fix, key=(function, position), place=place)


def _idle(flow: Flow) -> dict[int, list[Node]]:
    """By call, the nodes of Functions' backward passes whose results go nowhere."""
    graph = flow.graph
    used = {each.value.storage for each in graph.snapshots() if each.name not in graph.markers}
    idle: dict[int, list[Node]] = defaultdict(list)
    for node in reversed(graph.nodes):
        call = node.call if node.phase == "backward" and not node.recompute else None
        if call and not node.writes and not node.reads:
            continue
        if call and node.writes and not any(v.storage.external or v.storage in used for v in node.writes):
            idle[call.id].insert(0, node)
        else:
            used.update(value.storage for value in node.inputs)
    return idle
