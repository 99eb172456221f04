"""What the forward pass shows about a parameter's place in a parallel job: hints at shards, experts and stages."""

from __future__ import annotations

import re
from collections import defaultdict

from msgspec import Struct

from gradcapture.analysis.flow import Flow, is_float, owner
from gradcapture.analysis.masks import NOBODY, Mask, only, union
from gradcapture.ir import Node, Storage
from gradcapture.ir.ops import argument, namespace, stem

_NORM_STEMS = {"layer_norm", "native_layer_norm", "rms_norm", "_fused_rms_norm"}
_NORM_MODULE = re.compile(r"norm|(^|[._])ln([._\d]|$)", re.IGNORECASE)
_NORM_KERNEL = re.compile(r"(layer|rms)_norm")
"""For other libraries' ops. No list of them exists, so, as for a module, the name is all that there is to go by."""


class ParallelHints(Struct):
    upstream: Mask = NOBODY
    """By position, the parameters that went into its inputs since ranks last joined their activations."""
    routed: bool = False
    """It is applied between an all_to_all and the one that brings the tokens back, as an expert is."""
    split: bool = False
    """Its results are joined with other ranks' as those of a row or column shard are."""
    norm: bool = False
    """It is the weight or bias of a normalisation."""


class _Activation(Struct):
    """What is known of a tensor that the forward pass computed."""

    upstream: Mask = NOBODY
    routed: bool = False
    last_applied: tuple[str, ...] = ()
    """The parameters last applied to it, if no other activation has been mixed in since."""
    gathered: tuple[str, ...] = ()
    """`last_applied` of the tensor that it is an all_gather of."""


def find_hints(flow: Flow) -> dict[str, ParallelHints]:
    """The hints for each parameter, from one pass over the forward ops."""
    return _HintFinder(flow).find()


class _HintFinder:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._parameters = flow.graph.parameters
        self._masks = {name: only(position) for position, name in enumerate(self._parameters)}
        self._hints = {name: ParallelHints(norm=bool(_NORM_MODULE.search(owner(name)))) for name in self._parameters}

    def find(self) -> dict[str, ParallelHints]:
        applied_by: dict[Node, list[str]] = defaultdict(list)
        for name, nodes in self._flow.uses.items():
            for node in nodes:
                applied_by[node].append(name)

        activations: dict[Storage, _Activation] = {}
        for node in self._flow.graph.nodes:
            if node.phase != "forward" or not node.writes or node.wait or node.is_sharding:
                continue
            applied = applied_by.get(node, [])
            if applied and stem(node.op) == "_to_copy":
                continue  # a cast of a parameter is no activation
            inputs = [activations[value.storage] for value in node.reads if value.storage in activations]
            if node.collective is None:
                result = self._computed(node, inputs, applied)
            else:
                result = self._communicated(node, node.collective.kind, inputs)
            for name in applied:
                hints = self._hints[name]
                hints.upstream = union(hints.upstream, result.upstream)
                hints.routed |= result.routed
                hints.norm |= _is_norm(node.op)
            for value in node.writes:
                activations[value.storage] = result
        return self._hints

    def _computed(self, node: Node, inputs: list[_Activation], applied: list[str]) -> _Activation:
        """The result of an op that is no collective."""
        result = _Activation(routed=any(each.routed for each in inputs))
        for each in inputs:
            result.upstream = union(result.upstream, each.upstream)
        for name in applied:
            result.upstream = union(result.upstream, self._masks[name])

        if any(map(self._is_matrix, applied)):
            result.last_applied = tuple(applied)
        else:  # a bias or a scale goes with the matrix before it
            result.last_applied = (*_last_applied(inputs), *applied)

        if stem(node.op) == "cat" and _is_along_features(node):
            for each in inputs:
                for name in each.gathered:
                    self._hints[name].split = True
        elif len(inputs) == 1:
            result.gathered = inputs[0].gathered
        return result

    def _communicated(self, node: Node, kind: str, inputs: list[_Activation]) -> _Activation:
        """The result of a collective."""
        result = _Activation(routed=any(each.routed for each in inputs))
        if kind == "all_gather":
            result.gathered = _last_applied(inputs)
        elif kind == "all_to_all":
            result.routed = is_float(node.writes[0]) and not result.routed
        elif kind in ("all_reduce", "reduce_scatter") and node.writes[0].numel > 1:
            for name in filter(self._is_matrix, _last_applied(inputs)):
                self._hints[name].split = True
        return result

    def _is_matrix(self, name: str) -> bool:
        return len(self._parameters[name].shape) > 1


def _last_applied(inputs: list[_Activation]) -> tuple[str, ...]:
    return inputs[0].last_applied if len(inputs) == 1 else ()


def _is_norm(op: str) -> bool:
    if namespace(op) == "aten":
        return stem(op) in _NORM_STEMS
    return bool(_NORM_KERNEL.search(op))


def _is_along_features(cat: Node) -> bool:
    dim = argument(cat, 1, "dim", 0)
    ndim = len(cat.writes[0].shape)
    return ndim > 1 and dim in (-1, ndim - 1)


def feeding_call(flow: Flow) -> int | None:
    """For a later pipeline stage, the index of the receive that brings the input of its first layer."""
    nodes = flow.graph.nodes
    receives = [index for index, node in enumerate(nodes) if node.collective and node.collective.kind == "recv"]
    if not receives or not flow.uses:
        return None
    first_layer = next(iter(flow.uses.values()))
    feeding = flow.upstream(first_layer)
    for index in receives:
        if nodes[index] in feeding and any(map(is_float, nodes[index].writes)):
            return index
    return None
