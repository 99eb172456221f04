"""What the forward pass shows about a parameter's place in a parallel job: hints at shards, experts and stages."""

from __future__ import annotations

import re
from collections import defaultdict

from msgspec import Struct

from gradcapture.analysis.flow import Flow, is_float, owner
from gradcapture.analysis.masks import NOBODY, Mask, only, union
from gradcapture.ir import Node, Storage
from gradcapture.ir.ops import stem

_JOINS = {"all_reduce", "all_gather", "reduce_scatter"}
_NORM = re.compile(r"norm|(^|[._])ln([._\d]|$)", re.IGNORECASE)


class ParallelHints(Struct):
    upstream: Mask = NOBODY
    """By position, the parameters that went into its inputs since ranks last joined their activations."""
    routed: bool = False
    """It is applied between an all_to_all and the one that brings the tokens back, as an expert is."""
    split: bool = False
    """Its results are joined with other ranks' as those of a row or column shard are."""
    norm: bool = False


class _Mark(Struct):
    upstream: Mask = NOBODY
    routed: bool = False
    chain: tuple[str, ...] = ()
    """The parameters last applied to it, if no other activation has been mixed in since."""
    gathered: tuple[str, ...] = ()
    """The chain of the tensor that it is an all_gather of."""


def find_hints(flow: Flow) -> dict[str, ParallelHints]:
    graph = flow.graph
    own = {name: only(number) for number, name in enumerate(graph.parameters)}
    hints = {name: ParallelHints(norm=bool(_NORM.search(owner(name)))) for name in own}
    applied: dict[Node, list[str]] = defaultdict(list)
    for name, nodes in flow.uses.items():
        for node in nodes:
            applied[node].append(name)
    marks: dict[Storage, _Mark] = {}
    for node in graph.nodes:
        if node.phase != "forward" or not node.writes or node.wait or node.is_sharding:
            continue
        names = applied.get(node, [])
        if names and stem(node.op) == "_to_copy":
            continue
        inputs = [marks[value.storage] for value in node.reads if value.storage in marks]
        mark = _Mark(routed=any(each.routed for each in inputs))
        chain = inputs[0].chain if len(inputs) == 1 else ()
        split: tuple[str, ...] = ()
        if node.collective is None:
            for upstream in (*(each.upstream for each in inputs), *(own[name] for name in names)):
                mark.upstream = union(mark.upstream, upstream)
            adds = bool(names) and all(len(graph.parameters[name].shape) < 2 for name in names)
            mark.chain = (*chain, *names) if adds else tuple(names) or chain
            if stem(node.op) == "cat" and _along_features(node):
                split = tuple(name for each in inputs for name in each.gathered)
            elif len(inputs) == 1:
                mark.gathered = inputs[0].gathered
        elif node.collective.kind == "all_gather":
            mark.gathered = chain
        elif node.collective.kind in _JOINS:
            wide = node.writes[0].numel > 1
            split = tuple(name for name in chain if wide and len(graph.parameters[name].shape) > 1)
        elif node.collective.kind == "all_to_all":
            mark.routed = is_float(node.writes[0]) and not mark.routed
        for name in split:
            hints[name].split = True
        for name in names:
            hints[name].upstream = union(hints[name].upstream, mark.upstream)
            hints[name].routed |= mark.routed
            hints[name].norm |= "layer_norm" in node.op or "rms_norm" in node.op
        marks.update(dict.fromkeys((value.storage for value in node.writes), mark))
    return hints


def _along_features(cat: Node) -> bool:
    dim, rank = cat.args[1] if len(cat.args) > 1 else 0, len(cat.writes[0].shape)
    return rank > 1 and dim in (-1, rank - 1)


def feeding_call(flow: Flow) -> int | None:
    """For a later pipeline stage, the index of the receive that brings the input of its first layer."""
    nodes = flow.graph.nodes
    receives = [index for index, node in enumerate(nodes) if node.collective and node.collective.kind == "recv"]
    feeding = flow.upstream(next(iter(flow.uses.values()), ())) if receives else set()
    return next(
        (index for index in receives if nodes[index] in feeding and any(map(is_float, nodes[index].writes))), None
    )
