"""Turns what the values show into differences."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from gradcapture.checks.diff.alignment import Alignment
from gradcapture.checks.diff.culprit import Culprit, first_stray_op, first_unlike_op, functions_among, has_op_stats
from gradcapture.checks.diff.flow import liveness, own_gradient, upstream
from gradcapture.checks.diff.layouts import Fit
from gradcapture.checks.diff.markers import Marker
from gradcapture.checks.diff.result import Difference, place
from gradcapture.checks.diff.values import Values
from gradcapture.checks.diff.wording import how_far, meaning, number, percent, some, where
from gradcapture.ir import Graph, Node, Snapshot, Source
from gradcapture.render.notation import counted, listed, op_text

_MOST_RATIOS = 4


def _rounded(ratio: float | None) -> float | None:
    return ratio and float(f"{ratio:.5g}")


def _nearest(graph: Graph, snapshot: Snapshot) -> Node | None:
    """The op that computed a tensor, and not the ones that only stored or passed it on."""
    nodes = sorted(graph.dataflow.writers[snapshot], key=lambda node: node.id)
    while nodes and nodes[-1].forward is None and nodes[-1].call is None and nodes[-1].phase == "backward":
        earlier = sorted(graph.dataflow.writers[nodes[-1]], key=lambda node: node.id)
        if not earlier:
            break
        nodes = earlier
    return nodes[-1] if nodes else None


def _function_hint(suspects: set[Node]) -> tuple[str, Node | None]:
    functions = functions_among(suspects)
    if not functions:
        return "", None
    leads = [next((node for node in nodes if node.collective), nodes[-1]) for nodes in functions]
    names = listed([f"{node.function}{node.module and ' in '}{node.module} ({node.source})" for node in leads], 3)
    return f" Between it and what still agrees lies the backward of {names}.", leads[0]


def first_place(values: Values, alignment: Alignment | None) -> Difference | None:
    """The first marker that differs, and with fingerprints of every op, the op at which it begins."""
    pairing, first = values.pairing, values.first_wrong()
    if first is None:
        return None
    marker, (graph, snapshot) = first
    suspects, culprit = values.suspects((graph, snapshot)), None
    if has_op_stats(pairing.reference) and has_op_stats([graph]):
        if alignment is not None:
            culprit = first_unlike_op(alignment, upstream(graph, [snapshot, *_synced(values)]), values.rtol)
        elif len(pairing.reference) == 1 and (values.gradients.agreeing or not values.only_scaled):
            culprit = first_stray_op(pairing, values.start, graph, suspects)
    parameters, reference = list(values.gradients.differing), pairing.reference[0]
    if culprit is not None:
        node = culprit.node
        return Difference(
            kind="op",
            message=_op_text(culprit) + (f" {_marker_text(marker, snapshot)}" if marker else ""),
            step=graph.step,
            parameters=parameters,
            module=node.module,
            source=node.source,
            ratio=_rounded(culprit.fit and culprit.fit.ratio),
            in_reference=place(reference, [culprit.twin] if culprit.twin else []),
            in_run=place(graph, [node]),
        )
    if marker is None or marker.fit is None:
        return None
    hint, lead = _function_hint(suspects) if marker.backward else ("", None)
    return Difference(
        kind="marker",
        message=_marker_text(marker, snapshot) + hint,
        step=graph.step,
        parameters=parameters,
        module=snapshot.module,
        source=lead.source if lead and marker.name.endswith(".grad") else snapshot.source,
        ratio=_rounded(marker.fit.ratio),
        in_reference=place(marker.reference[0], marker.reference[0].producers(marker.reference[1])),
        in_run=place(graph, graph.producers(snapshot)),
    )


def _synced(values: Values) -> list[Snapshot]:
    graph = values.pairing.run[0]
    return [graph.gradients[name] for name in values.gradients.differing]


def _op_text(culprit: Culprit) -> str:
    node = culprit.node
    launcher = next((each for each in culprit.graph.producers(node) if each.collective), None) if node.wait else None
    name = launcher.collective.kind if launcher and launcher.collective else op_text(node.op)
    rank = f" of rank {culprit.graph.rank}" if culprit.graph.world_size > 1 else ""
    if culprit.fit is not None:
        what = f"Its result {how_far(culprit.fit)}."
    elif culprit.reordered:
        what = "Its result has the reference's elements in another order: check how the ranks' parts are laid out."
    elif not node.writes:
        what = "What it is given agrees, and what is computed from its view of that does not."
    else:
        what = "Its result is no part of any tensor of the reference, and nothing computed from it is."
    return f"The first op that differs is {name} (node {node.id}{rank}){where(node)}. {what}"


def _marker_text(marker: Marker, snapshot: Snapshot) -> str:
    assert marker.fit is not None
    what = "has the reference's elements in another order" if marker.reordered else how_far(marker.fit)
    logged = f", logged{where(snapshot).replace('the backward of ', '')}" if marker.kind == "marker" else ""
    logged = f", logged{where(snapshot)}" if logged and not marker.name.endswith(".grad") else logged
    return f"The first named tensor that differs is {marker.label}{logged}. It {what}."


def _by_ratio(values: Values, fits: dict[str, Fit], sizes: dict[str, int]) -> dict[float | None, list[str]]:
    """Any single number is a multiple of another, so those only join a ratio that a larger tensor has."""
    groups: dict[float | None, list[str]] = {}
    ratios: list[float] = []

    def known(ratio: float | None) -> float | None:
        return next((each for each in ratios if ratio and math.isclose(each, ratio, rel_tol=4 * values.rtol)), None)

    for name in sorted(fits, key=lambda name: -sizes[name]):
        ratio = fits[name].ratio
        if ratio and not known(ratio) and len(ratios) < _MOST_RATIOS and sizes[name] >= min(2, max(sizes.values())):
            ratios.append(ratio)
    for name, fit in fits.items():
        groups.setdefault(known(fit.ratio), []).append(name)
    return groups


def gradient_differences(everywhere: Sequence[Values]) -> Iterator[Difference]:
    """One for each constant ratio and one for the rest, nearest the loss first, over all groups of a step."""
    owners: dict[str, Values] = {}
    for values in sorted(everywhere, key=_distance_from_loss):
        owners.update({name: values for name in values.gradients.differing if name not in owners})
    fits = {name: values.gradients.differing[name] for name, values in owners.items()}
    sizes = {name: values.noise.wholes[name].numel for name, values in owners.items()}
    right = {name for values in everywhere for name in values.gradients.agreeing} - fits.keys()
    for ratio, names in _by_ratio(everywhere[0], fits, sizes).items() if fits else ():
        ranks = {
            rank
            for v in everywhere
            if names[0] in v.gradients.differing
            for rank in v.gradients.differing[names[0]].wrong
        }
        holders = {g.rank for v in everywhere for g, _ in v.pairing.holders.get(names[0], ())}
        copies = everywhere[0].pairing.alike or len(owners[names[0]].pairing.pieces(_gradient, names[0])) == len(
            holders
        )
        only = sorted(ranks) if ranks != holders and copies and fits[names[0]].layout.parts == 1 else []
        yield _gradient_difference(owners[names[0]], names, ratio, len(names) == len(fits) and not right, only)
    for values in everywhere:
        if values.gradients.unreduced:
            yield _unreduced(values)


def _gradient(graph: Graph, name: str) -> Snapshot | None:
    return graph.gradients.get(name)


def _distance_from_loss(values: Values) -> int:
    """Of a pipeline's stages, the one that has the loss comes first, and then the others from last to first."""
    graph = values.pairing.run[0]
    staged = any(node.collective and node.collective.kind == "recv" for node in graph.nodes)
    return -graph.rank if staged else 0


def _subject(names: list[str], everything: bool) -> str:
    if len(names) == 1:
        return f"The gradient of {names[0]}"
    return f"The gradients of all {len(names)} parameters" if everything else f"The gradients of {listed(names)}"


def _gradient_difference(
    values: Values, names: list[str], ratio: float | None, everything: bool, ranks: list[int]
) -> Difference:
    pairing, name = values.pairing, names[0]
    graph, snapshot = values.wrong_gradient(name)
    module, node, plural = pairing.states[name].module, _nearest(graph, snapshot), len(names) > 1
    subject = _subject(names, everything) + (f" on {some('rank', ranks)}" if ranks else "")
    hint, lead = _function_hint(values.suspects((graph, snapshot)))
    source: Source | None = node and node.source
    if ratio is not None:
        factor, cause, over = meaning(pairing, ratio, values.rtol)
        message = f"{subject} {'are' if plural else 'is'} the reference's times {number(ratio)}{factor}. {cause}"
        message += f" Nearest the loss is {name}." * plural
        sync = _sync(graph, graph.gradients.get(snapshot.name)) if over == "ranks" else None
        if sync and sync.collective and not lead:
            message += f" It passes through the {sync.collective.kind} ({sync.collective.reduce_op}) at {sync.source}."
            lead = sync
        elif everything and not lead:
            source = _loss_line(graph) or source
    else:
        allowed = f"{percent(values.rtol)} is allowed in {pairing.tolerance.dtype}"
        far = how_far(values.gradients.differing[name])
        if plural:
            message = f"{subject} differ from the reference's, by no constant factor. Nearest the loss is {name}, which {far}; {allowed}."
        else:
            message = f"{subject} {far}, by no constant factor; {allowed}."
        if (everything and not values.wrong_markers[:1]) or (everything and values.wrong_markers[0].backward):
            hint += _batch_hint(values)
            source = _loss_line(graph) or source
    if values.start.unchecked:
        hint += " Not every rank was captured, so it is unproven that both sides had the same inputs."
    reference = next(each for each in pairing.reference if name in each.gradients)
    twin = _nearest(reference, own_gradient(reference, name))
    return Difference(
        kind="gradient",
        message=message + hint,
        step=graph.step,
        parameters=names,
        module=module,
        source=lead.source if lead else source,
        ratio=_rounded(ratio),
        in_reference=place(reference, filter(None, [twin])),
        in_run=place(graph, filter(None, [node, lead])),
    )


def _sync(graph: Graph, snapshot: Snapshot | None) -> Node | None:
    """The last reduction that a gradient went through."""
    nodes = upstream(graph, [snapshot]) if snapshot else ()
    reductions = (node for node in nodes if node.collective and node.collective.reduce_op and node.phase != "forward")
    return max(reductions, key=lambda node: node.id, default=None)


def _loss_line(graph: Graph) -> Source | None:
    """Where the last arithmetic before backward is."""
    losses = [snapshot for name, snapshot in graph.outputs.items() if name.partition("@")[0] == "loss"]
    node = _nearest(graph, losses[-1]) if losses else None
    return node and node.source


def _batch_hint(values: Values) -> str:
    parts = values.start.batch_parts
    if parts == 1 or values.pairing.alike:
        return ""
    nodes = liveness(values.pairing.run[0]).nodes
    if any("batch_norm" in node.op and True in node.args[3:6] for node in nodes if node.phase == "forward"):
        return f" Batch norm takes its statistics from each of the batch's {parts} parts, and the reference from all of it."
    return (
        f" They part at the loss, so the batch's {parts} parts may be weighted otherwise than in the reference. A mean "
        "of their means does that if they count unequal numbers of samples or tokens: divide the sum by the total count."
    )


def _unreduced(values: Values) -> Difference:
    names = list(values.gradients.unreduced)
    graph, snapshot = values.wrong_gradient(names[0])
    node, mean = _nearest(graph, snapshot), values.gradients.unreduced[names[0]].ratio
    return Difference(
        kind="gradient",
        message=f"{_subject(names, False)} {'are' if len(names) > 1 else 'is'} not reduced: each rank has its own, and "
        f"only their {'mean' if mean else 'sum'} is the reference's. All-reduce before the update.",
        step=graph.step,
        parameters=names,
        module=values.pairing.states[names[0]].module,
        source=node and node.source,
        in_run=place(graph, filter(None, [node])),
    )


def update_difference(everywhere: Sequence[Values]) -> Difference | None:
    apart = [(values, name) for values in everywhere for name in values.updates or ()]
    if not apart:
        return None
    values, name = apart[0]
    names = list(dict.fromkeys(name for _, name in apart))
    wrong = (values.updates or {})[name].wrong
    held = values.pairing.holders[name]
    graph, own = next(((graph, own) for graph, own in held if graph.rank in wrong), held[0])
    final = graph.parameters[own].after
    node = _nearest(graph, final) if final else None
    fate = "updated differently" if node else "left unchanged"
    return Difference(
        kind="update",
        message=f"The gradients agree, but {counted(len(names), 'parameter')} {'end' if len(names) > 1 else 'ends'} "
        f"the step apart: {listed(names)}. The first is {fate} on rank {graph.rank}. Compare the clipping (it needs the "
        "norm over all shards), the learning rate, and the optimizer's settings, state and parameters.",
        step=graph.step,
        parameters=names,
        module=values.pairing.states[name].module,
        source=node and node.source,
        in_run=place(graph, filter(None, [node])),
    )
