"""The report of a diff: both runs, how they differ, and which op of one is which of the other."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gradcapture.ir import Run
from gradcapture.report.assembly import Page
from gradcapture.report.columns import differences
from gradcapture.report.contents import MOST_DRAWN, side_data, source_data
from gradcapture.text.notation import printable

if TYPE_CHECKING:
    from gradcapture.checks.diff import Diff, Difference, GraphNodes


def write_diff_report(reference: Run, run: Run, result: Diff, path: str | os.PathLike[str]) -> None:
    """Write the page for `result`, which is `diff(reference, run)`."""
    page = Page()
    pairs = list[dict[str, Any]]()
    named = {(place.rank, place.step) for each in result for place in each.in_run[:1]}
    for alignment in result.alignments():
        theirs, ours = ((graph.rank, graph.step) for graph in (alignment.reference, alignment.run))
        if ours in named or sum(pair["run"][1] == ours[1] for pair in pairs) < MOST_DRAWN:
            twins = alignment.in_reference
            paired = [node for node in alignment.run.nodes if node in twins]
            ids = differences(node.id for node in paired), differences(twins[node].id for node in paired)
            pairs.append({"run": ours, "reference": theirs, "twins": page.add(ids)})
    sides = [
        side_data(page, each, role, {pair[role] for pair in pairs})
        for role, each in (("run", run), ("reference", reference))
    ]
    diff = {"differences": list(map(_difference, result)), "notes": list(map(printable, result.notes)), "pairs": pairs}
    page.write(path, f"{sides[0]['name']} against {sides[1]['name']} · gradcapture", {"sides": sides, "diff": diff})


def _difference(difference: Difference) -> dict[str, Any]:
    return {
        "name": difference.kind,
        "severity": "difference",
        "message": printable(difference.message),
        "step": difference.step,
        "parameters": list(map(printable, difference.parameters)),
        "source": source_data(difference.source),
        "places": {"run": _places(difference.in_run), "reference": _places(difference.in_reference)},
    }


def _places(places: Sequence[GraphNodes]) -> list[tuple[int, int, tuple[int, ...]]]:
    return [(place.rank, place.step, place.nodes) for place in places]
