"""How far apart two correct results may lie."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gradcapture.checks.diff.values.tensors import TensorSummary
from gradcapture.ir import Graph, Node
from gradcapture.ir.ops import namespace, stem


class _Precision(NamedTuple):
    spacing: float
    """Of the format's numbers near 1."""
    rtol: float
    """The relative distance allowed between results that passed through it."""


_FORMATS = {
    "float64": _Precision(2.0**-52, 1e-9),
    "float32": _Precision(2.0**-23, 1e-4),
    "tf32": _Precision(2.0**-10, 1e-2),
    "float16": _Precision(2.0**-10, 1e-2),
    "bfloat16": _Precision(2.0**-7, 5e-2),
    "float8": _Precision(2.0**-3, 0.25),
}
_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
MAX_RTOL = 0.3

_CUDNN_OPS = {
    *("convolution", "_convolution", "_convolution_mode", "convolution_backward", "_convolution_double_backward"),
    *("cudnn_convolution", "cudnn_convolution_transpose", "cudnn_convolution_relu", "cudnn_convolution_add_relu"),
    *("miopen_convolution", "miopen_convolution_transpose", "miopen_convolution_relu", "miopen_convolution_add_relu"),
    *("miopen_depthwise_convolution", "_cudnn_rnn", "_cudnn_rnn_backward", "_cudnn_ctc_loss"),
    *("cudnn_batch_norm", "cudnn_batch_norm_backward", "cudnn_grid_sampler", "cudnn_grid_sampler_backward"),
    *("cudnn_affine_grid_generator", "cudnn_affine_grid_generator_backward"),
    *("_scaled_dot_product_cudnn_attention", "_scaled_dot_product_cudnn_attention_backward"),
    *("_cudnn_attention_forward", "_cudnn_attention_backward"),
}
"""The arithmetic that cuDNN or MIOpen runs on a GPU."""


def _format(dtype: str) -> str | None:
    name = "float8" if dtype.startswith(("float8", "float4")) else _COMPLEX.get(dtype, dtype)
    return name if name in _FORMATS else None


def storage_rtol(*dtypes: str) -> float:
    """For tensors that should be the same but for a cast. The floor is the fingerprints' own rounding."""
    rtol = 1e-11
    for dtype in dtypes:
        if name := _format(dtype):
            rtol = max(rtol, 4 * _FORMATS[name].spacing)
    return rtol


@dataclass(frozen=True)
class Tolerance:
    dtype: str
    """The coarsest format that either side computed in."""
    rtol: float

    @classmethod
    def of(cls, graphs: Iterable[Graph]) -> Tolerance:
        formats: set[str] = set()
        for graph in graphs:
            dtypes = {snapshot.dtype for snapshot in graph.gradients.values()}
            for node in graph.nodes:
                if node.phase != "optimizer" and node.reads:
                    dtypes.update(value.dtype for value in node.writes if value.shape)
            formats.update(filter(None, map(_format, dtypes)))
            if "float32" in dtypes and _may_use_tf32(graph):
                formats.add("tf32")
        coarsest = max(sorted(formats), key=lambda name: _FORMATS[name].rtol, default="float32")
        return cls(coarsest, _FORMATS[coarsest].rtol)

    @property
    def of_update(self) -> float:
        """As a share of the update. Adam gives a full-sized step to elements whose gradient is all rounding error."""
        return min(0.6, 4 * math.sqrt(self.rtol))

    def noise(self, gradients: Mapping[str, TensorSummary], modules: Mapping[str, str]) -> dict[str, float]:
        """For each gradient, the norm that rounding alone can give it.

        One that is zero in theory, as a key bias's is, comes out as what is left when its terms cancel. Those terms
        are about as large as the ones that make up the other gradients of its module.
        """
        # A gradient's size is the root mean square of its elements.
        sizes = {name: each.stats.norm / math.sqrt(each.numel) for name, each in gradients.items() if each.numel}
        largest_by_module: dict[str, float] = defaultdict(float)
        for name, size in sizes.items():
            largest_by_module[modules[name]] = max(largest_by_module[modules[name]], size)
        typical = statistics.median(sizes.values()) if sizes else 0.0

        spacing = _FORMATS[self.dtype].spacing
        summing_error = 64 * min(spacing, _FORMATS["float32"].spacing)
        casting_error = min(2 * spacing, 0.02)
        norms = {}
        for name in sizes:
            largest = largest_by_module[modules[name]]
            per_element = max(summing_error * max(largest, typical), casting_error * largest)
            norms[name] = math.sqrt(gradients[name].numel) * per_element
        return norms


def _may_use_tf32(graph: Graph) -> bool:
    """cuDNN's convolutions and RNNs do by default, and matmuls do on request."""
    settings = graph.environment
    if settings.get("matmul_precision", "none") not in ("none", "ieee"):
        return True
    if settings.get("cuda_matmul_precision") == "tf32" and any(map(_writes_on_gpu, graph.nodes)):
        return True
    if settings.get("cudnn_precision", "tf32") != "tf32":
        return False
    return any(_may_run_in_cudnn(node.op) and _writes_on_gpu(node) for node in graph.nodes)


def _may_run_in_cudnn(op: str) -> bool:
    """Of another library's op, only its name can tell."""
    if namespace(op) == "aten":
        return stem(op) in _CUDNN_OPS
    return not {"convolution", "cudnn"}.isdisjoint([namespace(op), *stem(op).split("_")])


def _writes_on_gpu(node: Node) -> bool:
    return bool(node.writes) and node.writes[0].device.startswith("cuda")
