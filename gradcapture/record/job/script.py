"""`gradcapture run`: runs an unmodified script or module as Python would, with the hook in place."""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys
from types import TracebackType

from gradcapture.config import Config
from gradcapture.errors import ConfigError, is_clean_exit
from gradcapture.record.job.destination import Destination
from gradcapture.record.job.follower import Follower
from gradcapture.record.job.watcher import LoopOptions
from gradcapture.record.models import Models
from gradcapture.record.simulation.rank import SimulatedRank
from gradcapture.torchapi.frames import is_ours


def run_script(config: Config, target: str, args: list[str], destination: Destination, *, module: bool) -> int:
    """Returns the exit status. The script's own SystemExit passes through."""
    _prepare(target, args, module)
    follower, simulation = _start_capture(config, destination)
    error: BaseException | None = None
    try:
        _run(target, module)
    except SystemExit as exit:
        error = exit
        raise
    except BaseException as raised:
        error = raised.with_traceback(_without_our_frames(raised.__traceback__))
        sys.excepthook(type(error), error, error.__traceback__)
        if simulation is not None and isinstance(error, Exception):
            simulation.explain(error)
        if isinstance(error, KeyboardInterrupt):
            sys.excepthook = lambda *printed: None
            raise  # so that Python ends by the signal, after its exit handlers
    finally:
        if simulation is not None and not is_clean_exit(error):
            simulation.status = 1
        follower.close(None if is_clean_exit(error) else error)
    return 0 if error is None else 1


def _start_capture(config: Config, destination: Destination) -> tuple[Follower, SimulatedRank | None]:
    if config.simulate.world_size is None:
        return Follower(config, Models(None), None, LoopOptions(whole_job=True), destination), None
    simulation = SimulatedRank(config, destination)
    return simulation.follower, simulation


def _prepare(target: str, args: list[str], module: bool) -> None:
    if not module and not os.path.exists(target):
        raise ConfigError(f"there is no script {target!r}; for a module, write -m {target}")
    sys.argv = [target, *args]
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if module else os.path.dirname(os.path.realpath(target))
    # Only the top package is looked for: finding a submodule would run the package's code before the hook is on.
    package = target.partition(".")[0]
    if module and (not package or importlib.util.find_spec(package) is None):
        raise ConfigError(f"there is no module {target!r} in this folder or environment")


def _run(target: str, module: bool) -> None:
    """Run it in a `__main__` that stays, as pickling and atexit handlers expect. `runpy.run_path` removes its own."""
    if not module and (os.path.isdir(target) or target.endswith((".pyc", ".zip", ".pyz"))):
        runpy.run_path(target, run_name="__main__")
        return
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main)["__builtins__"] = sys.modules["builtins"]
    if module:
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        return
    main.__file__ = path = os.path.abspath(target)
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    """The traceback without our wrappers, as it would be without us."""
    kept = []
    while traceback is not None:
        if not is_ours(traceback.tb_frame.f_code.co_filename):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
