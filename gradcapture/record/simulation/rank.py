"""One simulated rank: what `gradcapture run` does differently in it."""

from __future__ import annotations

import dataclasses
import os
import traceback

from gradcapture.config import Config
from gradcapture.record.job.session import Session
from gradcapture.record.job.watcher import LoopOptions, Watcher
from gradcapture.record.simulation.world import fake_process_groups
from gradcapture.text.notation import describe_error
from gradcapture.torchapi.frames import is_users, user_frames
from gradcapture.torchapi.patches import Patches


class SimulationDone(SystemExit):
    """Ends the script after the last chosen step, before it can save weights that mean nothing."""


def settings(config: Config) -> Config:
    """Fingerprints of meaningless values would only mislead `check` and `diff`."""
    capture = dataclasses.replace(config.capture, ranks=config.simulate.ranks, stats="none")
    return dataclasses.replace(config, capture=capture)


def loop_options(config: Config) -> LoopOptions:
    # Steps stay open so that a loss logged after the update is among the step's invented values.
    return LoopOptions(whole_job=True, keep_steps_open=config.simulate.tensors == "fake", after_last_step=_end_script)


def _end_script() -> None:
    raise SimulationDone(0)


class SimulatedRank:
    def __init__(self, session: Session, watcher: Watcher) -> None:
        self._session = session
        self._fake = session.config.simulate.tensors == "fake"
        patches = Patches()  # for the life of the process
        if self._fake:
            from gradcapture.record.simulation.fakes import FakeTensors

            FakeTensors(lambda: watcher.is_computing, self._note_invented_value).install(patches)
        fake_process_groups(patches, session.rank, int(os.environ["WORLD_SIZE"]))

    def _note_invented_value(self) -> None:
        step = self._session.step
        if step is not None:
            frame = next(user_frames(), None)
            where = f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
            message = f"the job read a number{where} that fake tensors do not have, so one was invented"
            step.tape.guarded(step.tape.gap, "invented_value", message, step.tape.writer.next_node)

    def explain(self, error: BaseException) -> None:
        """Say which line could not be simulated, and what would help."""
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        if self._fake:
            advice = "If it needs a tensor's contents, set simulate.tensors=real"
        else:
            advice = "If it needs what another rank would have sent, capture a real job under torchrun"
        self._session.note(f"the simulation stopped{where} with {describe_error(error)}. {advice}", every_rank=True)
