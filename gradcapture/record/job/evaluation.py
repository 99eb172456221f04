"""Tells an evaluation that the job runs without `no_grad` from the forward pass of its next step."""

from __future__ import annotations

from torch import nn

from gradcapture.record.job.iterations import positions
from gradcapture.record.job.iterations.positions import Position


class EvalMode:
    """A model's `eval()` is a sign of evaluation only in a job that has never trained in that mode."""

    def __init__(self) -> None:
        self._is_sign = True
        self._training_positions: set[Position] = set()
        """Where the first step called a model. A job that forgets `train()` after an evaluation still trains there."""
        self._is_evaluating = False
        """The latest pass was taken for evaluation."""

    def note_training_pass(self, module: nn.Module | None, in_first_step: bool) -> None:
        self._is_evaluating = False
        if module is not None and not module.training:
            self._is_sign = False
        elif in_first_step and self._is_sign:
            self._training_positions.add(positions.here())

    def note_backward(self) -> bool:
        """Returns whether it follows a pass that was wrongly taken for evaluation."""
        was_wrong = self._is_evaluating
        if was_wrong:
            self._is_evaluating = False
            self._is_sign = False
        return was_wrong

    def evaluates(self, module: nn.Module | None) -> bool:
        """Asked of a pass with gradients that comes between an update and the next step."""
        if not self._is_sign or module is None or module.training or not self._training_positions:
            return False
        self._is_evaluating = positions.here() not in self._training_positions
        return self._is_evaluating
