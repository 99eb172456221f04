"""Kernels that make what their backward needs only while autograd is watching. Nothing here runs under autograd."""

from __future__ import annotations

from typing import Any

import torch

from gradcapture.ir import Node

NEED_GRAD_MODE = {"aten.mkldnn_rnn_layer_backward.default", "aten._sparse_mm_reduce_impl_backward.default"}
"""Their forward kernels must run in grad mode. Otherwise these read past the end of an empty tensor."""


def argument_to_track(node: Node) -> int | None:
    """The position of an argument that must require a gradient, if the op is to return what it did in the job."""
    if node.op == "aten._sparse_mm_reduce_impl.default" and node.result[1].numel:  # where each maximum was
        return 1
    return None


def needs_no_grad(node: Node) -> bool:
    """Without grad mode oneDNN's LSTM keeps no workspace, and takes a kernel that rounds differently."""
    return node.op == "aten.mkldnn_rnn_layer.default" and not node.grad_enabled


def rnn_layer_without_grad(*args: Any) -> Any:
    with torch.no_grad():
        return torch.ops.aten.mkldnn_rnn_layer.default(*args)
