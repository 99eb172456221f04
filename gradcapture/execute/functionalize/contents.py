"""What each tensor holds, as values that never change, while the graph's writes are applied in order."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import structs

from gradcapture.execute.functionalize.out_of_place import CannotTransform
from gradcapture.execute.functionalize.windows import (
    WindowRewriter,
    bytes_like,
    flat_like,
    is_dense,
    same_window,
)
from gradcapture.ir import Graph, Node, Storage, Value
from gradcapture.ir.memory import RangeMap, span, span_contains

_SCATTERS = {
    "aten.select.int": "aten.select_scatter.default",
    "aten.slice.Tensor": "aten.slice_scatter.default",
    "aten.diagonal.default": "aten.diagonal_scatter.default",
}


class _Piece(NamedTuple):
    place: Value
    """A dense window of the old graph."""
    tensor: Value
    """Its contents, with the same strides."""


class Contents(WindowRewriter):
    """The graph must have explicit aliases: then every tensor is a root, or a view of one through a chain of ops.

    A root that was written is a row of pieces. They are put together only when something reads across them, so that
    filling a bucket gradient by gradient costs one `cat`, not a copy of the bucket each time.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.views: dict[Value, Node] = {}
        self.written: dict[Value, RangeMap[_Piece]] = {}
        self._roots: dict[Value, Value] = {}
        self.replaced: dict[Value, Value] = {}
        """The new contents of roots that have no pieces: sparse tensors, and inputs with gaps."""
        self._changed: set[Storage] = set()
        self._derived: dict[tuple[_Piece, Value], Value] = {}

    def root(self, value: Value) -> Value:
        return self._roots.get(value, value)

    def note_view(self, node: Node) -> None:
        source = node.args[0]
        for value in node.outputs:
            if value is not source and value not in self.views:
                self.views[value] = node
                self._roots[value] = self.root(source)

    def value(self, value: Value) -> Value:
        if value in self.replaced:
            return self.replaced[value]
        if any(part.storage in self._changed for part in value.parts):
            raise CannotTransform(
                f"{self.origin.describe()} uses a sparse tensor whose values were changed in place; "
                "to_fx runs the graph as it is"
            )
        if self.root(value) not in self.written:
            return value
        with self.grad_mode(True):
            return self._derive(self._piece(value), value) if value.numel else self.full(value, 0)

    def write(self, value: Value, new: Value) -> None:
        root = self.root(value)
        if not is_dense(root):
            self.replaced[root] = self.convert(new, root)
            return
        if not value.numel:
            return
        self._changed.add(value.storage)
        pieces = self.written.setdefault(root, RangeMap(_Piece(root, root)))
        new = self.convert(new, value)
        view = self.views.get(value)
        if view and view.op in _SCATTERS and not (is_dense(value) and self._is_whole_or_row(view.args[0], value)):
            old = self.value(view.args[0])
            if 0 not in old.strides:
                result = self.emit(_SCATTERS[view.op], [old, new, *view.args[1:]], self._like(old), view.kwargs)
                self.write(view.args[0], result)
                return
        if value.conj or value.neg:  # Memory holds the conjugate, or the negative, of what such a view shows.
            if value.conj:
                new = self._applied("aten._conj_physical.default", new)
            if value.neg:
                new = self._applied("aten.neg.default", new)
            value = structs.replace(value, conj=False, neg=False)
        if is_dense(value):
            pieces.set(*span(value), _Piece(value, self.arrange(new, value)))
            return
        place = flat_like(value, *span(value))
        piece = self._piece(place, root)
        row = self.clone(self.window(piece.tensor, piece.place, place))
        arguments = [row, new, list(value.shape), list(value.strides), 0]
        pieces.set(
            *span(value), _Piece(place, self.emit("aten.as_strided_scatter.default", arguments, self.fresh(row)))
        )

    def _applied(self, op: str, tensor: Value) -> Value:
        """The result of an elementwise op on a contiguous copy."""
        copy = self.clone(tensor)
        return self.emit(op, [copy], self.fresh(copy))

    @staticmethod
    def _is_whole_or_row(parent: Value, value: Value) -> bool:
        return len(parent.shape) == 1 or parent.numel == value.numel

    def _like(self, old: Value) -> Value:
        """A scatter returns a copy of its input's whole storage, seen through the same window."""
        return self.fresh(old, offset=old.offset)

    def _piece(self, value: Value, root: Value | None = None) -> _Piece:
        """One piece that holds all of the value's span."""
        pieces = self.written[root or self.root(value)]
        found = list(pieces.get(*span(value)))
        if len(found) == 1:
            return found[0][2]
        size = value.itemsize
        aligned = all(start % size == 0 and piece.place.dtype == value.dtype for start, _, piece in found)
        unit = value if aligned else bytes_like(value)
        rows = [self.window(piece.tensor, piece.place, flat_like(unit, start, stop)) for start, stop, piece in found]
        place = flat_like(unit, *span(value))
        piece = _Piece(place, self.emit("aten.cat.default", [rows], self.fresh(place, place.shape)))
        pieces.set(*span(value), piece)
        return piece

    def _derive(self, piece: _Piece, value: Value) -> Value:
        """Through the ops that the job itself used, as far as they start inside the piece."""
        chain = []
        while (piece, value) not in self._derived:
            if self._is_step_within(piece, value):
                chain.append(self.views[value])
                value = chain[-1].args[0]
            else:
                self._derived[piece, value] = self.window(piece.tensor, piece.place, value)
        tensor = self._derived[piece, value]
        for view in reversed(chain):
            offset = tensor.offset + view.result.offset - view.args[0].offset
            result = self.copy_of(view.result, storage=tensor.storage, offset=offset)
            own = {"reads": (), "writes": (), "grad_enabled": view.grad_enabled}
            tensor = self._derived[piece, view.result] = self.emit(
                view.op, [tensor, *view.args[1:]], result, view.kwargs, **own
            )
        return tensor

    def _is_step_within(self, piece: _Piece, value: Value) -> bool:
        view = self.views.get(value)
        if view is None or view.result is not value or value is piece.place:
            return False
        source = view.args[0]
        needed = view.op == "aten.detach.default" or not same_window(piece.place, value)
        return needed and source.dtype == value.dtype == piece.place.dtype and span_contains(piece.place, source)
