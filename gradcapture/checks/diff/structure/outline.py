"""Differences in structure between a reference and a job that spreads the same work in another way.

Only forward's arithmetic is compared, module by module, and only in modules that the parallel plan leaves alone.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from gradcapture.analysis.training import training_work
from gradcapture.checks.diff.structure.edit import Edit, parameter_edit, unpaired_edit
from gradcapture.checks.diff.structure.sequences import common
from gradcapture.checks.diff.values.comparison import ValueComparison
from gradcapture.checks.diff.values.pairing import PairedTensors
from gradcapture.ir import Graph, Node
from gradcapture.ir.matching import is_point_to_point
from gradcapture.ir.ops import out_of_place_stem
from gradcapture.text.notation import listed

_DATA_MOVES = {
    *("clone", "copy", "_to_copy", "cat", "stack", "_stack", "constant_pad_nd", "_foreach_copy", "fill", "zero"),
    *("split_with_sizes_copy", "all_gather_copy_in", "all_gather_copy_out"),
    *("chunk_cat", "_chunk_cat", "chunk_cat_mixed_dtype"),
}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "matmul", "linear"}
"""Which of these a layer runs depends on the shape and strides of its input."""


def parameter_edits(values: ValueComparison) -> Iterator[Edit]:
    pairing = values.pairing
    if pairing.group.whole:
        if absent := [name for name in pairing.states if name not in pairing.holders]:
            yield parameter_edit(f"has on no rank the reference's parameters {listed(absent)}", absent)
        if added := pairing.unmatched:
            yield parameter_edit(f"trains parameters that the reference lacks: {listed(added)}", added)
    if missing := values.gradients.missing:
        yield parameter_edit(f"gives no gradient to {listed(missing)}, unlike the reference", missing)
    if extra := values.gradients.extra:
        yield parameter_edit(f"gives a gradient to {listed(extra)}, unlike the reference", extra)


def outline_edits(pairing: PairedTensors) -> Iterator[tuple[Graph, Edit]]:
    """Each with the run's graph that shows it."""
    reference = pairing.reference[0]
    if len(pairing.reference) > 1 or any(graph.regions for graph in (reference, *pairing.run)):
        return
    in_reference = _arithmetic_by_module(pairing, reference)
    for graph in pairing.run:
        in_run = _arithmetic_by_module(pairing, graph)
        held_elsewhere = pairing.states.keys() - pairing.own_names[graph].keys()
        skipped = _parallel_modules(pairing, graph)
        for name in held_elsewhere:
            skipped.update(_module_and_parents(pairing.states[name].module))
        for module in dict.fromkeys([*in_run, *in_reference]):
            may_run_elsewhere = bool(held_elsewhere) and module not in in_run
            if module in skipped or may_run_elsewhere:
                continue
            for edit in _compare(in_reference.get(module, []), in_run.get(module, [])):
                yield graph, edit


def _module_and_parents(module: str) -> list[str]:
    path = module.split(".")
    return [".".join(path[:depth]) for depth in range(len(path) + 1)]


def _is_model_collective(node: Node) -> bool:
    """A collective of the model's own forward, and not FSDP's gather or a wrapper's broadcast of buffers."""
    collective = node.collective
    if collective is None or node.phase != "forward" or is_point_to_point(collective) or node.is_sharding:
        return False
    in_wrapper = node.in_model_call
    return not in_wrapper or node.call is not None or collective.kind == "all_reduce"


def _parallel_modules(pairing: PairedTensors, graph: Graph) -> set[str]:
    """Those that communicate or compute with a shard. FSDP and DDP do neither inside the user's own code."""
    collectives = [node for node in graph.nodes if node.collective]
    modules = {pairing.module(graph, node.module) for node in collectives if _is_model_collective(node)}
    for name, own_names in pairing.own_names[graph].items():
        whole = pairing.states[name]
        for own_name in own_names:
            state = graph.parameters[own_name]
            used = state.gathered[0] if state.gathered else state.value
            if used.shape != whole.shape:
                modules.add(whole.module)
    return modules


def _arithmetic_by_module(pairing: PairedTensors, graph: Graph) -> dict[str, list[Node]]:
    """Each module's own ops in one call of it. The code around the model, which scales the loss, is left out."""
    starts = sorted(snapshot.at for snapshot in graph.inputs.values())
    ends = sorted(snapshot.at for name, snapshot in graph.outputs.items() if not name.startswith("loss"))
    training = training_work(graph).nodes
    found = defaultdict(list)
    for node in graph.nodes:
        if node.phase != "forward" or node not in training or not _is_arithmetic(node):
            continue
        if node.module or _is_inside_call(node, starts, ends):
            found[pairing.module(graph, node.module)].append(node)
    return {module: _one_period(nodes) for module, nodes in found.items()}


def _is_arithmetic(node: Node) -> bool:
    if not node.reads or not node.writes:
        return False
    return not (node.collective or node.wait or node.is_sharding or out_of_place_stem(node.op) in _DATA_MOVES)


def _is_inside_call(node: Node, starts: list[int], ends: list[int]) -> bool:
    """`starts` and `ends` are the moments at which the model was called and returned."""
    started = bisect.bisect_right(starts, node.id)
    ended = bisect.bisect_right(ends, node.id)
    if not started:
        return False
    return not ended or ends[ended - 1] <= starts[started - 1]


def _op_kind(node: Node) -> str:
    name = out_of_place_stem(node.op)
    return "product" if name in _PRODUCTS else name


def _one_period(nodes: list[Node]) -> list[Node]:
    """The shortest start of the list that the rest only repeats."""
    keys = [(_op_kind(node), node.source) for node in nodes]
    for size in range(1, len(nodes)):
        if len(nodes) % size == 0 and keys[size:] == keys[:-size]:
            return nodes[:size]
    return nodes


def _without_bias(nodes: list[Node]) -> list[Node]:
    """A linear layer adds its bias in an op of its own when its input is not contiguous."""
    kept = nodes[:1]
    for previous, node in pairwise(nodes):
        adds_bias = _op_kind(previous) == "product" and _op_kind(node) == "add" and previous.source == node.source
        if not adds_bias:
            kept.append(node)
    return kept


def _compare(references: list[Node], runs: list[Node]) -> Iterator[Edit]:
    references = _without_bias(references)
    runs = _without_bias(runs)
    matches = common([_op_kind(node) for node in references], [_op_kind(node) for node in runs])
    matches.append((len(references), len(runs)))
    reference_start = run_start = 0
    for reference_match, run_match in matches:
        removed = references[reference_start:reference_match]
        added = runs[run_start:run_match]
        if removed or added:
            yield unpaired_edit(removed, added)
        reference_start = reference_match + 1
        run_start = run_match + 1
