"""The states of a `Session`, a `Watcher` and a `Recording`, and how one leads to the next."""

from __future__ import annotations

from enum import Enum, auto


class SessionState(Enum):
    """It only moves down this list. A rank that is not captured, or cannot write, is CLOSED from the start."""

    ACTIVE = auto()
    STOPPED = auto()
    """A failure has ended the recording. The manifest is still to be finished."""
    CLOSED = auto()
    """Nothing more is written."""


class Boundaries(Enum):
    """What begins and ends steps.

    MODULE_CALLS    -> NO_MODULE_SEEN   a backward pass outside any step, or an optimizer of plain tensors
    NO_MODULE_SEEN  -> MODULE_CALLS     a forward pass
    any             -> MARKED, PAUSED   the job marks a step. There is no way back to the first two.
    """

    MODULE_CALLS = auto()
    """A step begins at a call of the model, and ends with the update."""
    NO_MODULE_SEEN = auto()
    """The job's forward passes go through no module that we can see, so each step begins when the last ends."""
    MARKED = auto()
    """Only the job's marks end steps."""
    PAUSED = auto()
    """As MARKED, and a trainer has said that the job is between two steps."""

    def __init__(self, value: int) -> None:
        self.set_by_job = self.name in ("MARKED", "PAUSED")


class StepStage(Enum):
    """How far the open step has got. The `after_` methods are all the transitions, and none leads back."""

    BEGUN = auto()
    """Nothing has trained yet. It began with a teacher's pass, a pipeline's exchange, a mark or an optimizer."""
    FORWARD = auto()
    BACKWARD = auto()
    UPDATED_WITHOUT_BACKWARD = auto()
    UPDATED = auto()

    def __init__(self, value: int) -> None:
        # Attributes and not properties, because every step of the job reads them, captured or not.
        self.has_trained = self.name != "BEGUN"
        self.has_updated = self.name in ("UPDATED_WITHOUT_BACKWARD", "UPDATED")

    def after_forward(self) -> StepStage:
        """The pass is one with gradients."""
        return self if self.has_trained else StepStage.FORWARD

    def after_backward(self) -> StepStage:
        return StepStage.UPDATED if self.has_updated else StepStage.BACKWARD

    def after_update(self) -> StepStage:
        if self is StepStage.BACKWARD or self is StepStage.UPDATED:
            return StepStage.UPDATED
        return StepStage.UPDATED_WITHOUT_BACKWARD


class OpenStep:
    """The step that the job is in, whether or not it is recorded."""

    __slots__ = ("is_whole", "stage", "stepped_optimizers")

    def __init__(self) -> None:
        self.stage = StepStage.BEGUN
        self.is_whole = False
        """It is recorded, and the optimizers that have stepped cover every gradient."""
        self.stepped_optimizers: set[int] = set()
        """Their ids."""


class RecordingStage(Enum):
    """Which part of a chosen step is being recorded. The gate is on in WAITING, HEAD and TAIL."""

    OFF = auto()
    WAITING = auto()
    """The next step is chosen, and its iteration has not begun."""
    HEAD = auto()
    """From the top of the iteration to its first training pass."""
    CORE = auto()
    """From there to the update. A further update in the same iteration leads back here from TAIL."""
    TAIL = auto()
    """From the update to the bottom of the iteration."""


class OptimizerUse(Enum):
    """The most that the job has been seen to do with an optimizer. It only moves down this list."""

    NONE = auto()
    MADE = auto()
    STEPPED = auto()
