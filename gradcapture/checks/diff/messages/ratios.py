"""What a constant ratio between two sets of gradients is, in the job's own terms."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gradcapture.checks.diff.flow import passes
from gradcapture.checks.diff.values.group import Values
from gradcapture.ir import Graph

_RANKS, _TURNS, _BOTH = "ranks", "micro-batches", "ranks and micro-batches"
_ACCUMULATION = "the number of micro-batches (accumulation steps)"


@dataclass(frozen=True)
class Meaning:
    name: str
    """Follows the number: ", the world size"."""
    advice: str
    in_loss: bool
    """The loss that backward started from has the factor already."""
    over_ranks: bool = False


def _counts(graph: Graph, turns: int) -> list[tuple[int, str, str]]:
    """Each count that a job may forget to divide by, its name, and what it counts."""
    sizes = {graph.world_size: "the world size"}
    for collective in filter(None, (node.collective for node in graph.nodes)):
        unnamed = collective.axis in ("", "default_pg", "undefined")
        sizes.setdefault(len(collective.ranks), "the size of " + ("a group" if unnamed else f"group {collective.axis}"))
    counts = [(size, name, _RANKS) for size, name in sizes.items() if size > 1]
    if turns > 1:
        products = [(size * turns, f"{name} times {_ACCUMULATION}", _BOTH) for size, name, _ in counts]
        counts += [(turns, _ACCUMULATION, _TURNS), *products]
    return counts


def explain(values: Values, ratio: float) -> Meaning:
    def equal(a: float | None, b: float) -> bool:
        return a is not None and math.isclose(a, b, rel_tol=max(2 * values.rtol, 1e-3))

    graphs, loss = values.pairing.run, values.loss_ratio()
    in_loss = equal(loss, ratio)
    counts = _counts(graphs[0], max(map(passes, graphs)))
    found = [each for each in counts if ratio > 0 and equal(max(ratio, 1 / ratio), each[0])]
    if len(found) > 1 and (in_loss or equal(loss, 1.0)):  # The loss tells two equal counts apart.
        found = [each for each in found if (each[2] == _TURNS) == in_loss] or found
    if not found:
        where = "The loss has that factor already: compare its reduction (a sum for a mean?) and its scaling."
        return Meaning("", where if in_loss else "Look for a factor that only one side applies.", in_loss)
    names, over = (" or ".join(dict.fromkeys(each[part] for each in found)) for part in (1, 2))  # type: ignore[misc]
    size, over_ranks = found[0][0], any(each[2] != _TURNS for each in found)
    if ratio > 1:
        advice = f"Something is summed over {over} where the reference takes a mean: divide by {size}."
        return Meaning(f", {names}", advice, in_loss, over_ranks)
    advice = f"Something is averaged over {over} where the reference sums, or is divided twice: multiply by {size}."
    return Meaning(f", one over {names}", advice, in_loss, over_ranks)
