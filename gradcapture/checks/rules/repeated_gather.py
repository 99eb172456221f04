"""The same unchanged tensor is gathered twice."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from gradcapture.analysis.flow import Flow
from gradcapture.checks.rule import HERE, Draft, Rule
from gradcapture.ir import Node
from gradcapture.ir.location import location_of
from gradcapture.text.notation import counted, size_text, type_text
from gradcapture.text.wording import names_text, where


class RepeatedGather(Rule):
    name = "repeated-gather"

    def structure(self, flow: Flow) -> Iterable[Draft]:
        firsts: dict[object, Node] = {}
        repeats: dict[object, list[tuple[Node, Node]]] = defaultdict(list)
        for node in flow.graph.nodes:
            # FSDP and checkpointing gather again on purpose, to save memory.
            if node.collective and node.collective.kind == "all_gather" and not (node.is_sharding or node.recompute):
                first = firsts.setdefault((node.collective.ranks, *_contents(flow, node)), node)
                if first is not node and node.reads:
                    repeats[first.source, node.source].append((first, node))
        for key, pairs in repeats.items():
            first, again = pairs[0]
            wasted = sum(value.nbytes for _, node in pairs for value in node.writes)
            names = tuple(dict.fromkeys(name for _, node in pairs for name in flow.weights.names(node.reads)))
            text = (
                f"{names_text(names) or type_text(again.reads[0])} is gathered {where(first.module, first.source)}, "
                f"and again, unchanged, {HERE}. "
                f"That wastes {size_text(wasted)} a step in {counted(len(pairs), 'all_gather')}."
            )
            fix = "Gather once and keep the result, unless the memory matters more."
            yield Draft(severity="advice", text=text, fix=fix, key=key, place=location_of(again), parameters=names)


def _contents(flow: Flow, node: Node) -> Iterable[object]:
    """What identifies the data that a node sends, looking through copies such as `contiguous()`."""
    for value in node.reads:
        reader, source = node, value
        for maker, original in flow.originals(node, value, scaled=False):
            if len(maker.reads) != 1 or original.numel != value.numel or original.dtype != value.dtype:
                break
            reader, source = maker, original
        yield source.storage, source.offset, source.shape, source.strides, flow.writer(reader, source)
