"""A variable name for every tensor of a graph.

A tensor with a name of its own (a parameter, an input, a marker, a gradient) is called that. The rest are called after
the op and the node that made them: `mm_12`. Node ids survive selection, so the names do too.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from gradcapture.ir import Graph, Node, Snapshot, State, Storage, Value
from gradcapture.ir.ranges import hull
from gradcapture.render.notation import identifier, op_stem

LONG_LIST = 5
"""From this length on, a list of tensors is one variable."""

RESERVED = (
    *("torch", "aten", "prims", "fsdp", "c10d", "gradcapture", "ctx", "log_tensor", "group", "self"),
    *("inf", "nan", "device", "complex", "operator", "locals", "check", "check_arguments"),
)
"""Names that the readable files and the generated code need for themselves."""

_NORM = ("mean", "rstd")
_GRADS = ("grad_input", "grad_weight", "grad_bias")
_RESULTS = {
    "native_layer_norm": ("layer_norm", *_NORM),
    "native_group_norm": ("group_norm", *_NORM),
    "native_batch_norm": ("batch_norm", *_NORM),
    "native_layer_norm_backward": _GRADS,
    "native_group_norm_backward": _GRADS,
    "native_batch_norm_backward": _GRADS,
    "convolution_backward": _GRADS,
    "native_dropout": ("dropout", "mask"),
    "nll_loss_forward": ("nll_loss", "total_weight"),
    "max_pool2d_with_indices": ("max_pool2d", "indices"),
    **{op: (op, "indices") for op in ("topk", "sort", "max", "min")},
}


class Names:
    """`names[value]` is an identifier, or `list_12[3]` for an element of a long list that an op returned."""

    def __init__(self, graph: Graph) -> None:
        self.roles: dict[Value, tuple[str, str]] = {}
        """What a named tensor is, and its name in the graph: ("parameter", "head.weight")."""
        self.lists: dict[Node, str] = {}
        """The variable for each op that returned one long list."""
        self.bases: dict[Value, Value] = {}
        """For a view that no op of the graph took, the tensor that it is a view of."""
        self._names: dict[Value, str] = {}
        self._shared: dict[Hashable, str] = {}
        self._taken = dict.fromkeys(RESERVED, 1)
        for role, name, value in _named(graph):
            if value not in self._names:
                self.roles[value] = role, name
                self._names[value] = self.fresh(name)
        self._name_buckets(graph)
        for node in graph.nodes:
            self._name_results(node, graph)
        self._name_outsiders(graph)

    def __getitem__(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self.fresh(f"tensor_{value.id}")
        return self._names[value]

    def fresh(self, wanted: str) -> str:
        """An identifier like `wanted` that nothing else has."""
        name = stem = identifier(wanted)
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem}_v{self._taken[stem]}"
        self._taken[name] = 1
        return name

    def shared(self, key: Hashable, wanted: str) -> str:
        """Like `fresh`, but every excerpt that asks with this key gets the same answer."""
        if key not in self._shared:
            self._shared[key] = self.fresh(wanted)
        return self._shared[key]

    def _name_buckets(self, graph: Graph) -> None:
        """Gradient buckets, such as DDP's, and their pieces: by storage and place, which a selection keeps."""
        backward = [node for node in graph.nodes if node.phase == "backward"]
        named = {
            value.storage for value, (role, _) in self.roles.items() if "gradient" not in role and role != "marker"
        }
        reduced = (node for node in backward if node.collective and node.collective.reduce_op)
        buckets = {value.storage for node in reduced for value in node.reads if value.storage.external} - named
        for value in (value for node in backward for value in node.inputs if value.storage in buckets):
            if value not in self._names and value not in graph.dataflow.definer:
                piece = "" if _span(value) == value.storage.nbytes else f"_at_{value.offset}"
                window = (value.storage, value.dtype, value.offset, value.shape, value.strides) if piece else value
                self._names[value] = self.shared(window, f"bucket_{value.storage.id}{piece}")

    def _name_results(self, node: Node, graph: Graph) -> None:
        results = node.result if isinstance(node.result, list | tuple) else [node.result]
        new = [value for value in (*node.outputs, *node.writes) if graph.dataflow.definer.get(value) is node]
        if not new:
            return
        stem = _stem(node)
        if len(results) >= LONG_LIST and "attention" not in stem and set(node.outputs) <= set(new):
            flat = all(isinstance(result, Value) for result in results)
            if flat:
                self.lists[node] = self.fresh(f"{stem}_{node.id}")
                for index, result in enumerate(results):
                    self._names.setdefault(result, f"{self.lists[node]}[{index}]")
        stems = _RESULTS.get(op_stem(node.op), ()) if len(results) > 1 else ()
        if "attention" in stem:
            stems = ("grad_query", "grad_key", "grad_value") if "backward" in stem else ("attention", "logsumexp")
        for result, own in zip(results, stems, strict=False):
            if isinstance(result, Value) and result not in self._names:
                self._names[result] = self.fresh(f"{own}_{node.id}")
        distinct = dict.fromkeys(new)
        for index, value in enumerate(distinct):
            if value not in self._names:
                self._names[value] = self.fresh(f"{stem}_{node.id}" + (f"_{index}" if len(distinct) > 1 else ""))

    def _name_outsiders(self, graph: Graph) -> None:
        """Values that no op made: tensors from outside, and views taken out of sight, such as DDP's of its buckets."""
        definer = graph.dataflow.definer
        values = dict.fromkeys(snapshot.value for snapshot in graph.snapshots())
        values.update((value, None) for state in graph.parameters.values() for value in state.gathered)
        values.update((value, None) for node in graph.nodes for value in node.inputs)
        loose = [value for value in values if value not in definer and not value.parts]
        widest: dict[Storage, Value] = {}
        for value in loose:
            if value.storage in graph.dataflow.allocator:
                made = graph.dataflow.allocator[value.storage]
                whole = (result for result in (*made.outputs, *made.writes) if result.storage is value.storage)
                widest.setdefault(value.storage, next(whole, value))
            elif _span(value) > _span(widest.setdefault(value.storage, value)):  # Named values come first.
                widest[value.storage] = value
        for value in loose:
            base = widest[value.storage]
            if base is not value and _contains(base, value) and self._names.get(value) != self[base]:
                self.bases[value] = base
                if value not in self._names:
                    part = "alias" if _span(value) == _span(base) else f"at_{value.offset}"
                    self._names[value] = self.fresh(f"{self[base]}_{part}")


def _named(graph: Graph) -> Iterator[tuple[str, str, Value]]:
    """(role, name, value), the names that should win first."""
    states: dict[str, dict[str, State]] = {
        "parameter": graph.parameters,
        "buffer": graph.buffers,
        "optimizer state": graph.optimizer_state,
    }
    for role, table in states.items():
        yield from ((role, name, state.value) for name, state in table.items())
    yield from (("input", name, snapshot.value) for name, snapshot in graph.inputs.items())
    for name, state in graph.parameters.items():
        yield from (("gathered parameter", f"{name}.full", value) for value in state.gathered)
    if "loss" in graph.outputs:
        yield "output", "loss", graph.outputs["loss"].value
    for name, occurrences in graph.markers.items():
        for snapshot in occurrences:
            yield "marker", f"{name}.{snapshot.occurrence}" if snapshot.occurrence else name, snapshot.value
    tables: list[tuple[str, str, dict[str, Snapshot]]] = [
        ("external", "", graph.externals),
        ("output", "", graph.outputs),
        ("gradient", ".grad", graph.gradients),
        ("local gradient", ".local_grad", graph.local_gradients),
        ("input gradient", ".grad", graph.input_gradients),
    ]
    for role, suffix, snapshots in tables:
        yield from ((role, name + suffix, snapshot.value) for name, snapshot in snapshots.items())
    for role, table in states.items():
        yield from ((role, f"{name}.after", state.after.value) for name, state in table.items() if state.after)


def _stem(node: Node) -> str:
    stem = node.collective.kind if node.collective else op_stem(node.op).removeprefix("foreach_")
    if stem.startswith("scaled_dot_product"):
        return "attention_backward" if "backward" in stem else "attention"
    return stem.removesuffix("_data").removeprefix("unsafe_").removeprefix("native_")


def _hull(value: Value) -> tuple[int, int]:
    return hull(value.shape, value.strides, value.offset, value.itemsize)


def _span(value: Value) -> int:
    start, stop = _hull(value)
    return stop - start


def _contains(base: Value, value: Value) -> bool:
    return value.numel > 0 and _hull(base)[0] <= _hull(value)[0] and _hull(value)[1] <= _hull(base)[1]
