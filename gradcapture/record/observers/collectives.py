"""Records collectives. Each is on disk before it is entered, so that a job that hangs in one shows which."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from msgspec import structs

from gradcapture.ir import Wait
from gradcapture.record.observers.waits import PendingCollective, Waits
from gradcapture.record.tape.ops import Op, Ops
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import Detail
from gradcapture.store.writer import positions
from gradcapture.torchapi.collectives import FORMS, WAITS, CollectiveDescriber, CollectiveForm
from gradcapture.torchapi.effects import Effects
from gradcapture.torchapi.frames import caller_file
from gradcapture.torchapi.tensors import tensors_in

_BLOCKING = {"monitored_barrier_", "shard_dim_alltoall"}


class Launch(Op):
    """A collective or functional wait whose node is already on disk."""

    id: int = 0
    detail: Detail | None = None
    form: CollectiveForm | None = None
    blocking: bool = False
    sparse: weakref.ref[Any] | None = None


class Collectives:
    def __init__(self, tape: Tape, ops: Ops, waits: Waits, rank: int) -> None:
        self._tape, self._ops, self._waits, self._rank = tape, ops, waits, rank
        self._describer = CollectiveDescriber()

    def before(self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        tape = self._tape
        form = FORMS.get(effects.op.rpartition(".")[0])
        if form is None and effects.name not in WAITS:
            message = f"{effects.op} communicates in a way that is not known, so it is not matched across ranks"
            tape.gap("unknown_collective", message, tape.writer.next_node)
            return self._ops.before(effects, args, kwargs)
        described = self._ops.describe(effects, args, kwargs)
        op = Launch(*structs.astuple(described))
        op.signature, op.form = structs.replace(op.signature, opaque=False), form
        op.detail = detail = Detail(finished=False)
        if form is None:
            detail.wait = Wait(self._waits.launcher_of(op.values[0]), observed=True)
            op.signature.reads, op.signature.writes = list(range(len(op.values))), list(range(len(op.values)))
        else:
            named = {**dict(zip(effects.arguments, args, strict=False)), **kwargs}
            sends, receives = ([tape.values.find(t) for t in tensors_in(named.get(name or ""))] for name in form[1:3])
            detail.collective = collective = self._describer.describe(form, effects, named, sends or receives)
            if form.kind == "broadcast" and effects.op.startswith("c10d."):
                sends, receives = (sends, []) if collective.peer == self._rank else ([], receives)
            elif form.kind == "gather" and collective.peer != self._rank:
                receives = []  # at most a placeholder
            op.signature.reads, op.signature.writes = positions(op.values, sends), positions(op.values, receives)
            op.sparse = next((weakref.ref(t) for t in tensors_in(named.get("tensors")) if t.is_sparse), None)
            op.blocking = named.get("async_op") is False
            for observe in self._ops.observers:
                observe(op)
            self._ops.save_inputs(op)
            if tape.op_stats:
                detail.sent = tuple(map(tape.stats, sends))
        op.id = tape.append(op.signature, op.values, op.where, detail)
        tape.flush()
        return op

    def after(self, op: Op, result: Any) -> None:
        if not isinstance(op, Launch) or op.detail is None:
            return self._ops.after(op, result)
        tape, functional = self._tape, not op.effects.op.startswith("c10d.")
        if functional:
            reads = op.signature.reads
            self._ops.take_result(op, result)
            op.signature.reads = reads
        detail = op.detail
        if op.form is None:
            for value in op.writes:
                self._waits.landed(value)
            delivered = tape.results(op.writes, save=True)
            detail.stats, detail.saved = delivered.stats, delivered.saved
        detail.finished = True
        tape.append(op.signature, op.values, op.where, detail, op.id)
        tape.tracker.recorded(op.effects.func, op.id, op.where[1])
        if op.form is None:
            return self._waits.run_deferred()
        flight = PendingCollective(op.id, op.writes, op.where, functional=functional, sparse=op.sparse)
        boxed = result[-1] if isinstance(result, tuple) else result
        work = dist.Work.unbox(boxed) if isinstance(boxed, torch.ScriptObject) else None
        if op.effects.name in _BLOCKING or (op.blocking and work is None):
            self._waits.record(flight, observed=op.effects.name in _BLOCKING)
        else:
            from_python = caller_file().endswith("distributed_c10d.py")  # so Python holds its Work
            flight.unseen_wait = not functional and (work is None or not from_python)
            self._waits.launched(flight, work)

    def raised(self, op: Op) -> None:
        if not isinstance(op, Launch):
            self._ops.raised(op)
