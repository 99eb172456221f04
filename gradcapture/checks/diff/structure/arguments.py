"""Paired ops that are given other constants or other tensors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from gradcapture.checks.diff.structure.alignment import Alignment, Origin, constants
from gradcapture.checks.diff.structure.edit import Edit, ops_text
from gradcapture.ir import Collective, Graph, Node
from gradcapture.ir.ops import out_of_place_stem, stem
from gradcapture.text.notation import clipped, op_text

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
    "_foreach_mul",
    "_foreach_div",
}

Numbers = Literal["all", "factors", "none"]
"""Which numeric arguments must be equal. "factors" leaves out sizes, offsets and indices, which may rightly depend on
the rank or the batch."""


def argument_edits(alignment: Alignment, expected: set[Node], same_data: bool) -> Iterator[Edit]:
    reference = alignment.reference
    run = alignment.run
    same_place = (reference.rank, reference.step) == (run.rank, run.step)
    items_differ = False  # Once `.item()` has given other numbers, any numeric argument may come from them.
    for node in run.nodes:
        counterpart = alignment.in_reference.get(node)
        if counterpart is None or node in expected or counterpart in expected:
            continue
        if stem(node.op) == "_local_scalar_dense" and repr(node.result) != repr(counterpart.result):
            items_differ = True

        follows_schedule = node.phase == "optimizer" and reference.step != run.step
        numbers: Numbers = "factors"
        if items_differ or follows_schedule:
            numbers = "none"
        elif same_data and same_place:
            numbers = "all"

        what = None
        is_builtin_backward = node.forward is not None and not node.recompute and is_implied_by_forward(run, node)
        if not is_builtin_backward:
            what = _other_constants(counterpart, node, numbers)
        if what is None:
            what = _other_tensors(alignment, counterpart, node, expected)
        if what is not None:
            yield Edit(what, [counterpart], [node])


def forward_of(graph: Graph, node: Node) -> Node | None:
    """The node that a backward op differentiates, unless a selection left it out."""
    if node.forward is None:
        return None
    try:
        return graph.node(node.forward)
    except KeyError:
        return None


def is_implied_by_forward(graph: Graph, node: Node) -> bool:
    """Autograd or a wrapper ran it because of what forward did. A hook's ops have a line of their own."""
    if node.phase != "backward" or node.call is not None:
        return False
    if node.collective is not None or node.wait is not None:
        return False
    forward = forward_of(graph, node)
    return node.recompute or forward is None or forward.source == node.source


def _other_constants(counterpart: Node, node: Node, numbers: Numbers) -> str | None:
    if node.collective and counterpart.collective:
        return _other_collective(counterpart.collective, node.collective, numbers)
    before = constants(counterpart)
    after = constants(node)
    if before == after:
        return None
    if [value.shape for value in counterpart.inputs] != [value.shape for value in node.inputs]:
        return None

    before = [item for item in before if _must_be_equal(item, node, numbers)]
    after = [item for item in after if _must_be_equal(item, node, numbers)]
    if before == after:
        return None
    if len(before) == len(after):
        changed = [position for position, item in enumerate(before) if item != after[position]]
        before = [before[position] for position in changed]
        after = [after[position] for position in changed]
    return (
        f"passes {_constants_text(after)} to {op_text(node.op)}, where the reference passes {_constants_text(before)}"
    )


def _other_collective(before: Collective, after: Collective, numbers: Numbers) -> str | None:
    if after.reduce_op != before.reduce_op:
        return f"reduces with {after.reduce_op} in its {after.kind}, where the reference has {before.reduce_op}"
    if numbers != "all":
        return None
    if after.ranks != before.ranks:
        return f"gives its {after.kind} the ranks {after.ranks}, where the reference has {before.ranks}"
    if after.peer != before.peer:
        return f"gives its {after.kind} the peer {after.peer}, where the reference has {before.peer}"
    return None


def _must_be_equal(constant: object, node: Node, numbers: Numbers) -> bool:
    if numbers == "all" or type(constant) not in (int, float, complex):
        return True
    if numbers == "none":
        return False
    return type(constant) is not int or out_of_place_stem(node.op) in _ARITHMETIC


def _constants_text(items: list[Any]) -> str:
    return clipped(", ".join(map(repr, items)) or "nothing", 60)


def _other_tensors(alignment: Alignment, counterpart: Node, node: Node, expected: set[Node]) -> str | None:
    """The same op, fed by other nodes. One that is fed by an unpaired node differs only because of that one."""
    before = alignment.reference_origins(counterpart)
    after = alignment.run_origins(node)
    if len(before) != len(after):
        return None
    reference_writers = alignment.reference.dataflow.writers[counterpart]
    run_writers = alignment.run.dataflow.writers[node]
    wanted = alignment.translated(before)
    if wanted == after and set(map(alignment.in_run.get, reference_writers)) == run_writers:
        return None

    for origin in (*before, *reference_writers):
        if isinstance(origin, Node) and (origin not in alignment.in_run or origin in expected):
            return None
    for origin in (*after, *run_writers):
        if isinstance(origin, Node) and (origin not in alignment.in_reference or origin in expected):
            return None

    if out_of_place_stem(node.op) in _COMMUTATIVE and wanted == after[::-1]:
        wanted = after
    for original, old, new in zip(before, wanted, after, strict=True):
        if old is None or new is None or old == new:
            continue
        renamed = isinstance(old, str) and isinstance(new, str) and old not in alignment.run.parameters
        if not renamed:
            return (
                f"gives {op_text(node.op)} {_origin_text(new)}, where the reference gives it {_origin_text(original)}"
            )
    return _other_write_order(alignment, node, {alignment.in_run[writer] for writer in reference_writers})


def _other_write_order(alignment: Alignment, node: Node, wanted_writers: set[Node]) -> str | None:
    """The same tensors, read before or after an in-place write to them."""
    writers = alignment.run.dataflow.writers[node]
    one_sided = wanted_writers ^ writers
    if not wanted_writers or not writers or not one_sided or node.wait:
        return None
    # Which bytes a collective fills depends on the rank, and which ones an update sets on the step.
    if alignment.reference.rank != alignment.run.rank and any(each.wait or each.collective for each in one_sided):
        return None
    if alignment.reference.step != alignment.run.step and node.phase in ("optimizer", "other"):
        return None
    last = max(one_sided, key=lambda writer: writer.id)
    order = "after" if last in writers else "before"
    return f"calls {op_text(node.op)} {order} {ops_text([last])} has written its input, unlike the reference"


def _origin_text(origin: Origin) -> str:
    if not isinstance(origin, Node):
        return str(origin)
    module = f" in {origin.module}" if origin.module else ""
    return f"the result of {op_text(origin.op)} (node {origin.id}{module})"
