"""Ops that reach a window of a tensor's memory, or give a tensor the layout of one.

All offsets are relative to the tensor given, so the ops stay right wherever a caller's tensor lies in its storage.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from gradcapture.execute.functionalize.rewriter import Rewriter
from gradcapture.ir import Constant, Value
from gradcapture.ir.memory import contiguous_strides, is_contiguous, is_contiguous_value, span, span_nbytes

CONTIGUOUS = Constant("memory_format", "contiguous_format")


def memory_order(value: Value) -> list[int]:
    """The dims from the largest stride to the smallest; as they are, for a contiguous value."""
    dims = range(len(value.shape))
    return list(dims) if is_contiguous_value(value) else sorted(dims, key=lambda dim: -value.strides[dim])


def is_dense(value: Value) -> bool:
    """Its elements fill its span, each once."""
    if value.layout != "strided":
        return False
    order = memory_order(value)
    return not value.numel or is_contiguous(_permuted(value.shape, order), _permuted(value.strides, order))


def _permuted(numbers: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    return tuple(numbers[dim] for dim in order)


def same_layout(a: Value, b: Value) -> bool:
    if (a.dtype, a.shape, a.layout, a.conj, a.neg) != (b.dtype, b.shape, b.layout, b.conj, b.neg):
        return False
    return not a.numel or all(n == 1 or x == y for n, x, y in zip(a.shape, a.strides, b.strides, strict=False))


def same_window(a: Value, b: Value) -> bool:
    return a.offset == b.offset and same_layout(a, b)


def flat_like(value: Value, start: int, stop: int) -> Value:
    """A description of bytes [start, stop) of a value's storage, as one row of its dtype."""
    shape = ((stop - start) // value.itemsize,)
    offset = start // value.itemsize
    return structs.replace(value, shape=shape, strides=(1,), offset=offset, conj=False, neg=False, sharding=None)


def bytes_like(value: Value) -> Value:
    return structs.replace(value, dtype="uint8", itemsize=1)


def factory_options(value: Value) -> dict[str, Any]:
    return {"dtype": Constant("dtype", value.dtype), "device": Constant("device", value.device)}


class WindowRewriter(Rewriter):
    def window(self, tensor: Value, place: Value, wanted: Value) -> Value:
        """`tensor` is dense and holds the bytes that `place` describes. Returns its view of those of `wanted`."""
        if same_window(place, wanted):
            return tensor
        if not wanted.numel:
            return self.full(wanted, 0)
        row = self.flatten(self._marked(tensor, conj=False, neg=False))
        start = span(wanted)[0] - span(place)[0]
        stop = start + span_nbytes(wanted)
        if start % row.itemsize or stop % row.itemsize:
            row = self._reinterpret(row, bytes_like(row))
        row = self._slice(row, start // row.itemsize, stop // row.itemsize)
        row = self._reinterpret(row, wanted)
        if is_dense(wanted):
            order = memory_order(wanted)
            view = self.permute(self.reshape(row, [wanted.shape[dim] for dim in order]), inverse(order))
        else:
            shape = wanted.shape
            strides = wanted.strides
            view = self.emit_view(
                "aten.as_strided.default", row, list(shape), list(strides), shape=shape, strides=strides
            )
        return self._marked(view, conj=wanted.conj, neg=wanted.neg)

    def fresh_dense(self, like: Value) -> Value:
        """Like `fresh`, but contiguous if the elements of `like` have gaps or repeat."""
        if like.parts or is_dense(like):
            return self.fresh(like)
        return self.fresh(like, like.shape)

    def flatten(self, dense: Value) -> Value:
        return self.reshape(self.permute(dense, memory_order(dense)), [dense.numel])

    def permute(self, tensor: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return tensor
        shape = _permuted(tensor.shape, order)
        strides = _permuted(tensor.strides, order)
        return self.emit_view("aten.permute.default", tensor, list(order), shape=shape, strides=strides)

    def clone(self, tensor: Value) -> Value:
        """A contiguous copy."""
        return self.emit(
            "aten.clone.default", [tensor], self.fresh(tensor, tensor.shape), {"memory_format": CONTIGUOUS}
        )

    def full(self, like: Value, fill: Any) -> Value:
        """A new tensor, laid out like `like` if that is dense."""
        order = memory_order(like)
        shape = [like.shape[dim] for dim in order]
        made = self.emit("aten.full.default", [shape, fill], self.fresh(like, shape), factory_options(like))
        return self.permute(made, inverse(order))

    def convert(self, tensor: Value, like: Value) -> Value:
        """With the dtype, device and shape of `like`, as `copy_` would make it."""
        if (tensor.dtype, tensor.device) != (like.dtype, like.device):
            result = self.fresh(like, tensor.shape)
            self.emit("aten._to_copy.default", [tensor], result, factory_options(like) | {"memory_format": CONTIGUOUS})
            tensor = result
        if tensor.shape != like.shape:
            extra = len(like.shape) - len(tensor.shape)
            own = zip(tensor.shape, tensor.strides, strict=True)
            strides = (0,) * extra + tuple(0 if size == 1 else stride for size, stride in own)
            tensor = self.emit_view("aten.expand.default", tensor, list(like.shape), shape=like.shape, strides=strides)
        return tensor

    def arrange(self, tensor: Value, like: Value, copy: bool = False) -> Value:
        """With the strides of `like`, which is dense."""
        if same_layout(tensor, like) and not copy:
            return tensor
        order = memory_order(like)
        return self.permute(self.clone(self.permute(tensor, order)), inverse(order))

    def reshape(self, contiguous: Value, shape: Sequence[int]) -> Value:
        if contiguous.shape == tuple(shape):
            return contiguous
        layout = {"shape": tuple(shape), "strides": contiguous_strides(shape)}
        return self.emit_view("aten.view.default", contiguous, list(shape), **layout)

    def _slice(self, row: Value, start: int, stop: int) -> Value:
        if stop - start == row.numel:
            return row
        return self.emit_view(
            "aten.slice.Tensor", row, 0, start, stop, shape=(stop - start,), offset=row.offset + start
        )

    def _reinterpret(self, row: Value, like: Value) -> Value:
        if row.dtype == like.dtype:
            return row
        if row.offset * row.itemsize % like.itemsize or row.strides != (1,):
            row = self._aligned(row)
        shape = (row.nbytes // like.itemsize,)
        offset = row.offset * row.itemsize // like.itemsize
        layout = {"dtype": like.dtype, "itemsize": like.itemsize, "shape": shape, "strides": (1,), "offset": offset}
        return self.emit_view("aten.view.dtype", row, Constant("dtype", like.dtype), **layout)

    def _aligned(self, row: Value) -> Value:
        """`view(dtype)` wants a stride of 1 even on a single element, and an offset that the new dtype divides."""
        if row.strides == (1,):
            return self.clone(row)
        return self.emit_view("aten.as_strided.default", row, [1], [1], strides=(1,))

    def _marked(self, tensor: Value, conj: bool, neg: bool) -> Value:
        if tensor.conj != conj:
            tensor = self.emit_view("aten._conj.default", tensor, conj=conj)
        return tensor if tensor.neg == neg else self.emit_view("aten._neg_view.default", tensor, neg=neg)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
