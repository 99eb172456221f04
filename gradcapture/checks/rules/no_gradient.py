"""A trainable parameter gets no gradient: something cuts the path from it to the loss, or it is not used."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gradcapture.analysis.flow import Flow, is_float, owner
from gradcapture.checks.finding import Severity
from gradcapture.checks.rule import HERE, NAMES, Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Node, Run
from gradcapture.ir.location import Location, location_of
from gradcapture.ir.ops import stem
from gradcapture.text.notation import op_text

_CUTS = {
    # From the surest sign to the weakest.
    "detach": ("detach() or .data", "Keep the tensor attached"),
    "item": (".item(), which leaves a plain number,", "Keep it a tensor"),
    "collective": ("{op}, a collective with no backward,", "Use the version in torch.distributed.nn.functional"),
    "function": ("{function}, whose backward returns None for it,", "Return its gradient"),
    "no_grad": (
        "{op}, which runs with gradients off,",
        "Move it out of no_grad (a reentrant checkpoint needs an input that requires grad)",
    ),
    "integer": ("{op}, whose result is not floating point,", "Give the loss a differentiable path to it"),
}
_ORDER = list(_CUTS)
Cut = tuple[str, Node] | None


class NoGradient(Rule):
    name = "no-gradient"

    def __init__(self) -> None:
        self._trained: dict[str, set[int]] = defaultdict(set)

    def structure(self, flow: Flow) -> Iterable[Draft]:
        graph = flow.graph
        if not graph.ended or not any(node.phase == "backward" for node in graph.nodes):
            return
        names = [name for name, state in graph.parameters.items() if state.trainable and not _has_gradient(flow, name)]
        cuts = _find_cuts(flow) if any(name in flow.uses for name in names) else {}
        stepped = any(state.optimizers for state in graph.parameters.values())
        for name in names:
            state, cut = graph.parameters[name], cuts.get(name)
            if cut is None:
                why = "never reaches the loss" if name in flow.uses else "is not used in the forward pass"
                text = f"no gradient goes to {NAMES}, which is trainable but {why}."
                fix = "If that holds for every batch, freeze it with requires_grad_(False)."
                place = flow.use_of(name) if name in flow.uses else Location(module=owner(name))
                yield Draft(severity="advice", text=text, fix=fix, key=why, place=place, parameters=(name,))
                continue
            kind, node = cut
            severity: Severity = "error" if state.optimizers and kind != "integer" else "warning"
            if not state.optimizers and (stepped or (kind in ("no_grad", "detach") and _is_own_model(flow, name))):
                severity = "advice"  # a teacher, or the other half of a GAN
            what, fix = _CUTS[kind]
            what = what.format(op=op_text(node.op), function=node.function)
            yield Draft(
                severity=severity,
                text=f"no gradient reaches {NAMES}: {what} cuts the path to the loss {HERE}.",
                fix=f"{fix}, or freeze what lies before it with requires_grad_(False).",
                key=(kind, node.source),
                place=location_of(node),
                parameters=(name,),
                spreads="ddp" in state.attributes,  # DDP then waits for its bucket for ever
            )

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        for structure, ranks in step.structures():
            lacking = {draft.parameters[0] for draft in structure.drafts[self.name]}
            for name, trait in structure.traits.items():
                if trait.has_gradient and name not in lacking:
                    self._trained[name].update(ranks[:1] if len(step.summaries) == len(ranks) else ranks)
        return drafts

    def finish(self, run: Run, drafts: Sequence[Draft]) -> Iterable[Draft]:
        """A parameter that is trained in some steps only is meant to be, and so is one that only some ranks use."""
        for draft in drafts:
            ranks = self._trained[draft.parameters[0]]
            if not ranks or (draft.severity != "advice" and ranks.isdisjoint(draft.ranks)):
                yield draft


def _has_gradient(flow: Flow, name: str) -> bool:
    """A `.grad` that was only zeroed, or that DDP filled in for an unused parameter, is none."""
    graph = flow.graph
    if name in graph.local_gradients or name not in graph.gradients:
        return name in graph.local_gradients
    if "ddp" in graph.parameters[name].attributes and name not in flow.uses:
        return False
    return any(node.phase != "forward" and stem(node.op) != "zero_" for node in flow.writers(graph.gradients[name]))


def _is_own_model(flow: Flow, name: str) -> bool:
    prefix = name.partition(".")[0] + "."
    whole = not any(other.startswith(prefix) for other in flow.graph.gradients)
    return whole and any(each.startswith(prefix) for each in flow.graph.outputs)


def _cut_by(flow: Flow, node: Node) -> str | None:
    if node.id in flow.differentiated or node.wait or node.is_sharding:
        return None
    if stem(node.op) in ("detach", "detach_"):
        return "detach"
    if stem(node.op) == "_local_scalar_dense":
        return "item"
    if node.call is not None:
        return None
    if node.collective and node.op.startswith("c10d."):
        return "collective"
    if node.writes and not any(map(is_float, node.writes)):
        return "integer"
    return "no_grad" if node.writes and not node.grad_enabled and not node.collective else None


def _find_cuts(flow: Flow) -> dict[str, Cut]:
    """Walks back from what backward differentiated, and notes the cut that lies between it and each parameter."""
    graph = flow.graph
    forward = [node for node in graph.nodes if node.phase == "forward"]
    losses = [each for name, each in graph.outputs.items() if name.partition("@")[0] == "loss"]
    cuts: dict[Node, Cut] = dict.fromkeys(node for loss in losses for node in graph.producers(loss))
    cuts.update(dict.fromkeys(node for node in forward if node.id in flow.differentiated))
    items = {
        node.result: node for node in forward if stem(node.op) == "_local_scalar_dense" and type(node.result) is float
    }
    found: dict[str, Cut] = {}
    for node in reversed(forward):
        if node not in cuts:
            continue
        cut, kind = cuts[node], _cut_by(flow, node)
        if kind and (cut is None or (cut[0] == "no_grad" and _ORDER.index(kind) < _ORDER.index(cut[0]))):
            cut = kind, node
        for value in () if node.is_sharding else node.inputs:
            if value not in node.reads and all(value.storage is not each.storage for each in node.outputs):
                continue  # only its shape is used
            own = cut or _dropped_by_function(node, value)
            maker = graph.dataflow.definer.get(value)
            writers = [each for each in flow.writers(node) if any(value.storage is w.storage for w in each.writes)]
            later = [each for each in writers if maker is None or each.id > maker.id]
            sources = later + ([maker] if maker and maker.id < node.id else [])
            for source in sources:
                if cuts.get(source, True) is not None and (own is None or source not in cuts):
                    cuts[source] = own
            for name in flow.weights.names([value]) if maker is None or maker.is_sharding else ():
                found[name] = found.get(name) or own
        for number in node.args:
            if type(number) is float and number in items and items[number].id < node.id:
                cuts.setdefault(items[number], cut)
    return found


def _dropped_by_function(node: Node, value: object) -> Cut:
    call = node.call
    if call is None or not call.grad_inputs:
        return None
    returned = [grad for given, grad in zip(call.inputs, call.grad_inputs, strict=False) if given is value]
    return ("function", node) if returned and not any(returned) else None
