"""Whether both sides drew the same random numbers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from gradcapture.checks.diff.flow import is_random, liveness
from gradcapture.checks.diff.values.layouts import Fit, arrangements, best_fit
from gradcapture.checks.diff.values.pairing import Pairing, of_batch
from gradcapture.checks.diff.values.tensors import Tensor, written
from gradcapture.checks.diff.values.tolerance import storage_rtol
from gradcapture.ir import Graph, Node
from gradcapture.text.notation import op_word


def _fit(whole: Tensor, pieces: list[Tensor]) -> Fit | None:
    return best_fit(whole, arrangements(whole.shape, pieces), storage_rtol(whole.dtype))


def _random_nodes(pairing: Pairing, graphs: Sequence[Graph]) -> dict[Hashable, list[tuple[Graph, Node]]]:
    found: dict[Hashable, list[tuple[Graph, Node]]] = defaultdict(list)
    for graph in graphs:
        uses: Counter[Hashable] = Counter()
        for node in graph.nodes:
            if node.writes and not node.recompute and is_random(node) and node in liveness(graph).nodes:
                kind = pairing.module(graph, node.module), node.op
                uses[kind, node.microbatch] += 1
                found[kind, uses[kind, node.microbatch]].append((graph, node))
    return found


def _drawn(pairing: Pairing, found: list[tuple[Graph, Node]]) -> list[Tensor]:
    """Dropout's mask comes last among its results. Attention keeps its mask to itself."""
    return pairing.joined(
        [
            written(graph, node.writes[-1], node.stats[-1], node.microbatch)
            if node.stats and "attention" not in node.op
            else None
            for graph, node in found
        ]
    )


def _generators(found: list[tuple[Graph, Node]], of_step: bool) -> set[object]:
    if of_step:
        return {graph.environment.get("random_state") for graph, _ in found}
    return {graph.saved[node.rng] for graph, node in found if node.rng}


def _same_generator(found: list[tuple[Graph, Node]]) -> bool:
    """For draws that have no fingerprint. One capture may hold the generator's whole state, and another a digest."""
    each_has = all(node.rng for _, node in found) and len({graph.replayable for graph, _ in found}) == 1
    shapes = {node.writes[-1].shape for _, node in found}
    return len(_generators(found, of_step=not each_has)) == len(shapes) == 1


def unequal_draws(pairing: Pairing) -> Iterator[str]:
    """A random op that only one side has is a matter of structure."""
    runs = _random_nodes(pairing, pairing.run)
    for key, found in _random_nodes(pairing, pairing.reference).items():
        if key not in runs:
            continue
        node, mine, theirs = found[0][1], _drawn(pairing, found), _drawn(pairing, runs[key])
        if pairing.alike:
            same = all(_same_draw(pairing, *pair) for pair in zip(found, runs[key], strict=False))
        elif mine and theirs:
            whole = of_batch(mine)
            fit = whole and _fit(whole, theirs)
            same = bool(fit and fit.agrees)
        else:
            same = len(found) == 1 and all(_same_generator([found[0], other]) for other in runs[key])
        if not same:
            yield f"{op_word(node.op)} in {node.module}" if node.module else op_word(node.op)


def _same_draw(pairing: Pairing, reference: tuple[Graph, Node], run: tuple[Graph, Node]) -> bool:
    """A draw may depend on its input, as `multinomial`'s does, so the same generator state counts too."""
    mine, theirs = _drawn(pairing, [reference]), _drawn(pairing, [run])
    fit = _fit(mine[0], theirs) if mine else None
    told_by_values = fit is not None and not (reference[1].rng and run[1].rng and run[1].reads)
    return bool(fit and fit.agrees) or (not told_by_values and _same_generator([reference, run]))
