"""Kernels that make what their backward needs only while autograd is watching. Nothing here runs under autograd."""

from __future__ import annotations

from gradcapture.ir import Node

NEED_GRAD_MODE = {"aten.mkldnn_rnn_layer_backward.default", "aten._sparse_mm_reduce_impl_backward.default"}
"""Their forward kernels must run in grad mode. Otherwise these read past the end of an empty tensor."""


def argument_to_track(node: Node) -> int | None:
    """The position of an argument that must require a gradient, if the op is to return what it did in the job."""
    if node.op == "aten._sparse_mm_reduce_impl.default" and node.result[1].numel:  # where each maximum was
        return 1
    return None
