"""The quick way for the ops that no observer looks out for: note the bare facts now, and make records of many at once.

Between two ops, torch's own code pushes ours out of the processor's caches. The same Python runs more than twice as
fast in a loop, and each call or object saved here shows in the benchmark. `Tape.guarded` works off the backlog first,
so the rest of the recorder never sees that there is one. `Ops` makes the same records, and a test holds the two equal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from msgspec import Struct
from torch import Tensor
from torch.nn import Parameter

from gradcapture import signals
from gradcapture.ir import Value
from gradcapture.record.tape.context import RawContext, Scope, ThreadState
from gradcapture.record.tape.forms import completed
from gradcapture.record.tape.measurements import copy_of
from gradcapture.record.tape.ops import Ops
from gradcapture.record.tape.tape import Tape
from gradcapture.record.tape.values import LiveStorage, RawTensor
from gradcapture.store.records import TENSOR, Context, Detail, NodeRecord
from gradcapture.torchapi.arguments import CONSTANTS, PLAIN
from gradcapture.torchapi.effects import Effects
from gradcapture.torchapi.fingerprint.host import Copy
from gradcapture.torchapi.private import facts, next_sequence_nr, torch_function_mode_is_on

DECLINED = object()
_SIMPLE = {*PLAIN, *CONSTANTS}
_MAX_WAITING = 96
"""Enough to warm the caches, and too few to wake the garbage collector."""


class _Unusual(Exception):
    """An argument or result that only `Ops` can record."""


class _Action(Struct, gc=False):
    action: Callable[[Value, Context], None]
    raw: RawTensor
    thread: ThreadState
    scope: Scope
    raw_context: RawContext


class Backlog:
    def __init__(self, tape: Tape, ops: Ops) -> None:
        self._tape, self._ops, self._tracker = tape, ops, tape.tracker
        self._queue, self._known, self._look = tape.values.queue, tape.values.known, tape.values.look
        self._observed, self._autograd = tape.interest.storages, tape.interest.autograd
        self._op_stats = tape.op_stats
        tape.catch_up = self._write_queued

    def takes(self, effects: Effects) -> bool:
        tape = self._tape
        return effects.simple and effects.name not in tape.interest.names and not (effects.random and tape.named_stats)

    def run(self, effects: Effects, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op and note it, or do neither and return DECLINED. Takes no lock, and holds on to no tensor."""
        arguments: list[Any] = []
        raws: list[RawTensor] = []
        try:
            for argument in args:
                kind = type(argument)
                if kind is Tensor or kind is Parameter:
                    known = self._known[id(argument.untyped_storage())]
                    if known.storage in self._observed or known() is None:
                        return DECLINED
                    raws.append((known, facts(argument), argument.stride(), argument.storage_offset()))
                    arguments.append(TENSOR)
                elif kind in _SIMPLE or (kind is list and argument and type(argument[0]) is int):
                    arguments.append(argument)
                else:
                    arguments.append(self._sequence(argument, raws, False))
            if kwargs and not _SIMPLE.issuperset(map(type, kwargs.values())):
                return DECLINED
            device = raws[0][0].storage.device if raws else str(kwargs.get("device") or "cpu")
            raw_context = self._tracker.raw_context(device, 3)
        except Exception as error:  # a storage that is new to us, or a sparse or nested tensor
            signals.pass_on(error)
            return DECLINED
        if raw_context[0] in self._autograd or (self._op_stats and device != "cpu"):
            return DECLINED
        thread, number = self._tracker.threads[get_ident()], next_sequence_nr()

        try:
            result = effects.run(*args, **kwargs)
        except BaseException:
            self._tape.guarded(self._ops.raised_unannounced, effects, args, kwargs)
            raise

        try:
            returned: Any = TENSOR
            made: Any = None  # it returned its first argument
            if type(result) is not Tensor and type(result) is not Parameter:
                made = []
                returned = result if type(result) in PLAIN else self._sequence(result, made, True)
            elif not effects.in_place or result is not args[0]:
                made = (self._look(result, True),)
            copies = self._copy_results(effects, raws, made) if self._op_stats else None
            moment = thread, thread.scopes[-1], raw_context, number
            self._queue.append((effects, arguments, kwargs, raws, returned, made, copies, moment))
        except BaseException as error:
            if not isinstance(error, Exception) or signals.from_handler(error):
                self._tape.interrupt()
                raise
            self._tape.guarded(self._ops.ran_unannounced, effects, args, kwargs, result)
        if len(self._queue) > _MAX_WAITING:
            self._tape.guarded(self._write_queued)
        return result

    def _copy_results(
        self, effects: Effects, raws: list[RawTensor], made: Sequence[RawTensor] | None
    ) -> dict[int, Copy]:
        """What the op wrote, by position, since it may be overwritten before its turn to be fingerprinted."""
        if made is None:
            return {0: copy_of(raws[0])}
        if effects.mutates:
            raise _Unusual
        first = raws and raws[0][0]
        return {position: copy_of(each) for position, each in enumerate(made, len(raws)) if each[0] is not first}

    def later(self, action: Callable[[Value, Context], None], tensor: Tensor) -> bool:
        """Call `action` in its turn among the ops, with a tensor's value and the context. False if it cannot wait."""
        if not self._tape.fast_path_ok or self._op_stats or type(tensor) is not Tensor or torch_function_mode_is_on():
            return False
        try:
            raw = self._look(tensor, False)
        except Exception as error:
            signals.pass_on(error)
            return False
        if raw[0].storage in self._observed:
            return False
        thread = self._tracker.thread
        self._queue.append(_Action(action, raw, thread, thread.scopes[-1], self._tracker.raw_context("cpu")))
        return True

    def _sequence(self, items: Any, raws: list[RawTensor], made: bool) -> list[Any]:
        if type(items) is not list and type(items) is not tuple:
            raise _Unusual
        taken = []
        for item in items:
            if type(item) is Tensor or type(item) is Parameter:
                raws.append(self._look(item, made))
                taken.append(TENSOR)
                if not made and raws[-1][0].storage in self._observed:
                    raise _Unusual
            elif type(item) in PLAIN:
                taken.append(item)
            else:
                raise _Unusual
        return taken

    def _write_queued(self) -> None:
        tape, queue, forms = self._tape, self._queue, self._ops.forms
        table, writer, written = tape.values, tape.writer, tape.written
        resolve, last_scope, last_raw_context = table.resolve, None, None
        while queue:
            entry = queue.popleft()
            if type(entry) is LiveStorage:
                table.died(entry)
                continue
            if type(entry) is _Action:
                last_scope, where = None, self._tracker.resolve(entry.thread, entry.scope, entry.raw_context)
                entry.action(resolve(entry.raw, False), where[1])
                continue
            effects, arguments, kwargs, raws, returned, made, copies, (thread, scope, raw_context, number) = entry
            form = forms.find(effects, arguments, kwargs)
            ids, storages = [], []
            for raw in raws:
                value = resolve(raw, False)
                ids.append(value.id)
                storages.append(value.storage)

            if scope is not last_scope or raw_context != last_raw_context:
                last_scope, last_raw_context = scope, raw_context
                forward, context = self._tracker.resolve(thread, scope, raw_context)
                context_number = writer.context(context)
            if number != thread.sequence_nr:
                wanted = raw_context[3] and effects.name != "detach"
                thread.claim_nodes(number, effects.func, wanted and any(raw[1][3] for raw in raws))

            if made is None:
                new = [False]
                ids.append(ids[0])
            else:
                first_new, new = table.storages, []
                for raw in made:
                    for position, given in enumerate(raws):
                        if given[1][2] == raw[1][2]:  # it returned this argument
                            ids.append(ids[position])
                            break
                    else:
                        ids.append(resolve(raw, True).id)
                    storages.append(raw[0].storage)
                    new.append(raw[0].storage.id >= first_new)
            outcome = new[0] if returned is TENSOR else forms.key((returned, new))
            whole = form.completed.get(outcome)
            if whole is None:
                signature = completed(form.signature, effects, len(raws), returned, new)
                whole = form.completed[outcome] = writer.signature(signature), signature.writes

            if table.freed:
                table.write_freed()
            node = writer.next_node
            detail = None
            if copies and whole[1]:
                detail = Detail(stats=tuple(tape.measurements.take_copy(copies[position]) for position in whole[1]))
            writer.add(NodeRecord(whole[0], context_number, ids, forward, detail))
            writer.next_node = node + 1
            for position in whole[1]:
                written[storages[position]] = node
            thread.recorded(effects.func, node, context)
