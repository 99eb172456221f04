"""Differences in structure between a reference and a job that spreads the same work in another way.

Only forward's arithmetic is compared, module by module, and only in modules that the parallel plan leaves alone.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator

from gradcapture.checks.diff.flow import liveness
from gradcapture.checks.diff.structure.edits import Edit, one_sided
from gradcapture.checks.diff.structure.sequences import common
from gradcapture.checks.diff.values.group import Values
from gradcapture.checks.diff.values.pairing import Pairing
from gradcapture.ir import Graph, Node
from gradcapture.text.notation import listed, op_word

_MOVES = {
    *("clone", "copy", "to_copy", "cat", "stack", "constant_pad_nd", "foreach_copy", "fill", "zero"),
    *("split_with_sizes_copy", "all_gather_copy_in", "chunk_cat", "chunk_cat_mixed_dtype", "all_gather_copy_out"),
}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "matmul", "linear"}
"""Which of these a layer runs depends on the shape and strides of its input."""


def parameter_edits(values: Values) -> Iterator[Edit]:
    pairing, gradients, whole = values.pairing, values.gradients, values.pairing.group.whole
    absent = [name for name in pairing.states if name not in pairing.holders]
    if absent and whole:
        yield Edit(f"has on no rank the reference's parameters {listed(absent)}", [], [], absent)
    if pairing.strangers and whole:
        yield Edit(
            f"trains parameters that the reference lacks: {listed(pairing.strangers)}", [], [], pairing.strangers
        )
    for names, has in ((gradients.missing, "no"), (gradients.extra, "a")):
        if names:
            yield Edit(f"gives {has} gradient to {listed(names)}, unlike the reference", [], [], names)


def outline_edits(pairing: Pairing) -> Iterator[tuple[Graph, Edit]]:
    reference = pairing.reference[0]
    if len(pairing.reference) > 1 or any(graph.regions for graph in (reference, *pairing.run)):
        return
    expected = _by_module(pairing, reference)
    for graph in pairing.run:
        found = _by_module(pairing, graph)
        absent = {pairing.states[name].module for name in pairing.states.keys() - pairing.own_names[graph].keys()}
        skipped = {each for module in absent for each in _lineage(module)} | _parallel_modules(pairing, graph)
        for module in dict.fromkeys([*found, *expected]):
            if module not in skipped and (module in found or not absent):
                edits = _compare(expected.get(module, []), found.get(module, []))
                yield from ((graph, edit) for edit in edits)


def _lineage(module: str) -> list[str]:
    path = module.split(".")
    return [".".join(path[:depth]) for depth in range(len(path) + 1)]


def _is_wrapper(node: Node) -> bool:
    return node.scope.startswith(("FSDP::", "FullyShardedDataParallel._"))


def _parallel_modules(pairing: Pairing, graph: Graph) -> set[str]:
    """Those that communicate or compute with a shard. FSDP and DDP do neither inside the user's own code."""
    modules = set()
    for node in graph.nodes:
        collective = node.collective if node.phase == "forward" else None
        wrapper = node.call is None and "DataParallel" in node.scope and collective and collective.kind != "all_reduce"
        if collective and collective.kind not in ("send", "recv") and not _is_wrapper(node) and not wrapper:
            modules.add(pairing.module(graph, node.module))
    for name, names in pairing.own_names[graph].items():
        for state in (graph.parameters[own] for own in names):
            used = state.gathered[0] if state.gathered else state.value
            if used.shape != pairing.states[name].shape:
                modules.add(pairing.states[name].module)
    return modules


def _by_module(pairing: Pairing, graph: Graph) -> dict[str, list[Node]]:
    """Each module's own ops in one call of it. The code around the model, which scales the loss, is left out."""
    starts = sorted(snapshot.at for snapshot in graph.inputs.values())
    ends = sorted(snapshot.at for name, snapshot in graph.outputs.items() if not name.startswith("loss"))
    live, found = liveness(graph).nodes, defaultdict(list)
    for node in graph.nodes:
        if node.phase != "forward" or not node.reads or not node.writes or node not in live:
            continue
        if node.collective or node.wait or _is_wrapper(node) or op_word(node.op) in _MOVES:
            continue
        began, ended = bisect.bisect_right(starts, node.id), bisect.bisect_right(ends, node.id)
        if node.module or (began and (not ended or ends[ended - 1] <= starts[began - 1])):
            found[pairing.module(graph, node.module)].append(node)
    return {module: _one_period(nodes) for module, nodes in found.items()}


def _token(node: Node) -> str:
    stem = op_word(node.op)
    return "product" if stem in _PRODUCTS else stem


def _one_period(nodes: list[Node]) -> list[Node]:
    tokens = [(_token(node), node.source) for node in nodes]
    sizes = (size for size in range(1, len(nodes) + 1) if len(nodes) % size == 0)
    return nodes[: next(size for size in sizes if tokens[size:] == tokens[: len(nodes) - size])]


def _without_bias(nodes: list[Node]) -> list[Node]:
    """A linear layer adds its bias in an op of its own when its input is not contiguous."""
    return [
        node
        for previous, node in zip([None, *nodes], nodes, strict=False)
        if not (previous and _token(previous) == "product" and _token(node) == "add" and previous.source == node.source)
    ]


def _compare(references: list[Node], runs: list[Node]) -> Iterator[Edit]:
    references, runs = _without_bias(references), _without_bias(runs)
    i = j = 0
    for x, y in [*common([*map(_token, references)], [*map(_token, runs)]), (len(references), len(runs))]:
        if x > i or y > j:
            yield one_sided(references[i:x], runs[j:y])
        i, j = x + 1, y + 1
