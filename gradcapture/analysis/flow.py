"""The questions about one graph's dataflow that several rules ask."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from gradcapture.ir import Graph, Node, Snapshot, Storage, Value
from gradcapture.ir.location import Location, location_of
from gradcapture.ir.memory import RangeMap, overlap, span, strided_parts
from gradcapture.ir.ops import out_of_place_stem, stem

UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
COPIES = {"clone", "_to_copy", "copy_", "cat", "stack", "_foreach_copy_", "constant_pad_nd", "region_output"}
SCALINGS = {"mul", "div"}
SYNCS = {"all_reduce", "reduce_scatter", "reduce", "broadcast", "all_gather", "all_to_all", "gather", "scatter", "recv"}
_MANY_NAMES = 8


def owner(name: str) -> str:
    """The module that holds a parameter."""
    return name.rpartition(".")[0]


def is_float(value: Value) -> bool:
    return "float" in value.dtype or "complex" in value.dtype


def numbers_in(node: Node) -> tuple[object, ...]:
    """A node's plain numeric arguments. They are spelled out, so that NaN equals NaN."""
    items = [each for item in (*node.args, *node.kwargs.values()) for each in (item if type(item) is list else [item])]
    return tuple(repr(item) for item in items if isinstance(item, int | float))


def action(node: Node) -> tuple[object, ...]:
    """What two ranks must share to be doing the same thing: the op, its line and its numbers."""
    return node.op, node.source and (node.source.file, node.source.line), numbers_in(node)


class Index:
    """Finds named tensors by the bytes that they share with a value."""

    def __init__(self, named: Iterable[tuple[str, Value]]) -> None:
        self._by_storage: dict[Storage, list[tuple[str, Value]]] = defaultdict(list)
        self._maps: dict[Storage, RangeMap[tuple[int, ...]]] = {}
        for name, whole in named:
            for value in strided_parts([whole]):
                self._by_storage[value.storage].append((name, value))

    def beside(self, values: Iterable[Value]) -> list[str]:
        """All names on the same storages."""
        storages = dict.fromkeys(value.storage for value in values)
        return list(dict.fromkeys(name for storage in storages for name, _ in self._by_storage.get(storage, ())))

    def names(self, values: Iterable[Value]) -> list[str]:
        found = [
            name
            for value in strided_parts(values)
            if value.storage in self._by_storage
            for name, other in self._near(value)
            if overlap(value, other)
        ]
        return list(dict.fromkeys(found)) if len(found) > 1 else found

    def _near(self, value: Value) -> list[tuple[str, Value]]:
        """Those on a value's storage that may overlap it. A bucket or a flat parameter can hold thousands."""
        named = self._by_storage[value.storage]
        if len(named) < _MANY_NAMES:
            return named
        if value.storage not in self._maps:
            positions = self._maps[value.storage] = RangeMap(())
            for position, (_, other) in enumerate(named):
                for start, stop, earlier in list(positions.get(*span(other))):
                    positions.set(start, stop, (*earlier, position))
        met = {position for _, _, here in self._maps[value.storage].get(*span(value)) for position in here}
        return [named[position] for position in sorted(met)]


class Flow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def writers(self, item: Node | Snapshot) -> set[Node]:
        """The nodes that last wrote what a node reads, or what a named tensor holds."""
        return self.graph.dataflow.writers[item]

    def writer(self, node: Node, value: Value) -> Node | None:
        """The last node to write one of the values that a node reads."""
        found = [each for each in self.writers(node) if any(overlap(value, written) for written in each.writes)]
        return max(found, key=lambda each: each.id, default=None)

    def upstream(self, items: Iterable[Node | Snapshot], after: int = -1) -> set[Node]:
        """The nodes, later than node `after`, whose results went into these."""
        found: set[Node] = set()
        stack = list(items)
        while stack:
            new = [node for node in self.writers(stack.pop()) if node.id > after and node not in found]
            found.update(new)
            stack += new
        return found

    @cached_property
    def readers(self) -> dict[Node, list[Node]]:
        readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.graph.nodes:
            for writer in self.writers(node):
                readers[writer].append(node)
        return readers

    @cached_property
    def weights(self) -> Index:
        states = self.graph.parameters.items()
        return Index((name, value) for name, state in states for value in (state.value, *state.gathered))

    @cached_property
    def gradients(self) -> Index:
        tables = (self.graph.gradients, self.graph.local_gradients)
        return Index((name, snapshot.value) for table in tables for name, snapshot in table.items())

    @cached_property
    def uses(self) -> dict[str, list[Node]]:
        """The forward ops that compute with each parameter, or with a cast of it."""
        uses: dict[str, list[Node]] = defaultdict(list)
        casts: dict[Storage, list[str]] = {}
        for node in self.graph.nodes:
            if node.reads and (node.phase == "forward" or node.recompute) and not node.is_sharding:
                names = self.weights.names(node.reads)
                if names and stem(node.op) == "_to_copy":
                    casts.update(dict.fromkeys((value.storage for value in node.writes), names))
                for name in (*names, *(name for value in node.reads for name in casts.get(value.storage, ()))):
                    uses[name].append(node)
        return dict(uses)

    def use_of(self, name: str) -> Location:
        """Where the forward pass first computes with a parameter."""
        return location_of(self.uses[name][0]) if name in self.uses else Location(module=owner(name))

    @cached_property
    def differentiated(self) -> set[int]:
        """The ids of the forward nodes that have a backward op."""
        return {node.forward for node in self.graph.nodes if node.forward is not None}

    @cached_property
    def updates(self) -> dict[str, Node]:
        """The first node to change each parameter, once backward has begun."""
        own = Index((name, state.value) for name, state in self.graph.parameters.items())
        updates: dict[str, Node] = {}
        begun = False
        for node in self.graph.nodes:
            begun = begun or node.phase == "backward"
            if begun and node.writes and node.phase in ("optimizer", "other") and not node.is_sharding:
                for name in own.names(node.writes):
                    updates.setdefault(name, node)
        return updates

    @cached_property
    def after_backward(self) -> set[tuple[object, ...]]:
        """The ops and lines that run outside forward and backward."""
        return {action(node)[:2] for node in self.graph.nodes if node.phase in ("other", "optimizer")}

    def passes_on(self, node: Node) -> bool:
        """Whether a node only moves, scales or adds up gradients that other nodes computed."""
        if node.phase == "forward" or node.recompute:
            return False
        scales = out_of_place_stem(node.op) in SCALINGS and len(node.reads) == 1
        return bool(node.forward is None or node.wait or scales or stem(node.op) in COPIES or node.is_sharding)

    def syncs(self, name: str) -> list[Node]:
        """The last collectives between the backward ops that computed a parameter's gradient, and that gradient."""
        snapshot = self.graph.gradients.get(name)
        seen: set[Node] = set()
        stack = list(self.writers(snapshot)) if snapshot else []
        while stack:
            node = stack.pop()
            if node not in seen:
                seen.add(node)
                if node.collective is None and self.passes_on(node):
                    stack += self.writers(node)
        return sorted((node for node in seen if node.collective and node.collective.kind in SYNCS), key=lambda n: n.id)

    def originals(self, node: Node, value: Value, scaled: bool = True) -> Iterator[tuple[Node, Value]]:
        """Follows a value that a node reads back through copies: each copying node, with what it copied."""
        maker = self.writer(node, value)
        if maker is None:
            return
        name = stem(maker.op)
        scales = scaled and name.rstrip("_") in SCALINGS and sum(each.numel > 1 for each in maker.reads) == 1
        if name in COPIES or scales:
            for source in maker.reads:
                if not scales or source.numel > 1:
                    if source.storage is not value.storage:
                        yield maker, source
                    yield from self.originals(maker, source, scaled)
