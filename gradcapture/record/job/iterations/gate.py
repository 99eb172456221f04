"""The dispatch mode that sees the ops around a captured step, so that its recording can begin or end at any of them."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from gradcapture.record.tape.corrections import Corrections
from gradcapture.record.tape.corrections.call import Call
from gradcapture.torchapi import private
from gradcapture.torchapi.dispatch_keys import switched_on
from gradcapture.torchapi.private import PassiveMode, never_compiled

OpListener = Callable[[Any, tuple[Any, ...]], contextlib.AbstractContextManager[Any] | None]
"""Given an op and its arguments, it may return a context in which to run the op."""


class Gate(PassiveMode):
    """It lies above the recorder's mode, which it can therefore put on or take off in the middle of an op.

    No mode can take itself off. So one that has lost its listener passes ops on until the next `lift`.
    """

    gradcapture_layer = private.ABOVE_RECORDER

    def __init__(self) -> None:
        super().__init__()
        self.listener: OpListener | None = None
        self.is_on = False
        self._in_listener = False
        self._corrections = Corrections(self)
        _gates.add(self)

    @never_compiled
    def lower(self) -> None:
        """The job is outside its model, backward and update."""
        if self.listener is not None and not self.is_on:
            private.set_mode(self, on=True)
            self.is_on = True

    @never_compiled
    def lift(self) -> None:
        if self.is_on and private.set_mode(self, on=False):
            self.is_on = False

    @never_compiled
    def notice(self, func: Any = None, args: tuple[Any, ...] = ()) -> contextlib.AbstractContextManager[Any] | None:
        """Tell the listener of an op, or of work that runs outside the dispatcher."""
        if self.listener is None or self._in_listener:
            return None
        self._in_listener = True
        try:
            return self.listener(func, args)
        finally:
            self._in_listener = False

    @never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with self.notice(func, args) or contextlib.nullcontext():
            is_subclass_op = any(map(private.has_own_dispatch, types))
            if private.watching_modes() or is_subclass_op or isinstance(func, private.HigherOrderOperator):
                return func(*args, **kwargs)
            return self._corrections.run(Call(func, args, kwargs), _run)  # with no recorder beneath to do that


def _run(call: Call) -> Any:
    with switched_on(call.layers) if call.layers else contextlib.nullcontext(), private.lazy_bits():
        return call.func(*call.args, **call.kwargs)


_gates: weakref.WeakSet[Gate] = weakref.WeakSet()


def _lift_in_forked_child() -> None:
    for gate in _gates:
        gate.listener = None
        gate.lift()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_lift_in_forked_child)
