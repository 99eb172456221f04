"""Floating-point operations by operator, counted as torch's FlopCounterMode counts them.

That is two for each multiply-add in matrix products, convolutions and attention kernels, and none for anything else.
The CPU's fused attention counts too, although older torch leaves it out.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gradcapture.ir import Node, Value
from gradcapture.ir.ops import Registry, family

FORMULAS: Registry[Callable[[Node], int]] = Registry()


def flops(node: Node) -> int:
    formula = FORMULAS.get(node.op)
    return formula(node) if formula and node.finished else 0


def _product(left: Value, right: Value) -> int:
    return 2 * left.numel * right.shape[-1]


@FORMULAS.register("aten.mm", "aten.bmm", "aten._scaled_mm")
def _matmul(node: Node) -> int:
    return _product(*node.args[:2])


@FORMULAS.register("aten.addmm", "aten.baddbmm")
def _matmul_plus(node: Node) -> int:
    return _product(*node.args[1:3])


def _filtering(source: Value, weight: Value, result: Value, transposed: bool) -> int:
    """The whole weight is applied at each position of the result, or of the source when transposed."""
    positions = source.shape[0] * math.prod((source if transposed else result).shape[2:])
    return 2 * positions * weight.numel


@FORMULAS.register("aten.convolution", "aten._convolution", "aten.convolution_overrideable")
def _convolution(node: Node) -> int:
    return _filtering(node.args[0], node.args[1], node.outputs[0], node.args[6])


@FORMULAS.register("aten.cudnn_convolution", "aten._slow_conv2d_forward")
def _plain_convolution(node: Node) -> int:
    return _filtering(node.args[0], node.args[1], node.outputs[0], False)


@FORMULAS.register("aten.convolution_backward")
def _convolution_backward(node: Node) -> int:
    grad, source, weight = node.args[:3]
    transposed, _, groups, mask = node.args[7:11]
    # torch prices the weight's gradient as if the convolution had no groups.
    return _filtering(source, weight, grad, transposed) * (mask[0] + mask[1] * groups)


def _attention(query: Sequence[int], key: Sequence[int], value: Sequence[int], backward: bool) -> int:
    """For shapes that end in (sequence, width). Backward repeats the scores, then differentiates both products."""
    scores = math.prod(query[:-1]) * key[-2]
    return 2 * scores * (3 * query[-1] + 2 * value[-1] if backward else query[-1] + value[-1])


@FORMULAS.register(
    *(
        f"aten._scaled_dot_product_{kernel}{direction}"
        for kernel in ("efficient_attention", "flash_attention", "cudnn_attention", "flash_attention_for_cpu")
        for direction in ("", "_backward")
    ),
    "higher_order.flex_attention",
    "higher_order.flex_attention_backward",
)
def _heads_first_attention(node: Node) -> int:
    backward = family(node.op).endswith("_backward")
    first = int(backward and node.op.startswith("aten."))
    query, key, value = node.args[first : first + 3]
    return _attention(query.shape, key.shape, value.shape, backward)


@FORMULAS.register(
    *(f"aten._{kernel}_attention_{way}" for kernel in ("efficient", "flash") for way in ("forward", "backward"))
)
def _sequence_first_attention(node: Node) -> int:
    """Sequences that are packed into one tensor are priced as a single long one: their lengths are not recorded."""
    backward = family(node.op).endswith("_backward")
    shapes = (value.shape for value in node.args[backward : backward + 3])
    query, key, value = ((*batch, heads, length, width) for *batch, length, heads, width in shapes)
    return _attention(query, key, value, backward)
