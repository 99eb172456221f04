"""Where in the step the job is: phase, micro-batch, module, Function, and the forward op behind a backward op."""

from __future__ import annotations

import json
from collections import defaultdict
from threading import get_ident
from types import CodeType
from typing import Any

import torch
from msgspec import Struct, structs

from gradcapture.ir import Phase
from gradcapture.record import torch_private
from gradcapture.record.sources import Sources
from gradcapture.store.records import Context

Origin = tuple[int | None, Context]
"""A forward node's id and context."""


class Scope(Struct, frozen=True):
    """One level of what a thread is inside."""

    model: int | None = None
    module: str = ""
    call: Any = None
    """The innermost `functions.Call`."""
    call_id: int | None = None
    """The id of the innermost call that is one of the user's Functions."""
    forward: bool = False
    """Inside a module's or a Function's forward."""
    phase: Phase | None = None
    origin: Origin | None = None
    """Stands in for the current autograd node where there is none, as in a future's callback."""
    region: int | None = None
    fixed: Origin | None = None
    """The whole answer, for a compiled region's nodes, which carry their own provenance."""


class Backward(Struct):
    """One run of the autograd engine."""

    create_graph: bool
    source: int | None


class ThreadState:
    def __init__(self) -> None:
        self.scopes = [Scope()]
        self.labels: list[str] = []
        self.sequence_nr = torch_private.next_sequence_nr()
        self.origins: dict[int, Origin] = {}
        """By the sequence number of the autograd node that a forward op made. Each thread counts its own."""
        self.claim: tuple[int, Any] | None = None
        """A sequence number that waits for its op to be recorded."""
        self.last: Origin | None = None

    def recorded(self, func: Any, node: int, context: Context) -> None:
        self.last = node, context
        if self.claim is not None:
            # A DTensor op may redistribute first; the local op of the same name is the one that it stands for.
            number, claimant = self.claim
            if func is claimant:
                self.origins[number], self.claim = self.last, None
            else:
                self.origins.setdefault(number, self.last)


class Place:
    def __init__(self, sources: Sources, engine: CodeType) -> None:
        self.sources = sources
        self._engine = engine
        self._main = ThreadState()
        self._threads = defaultdict(ThreadState, {get_ident(): self._main})
        """Not a `threading.local`, which would forget the threads that C++ owns each time they leave Python."""
        self._streams: dict[Any, int] = {}
        self._devices: dict[str, torch.device | None] = {}
        self.phase: Phase = "forward"
        """The phase of ops outside modules and the autograd engine."""
        self.optimizing = False
        self.microbatch = 0
        self.backwards: list[Backward] = []
        self.owners: dict[int, tuple[int | None, str]] = {}
        """The model and module of each parameter, by the id of the tensor that autograd accumulates into."""

    @property
    def thread(self) -> ThreadState:
        return self._threads[get_ident()]

    def push(self, **changes: Any) -> None:
        scopes = self.thread.scopes
        scopes.append(structs.replace(scopes[-1], **changes))

    def push_fresh(self, **fields: Any) -> None:
        self.thread.scopes.append(Scope(**fields))

    def pop(self) -> None:
        self.thread.scopes.pop()

    def now(self, with_callers: bool = False, device: str = "cpu") -> Origin:
        """The context of an op that runs now, and the forward node that it differentiates."""
        return self.of_op(self.thread, with_callers, device, 0)

    def of_op(self, thread: ThreadState, with_callers: bool, device: str, ours: int = 4) -> Origin:
        """`now`, for a caller that has the thread. The search for the user's line skips the frames that are `ours`."""
        scope = thread.scopes[-1]
        if scope.fixed is not None:
            return scope.fixed
        label = thread.labels[-1] if thread.labels else ""
        grad_enabled = torch.is_grad_enabled()
        model, module, autograd, forward, recompute = scope.model, scope.module, None, None, False
        custom = torch_private.current_annotations()
        annotations = json.dumps(custom, default=str, skipkeys=True) if custom else ""
        source = self.sources.here(self._engine, ours)
        if with_callers and source is not None:
            source = self.sources.with_callers()
        origin = scope.origin
        if self.backwards:
            phase: Phase = "optimizer" if label.startswith("Optimizer.step") and not self.optimizing else "backward"
            backward = self.backwards[-1]
            recompute = scope.forward or (grad_enabled and not backward.create_graph and scope.origin is None)
            node = torch_private.current_autograd_node()
            if node is not None:
                origin = origin or self._origin(node, thread)
                autograd = None if recompute else node.name().removeprefix("torch::autograd::")
                if origin is None and not scope.forward:
                    model, module = self.owners.get(id(getattr(node, "variable", None)), (model, module))
            if source is None and (origin is None or origin[1].source is None):
                source = backward.source
        elif scope.phase or scope.forward:
            phase = scope.phase or "forward"
        elif label.startswith("Optimizer.zero_grad"):
            phase = "other"
        else:
            phase = "optimizer" if self.optimizing else self.phase
        if origin is not None:
            made = origin[1]
            if phase == "backward":
                self.microbatch = made.microbatch
            source = made.source if source is None else source
            if not scope.forward:
                model, module = made.model, made.module
            if not recompute:
                forward, annotations = origin[0], made.annotations
        stream = 0 if device == "cpu" else self.stream(device)
        return forward, Context(
            phase,
            self.microbatch,
            model,
            module,
            source,
            grad_enabled,
            autograd,
            label,
            scope.call_id,
            recompute,
            scope.region,
            stream,
            annotations,
        )

    def stream(self, device: str) -> int:
        if device not in self._devices:
            accelerator = torch.accelerator.current_accelerator()
            has_streams = accelerator is not None and device.startswith(accelerator.type)
            self._devices[device] = torch.device(device) if has_streams else None
        found = self._devices[device]
        if found is None:
            return 0
        return self._streams.setdefault((device, torch.accelerator.current_stream(found).stream_id), len(self._streams))

    def _origin(self, node: Any, thread: ThreadState) -> Origin | None:
        number = torch_private.sequence_nr(node)
        # On an accelerator, backward has a thread of its own, where reentrant checkpointing builds graphs too.
        first, second = (thread, self._main) if len(self.backwards) > 1 else (self._main, thread)
        return first.origins.get(number) or second.origins.get(number)

    def origin_of(self, node: Any) -> Origin | None:
        return self._origin(node, self.thread)

    def claim_nodes(self, func: Any, differentiable: bool) -> bool:
        """Share out the autograd nodes made since the last op. An op's own is made just before it is dispatched.

        Returns whether this op has one.
        """
        thread, number = self.thread, torch_private.next_sequence_nr()
        if number == thread.sequence_nr:
            return False
        # The others came after the previous op: an in-place write to a view makes its CopySlices node so.
        if thread.last is not None and thread.sequence_nr < number - differentiable:
            thread.origins.update(dict.fromkeys(range(thread.sequence_nr, number - differentiable), thread.last))
        thread.claim = (number - 1, func) if differentiable else None
        thread.sequence_nr = number
        return differentiable

    def recorded(self, func: Any, node: int, context: Context) -> None:
        self.thread.recorded(func, node, context)
