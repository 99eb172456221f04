"""Records collectives. Each is on disk before it is entered, so that a job that hangs in one shows which."""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from msgspec import structs

from gradcapture.ir import Collective, Value, Wait
from gradcapture.record.observers.waits import Flight, Waits
from gradcapture.record.tape.mode import tensors_in
from gradcapture.record.tape.ops import Op, Ops
from gradcapture.record.tape.sources import caller_file
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import Detail
from gradcapture.store.writer import positions
from gradcapture.torchapi import private
from gradcapture.torchapi.effects import Effects
from gradcapture.torchapi.reduce_ops import reduce_op_name

RESULT = "<result>"


class Form(NamedTuple):
    """An op's kind, and the names of the arguments that it sends, that it receives, and that hold its peer."""

    kind: str
    sends: str | None = None
    receives: str | None = None
    peer: str | None = None


FORMS = {
    "c10d.allreduce_": Form("all_reduce", "tensors", "tensors"),
    "c10d.allreduce_coalesced_": Form("all_reduce", "tensors", "tensors"),
    "c10d.allgather_": Form("all_gather", "input_tensors", "output_tensors"),
    "c10d._allgather_base_": Form("all_gather", "input_tensor", "output_tensor"),
    "c10d.allgather_coalesced_": Form("all_gather", "input_list", "output_lists"),
    "c10d.allgather_into_tensor_coalesced_": Form("all_gather", "inputs", "outputs"),
    "c10d.reduce_scatter_": Form("reduce_scatter", "input_tensors", "output_tensors"),
    "c10d._reduce_scatter_base_": Form("reduce_scatter", "input_tensor", "output_tensor"),
    "c10d.reduce_scatter_tensor_coalesced_": Form("reduce_scatter", "inputs", "outputs"),
    "c10d.alltoall_": Form("all_to_all", "input_tensors", "output_tensors"),
    "c10d.alltoall_base_": Form("all_to_all", "input", "output"),
    "c10d.broadcast_": Form("broadcast", "tensors", "tensors", "root_rank"),
    "c10d.reduce_": Form("reduce", "tensors", "tensors", "root_rank"),
    "c10d.gather_": Form("gather", "input_tensors", "output_tensors", "root_rank"),
    "c10d.gather_into_tensor_": Form("gather", "input_tensor", "output_tensor", "root_rank"),
    "c10d.scatter_": Form("scatter", "input_tensors", "output_tensors", "root_rank"),
    "c10d.barrier": Form("barrier"),
    "c10d.monitored_barrier_": Form("barrier"),
    "c10d.send": Form("send", "tensors", None, "dst"),
    "c10d.recv_": Form("recv", None, "tensors", "src"),
    "c10d.recv_any_source_": Form("recv", None, "tensors"),
    "_c10d_functional.all_reduce": Form("all_reduce", "input", RESULT),
    "_c10d_functional.all_reduce_": Form("all_reduce", "input", "input"),
    "_c10d_functional.all_reduce_coalesced": Form("all_reduce", "inputs", RESULT),
    "_c10d_functional.all_reduce_coalesced_": Form("all_reduce", "inputs", "inputs"),
    "_c10d_functional.all_gather_into_tensor": Form("all_gather", "input", RESULT),
    "_c10d_functional.all_gather_into_tensor_out": Form("all_gather", "input", "out"),
    "_c10d_functional.all_gather_into_tensor_coalesced": Form("all_gather", "inputs", RESULT),
    "_c10d_functional.reduce_scatter_tensor": Form("reduce_scatter", "input", RESULT),
    "_c10d_functional.reduce_scatter_tensor_out": Form("reduce_scatter", "input", "out"),
    "_c10d_functional.reduce_scatter_tensor_coalesced": Form("reduce_scatter", "inputs", RESULT),
    "_c10d_functional.all_to_all_single": Form("all_to_all", "input", RESULT),
    "_c10d_functional.broadcast": Form("broadcast", "input", RESULT, "src"),
    "_c10d_functional.broadcast_": Form("broadcast", "input", "input", "src"),
    "_c10d_functional.reduce": Form("reduce", "input", RESULT, "dst"),
    "_c10d_functional.gather": Form("gather", "input", RESULT, "dst"),
    "_c10d_functional.scatter": Form("scatter", "input", RESULT, "src"),
    "_c10d_functional.isend": Form("send", "tensor", None, "dst"),
    "_c10d_functional.irecv": Form("recv", None, "tensor", "src"),
    "_dtensor.shard_dim_alltoall": Form("all_to_all", "input", RESULT),
}
WAITS = {"wait_tensor", "wait_tensors"}
"""The functional waits. The second takes the results of one coalesced collective."""
_BLOCKING = {"monitored_barrier_", "shard_dim_alltoall"}


class Launch(Op):
    """A collective or functional wait whose node is already on disk."""

    id: int = 0
    detail: Detail | None = None
    form: Form | None = None
    blocking: bool = False
    sparse: weakref.ref[Any] | None = None


class Collectives:
    def __init__(self, tape: Tape, ops: Ops, waits: Waits, rank: int) -> None:
        self._tape, self._ops, self._waits, self._rank = tape, ops, waits, rank
        self._counts: Counter[tuple[object, ...]] = Counter()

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
            detail.collective = collective = self._describe(form, effects, named, sends or receives)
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

    def _describe(self, form: Form, effects: Effects, named: dict[str, Any], payload: list[Value]) -> Collective:
        group = private.process_group(named.get("process_group", named.get("group_name")))
        groups = private.all_groups()
        ranks = groups.get(group) or list(range(group.size()))
        twins = [other for other, members in groups.items() if members == ranks]
        peer = ranks[named[form.peer]] if form.peer else None
        tag = named.get("tag", 0)
        line = (group.group_name, form.kind, peer, tag) if form.kind in ("send", "recv") else (group.group_name,)
        self._counts[line] += 1
        description = group.group_desc
        return Collective(
            kind=form.kind,
            ranks=tuple(ranks),
            bytes=sum(value.nbytes for value in payload),
            position=self._counts[line] - 1,
            group=twins.index(group) if group in twins else 0,
            reduce_op=reduce_op_name(named["reduce_op"]) if "reduce_op" in named else None,
            peer=peer,
            tag=tag,
            backend=str(dist.get_backend(group)) if group in groups else "",
            axis="" if description in ("default_pg", "undefined") else description.removeprefix("mesh_"),
            send_splits=tuple(named.get("input_split_sizes", ())),
            receive_splits=tuple(named.get("output_split_sizes", ())),
            coalesced="coalesced" in effects.name,
        )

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
        tape.place.recorded(op.effects.func, op.id, op.where[1])
        if op.form is None:
            return self._waits.run_deferred()
        flight = Flight(op.id, op.writes, op.where, functional=functional, sparse=op.sparse)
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
