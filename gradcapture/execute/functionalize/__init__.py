"""A graph with no in-place op."""

from __future__ import annotations

from typing import Any

from msgspec import structs

from gradcapture.analysis.overwritten import overwritten_later
from gradcapture.errors import ConfigError
from gradcapture.execute.functionalize.aliases import entries, with_explicit_aliases
from gradcapture.execute.functionalize.contents import Contents
from gradcapture.execute.functionalize.copies import without_views
from gradcapture.execute.functionalize.out_of_place import (
    is_mutable,
    layouts,
    out_of_place,
    strides_are_known,
)
from gradcapture.execute.functionalize.results import with_results
from gradcapture.execute.functionalize.rewriter import is_view, without
from gradcapture.execute.functionalize.windows import inverse, is_dense, memory_order
from gradcapture.ir import Graph, Node, Snapshot, Value
from gradcapture.ir.descriptors import UPDATED
from gradcapture.ir.memory import is_contiguous_value
from gradcapture.ir.node import WAIT
from gradcapture.ir.ops import family, namespace
from gradcapture.ir.randomness import is_random
from gradcapture.ir.value import map_values, values_in
from gradcapture.passes.relink import relink
from gradcapture.render.names import VariableNames

_GPU_BATCH_NORMS = ("aten.cudnn_batch_norm.default", "aten.miopen_batch_norm.default")
_BLANK_FACTORIES = {
    *("aten.empty", "aten.empty_like", "aten.empty_permuted", "aten.empty_quantized", "aten.empty_strided"),
    *("aten.new_empty", "aten.new_empty_strided", "aten.full", "aten.zeros"),
}


def functionalize(graph: Graph, *, remove_views: bool = False) -> Graph:
    """The same computation with no in-place op; with `remove_views`, also with a copy in place of every view.

    Each input, buffer or parameter that the step changed gets an output, "NAME.updated".

    >>> functional = gradcapture.functionalize(graph)
    >>> list(functional.outputs)
    ['output', 'norm.running_mean.updated', 'norm.running_var.updated']
    """
    require_graph(graph, "functionalize")
    functional = _Functionalizer(with_explicit_aliases(with_results(graph))).run()
    functional = _without_unused_targets(functional)
    return relink(without_views(functional) if remove_views else functional)


def require_graph(graph: object, caller: str) -> None:
    if not isinstance(graph, Graph):
        raise ConfigError(f"{caller} takes one rank's graph, not a {type(graph).__name__}; pass run.graph(rank, step)")


def _without_unused_targets(graph: Graph) -> Graph:
    """Drop the views and blank tensors that only served to be written to."""
    used = {snapshot.value for snapshot in graph.snapshots()}
    dead = set()
    for node in reversed(graph.nodes):
        blank = family(node.op) in _BLANK_FACTORIES
        if (blank or is_view(node)) and used.isdisjoint(node.outputs):
            dead.add(node)
        else:
            used.update(node.inputs)
    return without(graph, dead)


class _Functionalizer(Contents):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._received: dict[tuple[int | None, Value], Value] = {}
        self._made_and_changed = _made_and_changed(graph)
        self._awaited = {(node.wait.collective, value) for node in graph.nodes if node.wait for value in node.writes}

    def node(self, node: Node) -> None:
        given = set(node.inputs)
        in_place = [value for value in node.writes if value in given]
        if is_view(node) and node.args[0].layout == "strided":
            self.note_view(node)
            if self.root(node.args[0]) not in self.written:
                self.append(node)
        elif node.collective or node.wait or (node.opaque and in_place):
            self._exchange(node, given)
        elif any(value.parts for value in node.writes) and not node.opaque and is_mutable(node):
            op, args, kwargs, _, _ = out_of_place(node)  # An in-place op gives a sparse tensor new parts anyway.
            self.emit(op, map_values(args, self.value), node.result, map_values(kwargs, self.value))
        elif not in_place:
            self.keep(node)
        elif node.op in _GPU_BATCH_NORMS:
            self._gpu_batch_norm(node)
        elif not self._overwrite(node):
            self._compute(node)

    def _overwrite(self, node: Node) -> bool:
        """Ops that do not look at what they replace."""
        if node.op in ("aten.copy_.default", "aten.fill_.Tensor"):
            self._assign(node.args[0], self.value(node.args[1]))
        elif node.op == "aten._foreach_copy_.default":
            for target, source in zip(node.args[0], node.args[1], strict=True):
                self._assign(target, self.value(source))
        elif node.op in ("aten.zero_.default", "aten.fill_.Scalar", "aten._foreach_zero_.default"):
            targets = list(values_in(node.args[0]))
            if any(target.parts for target in targets):
                return False
            for target in targets:
                self.write(target, self.full(target, node.args[1] if len(node.args) > 1 else 0))
        else:
            return False
        return True

    def _assign(self, target: Value, source: Value) -> None:
        """A tensor of the graph's own gets a copy, so that it shares memory with nothing that it did not before."""
        whole = self.root(target).numel == target.numel and not target.storage.external
        if whole and is_dense(target) and (source.dtype, source.device) == (target.dtype, target.device):
            source = self.arrange(self.convert(source, target), target, copy=True)
        self.write(target, source)

    def _gpu_batch_norm(self, node: Node) -> None:
        """Its results do not depend on the running statistics, so those are updated by a second op."""
        own = tuple(value for value in node.writes if value in node.outputs)
        reads = tuple(value for value in node.reads if value not in node.args[3:5])
        args = (*node.args[:3], None, None, *node.args[5:])
        self.keep(structs.replace(node, args=args, reads=reads, writes=own, stats=(), saved=()))
        unused = [self.fresh(value) for value in node.result[:3]]
        self._compute(structs.replace(node, op="aten.native_batch_norm.default", result=unused))

    def _compute(self, node: Node) -> None:
        op, args, kwargs, kept, targets = out_of_place(node)
        written = list(values_in(targets))
        args = map_values(args, self.value)
        kwargs = map_values(kwargs, self.value)
        order = None
        if op == "aten.bernoulli.p" and not is_contiguous_value(written[0]):
            order = memory_order(written[0])  # In place it draws in memory order, and out of place in index order.
            args[0] = self.permute(args[0], order)
        shown = layouts(op, args, kwargs) if not any(value.parts for value in values_in(args)) else None
        skipped = len(list(values_in(kept)))
        new = [self._result(value, shown[skipped + index] if shown else None) for index, value in enumerate(written)]
        queue = iter(new)
        results = [*kept, *(map_values(target, lambda _: next(queue)) for target in targets)]
        random: dict[str, Any] = {}
        if is_random(node):
            random = {"rng": node.rng, "saved": () if order else node.saved}
        self.emit(op, args, results[0] if len(results) == 1 else results, kwargs, **random)
        trusted = strides_are_known(op, args)
        writes = set(node.writes)
        for value, tensor in zip(written, new, strict=True):
            if value not in writes:
                continue
            if order:
                tensor = self.permute(tensor, inverse(order))
            elif not trusted and not tensor.parts:
                like = value if is_dense(value) and tensor.shape == value.shape else tensor
                tensor = self.arrange(tensor, like, copy=True)
            if tensor.numel == value.numel and tensor.shape != value.shape:  # FSDP's copies flatten.
                tensor = self.reshape(tensor, value.shape)
            self.write(value, tensor)

    def _result(self, target: Value, shown: Any) -> Value:
        if shown is None:
            return self.fresh(target) if target.parts else self.fresh(target, target.shape)
        dtype = str(shown.dtype).removeprefix("torch.")
        layout = {"shape": tuple(shown.shape), "strides": tuple(shown.stride()), "itemsize": shown.element_size()}
        return self.fresh(target, dtype=dtype, **layout)

    def _exchange(self, node: Node, given: set[Value]) -> None:
        """A collective, a wait or an opaque op returns new tensors in place of those that it filled."""
        launch = node.wait.collective if node.wait else None

        def current(value: Value) -> Value:
            return self._received.get((launch, value)) or self.value(value)

        reads = [current(value) for value in node.reads]
        news = [self.fresh_dense(value) if value in given else value for value in node.writes]
        if not given.intersection(node.writes) and namespace(node.op) != "c10d":
            self.keep(node)
        else:
            op = _functional_op(node)
            self.append(
                structs.replace(
                    node, op=op, args=(reads,), kwargs={}, result=news, reads=tuple(reads), writes=tuple(news)
                )
            )
        for value, new in zip(node.writes, news, strict=True):
            if node.collective:
                self._received[node.id, value] = new
            if value in given and (node.id, value) not in self._awaited:
                self.write(value, new)

    def finish(self) -> None:
        graph = self.graph
        names = VariableNames(graph)
        supplied = {
            snapshot.value: snapshot.name
            for snapshot in reversed(entries(graph))
            if not graph.dataflow.writers[snapshot]
        }
        inputs = (root for root in (*self.written, *self.replaced) if root not in graph.dataflow.definer)
        for root in list(inputs):
            if root not in supplied:
                supplied[root] = names[root]
                self.name("externals", names[root], root, at=0)
            self.name("outputs", supplied[root] + UPDATED, self.value(root))
        for snapshot in self._made_and_changed:
            self.name("outputs", snapshot.name + UPDATED, self.value(snapshot.value))

    def snapshot(self, snapshot: Snapshot) -> Value:
        """Where the step itself cut an input out of a larger tensor, later writes must start from that input."""
        tensor = self.value(snapshot.value)
        if snapshot in self._made_and_changed and snapshot.value in self.views and 0 not in snapshot.value.strides:
            self.write(snapshot.value, tensor)
        return tensor


def _functional_op(node: Node) -> str:
    """The op of our own that stands for a collective, a wait or an opaque op."""
    if node.wait:
        return WAIT
    if node.collective:
        return f"gradcapture.{node.collective.kind}"
    return "gradcapture.opaque"


def _made_and_changed(graph: Graph) -> list[Snapshot]:
    """The inputs that the step makes, and writes to after it has given them to the model."""
    made = [snapshot for snapshot in graph.inputs.values() if graph.producers(snapshot)]
    return overwritten_later(graph.nodes, made)
