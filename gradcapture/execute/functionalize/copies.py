"""A functional graph with a copy in place of every view."""

from __future__ import annotations

import dataclasses

from msgspec import structs

from gradcapture.execute.functionalize.out_of_place import CannotTransform, layouts
from gradcapture.execute.functionalize.rewriter import Rewriter, is_view
from gradcapture.ir import Graph, Node, Value
from gradcapture.ir.ops import namespace, stem, with_stem
from gradcapture.ir.value import map_values
from gradcapture.passes.relink import with_values
from gradcapture.torchapi.operators import UnsafeOperator, find_operator

_COPIES = {
    "aten._unsafe_view.default": "aten.view_copy.default",
    "aten.view.dtype": "aten.view_copy.dtype",
    "aten.unsafe_split.Tensor": "aten.split_copy.Tensor",
    "aten.unsafe_split_with_sizes.default": "aten.split_with_sizes_copy.default",
    "aten.lift_fresh.default": "aten.lift_fresh_copy.default",
}
_RESHAPES = ("reshape", "reshape_as", "view_as", "flatten", "unflatten", "ravel")


def without_views(graph: Graph) -> Graph:
    """Other strides can change the last bits of a result, which the environment tells replay."""
    return dataclasses.replace(_Copier(graph).run(), environment=graph.environment | {"views": "removed"})


class _Copier(Rewriter):
    """Copies are contiguous, and that changes the strides of what is computed from them."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._new: dict[Value, Value] = {}

    def value(self, value: Value) -> Value:
        return self._new.get(value, value)

    def node(self, node: Node) -> None:
        if is_view(node) and node.args[0].layout == "strided":
            self._copy(node)
            return
        if any(self.value(value).strides != value.strides for value in node.inputs):
            self._restride_results(node)
        self.append(structs.replace(with_values(node, self.value), stats=(), sent=()))

    def _restride_results(self, node: Node) -> None:
        """Give a node's results the strides that follow from its new arguments, where torch can tell."""
        if namespace(node.op) != "aten" or any(value.parts for value in (*node.inputs, *node.outputs)):
            return
        shown = layouts(node.op, map_values(node.args, self.value), map_values(node.kwargs, self.value))
        if shown is None or len(shown) != len(node.outputs):
            return
        for value, tensor in zip(node.outputs, shown, strict=True):
            if tuple(tensor.shape) == value.shape and tensor.stride() != value.strides:
                self._replace(value, self.fresh(value, strides=tensor.stride()))

    def _copy(self, node: Node) -> None:
        name = stem(node.op)
        op = _COPIES.get(node.op) or with_stem(node.op, f"{name}_copy")
        args = map_values(node.args, self.value)
        kwargs = node.kwargs
        try:
            find_operator(op)
        except UnsafeOperator:
            # Beneath another mode or DTensor, `flatten` and `to` can be recorded whole, and may have returned a view.
            if name not in _RESHAPES and node.result is not node.args[0]:
                raise CannotTransform(
                    f"torch has no copying form of {node.describe()}; leave out remove_views"
                ) from None
            op = "aten.view_copy.default"
            args = (args[0], list(node.result.shape))
            kwargs = {}
        for value in node.outputs:
            self._replace(value, self.fresh(value, value.shape, sharding=value.sharding))
        self.emit(op, args, map_values(node.result, self.value), kwargs)

    def _replace(self, old: Value, new: Value) -> None:
        self._new[old] = structs.replace(new, id=old.id) if old not in self.origin.inputs else new
