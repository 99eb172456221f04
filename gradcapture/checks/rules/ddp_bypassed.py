"""Parameters that DDP replicates are updated with gradients that it never synced."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import structs

from gradcapture.analysis.flow import Flow
from gradcapture.analysis.replicas import Drift
from gradcapture.checks.drift_rule import DriftRule
from gradcapture.checks.rule import HERE, NAMES, Draft
from gradcapture.checks.step import StepSummary
from gradcapture.ir.location import Location
from gradcapture.text.wording import names_text

_FORWARD = "DistributedDataParallel.forward"


class DdpBypassed(DriftRule):
    name = "ddp-bypassed"

    def explain(self, step: StepSummary, drift: Drift, pair: tuple[int, int]) -> Draft:
        if not drift.updated:
            text = f"the gradient of {NAMES} was not synced, which is right under no_sync. The step has no update."
            return Draft(severity="note", text=text, fix="Capture up to optimizer.step() to check the sync.")
        draft = _diagnose(step.flow(pair[0]), drift.name, f", so the copies drift apart ({drift.evidence})")
        return structs.replace(draft, rank=pair[0])

    def structure(self, flow: Flow) -> Iterable[Draft]:
        """Without fingerprints, the missing collective has to speak for itself."""
        graph = flow.graph
        if not any(node.collective and node.phase == "optimizer" for node in graph.nodes):
            for name, state in graph.parameters.items():
                copied = len(state.attributes.get("ddp", ())) > 1
                if copied and name in graph.gradients and name in flow.updates and not flow.syncs(name):
                    yield structs.replace(_diagnose(flow, name, ""), parameters=(name,))

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        compared = list(super().across(step, drafts))
        names = {name for draft in compared for name in draft.parameters}
        return [*compared, *(draft for draft in drafts if draft.parameters[0] not in names)]


def _diagnose(flow: Flow, name: str, result: str) -> Draft:
    graph = flow.graph
    uses = [node for node in flow.uses.get(name, ()) if node.phase == "forward"]
    last = uses[-1] if uses else None
    entries = [each for each in graph.inputs.values() if last and each.at <= last.id]
    entry = max(entries, key=lambda each: each.at, default=None)
    place = Location(last.id if last else None, "", entry.module, entry.source) if entry else flow.use_of(name)
    idle = [
        other
        for other, state in graph.parameters.items()
        if state.trainable and "ddp" in state.attributes and other not in graph.local_gradients
    ]
    if last is not None and not _through_ddp(flow, last.id):
        key, why = "inner", f"The forward pass {HERE} calls the module inside the DDP wrapper."
        fix = "Call the wrapper itself, not its .module or a method of the inner model."
    elif idle:
        key, why = "idle", f"DDP still waits for the gradient of {names_text(idle)}, which the call {HERE} never gave."
        fix = "Freeze what is not trained, or pass find_unused_parameters=True."
    else:
        key, why = "no_sync", f"The last forward pass, {HERE}, ran with the sync off, or its backward went round DDP."
        fix = "Run the last micro-batch outside no_sync(), and use backward() rather than autograd.grad()."
    text = f"the update of {NAMES} had no gradient sync{result}. {why}"
    return Draft(severity="error", text=text, fix=fix, key=key, place=place)


def _through_ddp(flow: Flow, node: int) -> bool:
    """Whether the model call that this node is part of was DDP's. Inner scopes hide DDP's from some of its nodes."""
    graph = flow.graph
    start = max((each.at for each in graph.inputs.values() if each.at <= node), default=0)
    stop = min((each.at for each in graph.outputs.values() if each.at > node), default=node + 1)
    scopes = {each.scope for each in graph.nodes if start <= each.id < stop}
    return _FORWARD in scopes or "" not in scopes
