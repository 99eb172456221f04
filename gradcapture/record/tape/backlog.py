"""The quick way for the ops that no observer looks out for: note the bare facts now, and make records of many at once.

Between two ops, torch's own code pushes ours out of the processor's caches. The same Python runs more than twice as
fast in a loop, and each call or object saved here shows in the benchmark. `Tape.guarded` works off the backlog first,
so the rest of the recorder never sees that there is one. `Ops` makes the same records, and a test holds the two equal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradcapture import signals
from gradcapture.analysis.flow import ITEM
from gradcapture.ir import Value
from gradcapture.record.tape.backlog_writer import QueuedAction
from gradcapture.record.tape.measurements import copy_of
from gradcapture.record.tape.ops import Ops
from gradcapture.record.tape.tape import Tape
from gradcapture.record.tape.values import RawTensor
from gradcapture.store.records import TENSOR, Context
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


def _crosses(effects: Effects, raws: list[RawTensor], kwargs: dict[str, Any]) -> bool:
    """Whether an op may take data from one device to another."""
    if not raws:
        return False
    device = raws[0][0].storage.device
    if effects.name == ITEM:
        return device != "cpu"
    return raws[-1][0].storage.device != device or ("device" in kwargs and str(kwargs["device"]) != device)


class Backlog:
    def __init__(self, tape: Tape, ops: Ops) -> None:
        self._tape = tape
        self._ops = ops
        self._tracker = tape.tracker
        self._queue = tape.values.queue
        self._known = tape.values.known
        self._look = tape.values.look
        self._observed = tape.interest.storages
        self._autograd = tape.interest.autograd
        self._op_stats = tape.op_stats
        self._has_accelerator = tape.tracker.streams.kind is not None
        self._home_streams = tape.tracker.streams.homes

    def takes(self, effects: Effects) -> bool:
        tape = self._tape
        if effects.may_draw and tape.named_stats:  # its generator's state has to be read first
            return False
        return effects.simple and effects.name not in tape.interest.names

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
        if self._has_accelerator and (raw_context[6] not in self._home_streams or _crosses(effects, raws, kwargs)):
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
            self._tape.guarded(self._tape.backlog_writer.write)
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
        storage = raw[0].storage
        raw_context = self._tracker.raw_context(storage.device)
        if storage in self._observed or raw_context[6] not in self._home_streams:
            return False
        thread = self._tracker.thread
        self._queue.append(QueuedAction(action, raw, thread, thread.scopes[-1], raw_context))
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
