"""Whether both sides were given the same data: the model's arguments, and labels, masks and the like."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from gradcapture.analysis.training import training_work
from gradcapture.checks.diff.values.fit import LayoutFit, agrees, best_fit, fit_in_any_order
from gradcapture.checks.diff.values.layouts import arrangements, poolings
from gradcapture.checks.diff.values.pairing import GraphSnapshot, PairedTensors, whole_batch
from gradcapture.checks.diff.values.tensors import TensorSummary
from gradcapture.checks.diff.values.tolerance import storage_rtol
from gradcapture.ir import Graph, Node, Snapshot, Value
from gradcapture.ir.ops import stem

Contents = tuple[tuple[int, ...], int]
"""A tensor's shape and the hash of its elements."""


@dataclass
class InputComparison:
    differing: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """Inputs of which a part is on a rank that was not captured."""
    in_order: bool = True
    """The run's parts hold the batch's rows in the reference's order."""
    parts: int = 1
    """Into how many different parts the run cut the reference's batch."""


def given_inputs(graph: Graph) -> Iterator[Snapshot]:
    """The model's arguments that come from the data, not from another pipeline stage or another model."""
    for name, snapshot in graph.inputs.items():
        writers = graph.dataflow.writers[snapshot]
        if writers and (name in graph.input_gradients or any(node.module for node in writers)):
            continue
        if not any(_receives(graph, node) for node in writers) and not training_work(graph).is_idle(snapshot):
            yield snapshot


def _receives(graph: Graph, node: Node) -> bool:
    sources = [node, *graph.producers(node)] if node.wait else [node]
    return any(each.collective and each.collective.kind == "recv" for each in sources)


def compare_inputs(pairing: PairedTensors) -> InputComparison:
    result = InputComparison()
    runs = _by_argument(pairing.run)
    for name, found in _by_argument(pairing.reference).items():
        in_reference = pairing.tensors(found)
        in_run = pairing.tensors(runs.get(name, ()))
        if pairing.same_plan:
            calls = zip(in_reference, in_run, strict=False)
            if not all(agrees(_data_fit(pairing, expected, [given])) for expected, given in calls):
                result.differing.append(name)
            continue
        whole = whole_batch(in_reference)
        if whole is None:
            continue
        # The run may have another name for the argument, so all are tried, the one of this name first.
        arguments = sorted(runs, key=lambda other: other != name)
        fits = {other: _data_fit(pairing, whole, pairing.tensors(runs[other])) for other in arguments}
        if fit := next(filter(agrees, fits.values()), None):
            result.in_order &= fit.ordered
            result.parts = max(result.parts, fit.layout.parts)
        elif not pairing.group.whole and not fits.get(name):
            result.unchecked.append(name)
        elif in_run or any(fits.values()):
            result.differing.append(name)
    return result


def _by_argument(graphs: Sequence[Graph]) -> dict[str, list[GraphSnapshot]]:
    found = defaultdict(list)
    for graph in graphs:
        for snapshot in given_inputs(graph):
            found[snapshot.name.partition("@")[0]].append((graph, snapshot))
    return found


def _data_fit(pairing: PairedTensors, whole: TensorSummary, pieces: list[TensorSummary]) -> LayoutFit | None:
    if not pieces:
        return None
    rtol = storage_rtol(whole.dtype, pieces[0].dtype)
    if pairing.same_plan:
        return best_fit(whole, arrangements(whole.shape, pieces), rtol)
    fit = fit_in_any_order(whole, pieces, rtol)
    if not agrees(fit) and all(piece.shape != whole.shape for piece in pieces):
        padded = best_fit(whole, poolings(None, pieces), rtol)  # each part may be padded with zeros to its own length
        if agrees(padded):
            return padded
    return fit


def unequal_externals(pairing: PairedTensors) -> Iterator[str]:
    """They have no names to go by. One counts as different if the run has one like it, and none equal to it."""
    candidates = _unmatched_run_externals(pairing)
    in_run = _all_contents(pairing.run)
    for found in _externals_by_use(pairing.reference):
        _, first = found[0]
        whole = whole_batch(pairing.tensors(found))
        if whole is None or _all_among(found, in_run) or (whole.numel == 1 and not pairing.same_plan):
            continue
        fits = []
        for pieces in candidates.get((first.module, len(first.shape)), []):
            if pairing.same_plan:
                joined = whole_batch(pieces)
                pieces = [joined] if joined else []
            if fit := _data_fit(pairing, whole, pieces):
                fits.append(fit)
        if fits and not any(fit.agrees for fit in fits):
            where = f" at {first.source}" if first.source else ""
            yield f"the {first.dtype}{list(whole.shape)} tensor that forward first reads{where}"


def _unmatched_run_externals(pairing: PairedTensors) -> dict[tuple[str, int], list[list[TensorSummary]]]:
    """By module and number of dims, the pieces of each of the run's externals that the reference does not have."""
    in_reference = _all_contents(pairing.reference)
    candidates = defaultdict(list)
    by_dtype: dict[tuple[tuple[str, int], str], list[GraphSnapshot]] = defaultdict(list)
    for found in _externals_by_use(pairing.run):
        if not _all_among(found, in_reference):
            graph, first = found[0]
            key = pairing.module(graph, first.module), len(first.shape)
            candidates[key].append(pairing.tensors(found))
            by_dtype[key, first.dtype] += found
    for (key, _), found in by_dtype.items():  # the parts of one batch may be first read on different lines
        found.sort(key=lambda each: (each[0].rank, each[1].at))
        candidates[key].append(pairing.tensors(found))
    return candidates


def _externals_by_use(graphs: Sequence[Graph]) -> list[list[GraphSnapshot]]:
    """Groups those that are read at the same place, across ranks and micro-batches."""
    groups: dict[Hashable, list[GraphSnapshot]] = defaultdict(list)
    for graph in graphs:
        uses: Counter[Hashable] = Counter()
        for snapshot in _external_data(graph):
            kind = snapshot.module, snapshot.source, snapshot.dtype, len(snapshot.shape)
            uses[kind, snapshot.microbatch] += 1
            groups[kind, uses[kind, snapshot.microbatch]].append((graph, snapshot))
    return list(groups.values())


def _external_data(graph: Graph) -> Iterator[Snapshot]:
    """Labels, masks and the like. A literal such as `torch.tensor(0.5)` belongs to the program."""
    literals: set[Value] = set()
    for node in graph.nodes:
        if stem(node.op) in ("lift_fresh", "lift_fresh_copy"):
            literals.update(node.inputs)
    read = {value.storage for node in training_work(graph).nodes for value in _operands(node)}
    read -= {snapshot.value.storage for snapshot in graph.inputs.values()}
    for snapshot in graph.externals.values():
        is_literal_number = snapshot.value in literals and snapshot.value.numel == 1
        if snapshot.stats and snapshot.value.storage in read and not is_literal_number:
            yield snapshot


def _operands(node: Node) -> Sequence[Value]:
    """With `beta=0` a product ignores its first argument, which may be scratch memory."""
    if node.kwargs.get("beta") == 0:
        return [value for value in node.reads if value is not node.args[0]]
    return node.reads


def _all_contents(graphs: Sequence[Graph]) -> set[Contents]:
    contents = set()
    for graph in graphs:
        for snapshot in (*graph.externals.values(), *graph.inputs.values()):
            if snapshot.stats:
                contents.add((snapshot.shape, snapshot.stats.hash))
    return contents


def _all_among(found: list[GraphSnapshot], contents: set[Contents]) -> bool:
    return all((snapshot.shape, snapshot.stats.hash) in contents for _, snapshot in found if snapshot.stats)
