"""Makes all aliasing visible as ops.

A recording has views that no op took: DDP's of its buckets, `.data`, two inputs that overlap, the result of `set_`.
After this pass each tensor is an input or the result of an op, each view is taken from the tensor that it shares memory
with, and inputs that are written share memory with no other.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec import structs

from gradcapture.execute.functionalize.rewriter import is_view, snapshots_in_rewrite_order
from gradcapture.execute.functionalize.windows import (
    WindowRewriter,
    bytes_like,
    flat_like,
    is_dense,
    same_window,
)
from gradcapture.ir import Graph, Node, Role, Snapshot, Storage, Value
from gradcapture.ir.memory import span, span_contains, span_nbytes
from gradcapture.ir.node import REGION_OUTPUT
from gradcapture.ir.ops import family, out_of_place_stem, with_stem
from gradcapture.ir.traversal import in_time_order
from gradcapture.ir.value import map_values
from gradcapture.ir.windows import Bytes, is_flat
from gradcapture.passes.relink import with_values

LITERAL = "aten.lift_fresh_copy.default"
RECEIVED = Role("gradcapture", "received")
"""The role of a copy that stands for a collective, in a graph that is on its way to FX."""
_AS_VIEW = {"aten.t_", "aten.transpose_", "aten.squeeze_", "aten.unsqueeze_", "aten.detach_"}
_REPOSITIONING = {
    *("aten.as_strided", "aten.as_strided_", "aten._reshape_alias", "aten.slice_inverse"),
    *("aten.resize_", "aten.resize_as_", "aten.set_"),
}
_NO_EFFECT = {
    "aten.record_stream",
    "aten._assert_tensor_metadata",
    "aten._assert_scalar",
    "aten.sym_constrain_range_for_size",
}
_ALIGNMENT = 16


@dataclass
class _Use:
    """How a graph uses one storage."""

    loose: dict[Value, None] = field(default_factory=dict)
    """Its values that no op makes."""
    seeds: list[Value] = field(default_factory=list)
    """The values through which it gets its first contents: inputs, or the results of the op that allocates it."""
    writers: list[Node] = field(default_factory=list)
    stage: Value | None = None
    """Where its values cannot all be views of the seeds: one row that stands for the storage, with them copied in."""
    tensor: Value | None = None
    """That row in the new graph."""


def with_explicit_aliases(graph: Graph) -> Graph:
    return _Aliases(graph).run()


def entries(graph: Graph) -> list[Snapshot]:
    """The named tensors that a caller supplies, in the order of a function's arguments."""
    tables = (graph.inputs, graph.externals, graph.parameters, graph.buffers, graph.optimizer_state)
    return [snapshot for table in tables for snapshot in table.values()]


def _repositions(node: Node) -> bool:
    """Its result is only a place in a storage, given in terms that mean nothing outside the recorded process."""
    if family(node.op) == "aten.as_strided" and all(
        offset is None for offset in (*node.args[3:], *node.kwargs.values())
    ):
        return not (is_flat(node.args[0]) and span_contains(node.args[0], node.result))
    return family(node.op) in _REPOSITIONING


def _is_dropped(node: Node) -> bool:
    return not node.finished or _repositions(node) or family(node.op) in _NO_EFFECT


def _writes_workspace(node: Node) -> bool:
    """What it writes belongs to autograd or to a framework, so the user does not look at it after the step."""
    if node.collective or node.wait:
        return True
    return node.phase == "backward" or node.is_sharding or node.role == RECEIVED


def _prepared(node: Node) -> Node:
    """The node with its results given as arguments wherever it only fills them."""
    if node.op == REGION_OUTPUT and not node.opaque:
        (source,) = node.inputs
        (target,) = node.outputs
        if source is target:
            return structs.replace(node, op="aten.alias.default", reads=(), writes=(), stats=(), saved=())
        return structs.replace(node, op="aten.copy_.default", args=(target, source), reads=(source,), writes=(target,))
    if family(node.op) in _AS_VIEW:
        name = out_of_place_stem(node.op)
        op = "aten.transpose.int" if name == "transpose" else with_stem(node.op, name)
        return structs.replace(node, op=op, reads=(), writes=())
    given = set(node.inputs)
    resized = {value.storage: value for value in node.writes if value not in given}
    if any(value.storage in resized for value in given) and not node.collective:  # `out=` of another shape
        kwargs = map_values(
            node.kwargs, lambda value: value if value in node.reads else resized.get(value.storage, value)
        )
        return structs.replace(node, kwargs=kwargs)
    return node


class _Aliases(WindowRewriter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._dropped = set(filter(_is_dropped, graph.nodes))
        self._prepared = {node: _prepared(node) for node in graph.nodes if node not in self._dropped}
        self._entries = set(entries(graph)) - set(graph.externals.values())
        self._inputs = {snapshot.value for snapshot in graph.inputs.values()}
        self._positioned = {value: node for node in self._dropped for value in node.outputs if value not in node.inputs}
        self._uses: dict[Storage, _Use] = defaultdict(_Use)
        self._gradients = {snapshot.value.storage for snapshot in graph.gradients.values()}
        self._hosts: dict[Value, Value] = {}
        self._moved: dict[Value, Value] = {}
        self._sparse: dict[tuple[object, ...], Value] = {}
        self._padded = False
        """FSDP pads its shards with filler that nothing uses. Here it is zero, so other bytes are gathered."""
        self._finished = False
        needed = self._survey()
        for storage, use in self._uses.items():
            if storage.external:
                self._choose_inputs(storage, use, needed)
            self._place(use)

    def _survey(self) -> Bytes:
        """Fill in the uses. Returns the bytes that are read before anything is written to them."""
        known: set[Value] = set()
        needed = Bytes()
        written = Bytes()

        def meet(value: Value, reads: bool) -> None:
            if value not in known and not value.parts:
                known.add(value)
                self._uses[value.storage].loose[value] = None
            if reads and value.storage.external and not written.covers(value):
                unread = Bytes([value])
                for storage, start, stop in written.within(value):
                    unread.mark(storage, start, stop, inside=False)
                for storage, start, stop in unread.within(value):
                    needed.mark(storage, start, stop, inside=True)

        nodes = [self._prepared.get(node, node) for node in self.graph.nodes if node.finished]
        for item in in_time_order(nodes, snapshots_in_rewrite_order(self.graph)):
            if isinstance(item, Snapshot):
                value = item.value
                use = self._uses[value.storage]
                meet(value, reads=True)
                supplied = item in self._entries and value.storage.external and not written.touches(value)
                if supplied and value in use.loose and value not in use.seeds:
                    use.seeds.append(value)
                continue
            node = item
            for value in node.inputs:
                meet(value, reads=False)
            if node not in self._dropped:
                for value in node.reads:
                    # A selection fills only its own part of a bucket, and has no use for what is made of the rest.
                    partial = self.graph.selection and node.phase == "backward" and is_flat(value)
                    meet(value, reads=not (partial and written.touches(value)))
                self._note_results(node, known, written)
        return needed

    def _note_results(self, node: Node, known: set[Value], written: Bytes) -> None:
        given = {value.storage for value in node.inputs}
        for value in (*node.outputs, *node.writes):
            if value not in known and (value.storage not in given or is_view(node)):
                known.update((value, *value.parts))
                if value.storage not in given and not value.storage.external:
                    self._uses[value.storage].seeds.append(value)
            elif value not in known:  # A view that an op takes on the side, as FSDP's `all_gather_copy_in` does.
                known.add(value)
                self._uses[value.storage].loose[value] = None
        for value in node.writes:
            if value.storage in given:
                self._uses[value.storage].writers.append(node)
            if value.storage.external:
                written.add(value)

    def _choose_inputs(self, storage: Storage, use: _Use, needed: Bytes) -> None:
        """Add to the named inputs until they hold all that is read. Memory that is only filled and then read, as a
        bucket or a zeroed gradient is, needs no input, unless the user will look at it afterwards."""
        if any(seed.sharding for seed in use.seeds):
            for seed in use.seeds:
                needed.remove(seed)
            self._padded |= any(map(needed.touches, use.loose))
            return
        workspace = storage in self._gradients or all(map(_writes_workspace, use.writers))
        covered = Bytes(use.seeds)
        for seed in use.seeds:
            needed.remove(seed)
        for value in sorted(use.loose, key=lambda value: (value in self._positioned, -span_nbytes(value))):
            kept = not workspace and value not in self._positioned
            if (needed.touches(value) or kept) and not covered.covers(value):
                use.seeds.append(value)
                needed.remove(value)
                covered.add(value)

    def _place(self, use: _Use) -> None:
        """Find the seed that each loose value is a view of, or else stage the storage."""
        dense = [seed for seed in use.seeds if is_dense(seed)]
        apart = not any(seed.conj or seed.neg for seed in use.seeds)
        if use.writers:
            spans = sorted(span(seed) for seed in dense if seed.numel)
            apart &= all(seed in dense or seed.layout != "strided" for seed in use.seeds)
            apart &= all(before[1] <= after[0] for before, after in itertools.pairwise(spans))
        hosted = True
        seeds = set(use.seeds)
        for value in use.loose:
            if value not in seeds and value.numel and hosted:
                same = (seed for seed in use.seeds if same_window(seed, value))
                host = next(same, None) or next((seed for seed in dense if span_contains(seed, value)), None)
                hosted = host is not None
                if host is not None:
                    self._hosts[value] = host
        if not hosted or (use.writers and not apart):
            values = [value for value in (*use.seeds, *use.loose) if value.numel]
            start = min(span(value)[0] for value in values)
            stop = max(span(value)[1] for value in values)
            if len({value.dtype for value in values}) == 1:
                use.stage = flat_like(values[0], start, stop)
            else:
                use.stage = flat_like(bytes_like(values[0]), start - start % _ALIGNMENT, stop)

    def node(self, node: Node) -> None:
        if node in self._dropped:
            return
        node = self._prepared[node]
        if family(node.op) in ("aten.lift_fresh", "aten.lift_fresh_copy") and node.args[0].storage.external:
            self._literal(node)
            return
        for value in node.inputs:
            self.value(value)
        if is_view(node):
            # Part of a step can be given a view as an input, and also hold the op that takes it.
            again = {value for value in node.outputs if value in self._uses[value.storage].loose} - set(node.inputs)
            result = map_values(node.result, lambda value: self.copy_of(value) if value in again else value)
            node = structs.replace(node, result=result)
            source = self.value(node.args[0])
            old = node.args[0]
            for value in node.outputs:
                if source.storage is not old.storage and value is not old:
                    shift = (span(source)[0] - span(old)[0]) // value.itemsize
                    self._moved[value] = structs.replace(value, storage=source.storage, offset=value.offset + shift)
        if node.op == "fsdp.all_gather_copy_in.default":
            self._copy_in(node)
            return
        if self._padded and node.collective and node.collective.kind == "all_gather":
            node = structs.replace(node, sent=())
        made = {value for value in (*node.outputs, *node.writes) if value in self._uses[value.storage].seeds}
        made = {value for value in made - set(node.inputs) if not value.parts}
        self.append(with_values(node, lambda value: value if value in made else self.value(value)))
        for value in made:
            self._start(self._uses[value.storage])

    def _literal(self, node: Node) -> None:
        """`torch.tensor(...)` makes a new tensor on each call, so writes to it must not reach the constant."""
        (literal,) = node.inputs
        use = self._uses[node.args[0].storage]
        if use.seeds != [literal] or use.stage or literal in self._moved or literal in self._inputs:
            self._moved[node.result] = self.value(literal)
            return
        copy = self.emit(LITERAL, [literal], self.fresh(literal))
        self._moved[node.result] = copy
        if node.op != LITERAL:
            self._moved[literal] = copy

    def _copy_in(self, node: Node) -> None:
        """FSDP's op takes a view and fills it. Spelled out, every pass knows it."""
        shards, whole, sizes, numel, rank = node.args
        start = span(whole)[0] + numel * rank * whole.itemsize
        for shard, size in zip(shards, sizes, strict=True):
            part = flat_like(whole, start, start + size * whole.itemsize)
            self.emit_copy(self.window(self.value(whole), whole, part), self.value(shard))
            start += size * whole.itemsize

    def value(self, value: Value) -> Value:
        if value in self._moved:
            return self._moved[value]
        if value.parts:  # The recorder meets a sparse tensor as a new value each time. Its parts tell which it is.
            key = (value.shape, *((part.storage, part.offset, part.shape) for part in value.parts))
            if value in self.graph.dataflow.definer:
                self._sparse[key] = value
            return self._sparse.setdefault(key, value)
        use = self._uses[value.storage]
        if value not in use.loose and value not in use.seeds:
            return value
        if value in use.seeds and not use.stage:
            return value
        with self.grad_mode(True):
            if use.stage:
                self._moved[value] = self.window(self._start(use), use.stage, value)
            elif value in self._hosts:
                host = self.value(self._hosts[value])
                dropped_op = self._positioned.get(value)
                tracked = dropped_op.grad_enabled if dropped_op else value.requires_grad
                if not tracked:
                    host = self.emit_view("aten.detach.default", host)
                self._moved[value] = self.window(host, self._hosts[value], value)
            else:
                self._moved[value] = self.full(value, 0)
        return self._moved[value]

    def _start(self, use: _Use) -> Value:
        """Allocate the row that stands for a staged storage, and copy the seeds in, the named ones last."""
        if use.stage and use.tensor is None:
            use.tensor = self.full(use.stage, 0)
            for seed in reversed(use.seeds):
                self.emit_copy(self._once(self.window(use.tensor, use.stage, seed)), self._once(seed))
        return use.tensor  # type: ignore[return-value]

    def _once(self, value: Value) -> Value:
        """Without the repeats of an expanded tensor, which `copy_` refuses."""
        for dim, stride in enumerate(value.strides):
            if stride == 0 and value.shape[dim] > 1:
                shape = (*value.shape[:dim], 1, *value.shape[dim + 1 :])
                value = self.emit_view("aten.slice.Tensor", value, dim, 0, 1, shape=shape)
        return value

    def snapshot(self, snapshot: Snapshot) -> Value:
        value = snapshot.value
        use = self._uses[snapshot.value.storage]
        up_to_date = self._finished or not self.graph.dataflow.writers[snapshot]
        staged_input = use.stage and value.storage.external and value in use.seeds
        return value if staged_input and up_to_date else self.value(value)

    def finish(self) -> None:
        self._finished = True
        for storage, use in self._uses.items():
            if storage.external and use.stage and use.tensor and use.writers:
                written = Bytes(value for node in use.writers for value in node.writes if value.storage is storage)
                for seed in filter(written.touches, use.seeds):
                    with self.grad_mode(False):
                        self.emit_copy(self._once(seed), self._once(self.window(use.tensor, use.stage, seed)))
