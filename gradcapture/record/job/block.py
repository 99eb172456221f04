"""The `with gradcapture.capture():` block, which is recorded as step 0."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from gradcapture.config import Config
from gradcapture.errors import GradcaptureError
from gradcapture.frameworks.modules import has_parameters, unwrapped
from gradcapture.ir import Graph
from gradcapture.record.job.destination import Destination
from gradcapture.record.job.events import Events
from gradcapture.record.job.session import Session
from gradcapture.record.models import Models
from gradcapture.store.folder import load
from gradcapture.text.notation import describe_error

_BEGAN_IN_GRAPH_CAPTURE = "the block began while a CUDA graph was being captured, so nothing was recorded"


class _BlockListener:
    """In a block the user marks the step, so events move no boundary."""

    def __init__(self, models: Models) -> None:
        self._models = models

    def is_model(self, module: nn.Module) -> bool:
        roots = [unwrapped(root) for _, root, _ in self._models.alive()]
        return has_parameters(module) or not roots or unwrapped(module) in roots

    def _ignore(self, *args: Any) -> None:
        pass

    forward = backward = after_backward = exchange = optimizer_made = before_update = after_update = _ignore


class Capture:
    """What `gradcapture.capture` returns."""

    def __init__(self, models: Models, config: Config, destination: Destination) -> None:
        self._models: Models | None = models
        self._config = config
        self._destination = destination
        self._session: Session | None = None
        self._events: Events | None = None
        self._graph: Graph | None = None

    def __enter__(self) -> Capture:
        if self._models is None:
            raise GradcaptureError("a capture block runs once; call gradcapture.capture() again for another")
        session = self._session = Session(self._config, self._models, self._destination, background=False)
        listener = _BlockListener(self._models)
        self._models = None
        if not session.stopped:
            self._events = Events(session, listener)
            self._events.bind_thread()
            try:
                with session.guard():
                    session.reached(0)
                    step = session.begin(0, self._events.engine_code)
                    if self._events.graph_captures.seen:
                        step.tape.guarded(step.tape.gap, "cuda_graph", _BEGAN_IN_GRAPH_CAPTURE)
                    else:
                        step.tape.guarded(step.start_training, None, [])
            except BaseException as error:
                self.__exit__(type(error), error, None)
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        session = self._session
        events = self._events
        self._events = None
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
