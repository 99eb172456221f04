"""The two ways in from Python: the `capture` block and `attach`."""

from __future__ import annotations

import atexit
import multiprocessing.util
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradcapture.config import Config, resolve
from gradcapture.errors import ConfigError, GradcaptureError, is_clean_exit
from gradcapture.frameworks.modules import has_parameters, unwrapped
from gradcapture.integrations import accelerate
from gradcapture.ir import Graph
from gradcapture.record.job.events import Events
from gradcapture.record.job.follower import Follower
from gradcapture.record.job.session import Session
from gradcapture.record.job.trainers import GlobalStep
from gradcapture.record.job.watcher import Watcher
from gradcapture.record.models import Models
from gradcapture.store.folder import load
from gradcapture.text.notation import describe_error

ModelArgument = nn.Module | Mapping[str, nn.Module | torch.Tensor] | None


class _OneStep:
    """In a block the user marks the step, so events move no boundary."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def is_model(self, module: nn.Module) -> bool:
        roots = [unwrapped(root) for _, root, _ in self._models.alive()]
        return has_parameters(module) or not roots or unwrapped(module) in roots

    def _ignore(self, *args: Any) -> None:
        pass

    forward = backward = exchange = optimizer_made = before_update = after_update = _ignore


class Capture:
    """What `gradcapture.capture` returns."""

    def __init__(self, models: Models, config: Config) -> None:
        self._models: Models | None = models
        self._config = config
        self._session: Session | None = None
        self._events: Events | None = None
        self._graph: Graph | None = None

    def __enter__(self) -> Capture:
        if self._models is None:
            raise GradcaptureError("a capture block runs once; call gradcapture.capture() again for another")
        session = self._session = Session(self._config, self._models, background=False)
        listener, self._models = _OneStep(self._models), None
        if not session.stopped:
            self._events = Events(session, listener)
            self._events.bind_thread()
            try:
                with session.guard():
                    session.reached(0)
                    step = session.begin(0, self._events.engine_code)
                    step.tape.guarded(step.start, None, [])
            except BaseException as error:
                self.__exit__(type(error), error, None)
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session, events, self._events = self._session, self._events, None
        if session is None or events is None or session.closed:
            return
        failure = None if error is None else describe_error(error)
        try:
            with session.guard():
                session.end(failure and f"the block raised {failure}")
                session.keep(0)
        finally:
            events.remove()
            session.close(failure)

    @property
    def dir(self) -> Path:
        """The capture's folder."""
        if self._session is None:
            raise GradcaptureError("the capture has not begun; use it in a `with` statement")
        return self._session.dir

    @property
    def graph(self) -> Graph:
        """This rank's graph of the block."""
        session = self._session
        if session is None or not session.closed:
            raise GradcaptureError("the graph is ready once the `with` block has ended")
        if not session.captured and session.failure:
            raise GradcaptureError(f"rank {session.rank} has no graph: {session.failure}")
        if not session.captured:
            raise GradcaptureError(f"rank {session.rank} was not captured; capture.ranks is {session.ranks}")
        if self._graph is None:
            self._graph = load(session.dir / f"rank{session.rank}").graph()
        return self._graph


def capture(model: ModelArgument = None, **settings: Any) -> Capture:
    """Record a block of code as step 0. The keywords are the `capture.*` keys.

        with gradcapture.capture(model, dir="out") as cap:
            model(x).sum().backward()
        cap.graph.gradients["linear.weight"]

    Without `model`, the modules that the block calls are found. `{name: model}` gives each one's names a prefix.
    """
    config = resolve({"capture": settings})
    if "steps" not in settings:
        config.capture.steps = [0]
    if not config.capture.wants_step(0):
        raise ConfigError("a capture block is step 0; to choose among a loop's steps, use gradcapture.attach")
    return Capture(Models(model), config)


class Hook:
    """What `gradcapture.attach` returns. It takes itself off after the last chosen step."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._earlier_error = getattr(sys, "last_value", None)
        follower.before_recording = self._close_first_at_exit
        self._close_first_at_exit()
        if multiprocessing.parent_process() is not None:  # its workers skip atexit
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    @property
    def dir(self) -> Path:
        """The capture's folder."""
        return self._follower.dir

    def step(self) -> None:
        """End the current step here. From the first call on, only these calls end steps."""
        self._mark(inside_step=True)

    def _mark(self, inside_step: bool) -> None:
        if watcher := self._follower.watcher:
            watcher.mark(inside_step)

    def close(self) -> None:
        """End the capture, and wait until its files are written and sent. Happens by itself when the process exits."""
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        atexit.unregister(self._at_exit)
        self._follower.close(error)

    def _close_first_at_exit(self) -> None:
        """Handlers run last in, first out, and the job's wandb run may have started after `attach`."""
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        error = sys.exception() or getattr(sys, "last_value", None)
        self._close(None if error is self._earlier_error or is_clean_exit(error) else error)

    def __enter__(self) -> Hook:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(None if is_clean_exit(error) else error)


def attach(
    model: Any = None,
    optimizer: Any = None,
    config: Any = None,
    *,
    accelerator: Any = None,
    global_step: Callable[[], int] | None = None,
) -> Hook:
    """Capture the chosen steps of the training loop that follows.

        hook = gradcapture.attach(model, optimizer, {"capture": {"dir": "out", "steps": [0, 2]}})

    `optimizer` may be several, or None to follow whichever the job has. docs/config.md lists the forms of `config`.
    An Accelerator, in place of the model or as `accelerator`, supplies what it has prepared and its wandb tracker.
    `global_step` returns how many steps the job has finished, for a loop whose count we cannot find.
    """
    if accelerate.is_accelerator(model):
        model, accelerator = None, model
    if accelerator is not None:
        if not accelerate.is_accelerator(accelerator):
            raise ConfigError(f"accelerator must be an accelerate.Accelerator, not {type(accelerator).__name__}")
        its_model, its_optimizers = accelerate.prepared(accelerator)
        model, optimizer = its_model if model is None else model, its_optimizers if optimizer is None else optimizer
    if global_step is not None and not callable(global_step):
        raise ConfigError("global_step must be a function, as in global_step=lambda: step")

    job_run = accelerate.run_finder(accelerator)

    def prepare(session: Session, watcher: Watcher) -> None:
        watcher.global_step = GlobalStep(global_step)
        session.job_run = job_run

    settings, models, optimizers = resolve(config), Models(model), _optimizers(optimizer)
    return Hook(Follower(settings, models, optimizers, whole_job=False, prepare=prepare))


def _optimizers(given: Any) -> list[Any] | None:
    if given is None:
        return None
    several = given.values() if isinstance(given, Mapping) else given if isinstance(given, Iterable) else [given]
    found = []
    for optimizer in several:
        while isinstance(
            vars(optimizer).get("optimizer") if hasattr(optimizer, "__dict__") else None, torch.optim.Optimizer
        ):
            optimizer = optimizer.optimizer  # accelerate's and Megatron's wrappers step the one inside
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(
                f"attach(model, optimizer, config) expected a torch optimizer and got {type(optimizer).__name__}; "
                "for other kinds pass None, and call hook.step() after each update"
            )
        found.append(optimizer)
    return found
