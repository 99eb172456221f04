"""Words the first marker or op that differs."""

from __future__ import annotations

from collections.abc import Sequence

from gradcapture.checks.diff.flow import upstream
from gradcapture.checks.diff.messages.wording import how_far, rounded, where
from gradcapture.checks.diff.result import Difference, place
from gradcapture.checks.diff.structure.alignment import Alignment
from gradcapture.checks.diff.values.culprit import (
    Culprit,
    first_stray_op,
    first_unlike_op,
    functions_among,
    has_op_stats,
)
from gradcapture.checks.diff.values.group import Values
from gradcapture.checks.diff.values.markers import Marker
from gradcapture.checks.diff.values.pairing import Found
from gradcapture.ir import Graph, Node, Snapshot
from gradcapture.text.notation import listed, op_text


def function_hint(suspects: set[Node]) -> tuple[str, Node | None]:
    """A sentence about the custom Functions among the suspects, and the node of the likeliest to point at."""
    leads = [next((node for node in nodes if node.collective), nodes[-1]) for nodes in functions_among(suspects)]
    if not leads:
        return "", None
    names = listed([f"{node.function}{node.module and ' in '}{node.module} ({node.source})" for node in leads], 3)
    return f" Between it and what still agrees lies the backward of {names}.", leads[0]


def first_place(everywhere: Sequence[Values], alignments: Sequence[Alignment | None]) -> Difference | None:
    """The first marker that differs, and with fingerprints of every op, the op at which it begins."""
    found = [_in_group(values, alignment) for values, alignment in zip(everywhere, alignments, strict=True)]
    return min(filter(None, found), key=_earliness, default=(None,))[0]


def _earliness(candidate: tuple[Difference, Graph]) -> tuple[bool, bool, int]:
    """A rank on which the first difference comes out of a collective has only received it."""
    difference, graph = candidate
    nodes = [graph.node(id) for each in difference.in_run for id in each.nodes]
    received = any(node.wait or node.collective for node in nodes)
    return received, not nodes or nodes[-1].phase != "forward", nodes[-1].id if nodes else 0


def _culprit(values: Values, alignment: Alignment | None, wrong: Found) -> Culprit | None:
    pairing, graph = values.pairing, wrong[0]
    if not has_op_stats(pairing.reference) or not has_op_stats([graph]):
        return None
    if alignment is not None:
        synced = [graph.gradients[name] for name in values.gradients.differing]
        return first_unlike_op(alignment, upstream(graph, [wrong[1], *synced]), values.rtol)
    if len(pairing.reference) > 1 or (values.only_scaled and not values.gradients.agreeing):
        return None  # A factor on everything may be one that the job was going to take out again, anywhere.
    return first_stray_op(pairing, values.start, graph, values.suspects(wrong))


def _in_group(values: Values, alignment: Alignment | None) -> tuple[Difference, Graph] | None:
    first = values.first_wrong()
    if first is None:
        return None
    marker, (graph, snapshot) = first
    parameters = list(values.gradients.differing)
    if culprit := _culprit(values, alignment, first[1]):
        difference = Difference(
            kind="op",
            message=_op_text(culprit) + (f" {_marker_text(marker, snapshot)}" if marker else ""),
            step=graph.step,
            parameters=parameters,
            module=culprit.node.module,
            source=culprit.node.source,
            ratio=rounded(culprit.fit.ratio) if culprit.fit else None,
            in_reference=place(values.pairing.reference[0], filter(None, [culprit.twin])),
            in_run=place(graph, [culprit.node]),
        )
    elif marker and marker.fit:
        hint, lead = function_hint(values.suspects(first[1])) if marker.backward else ("", None)
        difference = Difference(
            kind="marker",
            message=_marker_text(marker, snapshot) + hint,
            step=graph.step,
            parameters=parameters,
            module=snapshot.module,
            source=lead.source if lead and marker.name.endswith(".grad") else snapshot.source,
            ratio=rounded(marker.fit.ratio),
            in_reference=place(marker.reference[0], marker.reference[0].producers(marker.reference[1])),
            in_run=place(graph, graph.producers(snapshot)),
        )
    else:
        return None
    return difference, graph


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
    logged = ""
    if marker.kind == "marker":  # A gradient is named after the place in forward where its tensor was logged.
        logged = f", logged{where(snapshot, forward=marker.name.endswith('.grad'))}"
    return f"The first named tensor that differs is {marker.label}{logged}. It {what}."
