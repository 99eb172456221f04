"""The boxes that each op and marker folds into: its phase, then its modules, custom Functions and regions."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from gradcapture.ir import Graph, Node, Snapshot, Value
from gradcapture.render.blocks import EnclosingBlock, timeline


class Fold(NamedTuple):
    kind: str
    """"phase", "module", "function", "region", or "part" for other stretches."""
    label: str
    key: Hashable = None
    """Tells apart folds with the same label. A module's is its full name, and a phase's its micro-batch."""


Path = tuple[Fold, ...]
_TAIL = Fold("part", "end of backward")


def folded(graph: Graph) -> Iterator[tuple[Node | Snapshot, Path]]:
    """Nodes and markers in the order in which they happened, each with its folds, outermost first."""
    modules = functools.cache(_modules)
    paths: dict[tuple[object, ...], Path] = {}  # Equal paths are one object.
    entries = list(_with_block_folds(graph))
    shared: dict[Fold, Path] = {}
    for item, blocks in entries:  # A block sits in the innermost module that holds all of it.
        for block in blocks:
            shared[block] = _common(shared.get(block, modules(item.module)), modules(item.module))
    owners = _owners(graph)
    differentiating = False
    for item, blocks in entries:
        module = item.module
        tail = False
        if isinstance(item, Node):
            differentiating = item.phase == "backward" and (differentiating or item.autograd is not None)
            if item.collective and item.autograd == "AccumulateGrad":
                module, blocks = "", ()  # A bucket's reduction only happens to start where its last gradient arrives.
            elif not (module or blocks) and item in owners:
                module = owners[item]
            elif not (module or blocks):
                tail = differentiating and item.autograd is None and item.collective is None
        microbatch = item.microbatch if item.phase in ("forward", "backward") else None
        key = item.phase, microbatch, module, blocks, tail
        if key not in paths:
            path = [_TAIL] if tail else list(modules(module))
            for block in reversed(blocks):
                path.insert(len(shared[block]), block)
            paths[key] = Fold("phase", item.phase, microbatch), *path
        yield item, paths[key]


def _modules(name: str) -> Path:
    """An index stays with its list: "blocks.0.attn" is "attn" inside "blocks.0"."""
    if not name:
        return ()
    path: list[Fold] = []
    for part in name.split("."):
        full = f"{path[-1].key}.{part}" if path else part
        label = part
        if path and part.isdigit() and not path[-1].label[-1:].isdigit():
            label = f"{path.pop().label}.{part}"
        path.append(Fold("module", label, full))
    return tuple(path)


def _common(first: Path, second: Path) -> Path:
    if first is second:
        return first
    count = next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
    return first[:count]


def _with_block_folds(graph: Graph) -> Iterator[tuple[Node | Snapshot, Path]]:
    recomputations = 0
    before = False
    for item, blocks in timeline(graph):
        if item.recompute and not before:
            recomputations += 1
        before = item.recompute
        yield item, tuple(_block_fold(block, recomputations) for block in blocks) if blocks else ()


def _block_fold(block: EnclosingBlock, recomputation: int) -> Fold:
    if block.call:
        return Fold("function", f"{block.call.name}.{block.kind}", block.call.id)
    if block.region:
        return Fold("region", f"{block.region.kind.replace('_', '-')}: {block.region.name}", block.region.id)
    return Fold("part", "recompute", recomputation)


def _owners(graph: Graph) -> dict[Node, str]:
    """The optimizer's ops that work on one parameter alone. Folded by its name, they read like the model."""
    owner: dict[Value, str] = {state.value: name for name, state in graph.parameters.items()}
    owner.update((snapshot.value, name) for name, snapshot in graph.gradients.items())
    states = ((state.value, name.rpartition(".")[0]) for name, state in graph.optimizer_state.items())
    owner.update((value, name) for value, name in states if name in graph.parameters)
    found = {}
    inputs = graph.dataflow.inputs
    for node in graph.nodes:
        if node.phase == "optimizer" and not (node.collective or node.wait):
            names = {owner[value] for value in (*inputs[node], *node.outputs) if value in owner}
            if len(names) == 1:
                found[node] = name = names.pop()
                owner.update(dict.fromkeys(node.outputs, name))
    return found
