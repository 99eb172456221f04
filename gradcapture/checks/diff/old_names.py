"""Takes a wrapper's `module.` out of an older capture's names, where the other side of a diff does not have it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from gradcapture.ir import Graph, State
from gradcapture.ir.names import wrapper_prefix

_TABLES = (
    "parameters",
    "buffers",
    "optimizer_state",
    "gradients",
    "local_gradients",
    "inputs",
    "externals",
    "outputs",
    "input_gradients",
)


def named_like(graphs: Sequence[Graph], others: Sequence[Graph]) -> list[Graph]:
    """The graphs, without the wrapper prefixes that `others` lack. Those that need no change are not copied."""
    known = {name for other in others for name in other.parameters}
    prefixes = {}
    for name in {name for graph in graphs for name in graph.parameters} - known:
        found = wrapper_prefix(name)
        if found is not None and name.replace(*found, 1) in known:
            prefixes[found[0]] = found[1]
    return [_renamed(graph, prefixes) if prefixes else graph for graph in graphs]


def _renamed(graph: Graph, prefixes: dict[str, str]) -> Graph:
    longest_first = sorted(prefixes, key=len, reverse=True)

    def new_name(name: str) -> str:
        for old in longest_first:
            if name.startswith(old):
                return prefixes[old] + name.removeprefix(old)
            if old.startswith(f"{name}.") and name.startswith(prefixes[old]):  # a wrapper, or the model itself
                return prefixes[old].removesuffix(".")
        return name

    def new_snapshot(snapshot: Any) -> Any:
        copy = structs.replace(snapshot, name=new_name(snapshot.name), module=new_name(snapshot.module))
        if isinstance(copy, State):
            copy.aliases = tuple(map(new_name, copy.aliases))
            copy.after = copy.after and new_snapshot(copy.after)
        return copy

    changes: dict[str, Any] = {}
    for table in _TABLES:
        changes[table] = {new_name(name): new_snapshot(each) for name, each in getattr(graph, table).items()}
    changes["markers"] = {
        name: [structs.replace(each, module=new_name(each.module)) for each in occurrences]
        for name, occurrences in graph.markers.items()
    }
    changes["nodes"] = [structs.replace(node, module=new_name(node.module)) for node in graph.nodes]
    return replace(graph, **changes)
