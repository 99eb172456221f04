"""One simulated rank: what `gradcapture run` does differently in it."""

from __future__ import annotations

import dataclasses
import os
import sys
import traceback
from typing import NoReturn

from gradcapture.config import Config
from gradcapture.errors import GradcaptureError
from gradcapture.record.job.destination import Destination
from gradcapture.record.job.follower import Follower
from gradcapture.record.job.watcher import LoopOptions
from gradcapture.record.models import Models
from gradcapture.record.simulation.ending import end_process, watch_saves
from gradcapture.record.simulation.world import fake_process_groups
from gradcapture.text.notation import describe_error
from gradcapture.text.terminal import say
from gradcapture.torchapi.frames import is_users, user_frames
from gradcapture.torchapi.patches import Patches


class SimulatedRank:
    """Making one starts the capture, and fakes the world for the life of the process."""

    def __init__(self, config: Config, destination: Destination) -> None:
        self._fake = config.simulate.tensors == "fake"
        # Fingerprints of meaningless values would only mislead `check` and `diff`.
        capture = dataclasses.replace(config.capture, ranks=config.simulate.ranks, stats="none")
        # Steps stay open so that a loss logged after the update is among the step's invented values.
        options = LoopOptions(whole_job=True, keep_steps_open=self._fake, after_last_step=self._end_script)
        self.follower = Follower(dataclasses.replace(config, capture=capture), Models(None), None, options, destination)
        session = self.follower.session
        watcher = self.follower.watcher
        if session is None or watcher is None:
            raise GradcaptureError("the simulation was not started, because its capture cannot be written")
        self._session = session
        self._watcher = watcher
        patches = Patches()
        if self._fake:
            from gradcapture.record.simulation.fakes import FakeTensors

            FakeTensors(lambda: watcher.is_computing, self._note_invented_value).install(patches)
        fake_process_groups(patches, session.rank, int(os.environ["WORLD_SIZE"]))
        watch_saves(patches, self._before_save)

    def _note_invented_value(self) -> None:
        step = self._session.step
        if step is not None:
            message = f"the job read a number{_at_users_line()} that fake tensors do not have, so one was invented"
            step.tape.guarded(step.tape.gap, "invented_value", message, step.tape.writer.next_node)

    def _before_save(self) -> None:
        """The loop has ended before the last chosen step did, or saves as it goes, or has failed."""
        if not self.follower.is_active or not self._watcher.has_trained:
            return
        self._session.note(f"the script was stopped{_at_users_line()}, before it could save simulated weights")
        error = sys.exception()
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            self._end_script()
        traceback.print_exception(error)
        self.explain(error)
        self._end_script(error)

    def _end_script(self, error: Exception | None = None) -> NoReturn:
        status = 2
        try:
            self.follower.close(error)
            self.follower.destination.before_sudden_exit()
            status = 0 if error is None else 1
        except GradcaptureError as failure:
            say(str(failure))
        except BaseException:
            traceback.print_exc()
        finally:
            end_process(status)

    def explain(self, error: BaseException) -> None:
        """Say which line could not be simulated, and what would help."""
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
        where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        advice = "If it needs what another rank would have sent, capture a real job under torchrun"
        if self._fake:
            advice = f"If it needs a tensor's contents, set simulate.tensors=real. {advice}"
        self._session.note(f"the simulation stopped{where} with {describe_error(error)}. {advice}", every_rank=True)


def _at_users_line() -> str:
    frame = next(user_frames(), None)
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
