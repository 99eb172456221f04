"""The part of a graph that is to be shown, and what crosses its border."""

from __future__ import annotations

import glob
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import PurePosixPath

from gradcapture.errors import ConfigError, nearest
from gradcapture.ir import PHASES, Graph, Node, Snapshot, Source, Storage, Value
from gradcapture.render.names import Names
from gradcapture.render.notation import collective_text, counted, listed, sharding_text, size_text, wait_text

JOINT = "joint"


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
        names: Names | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        if phase not in (*PHASES, JOINT):
            raise ConfigError(f"there is no phase {phase!r}; the phases are {', '.join(PHASES)} and {JOINT}")
        self.graph, self.phase, self.module, self.notes = graph, phase, module, list(notes)
        self.names = names or Names(graph)
        self._modules = None if module is None else _matching_modules(graph, module)
        self.nodes = [node for node in graph.nodes if self.has(node)]
        markers = (snapshot for occurrences in graph.markers.values() for snapshot in occurrences)
        self.markers = sorted(filter(self.has, markers), key=lambda snapshot: snapshot.at)

    def has(self, item: Node | Snapshot) -> bool:
        return self.phase in (JOINT, item.phase) and (self._modules is None or item.module in self._modules)

    @property
    def title(self) -> str:
        """What this is a picture of. It holds none of the user's text."""
        graph = self.graph
        ahead = {"traced": "traced", "compiled": f"compiled fragment {graph.step}"}.get(graph.origin)
        whole = "Selection" if graph.selection else "Joint graph" if ahead else "Whole step"
        part = {JOINT: whole, "optimizer": "Optimizer", "other": "Other work"}.get(self.phase)
        step = f"step {graph.step}" + ("" if graph.global_step is None else f" (global step {graph.global_step})")
        return f"{part or self.phase.capitalize() + ' pass'}: rank {graph.rank} of {graph.world_size}, {ahead or step}"

    def summary(self) -> list[str]:
        """The lines under the title: size, filters, and every gap."""
        collectives = [node.collective for node in self.nodes if node.collective]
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
    def device(self) -> str:
        """Where most results are."""
        counts: dict[str, int] = {}
        for node in self.graph.nodes:
            for value in node.writes:
                counts[value.device] = counts.get(value.device, 0) + 1
        return max(counts, key=counts.__getitem__, default="cpu")

    @cached_property
    def takes(self) -> list[Value]:
        """The tensors that are used here and made elsewhere, in order of first use."""
        definer = self.graph.dataflow.definer
        found: dict[Value, None] = {}
        for value in self._used():
            if self.is_hidden_view(value):
                value = self.names.bases[value]
            if value not in definer or not self.has(definer[value]):
                found[value] = None
        return list(found)

    @cached_property
    def weights(self) -> dict[Storage, Value | None]:
        """The parameter that a storage holds, or None if it holds several."""
        found: dict[Storage, Value | None] = {}
        for state in self.graph.parameters.values():
            for value in (state.value, *state.gathered):
                found[value.storage] = None if value.storage in found else value
        return found

    def is_hidden_view(self, value: Value) -> bool:
        """A view that no op took, and that is best shown as a piece of its base."""
        role = self.names.roles.get(value, ("",))[0]
        return value in self.names.bases and role not in ("parameter", "buffer", "input", "optimizer state")

    @cached_property
    def results(self) -> dict[str, Snapshot]:
        """The graph's outputs and gradients that are finished here."""
        graph = self.graph
        named = dict(graph.outputs)
        for table in (graph.gradients, graph.input_gradients):
            named.update((f"{name}.grad", snapshot) for name, snapshot in table.items())
        for name, snapshot in graph.local_gradients.items():
            named.setdefault(f"{name}.grad", snapshot)
        return {name: snapshot for name, snapshot in named.items() if self._finishes(snapshot)}

    @cached_property
    def hands_on(self) -> dict[str, list[Value]]:
        """The tensors made here that nodes elsewhere use, by the phase of the first such node."""
        definer = self.graph.dataflow.definer
        users: dict[Value, str] = {}
        for node in self.graph.nodes:
            if not self.has(node):
                for value in node.inputs:
                    if value in definer and self.has(definer[value]):
                        users.setdefault(value, node.phase)
        grouped: dict[str, list[Value]] = {}
        for value in sorted(users, key=lambda value: definer[value].id):
            grouped.setdefault(users[value], []).append(value)
        return grouped

    @cached_property
    def updates(self) -> list[Value]:
        """The parameters, buffers and inputs that are written in place here."""
        graph = self.graph
        tables = (graph.parameters, graph.buffers, graph.optimizer_state)
        ends = ((state.value, state.after) for table in tables for state in table.values() if state.after)
        changed = [
            value
            for value, after in ends
            if any(self.has(node) and node is not graph.dataflow.definer.get(value) for node in self._writers(after))
        ]
        inputs = {snapshot.value.storage: snapshot for snapshot in graph.inputs.values()}
        written = (
            inputs[value.storage].value
            for node in self.nodes
            for value in node.writes
            if value.storage in inputs and node.id >= inputs[value.storage].at
        )
        return list(dict.fromkeys([*changed, *written]))

    def remarks(self, node: Node) -> list[str]:
        """What a reader should know about a node, beyond its op and arguments."""
        graph, names, remarks = self.graph, self.names, []
        if not node.finished:
            remarks.append("UNFINISHED: the step stopped here")
        if node.collective:
            remarks.append(collective_text(node.collective))
        if node.wait:
            remarks.append(wait_text(node, self.find(node.wait.collective)))
        if node.opaque:
            remarks.append("opaque: only the user's code can compute it")
        if isinstance(node.result, bool | int | float | complex):
            remarks.append(f"Python reads {node.result!r}")
        new = [value for value in node.outputs if graph.dataflow.definer.get(value) is node]
        if new and not node.collective and not _declares_writes(node):
            hidden = [names[value] for value in node.writes if value not in new]
            remarks += [f"also writes {listed(hidden)}"] if hidden else []
        remarks += dict.fromkeys(sharding_text(value.sharding) for value in new[:3] if value.sharding)
        remarks += dict.fromkeys(f"on {value.device}" for value in new if value.device != self.device)
        if node.stream:
            remarks.append(f"stream {node.stream}")
        remarks += [f"{name}={expression}" for name, expression in node.symbolic.items()]
        remarks += [f"{key}={item!r}" for key, item in node.annotations.items()]
        bad = sum(stats.nonfinite for stats in node.stats if stats)
        if bad:
            remarks.append(counted(bad, "non-finite value"))
        return remarks + [f"GAP: {message}" for message in self._gaps.get(node.id, ())]

    def differentiates(self, node: Node) -> str:
        """ "AddmmBackward0 of addmm_4", for a backward op."""
        forward = self.find(node.forward)
        if forward is None or (node.call and forward.call is node.call):
            return node.autograd or ""
        target = next(iter(forward.outputs or forward.writes), None)
        made = target is not None and self.graph.dataflow.definer.get(target) is forward
        what = self.names[target] if target is not None and made else f"node {forward.id}"
        return f"{node.autograd or 'backward'} of {what}"

    def find(self, id: int | None) -> Node | None:
        try:
            return None if id is None else self.graph.node(id)
        except KeyError:
            return None

    def place(self, source: Source) -> str:
        """ "train.py:12", with as many folders as it takes to tell the graph's files apart."""
        return f"{self.files.get(source.file, source.file)}:{source.line}"

    @cached_property
    def files(self) -> dict[str, str]:
        """The short name of each source file."""
        paths = {node.source.file for node in self.graph.nodes if node.source}
        paths |= {marker.source.file for marker in self.markers if marker.source}
        parts = {path: PurePosixPath(path).parts for path in sorted(paths)}
        short = {}
        for path, own in parts.items():
            others = [other for other in parts.values() if other is not own]
            depth = next((n for n in range(1, len(own)) if all(other[-n:] != own[-n:] for other in others)), None)
            short[path] = path if depth is None else "/".join(own[-depth:])
        return short

    @cached_property
    def _gaps(self) -> dict[int | None, list[str]]:
        gaps: dict[int | None, list[str]] = {}
        for gap in self.graph.gaps:
            gaps.setdefault(gap.node, []).append(gap.kind)
        return gaps

    def _used(self) -> Iterator[Value]:
        for node in self.nodes:
            yield from node.inputs
        for snapshot in (*self.markers, *self.results.values()):
            yield snapshot.value

    def _writers(self, snapshot: Snapshot) -> set[Node]:
        return self.graph.dataflow.writers[snapshot]

    def _finishes(self, snapshot: Snapshot) -> bool:
        if self.phase == JOINT and self.module is None:
            return True
        producers = self.graph.producers(snapshot)
        return self.has(producers[-1] if producers else snapshot)


def gap_lines(graph: Graph) -> list[str]:
    if not graph.gaps:
        return []
    lines = (f"  {gap.kind}: {gap.message}" for gap in graph.gaps)
    return [f"INCOMPLETE: this step has {counted(len(graph.gaps), 'gap')}.", *lines]


def _declares_writes(node: Node) -> bool:
    return "out" in node.kwargs or any(part.endswith("_") for part in node.op.split(".")[1:2])


def _matching_modules(graph: Graph, pattern: str) -> set[str]:
    """The modules that match, or that lie inside one that does."""

    @cache
    def matches(path: str) -> bool:
        here = path == pattern or fnmatchcase(path, pattern)
        return here or ("." in path and matches(path.rpartition(".")[0]))

    modules = {node.module for node in graph.nodes}
    found = set(filter(matches, modules))
    if found:
        return found
    known = {".".join(path.split(".")[: n + 1]) for path in modules if path for n in range(path.count(".") + 1)}
    if not known:
        raise ConfigError(f"no module matches {pattern!r}: no op of this graph ran inside a submodule")
    plain = pattern.replace("*", "") if glob.has_magic(pattern) else pattern
    raise ConfigError(f"no module matches {pattern!r}; the nearest are {', '.join(nearest(plain, sorted(known)))}")
