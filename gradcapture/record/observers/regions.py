"""Compiled regions and higher-order ops, whose inner graphs go in line among the step's other nodes.

A compiled region keeps running compiled. Just before it does, its graph is run on fake tensors under the recorder;
afterwards, `region_output` nodes tie the fake results to the real ones.
"""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec import structs

from gradcapture import signals
from gradcapture.aot.kept_names import KeptNames, kept_names
from gradcapture.frameworks.modules import join
from gradcapture.ir import Value
from gradcapture.ir.node import REGION_OUTPUT
from gradcapture.ir.ops import is_inductors_own
from gradcapture.record.observers.functions import Functions
from gradcapture.record.observers.markers import Markers
from gradcapture.record.observers.parameters import ParameterTable
from gradcapture.record.observers.region_names import RegionNames, SharedNames, warn_of_unseen_markers
from gradcapture.record.tape import opaque
from gradcapture.record.tape.context import Origin
from gradcapture.record.tape.mode import RecordingMode
from gradcapture.record.tape.ops import Op, Ops
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import Context, RegionRecord
from gradcapture.torchapi.compiler import inductor
from gradcapture.torchapi.private import hidden, never_compiled, passes_through, switched


@dataclass
class InnerGraph:
    """A compiled region whose inner graph has been recorded, and whose kernels are about to run."""

    where: Origin
    first_virtual: int
    """Storages from this id on exist only in the inner graph."""
    outputs: list[Value | None] = field(default_factory=list)
    mutated: dict[Value, None] = field(default_factory=dict)
    recomputable: bool = True
    """Inductor draws random numbers its own way, and what a collective delivers inside a region cannot be saved."""
    by_sequence_nr: dict[int | None, int] = field(default_factory=dict)
    forward: _Recorded | None = None
    """For a backward region."""
    names: RegionNames | None = None


@dataclass
class _Recorded:
    """What a backward region needs of its forward region."""

    by_sequence_nr: dict[int | None, int]
    """The region's nodes, by the compiler's sequence numbers."""
    names: SharedNames | None


class Regions:
    def __init__(
        self, tape: Tape, mode: RecordingMode, ops: Ops, table: ParameterTable, markers: Markers, functions: Functions
    ) -> None:
        self._tape = tape
        self._mode = mode
        self._table = table
        self._markers = markers
        self._functions = functions
        self._count = 0
        self._body: InnerGraph | None = None
        self._thread: int | None = None
        self._forwards: dict[int, _Recorded] = {}
        """By the last node of each region."""
        ops.observers.append(self._inner_op)

    def is_tracing(self) -> bool:
        """Whether the fake tensors that this thread is computing with are ours."""
        return self._thread == threading.get_ident()

    def _new_region(self, kind: str, name: str) -> int:
        self._count += 1
        self._tape.writer.add(RegionRecord(self._count - 1, kind, name))
        return self._count - 1

    @passes_through
    def higher_order(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tape = self._tape
        with inductor.python_kernel(func) as kernel:
            if kernel is None:
                if self.is_tracing():
                    raise NotImplementedError(f"{func.name()} has no eager kernel")
                call = tape.guarded(opaque.begin, tape, f"higher_order.{func.name()}", [*args, *kwargs.values()], [])
                result = func(*args, **kwargs)
                if call is not None:
                    tape.guarded(opaque.finish, tape, call, result)
                return result
            entered = tape.guarded(self._enter_higher_order, func.name())
            try:
                with switched(self._mode, on=True):
                    return kernel(*args, **kwargs)
            finally:
                if entered:
                    tape.guarded(tape.tracker.pop)

    def _enter_higher_order(self, name: str) -> bool:
        tracker = self._tape.tracker
        region = tracker.thread.scopes[-1].region
        tracker.push(region=self._new_region("higher_order", name) if region is None else region)
        return True

    @passes_through
    def compiled(self, region: Any, inputs: list[Any], run: Callable[[Any, list[Any]], Any]) -> Any:
        tape = self._tape
        entered = tape.guarded(self._enter_compiled, region, inputs)
        with switched(self._mode, on=False):
            outputs = run(region, inputs)
        if isinstance(entered, InnerGraph):
            tape.guarded(self._exit_compiled, entered, outputs)
        elif entered is not None:
            tape.guarded(self._exit_unknown, entered, outputs)
        return outputs

    def _enter_compiled(self, region: Any, inputs: list[Any]) -> InnerGraph | opaque.OpaqueCall:
        tape = self._tape
        graph = inductor.inner_graph(region)
        kept = kept_names(graph) if isinstance(graph, torch.fx.GraphModule) else None
        if not isinstance(graph, torch.fx.GraphModule):
            warn_of_unseen_markers(tape)
        if graph is None or not self._runs_on_fakes(graph, inputs):
            return opaque.begin(tape, "compiled.region", inputs, inductor.mutated_inputs(region, inputs))
        fake_mode, fakes = inductor.stand_ins(inputs)
        for fake, real in zip(fakes, inputs, strict=True):
            if isinstance(real, torch.Tensor):
                tape.values.same_as(fake, real)
        tape.tracker.claim_nodes(None, False)
        forward, context = tape.tracker.now()
        context = structs.replace(context, region=self._new_region("compiled", f"compiled {context.phase}"))
        body = self._body = self._begin((forward, context), kept, inputs, fakes)
        op_stats = tape.op_stats
        tape.op_stats = False
        self._thread = threading.get_ident()
        tape.tracker.push(fixed=body.where)
        try:
            with fake_mode, torch.no_grad(), torch.autocast("cpu", enabled=False):
                if isinstance(graph, torch.fx.GraphModule):
                    results = _Interpreter(graph, functools.partial(self._run_node, body)).run(*fakes)
                else:
                    results = graph(*fakes)
            body.outputs = [tape.values.find(each) if isinstance(each, torch.Tensor) else None for each in results]
        finally:
            tape.tracker.pop()
            tape.op_stats = op_stats
            self._thread = None
            self._body = None
        tape.flush()  # the region may hang in one of its collectives
        return body

    def _begin(self, where: Origin, kept: KeptNames | None, inputs: list[Any], stand_ins: list[Any]) -> InnerGraph:
        forward, context = where
        body = InnerGraph(where, self._tape.values.storages)
        if context.phase == "backward":
            # The Function that holds the forward region may end with a few ops of its own.
            last = max((last for last in self._forwards if last <= (forward or 0)), default=None)
            body.forward = None if last is None else self._forwards[last]
        if kept is not None:
            given = {} if kept.is_backward else dict(zip(kept.placeholders, inputs, strict=True))
            shared = body.forward.names if body.forward and kept.is_backward else None
            body.names = RegionNames(self._tape, self._markers, self._functions, kept, shared, given)
            for node, tensor in zip(kept.placeholders, stand_ins, strict=True):
                body.names.computed(node, tensor, context)
        return body

    def _end(self, body: InnerGraph, returned: dict[Value, Value]) -> None:
        shared = None
        if body.names is not None:
            body.names.finish(returned)
            shared = body.names.shared
        self._forwards[self._tape.writer.next_node - 1] = _Recorded(body.by_sequence_nr, shared)

    @never_compiled
    def interpreted(self, graph: torch.fx.GraphModule, inputs: list[Any], run: Callable[[list[Any]], Any]) -> Any:
        """Run a graph with names op by op, as its backend would. Its ops are real, and so it is no region."""
        tape = self._tape
        body = tape.guarded(self._enter_interpreted, graph, inputs)
        if body is None:
            return run(inputs)
        outputs = _Interpreter(graph, functools.partial(self._run_node, body)).boxed_run(inputs)
        tape.guarded(self._exit_interpreted, body)
        return outputs

    def _enter_interpreted(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> InnerGraph:
        self._tape.tracker.claim_nodes(None, False)
        return self._begin(self._tape.tracker.now(), kept_names(graph), inputs, inputs)

    def _exit_interpreted(self, body: InnerGraph) -> None:
        self._tape.tracker.recorded(None, self._tape.writer.next_node - 1, body.where[1])
        self._end(body, {})

    def _runs_on_fakes(self, graph: Callable[..., Any], inputs: list[Any]) -> bool:
        """Data-dependent shapes and the user's Triton kernels do not. A dry run, since nodes cannot be taken back."""
        nodes = graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ()
        if any("triton_kernel_wrapper" in str(node.target) for node in nodes):
            return False
        try:
            fake_mode, fakes = inductor.stand_ins(inputs)
            with switched(self._mode, on=False), fake_mode, torch.no_grad(), torch.autocast("cpu", enabled=False):
                getattr(graph, "forward", graph)(*fakes)
        except Exception as error:
            signals.pass_on(error)
            return False
        return True

    def _inner_op(self, op: Op) -> None:
        body = self._body
        if body is not None:
            if op.draws or op.effects.opaque or is_inductors_own(op.effects.op):
                body.recomputable = False
            body.mutated.update({value: None for value in op.writes if value.storage.id < body.first_virtual})

    def _run_node(self, body: InnerGraph, node: torch.fx.Node, run: Callable[[], Any]) -> Any:
        tape = self._tape
        entered = tape.guarded(self._enter_node, body, node)
        if entered is None:
            return run()
        try:
            result = run()
        finally:
            tape.guarded(tape.tracker.pop)
        tape.guarded(self._exit_node, body, node, result, *entered)
        return result

    def _enter_node(self, body: InnerGraph, node: torch.fx.Node) -> tuple[int, Context]:
        """Returns the id that the node's first op will have, and its context."""
        tracker = self._tape.tracker
        forward, context = body.where
        number = node.meta.get("seq_nr")
        recompute = context.recompute
        if context.phase == "backward":
            recompute = recompute or inductor.is_recomputed(node)
            known = {} if body.forward is None else body.forward.by_sequence_nr
            forward = None if recompute else known.get(number, forward)
        model, module = self._module(context, inductor.module_path(node))
        custom = node.meta.get("custom")
        context = structs.replace(
            context,
            model=model,
            module=module,
            source=tracker.sources.innermost(inductor.source_lines(node), context.source),
            call=context.call if body.names is None else body.names.call_of(node),
            recompute=recompute,
            annotations=json.dumps(custom, default=str, skipkeys=True) if custom else context.annotations,
        )
        tracker.push(fixed=(forward, context))
        return self._tape.writer.next_node, context

    def _exit_node(self, body: InnerGraph, node: torch.fx.Node, result: Any, first: int, context: Context) -> None:
        number = node.meta.get("seq_nr")
        if number is not None and self._tape.writer.next_node > first:
            body.by_sequence_nr[number] = self._tape.writer.next_node - 1
        if body.names is not None:
            body.names.computed(node, result, context)

    def _module(self, context: Context, path: str | None) -> tuple[int | None, str]:
        """Dynamo's path starts at some variable: most often the module being called, or else a whole model."""
        known = self._table.known_paths
        words = path.split(".") if path else []
        for rest in (".".join(words[start:]) for start in range(len(words))):
            for candidate in [(context.model, join(context.module, rest)), *((model, rest) for model in known)]:
                if candidate[1] in known.get(candidate[0], ()):
                    return candidate
        return context.model, context.module

    def _exit_compiled(self, body: InnerGraph, outputs: Any) -> None:
        tape = self._tape
        pairs = [(value, value) for value in body.mutated]
        for inner, real in zip(body.outputs, outputs, strict=True):
            if inner is not None and isinstance(real, torch.Tensor):
                with hidden():
                    if tape.values.storage_of(real) is not inner.storage:  # else a view of an input, as traced
                        pairs.append((inner, tape.values.find(real, made=True)))
        for inner, value in pairs:
            fed_back = not body.recomputable
            detail = tape.results([value], save=fed_back)
            id = tape.append_plain(
                REGION_OUTPUT, [inner], [inner], [value], body.where, detail, result=value, opaque=fed_back
            )
            tape.tracker.recorded(None, id, structs.replace(body.where[1], region=None))
        self._end(body, dict(pairs))

    def _exit_unknown(self, call: opaque.OpaqueCall, outputs: Any) -> None:
        id = opaque.finish(self._tape, call, outputs)
        message = "a compiled region is one opaque node: its graph has data-dependent shapes or kernels of its own"
        self._tape.gap("compiled_region", message, id)


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, module: Any, around: Callable[[torch.fx.Node, Callable[[], Any]], Any]) -> None:
        super().__init__(module)
        self._around = around
        self.extra_traceback = False  # an op's error reaches the job as it was raised

    @never_compiled
    def run_node(self, n: torch.fx.Node) -> Any:
        run = super().run_node
        return self._around(n, lambda: run(n)) if n.op == "call_function" else run(n)
