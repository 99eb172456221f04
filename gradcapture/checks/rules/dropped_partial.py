"""A DTensor's pending sum is lost where its local tensor is taken out, so a Replicate gradient differs by rank."""

from __future__ import annotations

from gradcapture.analysis.flow import Flow
from gradcapture.analysis.replicas import Drift
from gradcapture.checks.drift_rule import DriftRule
from gradcapture.checks.rule import HERE, NAMES, Draft
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Node
from gradcapture.ir.location import location_of
from gradcapture.ir.ops import stem

_EXITS = ("to_local", "full_tensor", "_local_tensor", "from_local", "local_map")


class DroppedPartial(DriftRule):
    name = "dropped-partial"

    def explain(self, step: StepSummary, drift: Drift, pair: tuple[int, int]) -> Draft:
        flow = step.flow(pair[0])
        if drift.stage == "update":
            place = location_of(flow.updates.get(drift.name))
            text = (
                f"the gradient of {NAMES} is a pending sum (Partial), but the update {HERE} applies this rank's term "
                f"alone, so the copies drift apart ({drift.evidence})."
            )
            fix = "Redistribute the gradient to Replicate before taking its local tensor."
        else:
            crossing = _crossing(flow, drift.name)
            place = location_of(crossing) if crossing else flow.use_of(drift.name)
            how = (
                f"A tensor passes between DTensor and local code {HERE}, which drops the pending sum over ranks."
                if crossing
                else f"It is used {HERE}, and some tensor after that is marked Replicate although ranks disagree on it."
            )
            text = f"the gradient of {NAMES} is marked Replicate but differs by rank ({drift.evidence}). {how}"
            fix = (
                "Pass grad_placements=[Partial()] to to_local() or full_tensor(), and give from_local() the placements "
                "that the data really has."
            )
        return Draft(severity="error", text=text, fix=fix, key=place.source, place=place, rank=pair[0])


def _crossing(flow: Flow, name: str) -> Node | None:
    """The first place after a parameter at which the forward pass leaves DTensor, best with a line that says so."""
    state = flow.graph.parameters[name]
    reached = {value.storage for value in (state.value, *state.gathered)}
    found = []
    for node in flow.graph.nodes:
        inputs = node.inputs if node.phase == "forward" else []
        if any(value.storage in reached for value in inputs):
            reached.update(value.storage for value in node.writes)
            # `to_local` and `from_local` are Functions that return a view, so autograd is off inside them.
            if stem(node.op) == "view" and not node.grad_enabled and node.call is None:
                placements = inputs[0].sharding.placements if inputs[0].sharding else ()
                whole = any(each == "Replicate" or each.startswith("Partial") for each in placements)
                text = (node.source and node.source.text) or ""
                spelled = any(word in text for word in _EXITS) and "grad_placements" not in text
                if whole or spelled:
                    found.append((not (whole and spelled), not spelled, node.id, node))
    return min(found)[-1] if found else None
