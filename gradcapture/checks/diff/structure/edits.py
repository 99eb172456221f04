"""Differences in structure between two graphs that should do the same work: one for each edit to the program."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gradcapture.checks.diff.flow import unfinished
from gradcapture.checks.diff.structure.alignment import Alignment, constants
from gradcapture.checks.diff.structure.expected import expected_nodes
from gradcapture.ir import Graph, Node
from gradcapture.text.notation import clipped, listed, op_text, op_word, size_text

_COMMUTATIVE = {"add", "mul", "maximum", "minimum"}
_ARITHMETIC = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "pow",
    "clamp",
    "clamp_min",
    "clamp_max",
    "foreach_mul",
    "foreach_div",
}


@dataclass(eq=False)
class Edit:
    """One change, as the nodes of each side that show it."""

    what: str
    """Completes "the run ...". """
    reference: list[Node]
    run: list[Node]
    parameters: list[str] = field(default_factory=list)
    following: tuple[list[Node], list[Node]] = field(default_factory=lambda: ([], []))
    """The nodes that differ because of it, such as its backward ops."""

    @property
    def lead(self) -> Node | None:
        """The node to point at."""
        nodes = self.run or self.reference
        return next((node for node in nodes if node.collective), nodes[0]) if nodes else None

    @property
    def key(self) -> Hashable:
        """Equal for the same change in other layers, micro-batches, ranks and steps."""
        lead = self.lead
        if lead is None or lead.source is None:
            return self.what
        return "optimizer" if lead.phase == "optimizer" else (lead.source.file, lead.source.line)


def ops_text(nodes: Sequence[Node]) -> str:
    """Views and waits are left out where there is something else to name."""
    named = [node for node in nodes if (node.writes or node.collective) and not node.wait] or nodes
    return listed(list(dict.fromkeys(n.collective.kind if n.collective else op_text(n.op) for n in named)))


def one_sided(reference: list[Node], run: list[Node]) -> Edit:
    if reference and run:
        return Edit(f"calls {ops_text(run)} where the reference calls {ops_text(reference)}", reference, run)
    if run:
        return Edit(f"calls {ops_text(run)}, which the reference does not", reference, run)
    return Edit(f"lacks the reference's {ops_text(reference)}", reference, run)


def edits(alignment: Alignment, same_data: bool) -> list[Edit]:
    """Causes only, in the order of the step. Without `same_data`, arguments that may come from the data are ignored."""
    reference, run = alignment.reference, alignment.run
    expected = expected_nodes(reference, run) | expected_nodes(run, reference)
    found = [
        *_unpaired(alignment, expected),
        *_changed(alignment, expected, same_data),
        *_reordered(alignment, expected),
    ]
    if not found and reference.step != run.step:
        found += _volumes(reference, run)
    causes = [edit for edit in found if _in_forward(edit)]
    for edit in _parameter_edits(reference, run):
        owners = {name: (run.parameters.get(name) or reference.parameters[name]).module for name in edit.parameters}
        cause = next((c for c in causes if {n.module for n in (*c.run, *c.reference)} & set(owners.values())), None)
        if cause is None and causes and all(name in reference.parameters and name in run.parameters for name in owners):
            cause = causes[0]  # such as a detach, which leaves the parameters before it without gradients
        if cause is None:
            causes.append(edit)
        else:
            cause.parameters += edit.parameters
    other_parameters = any(edit.parameters for edit in causes)
    by_node = {node: edit for edit in causes for node in (*edit.reference, *edit.run)}
    in_forward = bool(causes)
    autograd: Edit | None = None
    for edit in found:
        if _in_forward(edit):
            continue
        nodes = [(reference, node) for node in edit.reference] + [(run, node) for node in edit.run]
        derived = all(_derived(graph, node) for graph, node in nodes)
        late = other_parameters and all(node.phase != "backward" or node.forward is None for _, node in nodes)
        cause = _cause_of(run, edit.run, by_node) or _cause_of(reference, edit.reference, by_node)
        cause = cause or (causes[0] if in_forward and (derived or late) else None)
        if cause := cause or (autograd if derived else None):
            cause.following[0].extend(edit.reference)
            cause.following[1].extend(edit.run)
        else:
            causes.append(edit)
            autograd = edit if derived else autograd
    return causes


def _in_forward(edit: Edit) -> bool:
    return edit.lead is not None and edit.lead.phase == "forward"


def _forward_of(graph: Graph, node: Node) -> Node | None:
    try:
        return None if node.forward is None else graph.node(node.forward)
    except KeyError:
        return None


def _derived(graph: Graph, node: Node) -> bool:
    """Autograd or a wrapper ran it because of what forward did. A hook's ops have a line of their own."""
    if node.phase != "backward" or node.call is not None:
        return False
    forward = _forward_of(graph, node)
    if node.collective is not None or node.wait is not None:
        return False
    return node.recompute or forward is None or forward.source == node.source


def _cause_of(graph: Graph, nodes: list[Node], causes: dict[Node, Edit]) -> Edit | None:
    """The edit to forward whose backward these nodes are."""
    forward = _forward_of(graph, nodes[0]) if nodes else None
    return causes.get(forward) if forward else None


def _hunks(graph: Graph, paired: dict[Node, Node], expected: set[Node]) -> Iterator[tuple[Node | None, list[Node]]]:
    """Stretches of unpaired nodes of one phase, each with the paired node before it."""
    before: Node | None = None
    hunk: list[Node] = []
    for node in graph.nodes:
        if hunk and (node in paired or node.phase != hunk[0].phase):
            yield before, hunk
            hunk = []
        if node in paired:
            before = node
        elif node not in expected:
            hunk.append(node)
    if hunk:
        yield before, hunk


def _unpaired(alignment: Alignment, expected: set[Node]) -> Iterator[Edit]:
    reference, run = alignment.reference, alignment.run
    ends = _end(alignment.in_run, run), _end(alignment.in_reference, reference)
    removed: dict[Hashable, list[Node]] = {}
    for before, hunk in _hunks(reference, alignment.in_run, expected):
        if hunk[0].id <= ends[0]:
            removed.setdefault((before and alignment.in_run[before], hunk[0].phase), []).extend(hunk)
    for before, hunk in _hunks(run, alignment.in_reference, expected):
        if hunk[0].id <= ends[1]:
            yield one_sided(removed.pop((before, hunk[0].phase), []), hunk)
    yield from (one_sided(hunk, []) for hunk in removed.values())


def _end(paired: dict[Node, Node], other: Graph) -> float:
    """The last id that the other side got as far as."""
    return max((node.id for node in paired), default=-1) if unfinished(other) else math.inf


def _changed(alignment: Alignment, expected: set[Node], same_data: bool) -> Iterator[Edit]:
    reference, run = alignment.reference, alignment.run
    mine, theirs = alignment.origins
    same_place = same_data and (reference.rank, reference.step) == (run.rank, run.step)
    numbers_apart = False  # Once `.item()` has given other numbers, any numeric argument may come from them.
    for node in run.nodes:
        twin = alignment.in_reference.get(node)
        if twin is None or node in expected or twin in expected:
            continue
        if node.op.startswith("aten._local_scalar_dense") and repr(node.result) != repr(twin.result):
            numbers_apart = True
        scheduled = node.phase == "optimizer" and reference.step != run.step
        builtin = node.forward is not None and not node.recompute and _derived(run, node)
        numbers = "none" if numbers_apart or scheduled else "all" if same_place else "factors"
        what = None if builtin else _other_arguments(twin, node, numbers)
        if what := what or _other_sources(alignment, twin, node, (mine(twin), theirs(node)), expected):
            yield Edit(what, [twin], [node])


def _other_arguments(twin: Node, node: Node, numbers: str) -> str | None:
    if node.collective and twin.collective:
        if node.collective.reduce_op != twin.collective.reduce_op:
            ops = node.collective.reduce_op, twin.collective.reduce_op
            return f"reduces with {ops[0]} in its {node.collective.kind}, where the reference has {ops[1]}"
        fields = ("ranks", "peer") if numbers == "all" else ()
        for name in (name for name in fields if getattr(node.collective, name) != getattr(twin.collective, name)):
            values = getattr(node.collective, name), getattr(twin.collective, name)
            return f"gives its {node.collective.kind} the {name} {values[0]}, where the reference has {values[1]}"
        return None
    before, after = constants(twin), constants(node)
    if before == after or [value.shape for value in twin.inputs] != [value.shape for value in node.inputs]:
        return None

    def counts(item: object) -> bool:
        if type(item) not in (int, float, complex):
            return True
        # Sizes, offsets and indices may rightly depend on the rank or the batch.
        factor = type(item) is not int or op_word(node.op) in _ARITHMETIC
        return numbers == "all" or (numbers == "factors" and factor)

    before, after = list(filter(counts, before)), list(filter(counts, after))
    if before == after:
        return None
    if len(before) == len(after):
        before, after = map(list, zip(*((x, y) for x, y in zip(before, after, strict=True) if x != y), strict=True))
    shown = [clipped(", ".join(map(repr, items)) or "nothing", 60) for items in (after, before)]
    return f"passes {shown[0]} to {op_text(node.op)}, where the reference passes {shown[1]}"


def _other_sources(
    alignment: Alignment, twin: Node, node: Node, sources: Sequence[Sequence[Node | str | None]], expected: set[Node]
) -> str | None:
    """The same op, fed by other nodes. One that is fed by an unpaired node differs only because of that one."""
    reference, run = alignment.reference, alignment.run
    before, after = list(sources[0]), list(sources[1])
    if len(before) != len(after):
        return None
    writers = reference.dataflow.writers[twin], run.dataflow.writers[node]
    counterpart: Any = alignment.in_run.get
    if list(map(counterpart, before, before)) == after and set(map(counterpart, writers[0])) == writers[1]:
        return None
    for side, paired in (((*before, *writers[0]), alignment.in_run), ((*after, *writers[1]), alignment.in_reference)):
        if any(isinstance(item, Node) and (item not in paired or item in expected) for item in side):
            return None
    mapped = [alignment.in_run[item] if isinstance(item, Node) else item for item in before]
    if op_word(node.op) in _COMMUTATIVE and mapped == after[::-1]:
        mapped.reverse()
    for position, (old, new) in enumerate(zip(mapped, after, strict=True)):
        renamed = isinstance(old, str) and isinstance(new, str) and old not in run.parameters
        if old is not None and new is not None and old != new and not renamed:
            texts = _origin_text(new), _origin_text(before[position])
            return f"gives {op_text(node.op)} {texts[0]}, where the reference gives it {texts[1]}"
    written = {alignment.in_run[writer] for writer in writers[0]}
    apart = written ^ writers[1]
    # Which bytes a collective fills depends on the rank, and which ones an update sets on the step.
    by_rank = reference.rank != run.rank and any(each.wait or each.collective for each in apart)
    by_step = reference.step != run.step and node.phase in ("optimizer", "other")
    if written and writers[1] and apart and not (node.wait or by_rank or by_step):
        last = max(apart, key=lambda writer: writer.id)
        order = "after" if last in writers[1] else "before"
        return f"calls {op_text(node.op)} {order} {ops_text([last])} has written its input, unlike the reference"
    return None


def _origin_text(origin: Node | str | None) -> str:
    if isinstance(origin, Node):
        return f"the result of {op_text(origin.op)} (node {origin.id}{origin.module and ' in '}{origin.module})"
    return str(origin)


def _reordered(alignment: Alignment, expected: set[Node]) -> Iterator[Edit]:
    """Other ops may change places freely, but a group pairs its collectives by their order."""
    if _calls(alignment.reference) == _calls(alignment.run):
        return
    last: dict[Hashable, Node] = {}
    for node in alignment.run.nodes:
        twin, collective = alignment.in_reference.get(node), node.collective
        if twin and collective and node not in expected and collective.kind not in ("send", "recv"):
            earlier = last.get((collective.ranks, collective.group))
            if earlier is not None and alignment.in_reference[earlier].id > twin.id:
                what = f"starts its {collective.kind} after its {ops_text([earlier])}, and the reference before"
                yield Edit(what, [twin], [node])
            last[collective.ranks, collective.group] = node


def _calls(graph: Graph) -> list[tuple[str, str | None, tuple[int, ...]]]:
    collectives = filter(None, (node.collective for node in graph.nodes))
    return [(each.kind, each.reduce_op, (len(each.ranks), each.bytes)) for each in collectives]


def _volumes(reference: Graph, run: Graph) -> Iterator[Edit]:
    """Buckets may be cut anew from step to step, but backward should go on reducing as many gradients."""
    syncs = [
        [node for node in graph.nodes if node.phase == "backward" and node.collective and node.collective.reduce_op]
        for graph in (reference, run)
    ]
    before, after = map(_of_gradients, syncs)
    if before != after:
        what = f"reduces {size_text(after)} of gradients, where the reference reduces {size_text(before)}"
        yield Edit(what, syncs[0], syncs[1])


def _of_gradients(syncs: list[Node]) -> int:
    """Tensor parallelism reduces activations too, whose size follows the batch."""
    collectives = (node.collective for node in syncs if node.forward is None or node.scope.startswith("FSDP"))
    return sum(each.bytes for each in collectives if each)


def _parameter_edits(reference: Graph, run: Graph) -> Iterator[Edit]:
    def only(names: Sequence[str], others: set[str]) -> list[str]:
        return [name for name in names if name not in others]

    if names := only(list(run.parameters), set(reference.parameters)):
        yield Edit(f"has parameters that the reference lacks: {listed(names)}", [], [], names)
    if names := only(list(reference.parameters), set(run.parameters)):
        yield Edit(f"lacks the reference's parameters {listed(names)}", [], [], names)
    if unfinished(reference) or unfinished(run):
        return
    shared = [name for name, state in run.parameters.items() if name in reference.parameters and state.value.numel]
    shared = [name for name in shared if reference.parameters[name].value.numel]
    if names := [name for name in only(shared, set(run.gradients)) if name in reference.gradients]:
        yield Edit(f"gives no gradient to {listed(names)}, unlike the reference", [], [], names)
    if names := [name for name in only(shared, set(reference.gradients)) if name in run.gradients]:
        yield Edit(f"gives a gradient to {listed(names)}, unlike the reference", [], [], names)
