"""Where in the step the job is: phase, micro-batch, module, Function, and the forward op behind a backward op."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from threading import get_ident
from types import CodeType
from typing import Any

import torch
from msgspec import Struct, structs
from torch import is_grad_enabled

from gradcapture.frameworks.registry import label_role
from gradcapture.ir import Phase, Role
from gradcapture.record.tape import made_in_backward
from gradcapture.record.tape.deep_graphs import SAFE_DEPTH, maybe_break
from gradcapture.record.tape.sources import ModuleCall, SeenLine, Sources
from gradcapture.record.tape.streams import Streams
from gradcapture.store.records import Context
from gradcapture.torchapi.private import current_annotations, current_autograd_node, next_sequence_nr, sequence_nr

Origin = tuple[int | None, Context]
"""A forward node's id and context."""
RawContext = tuple[str | None, int, int, bool, SeenLine | None, str, int]
"""The running autograd node's name, sequence number and leaf's id; grad mode, the user's line, annotations, stream."""
_ACCUMULATE = "torch::autograd::AccumulateGrad"
_ZERO_GRAD = "Optimizer.zero_grad"


class Scope(Struct, frozen=True):
    """One level of what a thread is inside."""

    model: int | None = None
    module: str = ""
    call: Any = None
    """The innermost `functions.FunctionRun`."""
    call_id: int | None = None
    """The id of the innermost call that is one of the user's Functions."""
    forward: bool = False
    """Inside a module's or a Function's forward."""
    phase: Phase | None = None
    origin: Origin | None = None
    """Stands in for the current autograd node where there is none, as in a future's callback."""
    region: int | None = None
    role: Role | None = None
    """Inside the forward of a Function that an adapter knows."""
    fixed: Origin | None = None
    """The whole answer, for a compiled region's nodes, which carry their own provenance."""
    module_call: ModuleCall | None = None


class Backward(Struct):
    """One run of the autograd engine."""

    create_graph: bool
    source: int | None
    bucket_leaves: set[int] = set()
    """The ids of the leaves whose hooks have gone on from their own gradient to a whole bucket."""
    leaf_streams: set[int] = set()
    """The streams on which it has accumulated gradients. At its end, the caller's wait for them."""
    earlier_nodes: set[Any] | None = None
    """Where it builds a graph on a device's thread: the autograd nodes that were there before."""
    first_numbers: dict[ThreadState, int] = {}
    """And each thread's next sequence number at its start."""


class ThreadState:
    def __init__(self, sequence_nr: int = 0) -> None:
        """Another thread than the main one is first seen inside an op, for which autograd may have made a node."""
        self.scopes = [Scope()]
        self.labels: list[str] = []
        self.sequence_nr = sequence_nr
        self.origins: dict[int, Origin] = {}
        """By the sequence number of the autograd node that a forward op made. Each thread counts its own."""
        self.claim: tuple[int, Any] | None = None
        """A sequence number that waits for its op to be recorded."""
        self.last: Origin | None = None

    def claim_nodes(self, number: int, func: Any, differentiable: bool) -> bool:
        """Share out the autograd nodes made since the last op, up to sequence number `number`.

        An op's own is made just before it is dispatched. Returns whether this op has one.
        """
        # The others came after the previous op: an in-place write to a view makes its CopySlices node so.
        if self.last is not None and self.sequence_nr < number - differentiable:
            self.origins.update(dict.fromkeys(range(self.sequence_nr, number - differentiable), self.last))
        self.claim = (number - 1, func) if differentiable else None
        self.sequence_nr = number
        return differentiable

    def recorded(self, func: Any, node: int, context: Context) -> None:
        self.last = node, context
        if self.claim is not None:
            # A DTensor op may redistribute first; the local op of the same name is the one that it stands for.
            number, claimant = self.claim
            if func is claimant:
                self.origins[number] = self.last
                self.claim = None
            else:
                self.origins.setdefault(number, self.last)


def in_gradient_hook(where: Origin) -> bool:
    """Whether an op runs in a hook on a parameter's gradient, or in a callback of one.

    Its module is then that of whichever parameter's gradient has just arrived.
    """
    forward, context = where
    if context.phase != "backward" or context.recompute or context.autograd not in (None, "AccumulateGrad"):
        return False
    return forward is None and context.call is None and context.region is None and context.role is None


def hooked_parameter() -> torch.Tensor | None:
    """The parameter whose gradient's hooks are running on this thread."""
    node = current_autograd_node()
    return node.variable if node is not None and node.name() == _ACCUMULATE else None


def _role_inside(label: Role | None, function: Role) -> Role:
    """An op's role where its Function has one. Sharding code calls such Functions too, and stays sharding."""
    if label is None:
        return function
    if label.work == "model_call":
        return structs.replace(function, in_model_call=True)
    return label


class ContextTracker:
    def __init__(self, sources: Sources, engine: CodeType) -> None:
        self.sources = sources
        self._engine = engine
        self._main = ThreadState(next_sequence_nr())
        self.threads = defaultdict(ThreadState, {get_ident(): self._main})
        """Not a `threading.local`, which would forget the threads that C++ owns each time they leave Python."""
        self.streams = Streams()
        self._number_of: Callable[[Any], int] = sequence_nr
        self.phase: Phase = "forward"
        """The phase of ops outside modules and the autograd engine."""
        self.optimizing = False
        self._nodes_seen = 0
        self.microbatch = 0
        self.backwards: list[Backward] = []
        self.owners: dict[int, tuple[int | None, str]] = {}
        """The model and module of each parameter, by the id of the tensor that autograd accumulates into."""

    @property
    def thread(self) -> ThreadState:
        return self.threads[get_ident()]

    def push(self, **changes: Any) -> None:
        scopes = self.thread.scopes
        scopes.append(structs.replace(scopes[-1], **changes))

    def push_fresh(self, **fields: Any) -> None:
        self.thread.scopes.append(Scope(**fields))

    def pop(self) -> None:
        self.thread.scopes.pop()

    def begin_bucket(self) -> None:
        parameter = hooked_parameter()
        if parameter is not None and self.backwards:
            self.backwards[-1].bucket_leaves.add(id(parameter))

    def now(self, with_callers: bool = False, device: str = "cpu") -> Origin:
        """The context of an op that runs now, and the forward node that it differentiates."""
        thread = self.thread
        return self.resolve(thread, thread.scopes[-1], self.raw_context(device), with_callers)

    def raw_context(self, device: str, ours: int = 0) -> RawContext:
        """The part of `now` that cannot wait. It needs no lock. `ours` counts our frames, with this one."""
        node = current_autograd_node() if self.backwards else None
        name = None
        number = 0
        leaf = 0
        if node is not None:
            name = node.name()
            number = self._number_of(node)
            if name == _ACCUMULATE:
                leaf = id(node.variable)
            self._nodes_seen += 1
            if self._nodes_seen > SAFE_DEPTH:
                maybe_break(node, number)
        custom = current_annotations()
        annotations = json.dumps(custom, default=str, skipkeys=True) if custom else ""
        line = self.sources.line(self._engine, ours, self.threads)
        stream = 0 if device == "cpu" else self.streams.current(device)
        return name, number, leaf, is_grad_enabled(), line, annotations, stream

    def resolve(self, thread: ThreadState, scope: Scope, raw_context: RawContext, with_callers: bool = False) -> Origin:
        if scope.fixed is not None:
            return scope.fixed
        node, number, leaf, grad_enabled, line, annotations, stream = raw_context
        label = thread.labels[-1] if thread.labels else ""
        model = scope.model
        module = scope.module
        autograd = None
        forward = None
        recompute = False
        source = self.sources.with_callers() if line and with_callers else self.sources.number_of(line)
        origin = scope.origin
        if self.backwards:
            phase: Phase = "optimizer" if label.startswith("Optimizer.step") and not self.optimizing else "backward"
            backward = self.backwards[-1]
            # Before its first node, the engine fits the seeds to the roots, still in its caller's grad mode.
            builds_graph = grad_enabled and node is not None and not backward.create_graph
            recompute = scope.forward or (builds_graph and scope.origin is None)
            if node is not None:
                origin = origin or self._origin(number, thread)
                autograd = None if recompute else node.removeprefix("torch::autograd::")
                if origin is None and not scope.forward:
                    model, module = self.owners.get(leaf, (model, module))
                    if leaf in backward.bucket_leaves:
                        module = ""
            if source is None and (origin is None or origin[1].source is None):
                source = backward.source
        elif scope.phase or scope.forward:
            phase = scope.phase or "forward"
        elif label.startswith(_ZERO_GRAD):
            phase = "other"
        else:
            phase = "optimizer" if self.optimizing else self.phase
        if origin is not None:
            made = origin[1]
            if phase == "backward":
                self.microbatch = made.microbatch
            source = made.source if source is None else source
            if not scope.forward:
                model = made.model
                module = made.module
            if not recompute:
                forward = origin[0]
                annotations = made.annotations
        role = label_role(label)
        if scope.role is not None:
            role = _role_inside(role, scope.role)
        where = phase, self.microbatch, model, module, source, grad_enabled, autograd, label
        return forward, Context(*where, scope.call_id, recompute, scope.region, stream, annotations, role)

    @property
    def in_main_phase(self) -> bool:
        """Whether ops are now sure to be in the forward, backward or optimizer phase."""
        labels = self.thread.labels
        if labels and labels[-1].startswith(_ZERO_GRAD):
            return False
        return self.optimizing or self.phase != "other" or bool(self.backwards)

    def _origin(self, number: int, thread: ThreadState) -> Origin | None:
        # On an accelerator, backward has a thread of its own, where reentrant checkpointing builds graphs too.
        first, second = (thread, self._main) if len(self.backwards) > 1 else (self._main, thread)
        return first.origins.get(number) or second.origins.get(number)

    def origin_of(self, node: Any) -> Origin | None:
        return self._origin(self._number_of(node), self.thread)

    def note_earlier_nodes(self, roots: Sequence[Any]) -> None:
        """At the start of a backward pass, given what it starts from."""
        backward = self.backwards[-1]
        if backward.create_graph and self.streams.used and self.thread is self._main:
            backward.earlier_nodes = made_in_backward.nodes_behind(roots)
            backward.first_numbers = {thread: thread.sequence_nr for thread in self.threads.values()}

    def adopt_new_nodes(self, returned: Sequence[Any]) -> None:
        """At its end: a later pass is to find the origins of the nodes that the devices' threads have made."""
        backward = self.backwards[-1]
        if backward.earlier_nodes is None:
            return
        accumulated = [node.variable.grad for node in backward.earlier_nodes if node.name() == _ACCUMULATE]
        others = [thread for thread in self.threads.values() if thread is not self._main]
        for node in made_in_backward.nodes_behind([*returned, *accumulated], backward.earlier_nodes):
            number = sequence_nr(node)
            for thread in others:
                if number >= backward.first_numbers.get(thread, 0) and number in thread.origins:
                    self._main.origins[made_in_backward.renumber(node)] = thread.origins.pop(number)
                    self._number_of = made_in_backward.number_of
                    break

    def claim_nodes(self, func: Any, differentiable: bool) -> None:
        thread = self.thread
        number = next_sequence_nr()
        if number != thread.sequence_nr:
            thread.claim_nodes(number, func, differentiable)

    def recorded(self, func: Any, node: int, context: Context) -> None:
        self.thread.recorded(func, node, context)
