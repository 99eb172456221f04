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
from gradcapture.errors import is_clean_exit
from gradcapture.record.job.destination import Destination
from gradcapture.record.job.watcher import LoopOptions
from gradcapture.record.models import Models
from gradcapture.torchapi.patches import Patches

if TYPE_CHECKING:
    from gradcapture.record.job.follower import Follower

_FLAG_VARIABLE = "GRADCAPTURE_WORKER_OF"
NO_GROUP = (
    "this process is one of several, or started workers, and none of them joined a process group. Start the ranks "
    "with `torchrun --nproc-per-node N -m gradcapture run SCRIPT`, or call gradcapture.attach in each worker"
)


@dataclass
class WorkerFlag:
    """A scratch folder through which workers tell their parent that they are being captured."""

    path: str

    @staticmethod
    def inherited() -> WorkerFlag | None:
        path = os.environ.pop(_FLAG_VARIABLE, None)
        return WorkerFlag(path) if path else None

    def set(self) -> None:
        with contextlib.suppress(OSError):
            os.mkdir(os.path.join(self.path, "started"))

    def is_set(self) -> bool:
        return os.path.isdir(os.path.join(self.path, "started"))


@dataclass
class CapturedWorker:
    """Stands in for the function that `spawn` calls in each worker."""

    function: Callable[..., Any]
    config: Config
    destination: Destination
    flag: WorkerFlag

    def __call__(self, *args: Any) -> Any:
        from gradcapture.record.job.follower import Follower

        options = LoopOptions(whole_job=True)
        follower = Follower(self.config, Models(None), None, options, self.destination, worker_flag=self.flag)
        try:
            return self.function(*args)
        finally:
            error = sys.exception()
            follower.close(None if is_clean_exit(error) else error)


class Workers:
    def __init__(self, follower: Follower, patches: Patches) -> None:
        self._follower = follower
        self._flag: WorkerFlag | None = None
        for owner in (torch.multiprocessing, inspect.getmodule(torch.multiprocessing.spawn)):
            patches.wrap(owner, "start_processes", self._watch_spawn)
        patches.wrap(subprocess.Popen, "__init__", self._watch_popen)

    def _hand_over(self) -> WorkerFlag | None:
        """Leave the capture's folder to the workers, unless this process is a rank in its own right by now."""
        follower = self._follower
        if not follower.is_active or dist.is_initialized():
            return None
        if self._flag is not None and self._flag.is_set():
            return None
        if not follower.withdraw():
            if follower.session is not None:
                follower.session.note("the workers that the script started after training had begun were not captured")
            return None
        self._flag = self._flag or WorkerFlag(tempfile.mkdtemp(prefix="gradcapture-"))
        return self._flag

    def _watch_spawn(self, original: Any) -> Any:
        def start_processes(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            flag = self._hand_over()
            if flag is None:
                return original(fn, *args, **kwargs)
            worker = CapturedWorker(fn, self._follower.config, self._follower.destination.for_worker(), flag)
            running = original(worker, *args, **kwargs)
            if running is None and not flag.is_set():  # they were only helpers, and are gone
                self._follower.start(late=True)
            return running

        return start_processes

    def _watch_popen(self, original: Any) -> Any:
        def __init__(process: Any, args: Any, *rest: Any, **kwargs: Any) -> None:
            environment = kwargs.get("env") or {}
            is_rank = "LOCAL_RANK" in environment or "RANK" in environment
            if is_rank and _runs_this_script(args, kwargs.get("cwd")) and (flag := self._hand_over()):
                kwargs["env"] = {**environment, _FLAG_VARIABLE: flag.path}
                if self._follower.options.whole_job:  # otherwise the script will call `attach` again
                    from gradcapture.config.overrides import arguments_for

                    python, *script = args
                    settings = arguments_for(self._follower.config)
                    args = [python, "-m", "gradcapture", "run", *settings, "--", *script]
            original(process, args, *rest, **kwargs)

        return __init__

    def close(self) -> bool:
        """Whether any worker was captured."""
        if self._flag is None:
            return False
        was_set = self._flag.is_set()
        shutil.rmtree(self._flag.path, ignore_errors=True)
        return was_set


def _runs_this_script(command: Any, cwd: Any) -> bool:
    if not isinstance(command, list | tuple) or len(command) < 2 or command[0] != sys.executable:
        return False
    main = sys.modules["__main__"]
    if command[1] == "-m":
        return main.__spec__ is not None and list(command[2:3]) == [main.__spec__.name]
    try:
        script = os.path.join(cwd or "", command[1])
        return os.path.samefile(script, getattr(main, "__file__", None) or "")
    except (OSError, TypeError):
        return False
