"""Counts a job's steps as its user would, and has the chosen ones recorded. docs/recording.md gives the rules."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gradcapture.frameworks.modules import has_parameters, parameters
from gradcapture.record.job.events import Events
from gradcapture.record.job.session import Session
from gradcapture.record.job.trainers import GlobalStep
from gradcapture.record.models import any_model_in_sight
from gradcapture.record.observers.ledger import optimizer_parameters
from gradcapture.text.notation import describe_error
from gradcapture.torchapi import private


@dataclass
class Progress:
    """How far the open step has got."""

    preview: bool = False
    """It began with a pass without gradients before any training, and is kept only if no training follows."""
    forward: bool = False
    backward: bool = False
    updated: bool = False
    roots: set[int] = field(default_factory=set)
    optimizers: set[int] = field(default_factory=set)

    @property
    def trained(self) -> bool:
        return self.forward or self.backward or self.updated


class Watcher:
    def __init__(self, session: Session, optimizers: list[Any] | None, count_to_the_end: bool) -> None:
        """With `optimizers`, only their updates end steps. `count_to_the_end` keeps counting after the last chosen."""
        self._session, self._capture = session, session.config.capture
        self._given = optimizers is not None
        self._optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        if optimizers is None and not count_to_the_end:
            optimizers = [item for item in gc.get_objects() if issubclass(type(item), torch.optim.Optimizer)]
        self._optimizers.update(dict.fromkeys(optimizers or ()))
        self._had_optimizer = bool(optimizers)
        self._count_to_the_end = count_to_the_end
        self._trained: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.index = 0
        """The open step, or the next one."""
        self._open: Progress | None = None
        self._manual = self._previewed = self._ever_updated = self._detached = False
        self._blind = False
        """The job's forward passes go through no module that we can see, so each step starts when the last ends."""
        self._ours = True
        self.lingers = False
        """Keep every captured step open until the next one begins."""
        self._paused = False
        """A trainer has said that the job is between two steps."""
        self.global_step = GlobalStep()
        self.before_recording: Callable[[], None] = lambda: None
        self.after_last_step: Callable[[], None] = lambda: None
        self._events = Events(session, self)
        session.settle = self._settle

    def _begin(self, module: nn.Module | None, preview: bool = False) -> Progress:
        if self._paused:
            return Progress()
        self._open = progress = Progress(preview)
        session = self._session
        self._events.bind_thread()
        if not session.stopped:
            session.reached(self.index)
            if self.index == 0:
                self.global_step.note_first_step(self._optimizers)
            if self._capture.wants_step(self.index):
                self.before_recording()
                step = session.begin(self.index, self._events.engine_code, self.global_step.of(self.index))
                step.tape.guarded(step.start, module, list(self._optimizers))
        return progress

    def _end(self, interruption: str | None = None) -> None:
        progress, self._open = self._open, None
        if progress is None:
            return
        session, recorded = self._session, self._session.step is not None
        session.end(interruption)
        if progress.trained or interruption:
            if recorded:
                with session.guard():
                    session.keep(self.index)
            self.index += 1
        elif progress.preview:
            self._previewed = True
        elif recorded:
            session.discard(self.index)
        if session.stopped or not self._capture.wants_after(self.index - 1):
            session.seal()
            if not self._count_to_the_end:
                self._detach()
            self.after_last_step()

    @property
    def is_computing(self) -> bool:
        """The job is in its model, a backward pass or an update, and not, say, loading data."""
        return self._events.is_computing

    def _detach(self) -> None:
        self._detached = True
        self._events.remove()

    def _is_over(self) -> bool:
        """Whether new work begins a new step: after the update, or without optimizers, after backward."""
        progress = self._open
        if progress is None or self._manual:
            return False
        return progress.updated or (progress.backward and not self._optimizers)

    def _current(self, module: nn.Module | None = None) -> Progress:
        """The step to which new training work belongs."""
        if self._is_over():
            self._end()
        return self._open or (Progress() if self._detached else self._begin(module))

    def is_model(self, module: nn.Module) -> bool:
        """Losses and data transforms are modules too, and must not begin a step."""
        return id(module) in self._trained or has_parameters(module)

    def forward(self, module: nn.Module | None) -> None:
        with_gradients = torch.is_grad_enabled() or private.in_function_forward()
        progress = self._open
        if progress and not progress.trained and not self._manual:
            again = progress.preview and id(module) in progress.roots
            if again or (self._blind and self.index == 0):
                self._end()
        self._blind = False
        if with_gradients:
            progress = self._current(module)
            progress.forward, progress.preview = True, False
            if module is not None:
                self._trained[id(module)] = module
            return
        if self._is_over():
            self._end()
        if self._open is None and not self._detached:
            if self._optimizers and not self._is_trained(module):
                self._begin(module)  # a teacher, or a frozen encoder
            elif self.index == 0 and not self._previewed:
                self._begin(module, preview=True)
        if self._open is not None:
            self._open.roots.add(id(module))

    def _is_trained(self, module: nn.Module | None) -> bool:
        if module is None:
            return True
        known = {id(param) for optimizer in self._optimizers for param in optimizer_parameters(optimizer)}
        known.update(id(p) for root in self._trained.values() for p in parameters(root) if p.requires_grad)
        return any(id(param) in known for param in parameters(module))

    def backward(self) -> None:
        progress = self._open
        if progress is None or (self._blind and progress.backward and self._is_over()):
            self._blind = True
            progress = self._current()
            if step := self._session.step:
                message = "the forward pass called no nn.Module, and was over before the step was seen to begin"
                step.tape.guarded(step.tape.gap, "missed_forward", message)
        progress.backward = True

    def exchange(self) -> None:
        """A pipeline stage receives before it calls its model. The sender's step must begin by the same rule."""
        if not (self._open and self._open.backward and not self._open.updated):
            self._current().preview = False

    def optimizer_made(self, optimizer: Any) -> None:
        if self._given:
            return
        self._optimizers[optimizer], self._had_optimizer = None, True
        if self._open is None and self.index == 0 and not any_model_in_sight():
            self._blind = not any(isinstance(p, nn.Parameter) for p in optimizer_parameters(optimizer))
            if self._blind:
                self._begin(None)

    def before_update(self, optimizer: Any) -> None:
        self._ours = not self._given or optimizer in self._optimizers
        if self._ours:
            self._optimizers[optimizer] = None
            # An optimizer with a closure runs the forward pass itself. One with nothing to apply is no step.
            if self._open and id(optimizer) in self._open.optimizers and self._is_over() and not self._events.inside:
                self._end()
            if self._open is None and not self._detached:
                self._begin(None)
            if self._open is not None:
                self._open.optimizers.add(id(optimizer))

    def after_update(self, may_end: bool) -> None:
        progress, step = self._open, self._session.step
        if progress is None or not self._ours:
            return
        if not progress.trained and not self._blind and not self._manual:
            return self._end()
        progress.updated = self._ever_updated = True
        if self._manual or not may_end:
            return
        whole = step is not None and step.tape.guarded(step.update_is_whole)
        if self._blind and (whole or step is None):
            self._end()
            self._current()
        elif whole and step is not None and (self.lingers or self._capture.wants_step(self.index + 1)):
            step.tape.guarded(step.seal)  # it stays open, so that nothing falls between two captured steps
        elif whole or (step is not None and self._session.stopped):
            self._end()

    def _settle(self) -> bool:
        if self._events.is_training_thread() and self._is_over():
            self._end()
        return self._open is None and not self._capture.wants_after(self.index - 1)

    def mark(self, inside_step: bool) -> None:
        """The job says that a step begins or ends here. Nothing between its steps is recorded."""
        self._manual, self._paused = True, not inside_step
        if self._detached or self._session.closed:
            return
        with self._session.guard():
            self._end()
            if inside_step:
                self._current()

    def withdraw(self) -> bool:
        """Take back a capture that has seen no training. False if it has."""
        if self.index or (self._open and self._open.trained) or self._session.closed:
            return False
        self._open = None
        self._session.withdraw()
        self._detach()
        return True

    def close(self, error: BaseException | None) -> None:
        """The job is over, because of `error` if there is one."""
        session = self._session
        if session.closed:
            return
        failure = None if error is None else describe_error(error)
        self.after_last_step = lambda: None
        try:
            progress, index, recorded = self._open, self.index, session.step is not None
            between = progress is None or progress.updated
            with session.guard():
                self._end(None if between or not failure else f"the job raised {failure} during this step")
                if self._previewed and self.index == 0 and self._capture.wants_step(0):
                    session.keep(0)
            if failure and (between or not recorded) and session.config.simulate.world_size is None:
                session.note(self._advice(index if progress else index - 1, between), every_rank=True)
            elif not failure and not session.stopped:
                self._explain_missing_steps()
        finally:
            self._detach()
            session.close(failure)

    def _advice(self, step: int, between: bool) -> str:
        if self._detached and not self._count_to_the_end:
            return "the job failed after its last captured step; capture.steps=all capture.keep=2 would catch it"
        if step < 0:
            return (
                "the job failed before its first step; to capture what it did, put it in `with gradcapture.capture():`"
            )
        if not between:
            return f"the job failed in step {step}, which was not captured; 'capture.steps=[{step}]' would catch it"
        if self._capture.wants_step(step) and self._capture.wants_step(step + 1):
            return f"the job failed after the update of step {step}, whose graph ends with the ops that ran since"
        setting = f"'capture.steps=[{step},{step + 1}]'"
        return f"the job failed between steps {step} and {step + 1}, outside the capture; {setting} would catch it"

    def _explain_missing_steps(self) -> None:
        note, steps = self._session.note, self._capture.steps
        if self.index == 0:
            if self._previewed:
                first = (
                    "step 0 is its first forward pass" if self._capture.wants_step(0) else "capture step 0 to see one"
                )
                note(f"the job ran no backward pass and no optimizer step; {first}")
            else:
                note(
                    "nothing was captured, because this process called no nn.Module with parameters and ran no "
                    "backward pass. If the script starts its own workers, call gradcapture.attach in them, or have "
                    "torchrun start them: `torchrun --nproc-per-node N -m gradcapture run SCRIPT`"
                )
            return
        if not self._ever_updated:
            rule = "all its work counts as one step" if self._had_optimizer else "each backward pass counts as a step"
            if not self._manual:
                note(f"no optimizer stepped, so {rule}")
        missing = [step for step in steps if step >= self.index] if steps != "all" else []
        if missing:
            count = f"{self.index} step{'s' * (self.index != 1)}"
            note(f"the job ended after {count}, before capture.steps {missing}; its last was step {self.index - 1}")
