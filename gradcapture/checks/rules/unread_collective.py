"""A collective runs on a temporary copy whose result nobody reads, so the tensor that was meant stays as it was."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gradcapture.analysis.flow import Flow, is_float
from gradcapture.checks.rule import HERE, NAMES, Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Node, Value
from gradcapture.ir.location import location_of
from gradcapture.ir.memory import overlap
from gradcapture.text.notation import op_text, type_text
from gradcapture.text.wording import op_at

_IN_PLACE = {"all_reduce", "reduce", "broadcast"}


class UnreadCollective(Rule):
    name = "unread-collective"

    def structure(self, flow: Flow) -> Iterable[Draft]:
        graph = flow.graph
        launches = [node for node in graph.nodes if node.collective and node.writes and len(node.collective.ranks) > 1]
        if not launches or not graph.ended:
            return
        kept = {
            writer
            for snapshot in graph.snapshots()
            if snapshot.name not in graph.markers
            for writer in flow.writers(snapshot)
        }
        for node in launches:
            if _is_unread(flow, node, kept) and (draft := _explain(flow, node)):
                yield draft

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        """A result that any rank reads was wanted, if only for a log. `reduce` delivers to its root alone."""
        unread: dict[object, set[int]] = {}
        for draft in drafts:
            unread.setdefault(draft.key, set()).update(draft.ranks)
        for draft in drafts:
            summary = step.summaries[draft.ranks[0]]
            calls = zip(summary.structure.calls, summary.collectives, strict=True)
            collective = next(collective for call, collective in calls if call.place.node == draft.place.node)
            receivers = {
                "all_reduce": collective.ranks,
                "reduce": [collective.peer],
            }.get(collective.kind, draft.ranks)
            if all(rank in unread[draft.key] or rank not in step.summaries for rank in receivers):
                yield draft


def _is_unread(flow: Flow, launch: Node, kept: set[Node]) -> bool:
    stack = [launch]
    while stack:
        node = stack.pop()
        if node in kept:
            return False
        for reader in flow.readers.get(node, ()):
            # `buffer /= world_size` after the collective still leaves the result in the buffer.
            rewrites = reader.writes and all(any(overlap(a, b) for b in launch.writes) for a in reader.writes)
            if reader.collective or not (reader.wait or rewrites):
                return False
            stack.append(reader)
    return True


def _explain(flow: Flow, node: Node) -> Draft | None:
    assert node.collective is not None
    kind, functional = node.collective.kind, not node.op.startswith("c10d.")
    if functional and node.writes[0] not in node.reads:
        if kind not in _IN_PLACE:
            return None
        copies = [(node, value) for value in node.reads]
        copies += [each for value in node.reads for each in flow.originals(node, value)]
        what, fix = "returns a new tensor, which nobody reads", "Use the tensor that it returns."
    else:
        copies = [each for value in node.writes for each in _copied_into(flow, node, value)]
        what = f"delivers into a temporary copy, made by {op_at(copies[0][0])}, which nobody reads" if copies else ""
        fix = "Run it on the tensor itself, or copy the result back."
    if not copies:
        return None
    sources = [source for _, source in copies]
    left = "stays unreduced" if "reduce" in kind else "never gets the data"
    if names := [name for name in flow.gradients.names(sources) if not flow.syncs(name)]:
        victim = f"The gradient of {NAMES}"
    elif not flow.gradients.names(sources) and (names := flow.weights.names(sources)):
        victim = f"The value of {NAMES}"
    else:
        uses = ((maker, source, _later_use(flow, node, maker, source)) for maker, source in copies)
        found = next(((maker, source, use) for maker, source, use in uses if use), None)
        if found is None or flow.gradients.names(sources):
            return None
        maker, source, use = found
        # `.tolist()` and `print` read out of sight, and they are what losses and counts are reduced for.
        unnamed = maker.source and node.source and str(maker.source) == str(node.source) and maker is not node
        if not unnamed and (source.numel == 1 or not is_float(source)):
            return None
        origin = flow.writer(maker, source)
        made = f" from {op_at(origin)}" if origin else ""
        victim, left = f"The original, {type_text(source)}{made},", f"{left} and goes on into {op_at(use)}"
    text = f"the {kind if not functional else op_text(node.op)} {HERE} {what}. {victim} {left}."
    place = location_of(node)
    key = node.source and str(node.source), bool(names)
    return Draft(severity="error", text=text, fix=fix, key=key, place=place, parameters=tuple(names), spreads=not names)


def _copied_into(flow: Flow, node: Node, value: Value) -> list[tuple[Node, Value]]:
    if value in node.reads:
        return list(flow.originals(node, value))
    maker = flow.graph.dataflow.allocator.get(value.storage)  # a buffer that only receives has no writer to follow
    if maker is None or maker.op.split(".")[1] not in ("clone", "_to_copy", "cat"):
        return []
    sent = {each.storage for each in node.reads}
    return [(maker, source) for source in maker.reads if source.storage not in sent]


def _later_use(flow: Flow, launch: Node, maker: Node, source: Value) -> Node | None:
    """The first op after the collective that computes with the original, unless that is only its own backward."""
    for node in flow.graph.nodes:
        if node.id > launch.id:
            if any(overlap(value, source) for value in node.reads):
                return node if node.writes and node.phase == maker.phase and not node.collective else None
            if any(overlap(value, source) for value in node.writes):
                break
    return None
