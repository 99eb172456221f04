"""torch's functions that take another formula under any mode. Each is put right at the op where the two part."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from gradcapture.record.tape.corrections.call import Call, Run
from gradcapture.torchapi import private
from gradcapture.torchapi.callee import is_running

aten = torch.ops.aten
Arguments = tuple[Any, ...]


class Formula:
    ops: tuple[Any, ...]

    def applies(self, args: Arguments) -> bool:
        """Asked at each call of one of `ops`, so the usual answer must be quick."""
        raise NotImplementedError

    def run(self, call: Call, run: Run) -> Any:
        raise NotImplementedError


class AddInPlace(Formula):
    """Under a mode a bias or a mask is added out of place, so a wider one widens the result."""

    ops = (aten.add.Tensor,)
    _FUNCTIONS = (functional.linear, functional.scaled_dot_product_attention)

    def applies(self, args: Arguments) -> bool:
        target, other = args
        dtype = getattr(other, "dtype", None)
        if dtype is None or getattr(target, "dtype", dtype) is dtype:
            return False
        return is_running(self._FUNCTIONS) and torch.can_cast(dtype, target.dtype)

    def run(self, call: Call, run: Run) -> Any:
        result = run(call)
        dtype = call.args[0].dtype
        return result if result.dtype is dtype else run(Call(aten._to_copy.default, (result,), {"dtype": dtype}))


class OnlyValues(Formula):
    """Under a mode singular vectors and eigenvectors are computed though nobody wants them, by another algorithm."""

    ops = (aten._linalg_svd.default, aten._linalg_eigh.default)
    _FUNCTIONS = (
        *(torch.linalg.svdvals, torch.linalg.eigvalsh, torch.linalg.matrix_rank, torch.linalg.cond),
        *(torch.linalg.norm, torch.linalg.matrix_norm, torch.nuclear_norm),
    )

    def applies(self, args: Arguments) -> bool:
        differentiable = torch.is_grad_enabled() and args[0].requires_grad
        return not differentiable and is_running(self._FUNCTIONS)

    def run(self, call: Call, run: Run) -> Any:
        """The third argument asks for the vectors."""
        second = call.args[1] if len(call.args) > 1 else private.schema(call.func).arguments[1].default_value
        return run(call._replace(args=(call.args[0], second, False)))


class GradientOfExtreme(Formula):
    """Under a mode the CPU multiplies a mask by the gradient, which gives -0.0 or NaN where 0.0 belongs."""

    ops = (aten.mul.Tensor,)
    _NODES = ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0", "AminmaxBackward0")

    def applies(self, args: Arguments) -> bool:
        mask, share = args
        if getattr(mask, "dtype", None) is not torch.bool:
            return False
        node = private.current_autograd_node()
        if node is None or node.name() not in self._NODES:
            return False
        return mask.is_cpu and isinstance(share, torch.Tensor) and share.dim() == 0

    def run(self, call: Call, run: Run) -> Any:
        mask, share = call.args
        zeros = run(Call(aten.new_zeros.default, (share, list(mask.shape)), {}))
        return run(Call(aten.masked_fill_.Tensor, (zeros, mask, share), {}))


class SmoothedClassWeights(Formula):
    """`cross_entropy` with label smoothing adds up the weights of the targets that it does not ignore.

    Under a mode it gathers them all and zeroes the others, and the zeros change the order of the sum.
    """

    ops = (aten.gather.default, aten.masked_fill_.Scalar)
    _FUNCTIONS = (private.cross_entropy_loss,)

    def __init__(self) -> None:
        self._gathered: int | None = None

    def applies(self, args: Arguments) -> bool:
        return type(args[0]) is not private.FakeTensor and args[0].dim() == 1 and is_running(self._FUNCTIONS)

    def run(self, call: Call, run: Run) -> Any:
        if call.func is aten.gather.default:
            result = run(call)
            self._gathered = private.tensor_id(result)
            return result
        weights, ignored, _ = call.args
        if private.tensor_id(weights) != self._gathered:
            return run(call)
        self._gathered = None
        counted = run(Call(aten.bitwise_not.default, (ignored,), {}))
        kept = run(Call(aten.masked_select.default, (weights, counted), {}))
        return run(Call(aten.set_.source_Tensor, (weights, kept), {}))


FORMULAS = (AddInPlace, OnlyValues, GradientOfExtreme, SmoothedClassWeights)
