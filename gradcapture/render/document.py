"""The `json` format: the graph for other programs. docs/reading.md describes the fields."""

from __future__ import annotations

import json
import math
from typing import Any

from msgspec import structs

from gradcapture.ir import Constant, Node, Snapshot, Source, Value
from gradcapture.render.excerpt import Excerpt


def render_json(excerpt: Excerpt) -> str:
    """One node, tensor or name a line, so that the file also suits `grep` and `diff`."""
    parts = []
    for key, item in _Document(excerpt).build().items():
        if item and isinstance(item, dict):
            text = "{\n" + ",\n".join(f"  {_dumps(name)}: {_dumps(part)}" for name, part in item.items()) + "\n }"
        elif item and isinstance(item, list):
            text = "[\n" + ",\n".join(f"  {_dumps(part)}" for part in item) + "\n ]"
        else:
            text = _dumps(item)
        parts.append(f" {_dumps(key)}: {text}")
    return "{\n" + ",\n".join(parts) + "\n}\n"


def _dumps(item: Any) -> str:
    return json.dumps(item, allow_nan=False)


class _Document:
    def __init__(self, excerpt: Excerpt) -> None:
        self._excerpt = excerpt
        self._tensors: dict[Value, str] = {}

    def build(self) -> dict[str, Any]:
        excerpt = self._excerpt
        graph = self._excerpt.graph
        nodes = [self._node(node) for node in excerpt.nodes]
        tables: dict[str, Any] = {
            title: {name: self._snapshot(snapshot) for name, snapshot in getattr(graph, title).items()}
            for title in ("parameters", "buffers", "inputs", "outputs", "gradients")
        }
        markers: dict[str, list[dict[str, Any]]] = {}
        for marker in excerpt.markers:
            markers.setdefault(marker.name, []).append(self._snapshot(marker))
        return {
            "rank": graph.rank,
            "step": graph.step,
            "selection": list(graph.selection),
            "symbols": graph.symbols,
            "gaps": [structs.asdict(gap) for gap in graph.gaps],
            **tables,
            "markers": markers,
            "tensors": {name: _tensor(value) for value, name in self._tensors.items()},
            "nodes": nodes,
        }

    def _name(self, value: Value) -> str:
        return self._tensors.setdefault(value, self._excerpt.names[value])

    def _plain(self, item: Any) -> Any:
        if isinstance(item, Value):
            return {"tensor": self._name(item)}
        if isinstance(item, Constant):
            return {item.kind: item.name}
        if isinstance(item, list | tuple):
            return [self._plain(part) for part in item]
        if isinstance(item, dict):
            return {str(key): self._plain(part) for key, part in item.items()}
        if isinstance(item, complex) or (isinstance(item, float) and not math.isfinite(item)):
            return {type(item).__name__: str(item)}
        return item if item is None or isinstance(item, bool | int | float | str) else repr(item)

    def _node(self, node: Node) -> dict[str, Any]:
        return {
            "id": node.id,
            "op": node.op,
            "args": self._plain(node.args),
            "kwargs": self._plain(node.kwargs),
            "result": self._plain(node.result),
            "writes": [self._name(value) for value in node.writes],
            "producers": [producer.id for producer in self._excerpt.graph.producers(node)],
            "phase": node.phase,
            "purpose": self._excerpt.graph.purposes.get(node.id),
            "microbatch": node.microbatch,
            "module": node.module,
            "source": _source(node.source),
            "project_source": _source(node.source and node.source.project),
            "function": node.function,
            "region": node.region.name if node.region else None,
            "recompute": node.recompute,
            "forward": node.forward,
            "collective": node.collective
            and {key: getattr(node.collective, key) for key in ("kind", "ranks", "bytes", "reduce_op", "peer")},
            "wait": node.wait and structs.asdict(node.wait),
            "finished": node.finished,
        }

    def _snapshot(self, snapshot: Snapshot) -> dict[str, Any]:
        stats = snapshot.stats and {
            key: number if math.isfinite(number := getattr(snapshot.stats, key)) else None
            for key in ("norm", "sum", "min", "max", "nonfinite")
        }
        return {"tensor": self._name(snapshot.value), "at": snapshot.at, "stats": stats}


def _source(source: Source | None) -> dict[str, Any] | None:
    return {"file": source.file, "line": source.line, "text": source.text} if source else None


def _tensor(value: Value) -> dict[str, Any]:
    sharding = value.sharding and {key: getattr(value.sharding, key) for key in ("shape", "placements", "axes")}
    return {
        "dtype": value.dtype,
        "shape": value.shape,
        "symbolic": value.symbolic or None,
        "device": value.device,
        "storage": value.storage.id,
        "strides": value.strides,
        "offset": value.offset,
        "sharding": sharding,
    }
