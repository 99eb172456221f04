"""Follows a script into the workers that it starts itself.

There are two ways that we know: `torch.multiprocessing.spawn`, and running the script again with a rank in its
environment, as Lightning's DDP does. A worker's capture begins when it joins a process group, which gives it its rank.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
import torch.multiprocessing

from gradcapture.config import Config
from gradcapture.record.models import Models
from gradcapture.torchapi.patches import Patches

if TYPE_CHECKING:
    from gradcapture.record.job.follower import Follower

_ROLL = "GRADCAPTURE_WORKER_OF"
NO_GROUP = (
    "this process is one of several, or started workers, and none of them joined a process group. Start the ranks "
    "with `torchrun --nproc-per-node N -m gradcapture run SCRIPT`, or call gradcapture.attach in each worker"
)


@dataclass
class Roll:
    """A scratch folder through which workers tell their parent that they are being captured."""

    path: str

    @staticmethod
    def inherited() -> Roll | None:
        path = os.environ.pop(_ROLL, None)
        return Roll(path) if path else None

    def answer(self) -> None:
        with contextlib.suppress(OSError):
            os.mkdir(os.path.join(self.path, "started"))

    def answered(self) -> bool:
        return os.path.isdir(os.path.join(self.path, "started"))


@dataclass
class CapturedWorker:
    """Stands in for the function that `spawn` calls in each worker."""

    function: Callable[..., Any]
    config: Config
    roll: Roll

    def __call__(self, *args: Any) -> Any:
        from gradcapture.errors import is_clean_exit
        from gradcapture.record.job.follower import Follower

        follower = Follower(self.config, Models(None), None, whole_job=True, roll=self.roll)
        try:
            return self.function(*args)
        finally:
            error = sys.exception()
            follower.close(None if is_clean_exit(error) else error)


class Workers:
    def __init__(self, follower: Follower, patches: Patches) -> None:
        self._follower = follower
        self._roll: Roll | None = None
        for owner in (torch.multiprocessing, inspect.getmodule(torch.multiprocessing.spawn)):
            patches.wrap(owner, "start_processes", self._watch_spawn)
        patches.wrap(subprocess.Popen, "__init__", self._watch_popen)

    def _hand_over(self) -> Roll | None:
        """Leave the capture's folder to the workers, unless this process is a rank in its own right by now."""
        follower = self._follower
        if not follower.is_here or dist.is_initialized():
            return None
        if self._roll is not None and self._roll.answered():
            return None
        if not follower.withdraw():
            if follower.session is not None:
                follower.session.note("the workers that the script started after training had begun were not captured")
            return None
        self._roll = self._roll or Roll(tempfile.mkdtemp(prefix="gradcapture-"))
        return self._roll

    def _watch_spawn(self, original: Any) -> Any:
        def start_processes(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            roll = self._hand_over()
            if roll is None:
                return original(fn, *args, **kwargs)
            running = original(CapturedWorker(fn, self._follower.config, roll), *args, **kwargs)
            if running is None and not roll.answered():  # they were only helpers, and are gone
                self._follower.start(late=True)
            return running

        return start_processes

    def _watch_popen(self, original: Any) -> Any:
        def __init__(process: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
            environment = kwargs.get("env") or {}
            is_rank = "LOCAL_RANK" in environment or "RANK" in environment
            if is_rank and _runs_this_script(args, kwargs.get("cwd")) and (roll := self._hand_over()):
                kwargs["env"] = {**environment, _ROLL: roll.path}
                if self._follower.whole_job:  # otherwise the script will call `attach` again
                    from gradcapture.config.overrides import arguments_for

                    args = [args[0], "-m", "gradcapture", "run", *arguments_for(self._follower.config), "--", *args[1:]]
            original(process, args, *rest, **kwargs)

        return __init__

    def close(self) -> bool:
        """Whether any worker was captured."""
        if self._roll is None:
            return False
        answered = self._roll.answered()
        shutil.rmtree(self._roll.path, ignore_errors=True)
        return answered


def _runs_this_script(command: Any, cwd: Any) -> bool:
    if not isinstance(command, list | tuple) or len(command) < 2 or command[0] != sys.executable:
        return False
    main = sys.modules["__main__"]
    if command[1] == "-m":
        return main.__spec__ is not None and list(command[2:3]) == [main.__spec__.name]
    try:
        return os.path.samefile(os.path.join(cwd or "", command[1]), getattr(main, "__file__", None) or "")
    except (OSError, TypeError):
        return False
