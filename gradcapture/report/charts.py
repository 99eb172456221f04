"""The numbers behind the charts."""

from __future__ import annotations

import math
from typing import Any

from gradcapture.ir import Graph, Snapshot
from gradcapture.text.notation import printable

_MOST_SAMPLES = 2000


def gradient_norms(graph: Graph) -> dict[str, Any]:
    """For each trainable parameter, the norm of this rank's gradient, and of the same before it was synchronised."""
    names = [name for name, state in graph.parameters.items() if state.trainable or name in graph.gradients]
    return {
        "names": list(map(printable, names)),
        "norms": [_norm(graph.gradients.get(name)) for name in names],
        "local": [_norm(graph.local_gradients.get(name)) for name in names],
    }


def _norm(snapshot: Snapshot | None) -> float | str:
    """A number, or why there is none."""
    if snapshot is None:
        return "no gradient"
    if not snapshot.value.numel:
        return "empty shard"
    if snapshot.stats is None:
        return "not measured"
    if snapshot.stats.nonfinite or snapshot.stats.norm > 1e308:
        return "not finite"
    return float(f"{snapshot.stats.norm:.6g}")


def live_memory(graph: Graph, live: list[int]) -> dict[str, Any]:
    """The bytes live after each node. Of a long step, only the highest of each stretch, which keeps every peak."""
    stride = max(1, math.ceil(len(live) / _MOST_SAMPLES))
    stretches = (range(first, min(first + stride, len(live))) for first in range(0, len(live), stride))
    samples = [max(stretch, key=live.__getitem__) for stretch in stretches]
    peaks: dict[str, int] = {}
    for node, nbytes in zip(graph.nodes, live, strict=True):
        peaks[node.phase] = max(peaks.get(node.phase, 0), nbytes)
    return {
        "ids": [graph.nodes[index].id for index in samples],
        "bytes": [live[index] for index in samples],
        "peak": max(live, default=0),
        "peaks": peaks,
    }
