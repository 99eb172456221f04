"""Floating-point operations by operator, counted as torch's FlopCounterMode counts them.

That is two for each multiply-add in matrix products, convolutions and attention kernels, and none for anything else.
The CPU's fused attention counts too, although older torch leaves it out. So do the kernels that it
lacks although they stand for ops that it counts: grouped and fused matrix products, and whole recurrent layers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from gradcapture.ir import Node, Value
from gradcapture.ir.ops import Registry

FORMULAS: Registry[Callable[[Node], int]] = Registry()


def flops(node: Node) -> int:
    formula = FORMULAS.get(node.op)
    return formula(node) if formula and node.finished else 0


def _product(left: Value, right: Value) -> int:
    return 2 * left.numel * right.shape[-1]


@FORMULAS.register("aten.mm", "aten.bmm", "aten._scaled_mm", "aten._scaled_mm_v2", "aten._int_mm")
def _matmul(node: Node) -> int:
    return _product(*node.args[:2])


@FORMULAS.register("aten.addmm", "aten.baddbmm", "aten._addmm_activation")
def _matmul_plus(node: Node) -> int:
    return _product(*node.args[1:3])


@FORMULAS.register("aten._grouped_mm", "aten._scaled_grouped_mm", "aten._scaled_grouped_mm_v2")
def _grouped_matmul(node: Node) -> int:
    """Offsets share out one dim among the groups. They are not recorded, so any padding in it counts too."""
    left, right = node.args[:2]
    if len(left.shape) == 3 and len(right.shape) == 2:  # each column meets only its own group's matrix
        return 2 * left.shape[1] * right.numel
    return _product(left, right)


def _recurrence(inputs: Value, weights: Sequence[Value]) -> int:
    """Each of the weight matrices is applied once to each token."""
    return 2 * math.prod(inputs.shape[:-1]) * sum(weight.numel for weight in weights if len(weight.shape) == 2)


@FORMULAS.register("aten._cudnn_rnn", "aten.miopen_rnn")
def _rnn(node: Node) -> int:
    return _recurrence(*node.args[:2])


@FORMULAS.register("aten._cudnn_rnn_backward", "aten.miopen_rnn_backward")
def _rnn_backward(node: Node) -> int:
    """The gradients of the inputs are always computed, and those of the weights on request."""
    return _recurrence(*node.args[:2]) * (1 + node.args[-1][3])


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


def _attention(shapes: Sequence[Sequence[int]], backward: bool) -> int:
    """For shapes that end in (sequence, width). Backward repeats the scores, then differentiates both products."""
    query, key, value = shapes
    scores = math.prod(query[:-1]) * key[-2]
    if backward:
        return 2 * scores * (3 * query[-1] + 2 * value[-1])
    return 2 * scores * (query[-1] + value[-1])


_SDPA_KERNELS = [
    "aten._scaled_dot_product_efficient_attention",
    "aten._scaled_dot_product_flash_attention",
    "aten._scaled_dot_product_cudnn_attention",
    "aten._scaled_dot_product_flash_attention_for_cpu",
    "aten._scaled_dot_product_fused_attention_overrideable",
]


def _shapes(tensors: Sequence[Value]) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in tensors]


def _heads_first_shapes(tensors: Sequence[Value]) -> list[tuple[int, ...]]:
    """Sequences that are packed into one tensor count as a single long one: their lengths are not recorded."""
    return [(*batch, heads, length, width) for *batch, length, heads, width in _shapes(tensors)]


@FORMULAS.register(*_SDPA_KERNELS, "higher_order.flex_attention")
def _attention_forward(node: Node) -> int:
    return _attention(_shapes(node.args[:3]), backward=False)


@FORMULAS.register(*(f"{kernel}_backward" for kernel in _SDPA_KERNELS))
def _attention_backward(node: Node) -> int:
    return _attention(_shapes(node.args[1:4]), backward=True)


@FORMULAS.register("higher_order.flex_attention_backward")
def _flex_attention_backward(node: Node) -> int:
    return _attention(_shapes(node.args[:3]), backward=True)


@FORMULAS.register("aten._efficient_attention_forward", "aten._flash_attention_forward")
def _sequence_first_attention_forward(node: Node) -> int:
    return _attention(_heads_first_shapes(node.args[:3]), backward=False)


@FORMULAS.register("aten._efficient_attention_backward", "aten._flash_attention_backward")
def _sequence_first_attention_backward(node: Node) -> int:
    return _attention(_heads_first_shapes(node.args[1:4]), backward=True)
