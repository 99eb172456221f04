"""The out-of-place operator that does the work of an in-place or `out=` one."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, NamedTuple

import torch

from gradcapture.errors import GradcaptureError
from gradcapture.execute.functionalize.windows import factory_options
from gradcapture.ir import Constant, Node, Value
from gradcapture.ir.memory import is_contiguous_value
from gradcapture.ir.ops import is_foreach, namespace, out_of_place_stem, stem
from gradcapture.ir.value import values_in
from gradcapture.torchapi.compiler.fx import schema
from gradcapture.torchapi.operators import UnsafeOperator, find_operator, to_torch

_FACTORY = ("dtype", "layout", "device", "pin_memory")
_SAME_WORK = {
    "fsdp.chunk_cat.default": "aten._chunk_cat.out",
    "fsdp.split_with_sizes_copy.default": "aten.split_with_sizes_copy.out",
    # It updates the running statistics without saying so.
    "aten.native_batch_norm.default": "aten._native_batch_norm_legit.default",
}
_ACCUMULATING = ("sum", "nansum", "prod", "mean", "cumsum", "cumprod")
"""These compute in the dtype of `out`, where others only convert their result to it."""
_STEMS = {"__ilshift__": "__lshift__", "__irshift__": "__rshift__", "__iand__": "__and__", "__ior__": "__or__"}


class CannotTransform(GradcaptureError):
    """A graph has an op that cannot be put into the form that was asked for."""


class OutOfPlace(NamedTuple):
    op: str
    args: list[Any]
    kwargs: dict[str, Any]
    kept: list[Any]
    """The node's own results, which the op returns first."""
    targets: list[Any]
    """The arguments that the node wrote, tensors or lists of them. The op returns their new contents next."""


def out_of_place(node: Node) -> OutOfPlace:
    original = schema(find_operator(_same_work(node)))
    parameters = original.arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False)) | node.kwargs
    op = _counterpart(_same_work(node))
    if op is None:
        raise CannotTransform(f"torch has no out-of-place form of {node.describe()}; to_fx runs the graph as it is")
    targets = [given[p.name] for p in parameters if p.alias_info and p.alias_info.is_write]
    if stem(op) in _ACCUMULATING and "out" in given and given.get("dtype") is None:
        given["dtype"] = Constant("dtype", given["out"].dtype)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    own = {parameter.name: parameter for parameter in parameters}
    for index, parameter in enumerate(schema(find_operator(op)).arguments):
        if parameter.name not in own:  # A factory takes from `out` what it would otherwise be told.
            kwargs.update({key: item for key, item in factory_options(targets[0]).items() if key == parameter.name})
        elif parameter.name in given and not parameter.kwarg_only and len(args) == index:
            args.append(given[parameter.name])
        elif parameter.name in given:
            kwargs[parameter.name] = given[parameter.name]
        elif not parameter.has_default_value():
            kwargs[parameter.name] = own[parameter.name].default_value
    results = [node.result] if len(original.returns) == 1 else node.result or []
    kept = [result for result, spec in zip(results, original.returns, strict=False) if not spec.alias_info]
    return OutOfPlace(op, args, kwargs, kept, targets)


def _same_work(node: Node) -> str:
    """An op that takes the node's arguments and has an out-of-place form, or else the node's own."""
    if node.op == "fsdp.chunk_cat_mixed_dtype.default":
        plain = len({source.dtype for source in node.args[0]}) == 1 and not node.kwargs.get("num_leading_dims")
        return "aten._chunk_cat.out" if plain else node.op
    return _SAME_WORK.get(node.op, node.op)


@functools.cache
def _counterpart(op: str) -> str | None:
    """The overload with the same arguments, apart from `out`, that writes none of them."""
    wanted = {p.name: str(p.type) for p in schema(find_operator(op)).arguments if not p.is_out}
    name = _STEMS.get(stem(op)) or out_of_place_stem(op)
    for candidate in (name, f"{name}_functional"):
        packet = getattr(getattr(torch.ops, namespace(op)), candidate, None)
        if packet is None:
            continue
        for overload in packet.overloads():
            other = f"{namespace(op)}.{candidate}.{overload}"
            with contextlib.suppress(UnsafeOperator):
                found = schema(find_operator(other))
                has = {p.name: str(p.type) for p in found.arguments if p.name in wanted or p.name not in _FACTORY}
                if has == wanted and not found.is_mutable:
                    return other
    return None


def layouts(op: str, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    """Meta tensors that show the dtypes and strides of an op's results; None if torch cannot tell without data."""

    def meta(item: Any) -> Any:
        if isinstance(item, Value):
            dtype = to_torch(Constant("dtype", item.dtype))
            return torch.empty_strided(item.shape, item.strides, dtype=dtype, device="meta")
        if isinstance(item, list | tuple):
            return [meta(part) for part in item]
        return to_torch(item, "meta") if isinstance(item, Constant) else item

    def flat(item: Any) -> list[torch.Tensor]:
        if isinstance(item, list | tuple):
            return [tensor for part in item for tensor in flat(part)]
        return [item] if isinstance(item, torch.Tensor) else []

    operator = find_operator(op)
    try:
        return flat(operator(*meta(args), **{key: meta(item) for key, item in kwargs.items()}))
    except (RuntimeError, AssertionError, TypeError, ValueError, IndexError):
        return None


def strides_are_known(op: str, args: Any) -> bool:
    """Meta kernels copy the strides of the real ones faithfully only for plain elementwise ops."""
    elementwise = torch.Tag.pointwise in find_operator(op).tags and out_of_place_stem(op) != "masked_fill"
    return elementwise or is_foreach(op) or all(map(is_contiguous_value, values_in(args)))


def is_mutable(node: Node) -> bool:
    return bool(schema(find_operator(node.op)).is_mutable)
