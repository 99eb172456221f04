"""Records collectives. Each is on disk before it is entered, so that a job that hangs in one shows which."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from msgspec import structs

from gradcapture.frameworks.registry import local_part
from gradcapture.ir import Value, Wait
from gradcapture.ir.ops import family, namespace
from gradcapture.record.observers.gradient_receives import GradientReceives
from gradcapture.record.observers.waits import Waits
from gradcapture.record.tape.context import hooked_parameter, in_gradient_hook
from gradcapture.record.tape.in_flight import PendingCollective
from gradcapture.record.tape.ops import Op, Ops
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import Detail
from gradcapture.store.writer import positions
from gradcapture.torchapi.collectives import FORMS, WAITS, CollectiveDescriber, CollectiveForm
from gradcapture.torchapi.effects import Effects
from gradcapture.torchapi.frames import caller_file
from gradcapture.torchapi.private import hidden
from gradcapture.torchapi.tensors import tensors_in

_BLOCKING = {"monitored_barrier_", "shard_dim_alltoall"}


class CommunicationOp(Op):
    """A collective or functional wait whose node is already on disk."""

    id: int = 0
    detail: Detail | None = None
    is_wait: bool = False
    blocking: bool = False
    sparse: weakref.ref[Any] | None = None

    @property
    def is_functional(self) -> bool:
        return namespace(self.effects.op) != "c10d"


def _is_one_gradient(values: list[Value]) -> bool:
    """Whether these are just the size of the parameter whose hook is running."""
    parameter = hooked_parameter()
    if parameter is None:
        return False
    with hidden():
        return local_part(parameter)[0].numel() == sum(value.numel for value in values)


class Collectives:
    def __init__(self, tape: Tape, ops: Ops, waits: Waits, rank: int) -> None:
        self._tape = tape
        self._ops = ops
        self._waits = waits
        self._rank = rank
        self._describer = CollectiveDescriber()
        self.receives = GradientReceives(tape)

    def before(self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        tape = self._tape
        form = FORMS.get(family(effects.op))
        if form is None and effects.name not in WAITS:
            message = f"{effects.op} communicates in a way that is not known, so it is not matched across ranks"
            tape.gap("unknown_collective", message, tape.writer.next_node)
            return self._ops.before(effects, args, kwargs)
        op = CommunicationOp(*structs.astuple(self._ops.describe(effects, args, kwargs)))
        op.signature = structs.replace(op.signature, opaque=False)
        if form is None:
            op.detail = self._before_wait(op)
        else:
            named = {**dict(zip(effects.arguments, args, strict=False)), **kwargs}
            op.detail = self._before_launch(op, form, named)
        op.id = tape.append(op.signature, op.values, op.where, op.detail)
        tape.flush()
        return op

    def _before_wait(self, op: CommunicationOp) -> Detail:
        op.is_wait = True
        op.signature.reads = list(range(len(op.values)))
        op.signature.writes = list(range(len(op.values)))
        return Detail(wait=Wait(self._waits.launcher_of(op.values[0]), observed=True), finished=False)

    def _before_launch(self, op: CommunicationOp, form: CollectiveForm, named: dict[str, Any]) -> Detail:
        sends = self._values_of(named, form.sends)
        receives = self._values_of(named, form.receives)
        if in_gradient_hook(op.where) and not _is_one_gradient(sends or receives):
            op.where = None, structs.replace(op.where[1], module="")  # a bucket belongs to the whole model
        collective = self._describer.describe(form, op.effects, named, sends or receives)
        is_root = collective.peer == self._rank
        if form.kind == "broadcast" and not op.is_functional:
            if is_root:
                receives = []
            else:
                sends = []
        elif form.kind == "gather" and not is_root:
            receives = []  # at most a placeholder
        op.signature.reads = positions(op.values, sends)
        op.signature.writes = positions(op.values, receives)
        op.sparse = next((weakref.ref(each) for each in tensors_in(named.get("tensors")) if each.is_sparse), None)
        op.blocking = named.get("async_op") is False
        for observe in self._ops.observers:
            observe(op)
        self._ops.save_inputs(op)
        detail = Detail(collective=collective, finished=False)
        if self._tape.op_stats:
            detail.sent = tuple(self._tape.stats(value, f"a tensor for {collective.kind}") for value in sends)
        return detail

    def _values_of(self, named: dict[str, Any], name: str | None) -> list[Value]:
        return [self._tape.values.find(tensor) for tensor in tensors_in(named.get(name or ""))]

    def after(self, op: Op, result: Any) -> None:
        if not isinstance(op, CommunicationOp) or op.detail is None:
            return self._ops.after(op, result)
        tape = self._tape
        detail = op.detail
        if op.is_functional:
            reads = op.signature.reads
            self._ops.take_result(op, result)
            op.signature.reads = reads
        if op.is_wait:
            for value in op.writes:
                self._waits.delivered(value)
            delivered = tape.results(op.writes, save=True)
            detail.stats = delivered.stats
            detail.saved = delivered.saved
        detail.finished = True
        tape.append(op.signature, op.values, op.where, detail, op.id)
        tape.tracker.recorded(op.effects.func, op.id, op.where[1])
        if op.is_wait:
            self._waits.run_deferred()
        else:
            self._after_launch(op, detail, result)
        if op.is_wait or op.effects.name in _BLOCKING or op.blocking:
            tape.end_again()

    def _after_launch(self, op: CommunicationOp, detail: Detail, result: Any) -> None:
        pending = PendingCollective(op.id, op.signature, op.values, op.where, detail, receives=op.writes)
        pending.functional = op.is_functional
        pending.sparse = op.sparse
        self.receives.launched(pending)
        boxed = result[-1] if isinstance(result, tuple) else result
        work = dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
        if op.effects.name in _BLOCKING or (op.blocking and work is None and not self._waits.is_coalescing):
            self._waits.record(pending, observed=op.effects.name in _BLOCKING)
            return
        from_python = caller_file().endswith("distributed_c10d.py")  # so Python holds its Work
        pending.unseen_wait = not pending.functional and (work is None or not from_python)
        self._waits.launched(pending, work)

    def raised(self, op: Op) -> None:
        if not isinstance(op, CommunicationOp):
            self._ops.raised(op)
