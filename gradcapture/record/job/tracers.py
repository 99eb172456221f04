"""Keeps the recorder out of tracers and exporters. They run the model, but that is no part of training."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from gradcapture.record.job.session import Session
from gradcapture.record.step import Step
from gradcapture.torchapi import private
from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.tracers import watch_tracers


def stay_out_of_tracers(patches: Patches, session: Session) -> None:
    watch_tracers(patches, functools.partial(_unrecorded, session))


def _unrecorded(session: Session, original: Any) -> Any:
    def trace(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        step = session.step
        with contextlib.ExitStack() as stack:
            if step is not None and private.mode_is_on(step.mode):
                stack.enter_context(_paused(step))
            stack.enter_context(private.left_to_tracer())
            return original(*args, **kwargs)

    return trace


@contextlib.contextmanager
def _paused(step: Step) -> Iterator[None]:
    """The hooks on parameters and on torch's methods would still see what the tracer does."""
    tape = step.tape
    before = tape.guarded(step.writes_to_models)
    tape.pause(True)
    try:
        yield
    finally:
        tape.pause(False)
        if tape.guarded(step.writes_to_models) != before:
            tape.guarded(tape.gap, "unseen_write", "a tracer or exporter ran the model, and changed its state")
