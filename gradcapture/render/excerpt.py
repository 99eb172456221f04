"""The part of a graph that is to be shown, and what crosses its border."""

from __future__ import annotations

import glob
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache
from operator import itemgetter
from pathlib import PurePosixPath

from gradcapture.errors import ConfigError, nearest
from gradcapture.ir import PHASES, Graph, Node, Snapshot, Source, Value
from gradcapture.ir.names import current_pattern
from gradcapture.render.shown_graph import NodeGroup, ShownGraph, Use
from gradcapture.text.notation import counted, size_text

JOINT = "joint"
_PHASE_TITLES = {
    "forward": "Forward pass",
    "backward": "Backward pass",
    "optimizer": "Optimizer",
    "other": "Other work",
}


class Excerpt:
    """The nodes of one phase, or of the modules that match a glob, or all of them.

    Names come from the whole graph, so every excerpt of a step calls a tensor the same.
    """

    def __init__(
        self,
        graph: Graph,
        phase: str = JOINT,
        module: str | None = None,
        *,
        shown_graph: ShownGraph | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        if phase not in (*PHASES, JOINT):
            raise ConfigError(f"there is no phase {phase!r}; the phases are {', '.join(PHASES)} and {JOINT}")
        self.graph = graph
        self.phase = phase
        self.module = module
        self.notes = list(notes)
        shown_graph = shown_graph or ShownGraph(graph)
        self.shown_graph = shown_graph
        self.names = shown_graph.names
        self.device = shown_graph.device
        self.remarks = shown_graph.remarks
        self.differentiates = shown_graph.differentiates
        self.find = shown_graph.find
        self.is_whole = phase == JOINT and module is None
        self._modules = None if module is None else _matching_modules(graph, module)
        self.node_group = shown_graph.whole if phase == JOINT else shown_graph.phases[phase]
        if self._modules is not None:
            self.node_group = NodeGroup.of([node for node in self.node_group.nodes if node.module in self._modules])
        self.nodes = list(self.node_group.nodes)
        markers = (snapshot for occurrences in graph.markers.values() for snapshot in occurrences)
        self.markers = sorted(filter(self.has, markers), key=lambda snapshot: snapshot.at)

    def has(self, item: Node | Snapshot) -> bool:
        return self.phase in (JOINT, item.phase) and (self._modules is None or item.module in self._modules)

    @property
    def title(self) -> str:
        """What this is a picture of. It holds none of the user's text."""
        graph = self.graph
        if graph.origin == "traced":
            when = "traced"
        elif graph.origin == "compiled":
            when = f"compiled fragment {graph.step}"
        elif graph.global_step is None:
            when = f"step {graph.step}"
        else:
            when = f"step {graph.step} (global step {graph.global_step})"
        return f"{self._kind}: rank {graph.rank} of {graph.world_size}, {when}"

    @property
    def _kind(self) -> str:
        if self.phase != JOINT:
            return _PHASE_TITLES[self.phase]
        if self.graph.selection:
            return "Selection"
        if self.graph.origin in ("traced", "compiled"):
            return "Joint graph"
        return "Whole step"

    def summary(self) -> list[str]:
        """The lines under the title: size, filters, and every gap."""
        collectives = self.node_group.collectives
        size = counted(len(self.nodes), "op")
        if collectives:
            size += f", {counted(len(collectives), 'collective')} ({size_text(sum(c.bytes for c in collectives))})"
        lines = [f"{size}, on {self.device}." if self.nodes else f"{size}."]
        if self.graph.fragment:
            lines.append(f"Compiled from {self.graph.fragment}.")
        if self.graph.symbols:
            sizes = ", ".join(f"{name} = {size}" for name, size in self.graph.symbols.items())
            lines.append(f"Sizes are symbolic. The numbers among the arguments are for {sizes}.")
        if self.graph.selection:
            lines.append(f"Only what the gradients of {', '.join(self.graph.selection)} need.")
        if self.module is not None:
            lines.append(f"Only the modules that match {self.module}.")
        return lines + self.notes + gap_lines(self.graph)

    @cached_property
    def takes(self) -> list[Value]:
        """The tensors that are used here and made elsewhere, in order of first use."""
        here = self._here
        hidden = self.shown_graph.hidden_views
        definer = self.graph.dataflow.definer
        used = [value for node, value, _ in self._uses if node in here]
        used += [snapshot.value for snapshot in (*self.markers, *self.results.values())]
        if hidden:
            used = [hidden.get(value, value) for value in used]
        return [value for value in dict.fromkeys(used) if definer.get(value) not in here]

    def is_hidden_view(self, value: Value) -> bool:
        """A view that no op took, and that is best shown as a piece of its base."""
        return value in self.shown_graph.hidden_views

    @cached_property
    def results(self) -> dict[str, Snapshot]:
        """The graph's outputs and gradients that are finished here."""
        shown_graph = self.shown_graph
        if self.is_whole:
            return shown_graph.results
        return {
            name: snapshot
            for name, snapshot in shown_graph.results.items()
            if self.has(shown_graph.finishers[snapshot])
        }

    @cached_property
    def hands_on(self) -> dict[str, list[Value]]:
        """The tensors made here that nodes elsewhere use, by the phase of the first such node."""
        if self.is_whole:
            return {}
        here = self._here
        first: dict[Value, tuple[int, Value, str]] = {}
        for node, value, maker in self._uses:
            if maker and maker in here and node not in here and value not in first:
                first[value] = maker.id, value, node.phase
        grouped: dict[str, list[Value]] = {}
        for _, value, phase in sorted(first.values(), key=itemgetter(0)):
            grouped.setdefault(phase, []).append(value)
        return grouped

    @cached_property
    def updates(self) -> list[Value]:
        """The parameters, buffers and inputs that are written in place here."""
        here = self._here
        return list(dict.fromkeys([value for node, value in self.shown_graph.updaters if node in here]))

    def place(self, source: Source) -> str:
        """ "train.py:12", with as many folders as it takes to tell the graph's files apart."""
        return f"{self.files.get(source.file, source.file)}:{source.line}"

    @cached_property
    def files(self) -> dict[str, str]:
        """The short name of each source file."""
        paths = self.shown_graph.whole.paths | {marker.source.file for marker in self.markers if marker.source}
        return _short_paths(frozenset(paths))

    @cached_property
    def _here(self) -> set[Node]:
        return set(self.nodes)

    @cached_property
    def _uses(self) -> list[Use]:
        """In order, the uses of values that may cross the border."""
        if self.module is None:
            return self.shown_graph.crossings
        flow = self.graph.dataflow
        return [(node, value, flow.definer.get(value)) for node, inputs in flow.inputs.items() for value in inputs]


@lru_cache(maxsize=1)  # The excerpts of a graph nearly always ask for the same.
def _short_paths(paths: frozenset[str]) -> dict[str, str]:
    parts = {path: PurePosixPath(path).parts for path in sorted(paths)}
    short = {}
    for path, own in parts.items():
        others = [other for other in parts.values() if other is not own]
        depth = next((n for n in range(1, len(own)) if all(other[-n:] != own[-n:] for other in others)), None)
        short[path] = path if depth is None else "/".join(own[-depth:])
    return short


def gap_lines(graph: Graph) -> list[str]:
    if not graph.gaps:
        return []
    lines = (f"  {gap.kind}: {gap.message}" for gap in graph.gaps)
    return [f"INCOMPLETE: this step has {counted(len(graph.gaps), 'gap')}.", *lines]


def _matching_modules(graph: Graph, pattern: str) -> set[str]:
    """The modules that match, or that lie inside one that does."""

    modules = {node.module for node in graph.nodes}
    current = current_pattern(pattern, (f"{path}." for path in modules))

    @cache
    def matches(path: str) -> bool:
        here = path == current or fnmatchcase(path, current)
        return here or ("." in path and matches(path.rpartition(".")[0]))

    found = set(filter(matches, modules))
    if found:
        return found
    known = {".".join(path.split(".")[: n + 1]) for path in modules if path for n in range(path.count(".") + 1)}
    if not known:
        raise ConfigError(f"no module matches {pattern!r}: no op of this graph ran inside a submodule")
    plain = pattern.replace("*", "") if glob.has_magic(pattern) else pattern
    raise ConfigError(f"no module matches {pattern!r}; the nearest are {', '.join(nearest(plain, sorted(known)))}")
