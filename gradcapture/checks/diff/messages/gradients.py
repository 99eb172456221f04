"""Words the gradients and updates that differ."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradcapture.checks.diff.flow import computing_node, liveness, losses_of, own_gradient, upstream
from gradcapture.checks.diff.messages.places import function_hint
from gradcapture.checks.diff.messages.ratios import explain
from gradcapture.checks.diff.messages.wording import how_far, number, percent, rounded, some
from gradcapture.checks.diff.result import Difference, place
from gradcapture.checks.diff.values.group import Values
from gradcapture.checks.diff.values.pairing import Found, gradient
from gradcapture.ir import Graph, Node
from gradcapture.text.notation import counted, listed

_MOST_RATIOS = 4


def gradient_differences(everywhere: Sequence[Values], edited: bool) -> Iterator[Difference]:
    """One for each constant ratio and one for the rest, nearest the loss first. `edited`: the program differs too."""
    owners: dict[str, Values] = {}
    for values in sorted(everywhere, key=_stage_from_last):
        owners.update({name: values for name in values.gradients.differing if name not in owners})
    right = {name for values in everywhere for name in values.gradients.agreeing} - owners.keys()
    for ratio, names in _by_ratio(owners).items():
        everything = len(names) == len(owners) and not right
        subject = _subject(names, everything)
        if ranks := _only_on(everywhere, names[0]):
            subject += f" on {some('rank', ranks)}"
        yield _difference(owners[names[0]], names, subject, ratio, everything and not edited)
    yield from (_unreduced(values) for values in everywhere if values.gradients.unreduced)


def _stage_from_last(values: Values) -> int:
    graph = values.pairing.run[0]
    staged = any(node.collective and node.collective.kind == "recv" for node in graph.nodes)
    return -graph.rank if staged else 0


def _by_ratio(owners: dict[str, Values]) -> dict[float | None, list[str]]:
    sizes = {name: values.noise.wholes[name].numel for name, values in owners.items()}
    ratios: list[float] = []

    def known(name: str) -> float | None:
        ratio, rtol = owners[name].gradients.differing[name].ratio, owners[name].rtol
        return next((each for each in ratios if ratio and math.isclose(each, ratio, rel_tol=2 * rtol)), None)

    for name in sorted(owners, key=lambda name: -sizes[name]):
        ratio = owners[name].gradients.differing[name].ratio
        # Any single number is a multiple of another, so beside larger tensors it brings no ratio of its own.
        telling = sizes[name] > 1 or max(sizes.values()) == 1
        if ratio and telling and not known(name) and len(ratios) < _MOST_RATIOS:
            ratios.append(ratio)
    groups: dict[float | None, list[str]] = {}
    for name in owners:
        groups.setdefault(known(name), []).append(name)
    return groups


def _only_on(everywhere: Sequence[Values], name: str) -> list[int]:
    """The ranks whose gradient differs, if others have one that does not."""
    wrong: set[int] = set()
    holders: set[int] = set()
    for values in everywhere:
        fit, held = values.gradients.differing.get(name), values.pairing.held(gradient, name)
        if fit and (fit.layout.parts > 1 or len(values.pairing.tensors(held)) < len(held)):
            return []  # Shards are judged together.
        wrong.update(fit.wrong if fit else ())
        holders.update(graph.rank for graph, _ in held)
    return sorted(wrong) if wrong != holders else []


def _subject(names: list[str], everything: bool) -> str:
    if len(names) == 1:
        return f"The gradient of {names[0]}"
    return "All gradients" if everything else f"The gradients of {listed(names)}"


def _difference(values: Values, names: list[str], subject: str, ratio: float | None, from_loss: bool) -> Difference:
    pairing, name = values.pairing, names[0]
    graph, snapshot = wrong = values.wrong_gradient(name)
    hint, lead = function_hint(values.suspects(wrong))
    if ratio is not None:
        message, pointed = _scaled(values, names, subject, ratio, wrong)
        lead = pointed if from_loss and pointed and pointed.phase == "forward" else lead or pointed
    else:
        far = how_far(replace(values.gradients.differing[name], ratio=None))
        message = f"{subject} {far}, by no constant factor"
        if len(names) > 1:
            message = f"{subject} differ from the reference's, by no constant factor. Nearest the loss is {name}, "
            message += f"which {far}"
        message += f"; {percent(values.rtol)} is allowed in {pairing.tolerance.dtype}."
        if from_loss and all(marker.backward for marker in values.wrong_markers):
            hint += _batch_hint(values)
            lead = lead or _loss_node(graph)
    if values.start.unchecked:
        hint += " Not every rank was captured, so it is unproven that both sides had the same inputs."
    reference = next(each for each in pairing.reference if name in each.gradients)
    node, twin = computing_node(graph, snapshot), computing_node(reference, own_gradient(reference, name))
    return Difference(
        kind="gradient",
        message=message + hint,
        step=graph.step,
        parameters=names,
        module=pairing.states[name].module,
        source=lead.source if lead else node.source if node else None,
        ratio=rounded(ratio),
        in_reference=place(reference, filter(None, [twin])),
        in_run=place(graph, filter(None, [node, lead])),
    )


def _scaled(values: Values, names: list[str], subject: str, ratio: float, wrong: Found) -> tuple[str, Node | None]:
    """The message, and the node at which the factor is likely to come in."""
    graph, snapshot = wrong
    meaning = explain(values, ratio)
    message = f"{subject} {'are' if len(names) > 1 else 'is'} the reference's times {number(ratio)}{meaning.name}. "
    message += meaning.advice + f" Nearest the loss is {names[0]}." * (len(names) > 1)
    if meaning.in_loss:
        return message, _loss_node(graph)
    reductions = upstream(graph, [graph.gradients[snapshot.name]]) if meaning.over_ranks else ()
    for node in sorted(reductions, key=lambda node: -node.id):
        if node.collective and node.collective.reduce_op and node.phase != "forward":
            how = f"{node.collective.kind} ({node.collective.reduce_op})"
            return f"{message} It passes through the {how} at {node.source}.", node
    return message, None


def _loss_node(graph: Graph) -> Node | None:
    losses = losses_of(graph)
    return computing_node(graph, losses[-1]) if losses else None


def _batch_hint(values: Values) -> str:
    parts = values.start.batch_parts
    if parts == 1:
        return ""
    forward = (node for node in liveness(values.pairing.run[0]).nodes if node.phase == "forward")
    if any("batch_norm" in node.op and any(each is True for each in node.args) for node in forward):
        return f" Batch norm takes statistics from each of the batch's {parts} parts, and in the reference from all."
    return (
        f" They part at the loss, so the batch's {parts} parts may be weighted otherwise than in the reference. "
        "A mean of means does that if they count unequal numbers of samples or tokens: divide the sum by the total."
    )


def _unreduced(values: Values) -> Difference:
    names = list(values.gradients.unreduced)
    graph, snapshot = values.wrong_gradient(names[0])
    node, mean = computing_node(graph, snapshot), values.gradients.unreduced[names[0]].ratio
    return Difference(
        kind="gradient",
        message=f"{_subject(names, False)} {'are' if len(names) > 1 else 'is'} not reduced: each rank has its own, "
        f"and only their {'mean' if mean else 'sum'} is the reference's. All-reduce before the update.",
        step=graph.step,
        parameters=names,
        module=values.pairing.states[names[0]].module,
        source=node.source if node else None,
        in_run=place(graph, filter(None, [node])),
    )


def update_differences(everywhere: Sequence[Values]) -> Iterator[Difference]:
    apart = [(values, name, fit) for values in everywhere for name, fit in (values.updates or {}).items()]
    for values, name, fit in apart[:1]:
        names, held = list(dict.fromkeys(name for _, name, _ in apart)), values.pairing.holders[name]
        graph, own = next(((graph, own) for graph, own in held if graph.rank in fit.wrong), held[0])
        final = graph.parameters[own].after
        node = computing_node(graph, final) if final else None
        yield Difference(
            kind="update",
            message=f"The gradients agree, but the step leaves {counted(len(names), 'parameter')} apart: "
            f"{listed(names)}. The first is {'updated differently' if node else 'left unchanged'} on rank "
            f"{graph.rank}. Compare the clipping (it needs the norm over all shards), the learning rate, and the "
            "optimizer's settings, state and parameters.",
            step=graph.step,
            parameters=names,
            module=values.pairing.states[name].module,
            source=node.source if node else None,
            in_run=place(graph, filter(None, [node])),
        )
