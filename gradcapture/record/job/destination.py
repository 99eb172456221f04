"""What a capture needs from whoever sends it elsewhere. `integrations/wandb` is the one such place."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from gradcapture.config import Config

EndWaitingStep = Callable[[], bool]
"""Ends a step that only waits for the next to begin, and says whether no chosen step is left."""


class Publisher(Protocol):
    """Sends one capture."""

    def step_begins(self, end_waiting_step: EndWaitingStep | None) -> None:
        """A step is about to be recorded. Call `end_waiting_step` if the capture is needed before the job ends."""

    def start(self) -> None:
        """This rank's files are finished. Must return at once."""

    def close(self) -> None:
        """Wait until the capture is sent."""


class Destination(Protocol):
    def publisher(self, config: Config, folder: Path, ranks: list[int], node_ranks: list[int]) -> Publisher | None:
        """Asked on the first captured rank of each node. None if `config` sends nothing."""

    def for_worker(self) -> Destination:
        """The same, for a process that the job starts. It is pickled."""

    def before_sudden_exit(self) -> None:
        """The process will end without its exit handlers. Send what they would have sent."""
