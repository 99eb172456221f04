"""The dispatch mode: it runs every op exactly as asked, and tells the step about it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from gradcapture import signals
from gradcapture.record.tape.backlog import DECLINED
from gradcapture.record.tape.corrections import Corrections
from gradcapture.record.tape.corrections.call import Call
from gradcapture.record.tape.corrections.layers import calls_other_ops
from gradcapture.torchapi import private
from gradcapture.torchapi.dispatch_keys import switched_on
from gradcapture.torchapi.effects import Effects, as_opaque, effects_of
from gradcapture.torchapi.private import (
    HigherOrderOperator,
    PassiveMode,
    has_own_dispatch,
    is_tracing,
    modes_beneath,
    never_compiled,
    torch_function_mode_is_on,
)

if TYPE_CHECKING:
    from gradcapture.record.step import Step


class RecordingMode(PassiveMode):
    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step: Step | None = step
        """None once the step is over. A thread that we cannot reach may still have the mode on its stack."""
        self._quick: dict[int, Effects] = {}
        """The operators that the backlog takes, by id, because hashing an operator runs Python code."""
        self._corrections = Corrections(self)
        self._formulas = self._corrections.formulas

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        step = self.step
        if step is None or (modes_beneath() and is_tracing() and not step.regions.is_tracing()):
            return func(*args, **kwargs)
        try:
            effects = self._quick.get(id(func)) or self._learn(step, func)
            # A torch function mode would see the backlog look at the tensors.
            if effects and step.tape.fast_path_ok and not torch_function_mode_is_on():
                formula = self._formulas.get(id(func))
                if formula is None or not formula.applies(args):
                    result = step.backlog.run(effects, args, kwargs)
                    if result is not DECLINED:
                        return result
            return self._record(step, func, types, args, kwargs)
        except BaseException as error:
            # The job may catch it and go on, and nobody knows whether the op ran.
            if isinstance(error, KeyboardInterrupt) or signals.from_handler(error):
                step.tape.guarded(step.tape.gap, "interrupted", "a signal came during an op, which may be missing")
            raise

    def _record(self, step: Step, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not step.tape.active:
            return func(*args, **kwargs)
        guarded = step.tape.guarded
        if isinstance(func, HigherOrderOperator):
            return step.regions.higher_order(func, args, kwargs)
        effects = effects_of(func)
        call = Call(func, args, kwargs)
        if types and any(map(has_own_dispatch, types)):
            # DTensor and its like come back here with their local ops and collectives.
            guarded(step.subclass_op, func, args)
            self._corrections.note_subclass_op(call, types)
            return NotImplemented
        if effects.scope:
            guarded(step.label, effects.name, args)
        if effects.scope or effects.noise:
            return func(*args, **kwargs)
        return self._corrections.run(call, functools.partial(self._run, step))

    def _run(self, step: Step, call: Call) -> Any:
        guarded = step.tape.guarded
        effects = effects_of(call.func)
        recorder = step.collectives if effects.communicates else step.ops
        op = guarded(recorder.before, as_opaque(effects) if call.opaque else effects, call.args, call.kwargs)
        try:
            if call.layers:
                with switched_on(call.layers), private.lazy_bits():
                    result = effects.run(*call.args, **call.kwargs)
            elif op and step.tape.values.has_complex and any(value.dtype[:3] == "com" for value in op.values):
                with private.lazy_bits():
                    result = effects.run(*call.args, **call.kwargs)
            else:
                result = effects.run(*call.args, **call.kwargs)
        except BaseException:
            if op is not None:
                guarded(recorder.raised, op)
            raise
        if op is not None:
            guarded(recorder.after, op, result)
        return result

    def _learn(self, step: Step, func: Any) -> Effects | None:
        if isinstance(func, HigherOrderOperator) or not step.tape.active:
            return None
        try:
            effects = effects_of(func)
        except Exception as error:
            signals.pass_on(error)
            with step.tape.lock:
                step.tape.fail(error)
            return None
        if not step.backlog.takes(effects) or calls_other_ops(func):
            return None
        return self._quick.setdefault(id(func), effects)
