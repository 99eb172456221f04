"""The phrases that `diff`'s messages share."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradcapture.checks.diff.flow import passes
from gradcapture.checks.diff.layouts import Fit
from gradcapture.checks.diff.pairing import Pairing
from gradcapture.ir import Node, Snapshot
from gradcapture.render.notation import numbers_text


def some(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {numbers_text(sorted(numbers))}"


def where(item: Node | Snapshot) -> str:
    """ " in the backward of Gather, in blocks.0, at train.py:12"."""
    backward = item.phase == "backward" and not item.recompute
    function = f"in the {'backward' if backward else 'forward'} of {item.function}" if item.function else ""
    parts = function, item.module and f"in {item.module}", item.source and f"at {item.source}"
    return " ".join(["", ", ".join(filter(None, parts))]).rstrip()


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:,.0f}%"


def number(ratio: float) -> str:
    """Enough digits to tell it from 0 and from 1."""
    if abs(ratio - 1) < 0.05:
        return f"{ratio:.4f}"
    return f"{ratio:.2f}" if 0.2 <= abs(ratio) < 1e6 else f"{ratio:.3g}"


def how_far(fit: Fit) -> str:
    """Completes "the tensor ..."."""
    if fit.ratio is not None:
        return f"is the reference's times {number(fit.ratio)}"
    if math.isinf(fit.error):
        return "is zero, NaN or infinite on one side only"
    size = f"is off by {'' if fit.worst_element else 'about '}{percent(fit.error)} of its norm"
    return f"{size} ({fit.worst_element})" if fit.worst_element else size


def meaning(pairing: Pairing, ratio: float, rtol: float) -> tuple[str, str, str]:
    """What the factor is in this job, the usual cause, and "ranks" or "microbatches" if it is one of those."""
    graph = pairing.run[0]
    world, turns = graph.world_size, max(map(passes, pairing.run))
    groups = {len(n.collective.ranks): n.collective.axis for n in graph.nodes if n.collective}
    known = [(world, "the world size", "ranks"), (turns, "the number of micro-batches", "microbatches")]
    for size, axis in groups.items():
        label = "a process group" if axis in ("", "default_pg", "undefined") else f"group {axis}"
        known += [(size, f"the size of {label}", "ranks")] * (size != world)
    products = [
        (size * turns, f"{name} times the number of micro-batches", "both")
        for size, name, of in known
        if of == "ranks" and min(size, turns) > 1
    ]
    large = max(ratio, 1 / ratio)
    found = [
        each
        for each in (*known, *products)
        if each[0] > 1 and math.isclose(large, each[0], rel_tol=max(2 * rtol, 1e-3))
    ]
    if not found or ratio < 0:
        return "", "Look for a factor in the loss or the gradient sync that only one side has.", ""
    names = " and ".join(dict.fromkeys(name for _, name, _ in found))
    over = {of for _, _, of in found}
    parts = " or ".join(
        {"ranks": "ranks", "microbatches": "micro-batches", "both": "ranks and micro-batches"}[of]
        for of in sorted(over, reverse=True)
    )
    kind = "microbatches" if over == {"microbatches"} else "ranks"
    if ratio > 1:
        return (
            f", {names}",
            f"Something is summed over {parts} where the reference takes a mean: divide by {found[0][0]}.",
            kind,
        )
    cause = (
        f"Something is averaged over {parts} where the reference sums, or is divided twice: multiply by {found[0][0]}."
    )
    return f", one over {names}", cause, kind
