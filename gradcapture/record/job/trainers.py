"""Finds the trainer's own number for a step, which differs from ours after a resume."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gradcapture.frameworks import registry
from gradcapture.torchapi.frames import variables
from gradcapture.torchapi.private import accelerate_is_in_use, hidden, loaded

_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
_TRANSFORMERS = "transformers.trainer"


class GlobalStep:
    """A step's global number is how many the job had finished before it, those before a checkpoint included."""

    def __init__(self, given: Callable[[], int] | None = None) -> None:
        self._given = given
        self._first: int | None = None

    def note_first_step(self, optimizers: Iterable[Any]) -> None:
        """An Accelerator keeps no such count, but Adam and its kin do, and `load_state` restores it."""
        self._first = None
        if self._given is None and accelerate_is_in_use():
            self._first = _count_updates(optimizers)

    def of(self, index: int) -> int | None:
        """The number of the step that is beginning."""
        if self._given is not None:
            with hidden():
                return int(self._given())
        if any(name in sys.modules for name in (_TRANSFORMERS, *_LIGHTNING)):
            callers = [item for name, item in variables() if name == "self"]
            for item in callers:
                if issubclass(type(item), loaded(_TRANSFORMERS, "Trainer")):
                    return item.state.global_step
                if issubclass(type(item), tuple(loaded(name, "Trainer") for name in _LIGHTNING)):
                    return item.global_step
        return None if self._first is None else self._first + index


def _count_updates(optimizers: Iterable[Any]) -> int | None:
    """How often they have stepped, by their own state. None if they keep no count."""
    counts = []
    for optimizer in optimizers:
        optimizer = registry.state_holder(registry.stepping_optimizer(optimizer))
        steps = [state["step"] for state in optimizer.state.values() if "step" in state]
        if steps and all(type(step) in (int, float, torch.Tensor) for step in steps):
            with hidden():
                counts.append(max(map(int, steps)))
        elif not optimizer.state and "betas" in optimizer.defaults:
            counts.append(0)
    return max(counts, default=None)
