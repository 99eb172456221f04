"""How far apart two correct results may lie."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gradcapture.checks.diff.values.tensors import Tensor
from gradcapture.ir import Graph

_FORMATS = {
    # The spacing of its numbers near 1, and the relative distance allowed between results that passed through it.
    "float64": (2.0**-52, 1e-9),
    "float32": (2.0**-23, 1e-4),
    "tf32": (2.0**-10, 1e-2),
    "float16": (2.0**-10, 1e-2),
    "bfloat16": (2.0**-7, 5e-2),
    "float8": (2.0**-3, 0.25),
}
_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
MAX_RTOL = 0.3


def _format(dtype: str) -> str | None:
    name = "float8" if dtype.startswith(("float8", "float4")) else _COMPLEX.get(dtype, dtype)
    return name if name in _FORMATS else None


def storage_rtol(*dtypes: str) -> float:
    """For tensors that should be the same but for a cast. The floor is the fingerprints' own rounding."""
    return max([1e-11, *(4 * _FORMATS[name][0] for name in map(_format, dtypes) if name)])


@dataclass(frozen=True)
class Tolerance:
    dtype: str
    """The coarsest format that either side computed in."""
    rtol: float

    @classmethod
    def of(cls, graphs: Iterable[Graph]) -> Tolerance:
        names: set[str | None] = set()
        for graph in graphs:
            dtypes = {snapshot.dtype for snapshot in graph.gradients.values()}
            for node in graph.nodes:
                if node.phase != "optimizer" and node.reads:
                    dtypes.update(value.dtype for value in node.writes if value.shape)
            names.update(map(_format, dtypes))
            if "float32" in dtypes and _may_use_tf32(graph):
                names.add("tf32")
        coarsest = max(sorted(filter(None, names)), key=lambda name: _FORMATS[name][1], default="float32")
        return cls(coarsest, _FORMATS[coarsest][1])

    @property
    def of_update(self) -> float:
        """As a share of the update. Adam gives a full-sized step to elements whose gradient is all rounding error."""
        return min(0.6, 4 * math.sqrt(self.rtol))

    def noise(self, gradients: Mapping[str, Tensor], modules: Mapping[str, str]) -> dict[str, float]:
        """For each gradient, the norm that rounding alone can give it.

        One that is zero in theory, as a key bias's is, comes out as what is left when its terms cancel. Those terms
        are about as large as the ones that make up the other gradients of its module.
        """
        sizes = {name: each.stats.norm / math.sqrt(each.numel) for name, each in gradients.items() if each.numel}
        beside: dict[str, float] = defaultdict(float)
        for name, size in sizes.items():
            beside[modules[name]] = max(beside[modules[name]], size)
        typical = statistics.median(sizes.values()) if sizes else 0.0
        spacing = _FORMATS[self.dtype][0]
        accumulated = 64 * min(spacing, _FORMATS["float32"][0])
        return {
            name: math.sqrt(gradients[name].numel)
            * max(accumulated * max(beside[modules[name]], typical), min(2 * spacing, 0.02) * beside[modules[name]])
            for name in sizes
        }


def _may_use_tf32(graph: Graph) -> bool:
    """cuDNN's convolutions and RNNs do by default, and matmuls do on request."""
    if graph.environment.get("matmul_precision", "none") not in ("none", "ieee"):
        return True
    return any(
        ("convolution" in node.op or "cudnn" in node.op) and node.writes and node.writes[0].device.startswith("cuda")
        for node in graph.nodes
    )
