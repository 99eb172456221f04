"""Watches AOTAutograd trace, and notes where each node comes from: module, line, Function and forward op.

Nothing is added to the graph, so what the compiler makes of it stays the same.
"""

from __future__ import annotations

import bisect
import itertools
import json
import linecache
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import fx

from gradcapture.ir import Source
from gradcapture.text.notation import encodable
from gradcapture.torchapi import private
from gradcapture.torchapi.compiler import aot_autograd
from gradcapture.torchapi.compiler.inductor import source_lines
from gradcapture.torchapi.compiler.notes import CALLS
from gradcapture.torchapi.frames import is_users

Nodes = list[fx.Node | None]


@dataclass(eq=False)
class TracedCall:
    """A call of one of the user's Functions. Its tensors are known by the nodes that stand for them."""

    name: str
    parent: TracedCall | None
    graph: fx.Graph
    tensors: dict[str, Nodes] = field(default_factory=dict)
    """By the names of FunctionCall's fields."""
    attributes: dict[str, fx.Node | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Attribution:
    order: int = 0
    """How many nodes had been made before."""
    backward: bool = False
    module: str = ""
    source: Source | None = None
    call: TracedCall | None = None
    annotations: dict[str, Any] = field(default_factory=dict)
    recompute: bool = False
    autograd: str | None = None
    forward: fx.Node | None = None


class Entered:
    """A module whose forward has begun. Unflattening an exported program moves annotations to the module's call."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.annotations = dict(private.current_annotations() or {})


class Provenance:
    def __init__(self, module_of: Callable[[dict[str, Any]], str], modules: list[Entered] | None = None) -> None:
        """`module_of` finds a node's module in its metadata, when the traced code is a graph.

        `modules` follows the running modules. Dynamo's graphs have none, and in them it is the partitioner
        that recomputes, so that grad mode in backward means nothing.
        """
        self._module_of = module_of
        self._compiled = modules is None
        self.modules = [] if modules is None else modules
        self.attributions: dict[fx.Node, Attribution] = {}
        self.arguments: dict[fx.Node, tuple[Any, Any]] = {}
        """Erasing a node clears its own, and a marker may name a tensor that nothing else needs."""
        self.open: list[TracedCall] = []
        """The Functions whose forward or backward is running."""
        self.calls: list[TracedCall] = []
        self.origins: dict[int, Attribution] = {}
        """For the autograd nodes of Functions, by sequence number."""
        self._inlined: dict[tuple[fx.Graph, object], TracedCall] = {}
        self._forward: dict[fx.Graph, list[tuple[int, fx.Node]]] = defaultdict(list)
        """Each forward op, after the number that autograd's next node was to get."""

    def created(self, node: fx.Node) -> None:
        self.arguments[node] = node.args, node.kwargs
        original = self.attributions.get(aot_autograd.regenerated_view())  # type: ignore[arg-type]
        attribution = self.now(node.graph)
        if original is not None and not attribution.backward:
            attribution = replace(original, order=attribution.order)
        elif node.op == "call_function" and not attribution.backward:
            self._forward[node.graph].append((private.next_sequence_nr(), node))
        self.attributions[node] = attribution

    def last_forward(self, graph: fx.Graph) -> fx.Node | None:
        return self._forward[graph][-1][1] if self._forward[graph] else None

    def now(self, graph: fx.Graph, meta: dict[str, Any] | None = None) -> Attribution:
        """`meta` stands in for that of the node which is being interpreted."""
        meta = meta or aot_autograd.interpreted_meta()
        running = private.current_autograd_node()
        given = {key: item for each in self.modules for key, item in each.annotations.items()}
        given |= private.current_annotations() or {}
        custom = {key: item for key, item in given.items() if not str(key).startswith("_torchdynamo")}  # torch's own
        paths = *(each.path for each in self.modules[-1:]), self._module_of(meta) if meta else ""
        attribution = Attribution(
            order=len(self.attributions),
            module=".".join(filter(None, paths)),
            source=(meta and self.line_in(meta)) or self._line_on_stack(),
            call=self._call(meta, graph),
            annotations=json.loads(json.dumps(custom, default=str, skipkeys=True)) if custom else {},
        )
        if running is None:
            return attribution
        origin = self._origin(running, graph)
        attribution = replace(attribution, backward=True, source=attribution.source or origin.source)
        if self.modules or (torch.is_grad_enabled() and not self._compiled):
            return replace(attribution, recompute=True, module=attribution.module if self.modules else origin.module)
        name = running.name().removeprefix("torch::autograd::")
        if meta is None and aot_autograd.is_adding_gradients():
            return replace(attribution, module=origin.module, annotations={})
        return replace(
            attribution,
            module=origin.module,
            annotations={**origin.annotations, **attribution.annotations},
            autograd=f"{origin.call.name}Backward" if origin.call and name == "ApplyTemplateBackward" else name,
            forward=origin.forward,
        )

    def _origin(self, running: Any, graph: fx.Graph) -> Attribution:
        """An op's autograd node is made just before the op, except CopySlices, which follows a write to a view."""
        number = private.sequence_nr(running)
        if number in self.origins:
            return self.origins[number]
        ops = self._forward[graph]
        index = bisect.bisect_right(ops, number, key=lambda entry: entry[0]) - running.name().endswith("CopySlices")
        if not 0 <= index < len(ops):
            return Attribution()
        # One op of the user's may be traced as several, as under DTensor. Prefer the one that the node is named after.
        stem = running.name().partition("Backward")[0].lower()
        same = itertools.takewhile(lambda entry: entry[0] == ops[index][0], (ops[i] for i in range(index, len(ops))))
        node = next((node for _, node in same if _stem(node) == stem), ops[index][1])
        return replace(self.attributions[ops[index][1]], forward=node)

    def _call(self, meta: dict[str, Any] | None, graph: fx.Graph) -> TracedCall | None:
        """Where no gradient is needed Dynamo inlines a Function's forward, and only our metadata tells of it."""
        call = self.open[-1] if self.open else None
        for name, key in (meta or {}).get(CALLS, ()):
            if (graph, key) not in self._inlined:
                self._inlined[graph, key] = self.new_call(name, call, graph)
            call = self._inlined[graph, key]
        return call

    def new_call(self, name: str, parent: TracedCall | None, graph: fx.Graph) -> TracedCall:
        self.calls.append(TracedCall(name, parent, graph))
        return self.calls[-1]

    def line_in(self, meta: dict[str, Any]) -> Source | None:
        lines = [line for line in source_lines(SimpleNamespace(meta=meta)) if is_users(line[0])]  # type: ignore[arg-type]
        return self._source(*lines[-1]) if lines else None

    def _line_on_stack(self) -> Source | None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not aot_autograd.ENGINE_CODE:
            if is_users(frame.f_code.co_filename):
                return self._source(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)
            frame = frame.f_back
        return None

    def _source(self, file: str, line: int, function: str) -> Source:
        return Source(encodable(file), line, function, linecache.getline(file, line).strip())


def _stem(node: fx.Node) -> str:
    """ "nativelayernorm", as in NativeLayerNormBackward0."""
    return getattr(node.target, "__name__", "").partition(".")[0].replace("_", "")
