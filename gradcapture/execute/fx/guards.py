"""Where Python saw the contents of a tensor. Whatever it then decided is fixed in the recording."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from gradcapture.ir import Node
from gradcapture.text.notation import printable
from gradcapture.torchapi.operators import find_operator

aten = torch.ops.aten
Call = Callable[..., Any]
"""`call(target, *args, **kwargs)` adds a node to the FX graph."""


def reads_into_python(node: Node) -> bool:
    return isinstance(node.result, bool | int | float | complex) and bool(node.reads)


def has_data_dependent_shape(node: Node) -> bool:
    if node.op == "aten.index.Tensor":
        return any(index is not None and index.dtype in ("bool", "uint8") for index in node.args[1])
    if node.op == "aten.repeat_interleave.Tensor" and node.kwargs.get("output_size") is not None:
        return False
    return torch.Tag.dynamic_output_shape in find_operator(node.op).tags


def python_read_text(node: Node) -> str:
    if reads_into_python(node):
        what = f"Python read {node.result!r} from a tensor"
    else:
        what = f"the data gave {node.op} the shape {', '.join(str(list(value.shape)) for value in node.outputs)}"
    return printable(what + (f" at {node.source}" if node.source else ""))


def failure_text(node: Node) -> str:
    fix = "Capture a step with them, or pass guards=False"
    return f"in the recording, {python_read_text(node)}; these inputs give another. {fix}"


def guard_read(call: Call, node: Node, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Compare tensors where that is possible: `torch.export` can keep such a check without knowing the numbers."""
    if node.op == "aten._local_scalar_dense.default" and node.result != node.result:
        same = call(aten.isnan.default, args[0])
    elif node.op == "aten._local_scalar_dense.default":
        same = call(aten.eq.Scalar, args[0], node.result)
    elif node.op == "aten.is_nonzero.default":
        same = call(aten.ne.Scalar if node.result else aten.eq.Scalar, args[0], 0)
    elif node.op == "aten.equal.default" and node.args[0].shape == node.args[1].shape:
        same = call(aten.eq.Scalar, call(aten.all.default, call(aten.eq.Tensor, *args)), node.result)
    else:
        same = call(operator.eq, call(find_operator(node.op), *args, **kwargs), node.result)
        call(aten._assert_scalar.default, same, failure_text(node))
        return
    if node.reads[0].device != "cpu":  # A failed assertion on an accelerator would end the process.
        same = call(aten._to_copy.default, same, device=torch.device("cpu"))
    call(aten._assert_async.msg, same, failure_text(node))


def guard_shapes(call: Call, node: Node, results: list[Any], also: Callable[[bool], None] | None) -> None:
    for value, result in zip(node.outputs, results, strict=True):
        for dim, size in enumerate(value.shape):
            same = call(operator.eq, call(aten.sym_size.int, result, dim), size)
            call(aten._assert_scalar.default, same, failure_text(node))
            if also:
                call(also, same)
