"""Builds small graphs and runs by hand, with no torch and no subprocess.

    def train(g: GraphBuilder) -> None:
        weight = g.parameter("layer.weight")
        loss = g.loss(g.op("aten.mm", g.input("x"), weight, module="layer"))
        gradient = g.backward(loss, holds=1.0 + g.rank)
        g.all_reduce(gradient, holds=3.0)
        g.gradient("layer.weight", gradient)
        g.update("layer.weight")

    findings = check(build_run(train, ranks=2))

A tensor has no elements here. It `holds` one number, from which its fingerprint is made: equal numbers give equal
fingerprints, and NaN or an infinity gives a tensor with one such element. An op's result holds the sum of what the op
reads, unless `holds` says otherwise. Nodes take the builder's `phase` and `microbatch`; other keywords, such as
`module` or `recompute`, are fields of `Node`. Each node is on its own line of "train.py", unless `line` names one.
"""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradcapture.ir import (
    Collective,
    Fingerprint,
    Gap,
    Graph,
    Node,
    Phase,
    RankInfo,
    Run,
    Sharding,
    Snapshot,
    Source,
    State,
    Storage,
    Value,
    Wait,
)
from gradcapture.ir.node import WAIT
from gradcapture.ir.value import values_in

SHAPE = (4, 4)
FILE = "train.py"
FIRST_FREE_LINE = 100
"""Nodes that name no line get this one plus their id."""

_ITEMSIZES = {"float64": 8, "int64": 8, "float32": 4, "int32": 4, "float16": 2, "bfloat16": 2, "bool": 1}
_C10D_OPS = {
    "all_reduce": "allreduce_",
    "all_gather": "_allgather_base_",
    "reduce_scatter": "_reduce_scatter_base_",
    "all_to_all": "alltoall_base_",
    "send": "send",
    "barrier": "barrier",
}


def fingerprint(number: float) -> Fingerprint:
    """Of a tensor that stands for this number. Only zero gives a constant tensor."""
    size = abs(number) if math.isfinite(number) else 1.0
    return Fingerprint(
        hash=zlib.crc32(repr(float(number)).encode()),
        norm=size,
        sum=number if math.isfinite(number) else 0.0,
        min=-size,
        max=size,
        nans=int(math.isnan(number)),
        posinfs=int(number == math.inf),
        neginfs=int(number == -math.inf),
        sketches=(complex(math.copysign(size, number)),) * 3,
    )


class GraphBuilder:
    """One rank's step. `stats` is as in `capture.stats`: "none", "params" (named tensors) or "ops"."""

    def __init__(self, rank: int = 0, world_size: int = 1, step: int = 0, stats: str = "params") -> None:
        self.rank = rank
        self.step = step
        self.world = tuple(range(world_size))
        self.phase: Phase = "forward"
        self.microbatch = 0
        self.graph = Graph(rank=rank, world_size=world_size, step=step)
        self.info = RankInfo(run_id="built", rank=rank, world_size=world_size, outcome="finished", sealed=True)
        self._stats = stats
        self._value_count = 0
        self._contents: dict[Storage, float] = {}
        self._makers: dict[Value, Node] = {}
        self._positions: Counter[object] = Counter()

    # Tensors

    def tensor(
        self,
        shape: tuple[int, ...] = SHAPE,
        dtype: str = "float32",
        *,
        holds: float = 1.0,
        sharding: Sharding | None = None,
        external: bool = True,
    ) -> Value:
        """A contiguous tensor on a storage of its own."""
        itemsize = _ITEMSIZES[dtype]
        storage = Storage(len(self._contents), math.prod(shape) * itemsize, "cpu", external)
        self._contents[storage] = holds
        return self._value(storage, shape, dtype, 0, sharding)

    def input(self, name: str, shape: tuple[int, ...] = SHAPE, *, holds: float = 1.0, line: int = 1) -> Value:
        """An argument of the model."""
        value = self.tensor(shape, holds=holds)
        self.graph.inputs[name] = self.snapshot(name, value, source=Source(FILE, line))
        return value

    def parameter(
        self,
        name: str,
        shape: tuple[int, ...] = SHAPE,
        *,
        holds: float = 2.0,
        trainable: bool = True,
        ddp: bool = False,
        sharding: Sharding | None = None,
    ) -> Value:
        """With `ddp`, DDP replicates it on all ranks."""
        value = self.tensor(shape, holds=holds, sharding=sharding)
        self.graph.parameters[name] = State(
            name=name,
            value=value,
            at=0,
            stats=self._fingerprint(value),
            module=name.rpartition(".")[0],
            trainable=trainable,
            attributes={"ddp": self.world} if ddp else {},
        )
        return value

    def placed(self, placement: str, shape: tuple[int, ...] = SHAPE) -> Sharding:
        """The sharding of a DTensor on one mesh axis of all ranks: "Replicate", "Partial(sum)", ..."""
        return Sharding(shape, (placement,), ("tp",), (self.world,))

    def snapshot(self, name: str, value: Value, **fields: Any) -> Snapshot:
        """What the value holds now. The caller puts it in one of the graph's tables."""
        at = len(self.graph.nodes)
        stats = self._fingerprint(value)
        return Snapshot(name, value, at, stats, phase=self.phase, microbatch=self.microbatch, **fields)

    def maker(self, value: Value) -> Node:
        """The node that returned this value first."""
        return self._makers[value]

    # Ops. "aten.mm" stands for "aten.mm.default".

    def op(
        self,
        op: str,
        *args: Any,
        shape: tuple[int, ...] | None = None,
        dtype: str = "float32",
        sharding: Sharding | None = None,
        holds: float | None = None,
        **fields: Any,
    ) -> Value:
        """An op that reads its tensor arguments and returns a new tensor, by default shaped like the first."""
        reads = tuple(values_in(args))
        if shape is None:
            shape = reads[0].shape if reads else SHAPE
        result = self.tensor(shape, dtype, sharding=sharding, external=False)
        self.node(op, args, result=result, reads=reads, writes=(result,), holds=holds, **fields)
        return result

    def in_place(self, op: str, target: Value, *args: Any, holds: float | None = None, **fields: Any) -> Node:
        """An op such as `add_`, which reads and writes its first argument."""
        reads = (target, *values_in(args))
        return self.node(op, (target, *args), result=target, reads=reads, writes=(target,), holds=holds, **fields)

    def overwrite(self, op: str, target: Value, *args: Any, holds: float | None = None, **fields: Any) -> Node:
        """An op such as `copy_` or `zero_`, which writes its first argument without reading it."""
        reads = tuple(values_in(args))
        return self.node(op, (target, *args), result=target, reads=reads, writes=(target,), holds=holds, **fields)

    def view(self, op: str, base: Value, shape: tuple[int, ...] | None = None, offset: int = 0, **fields: Any) -> Value:
        """An op such as `view` or `detach`, which reads nothing and returns a new value on the same storage."""
        shape = base.shape if shape is None else shape
        result = self._value(base.storage, shape, base.dtype, base.offset + offset, None)
        self.node(op, (base,), result=result, **fields)
        return result

    def node(
        self, op: str, args: tuple[Any, ...] = (), *, holds: float | None = None, line: int | None = None, **fields: Any
    ) -> Node:
        """Any node. The other methods are shorthands for this one."""
        number = len(self.graph.nodes)
        if op.count(".") == 1 and not op.startswith("gradcapture."):
            op += ".default"
        fields.setdefault("phase", self.phase)
        fields.setdefault("microbatch", self.microbatch)
        fields.setdefault("grad_enabled", fields["phase"] == "forward")
        fields.setdefault("source", Source(FILE, FIRST_FREE_LINE + number if line is None else line))
        node = Node(number, op, args, **fields)
        if holds is None:
            holds = sum(self._contents[value.storage] for value in node.reads)
        for value in node.writes:
            self._contents[value.storage] = holds
        if self._stats == "ops" and node.collective is None:
            node.stats = tuple(self._fingerprint(value) for value in node.writes)
        for value in node.outputs:
            self._makers.setdefault(value, node)
        self.graph.nodes.append(node)
        return node

    # Collectives

    def launch(
        self,
        kind: str,
        sent: Value | None = None,
        received: Value | None = None,
        *,
        ranks: Iterable[int] | None = None,
        peer: int | None = None,
        reduce_op: str | None = None,
        **fields: Any,
    ) -> Node:
        """Starts a c10d collective, by default among all ranks. `holds` is what it delivers."""
        group = self.world if ranks is None else tuple(ranks)
        reads = (sent,) if sent else ()
        writes = (received,) if received else ()
        counter = (group, kind, peer) if kind in ("send", "recv") else group
        if reduce_op is None and "reduce" in kind:
            reduce_op = "sum"
        collective = Collective(
            kind=kind,
            ranks=group,
            bytes=sum(value.nbytes for value in reads or writes),
            position=self._positions[counter],
            reduce_op=reduce_op,
            peer=peer,
            backend="gloo",
        )
        self._positions[counter] += 1
        op = "c10d." + _C10D_OPS.get(kind, kind + "_")
        args = tuple(dict.fromkeys((*writes, *reads)))
        return self.node(op, args, reads=reads, writes=writes, collective=collective, **fields)

    def wait(self, launch: Node, *, observed: bool = True, **fields: Any) -> Node:
        delivered = launch.writes
        if "line" not in fields:
            fields.setdefault("source", launch.source)
        wait = Wait(launch.id, observed)
        return self.node(WAIT, (list(delivered),), reads=delivered, writes=delivered, wait=wait, **fields)

    def collective(self, kind: str, sent: Value | None = None, received: Value | None = None, **options: Any) -> Node:
        """Launches a collective and waits for it. Returns the launch."""
        launch = self.launch(kind, sent, received, **options)
        self.wait(launch)
        return launch

    def all_reduce(self, value: Value, **options: Any) -> Node:
        return self.collective("all_reduce", value, value, **options)

    # The parts of a training step

    def loss(self, value: Value, **options: Any) -> Value:
        """Sums the value, and names the result as what backward starts from."""
        loss = self.op("aten.sum", value, shape=(), **options)
        name = f"loss@{self.microbatch}" if self.microbatch else "loss"
        self.graph.outputs[name] = self.snapshot(name, loss)
        return loss

    def backward(self, *results: Value, shape: tuple[int, ...] = SHAPE, **options: Any) -> Value:
        """One backward op for each forward op that led to these results, last first. Returns the last gradient.

        It stops at a `detach` and at an op that ran with gradients off. `options` go to the last backward op.
        """
        self.phase = "backward"
        forward: set[Node] = set()
        stack = list(results)
        while stack:
            node = self._makers.get(stack.pop())
            if node and node not in forward and node.grad_enabled and node.op != "aten.detach.default":
                forward.add(node)
                stack += node.inputs
        first, *later = sorted(forward, key=lambda node: node.id)
        gradient = self.op("aten.ones_like", shape=(), holds=1.0)
        for node in reversed(later):
            gradient = self.op("aten.mm", gradient, shape=shape, forward=node.id, module=node.module)
        return self.op("aten.mm", gradient, shape=shape, forward=first.id, module=first.module, **options)

    def gradient(self, name: str, value: Value) -> None:
        """Names what the value holds now as a parameter's gradient, so call it after the sync."""
        self.graph.gradients[name] = self.snapshot(name, value)
        self.graph.local_gradients.setdefault(name, self.snapshot(name, value))

    def update(self, name: str, *, rate: float = 0.5, **fields: Any) -> Node:
        """An SGD step on one parameter. Later nodes are in the phase "other"."""
        state = self.graph.parameters[name]
        state.optimizers = ("SGD",)
        gradient = self.graph.gradients[name].value
        fields.setdefault("holds", self._contents[state.value.storage] - rate * self._contents[gradient.storage])
        fields.setdefault("line", 90)
        self.phase = "other"
        return self.in_place("aten.add_.Tensor", state.value, gradient, -rate, phase="optimizer", **fields)

    def stop(self, error: str | None = None) -> None:
        """The job raised this error in the last node, or else hung in it."""
        last = self.graph.nodes[-1]
        last.finished = False
        self.graph.gaps.append(Gap("unfinished", "the step did not end", last.id))
        self.info.outcome = "failed" if error else "running"
        self.info.error = error

    def finish(self) -> Graph:
        """The graph, with each parameter's value at the end of the step."""
        if self.graph.ended:
            for name, state in self.graph.parameters.items():
                state.after = self.snapshot(name, state.value)
        return self.graph

    def _value(
        self, storage: Storage, shape: tuple[int, ...], dtype: str, offset: int, sharding: Sharding | None
    ) -> Value:
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        self._value_count += 1
        return Value(self._value_count, dtype, _ITEMSIZES[dtype], shape, strides, offset, storage, sharding=sharding)

    def _fingerprint(self, value: Value) -> Fingerprint | None:
        return None if self._stats == "none" else fingerprint(self._contents[value.storage])


Program = Callable[[GraphBuilder], object]


def build_graph(program: Program, *, stats: str = "params") -> Graph:
    """The one step of a one-process job."""
    return build_run(program, stats=stats).graph()


def build_run(
    program: Program,
    *,
    ranks: int = 1,
    steps: Sequence[int] = (0,),
    stats: str = "params",
    captured: Sequence[int] | None = None,
) -> Run:
    """Calls the program for each rank and step; it finds them in `g.rank` and `g.step`.

    `captured` is the ranks to keep, as in `capture.ranks`. A rank's `RankInfo` is `g.info` of its last step.
    """
    config = {"capture": {"stats": stats, "ranks": "all" if captured is None else list(captured)}}
    graphs: dict[tuple[int, int], Graph] = {}
    info: dict[int, RankInfo] = {}
    for rank in range(ranks) if captured is None else captured:
        for step in steps:
            builder = GraphBuilder(rank, ranks, step, stats)
            builder.info.config = config
            builder.info.steps = list(steps)
            builder.info.last_step = step
            program(builder)
            graphs[rank, step] = builder.finish()
            info[rank] = builder.info
    return Run(info, lambda rank, step, selected: graphs[rank, step])
