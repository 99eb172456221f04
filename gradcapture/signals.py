"""Tells what the job's signal handlers raise from faults of our own.

Python runs a handler between any two lines, ours included, and its exception surfaces there: a timeout by SIGALRM, a
preemption by SIGTERM, a DataLoader's report of a dead worker. Code in the job's process must pass these on wherever
it catches `Exception` or `OSError`, which `TimeoutError` is.
"""

import contextlib
import functools
import inspect
import signal
import traceback
from collections.abc import Iterator
from types import FrameType


def from_handler(error: BaseException) -> bool:
    """Whether a signal handler raised it, beneath the frame that caught it."""
    caught = error.__traceback__
    if caught is None or caught.tb_next is None:
        return False
    frames = [frame for frame, _ in traceback.walk_tb(caught.tb_next) if not _is_ours(frame)]
    # Either sign can be missing: a handler may have deleted its arguments, or put back the previous handler.
    installed = {_code(signal.getsignal(number)) for number in signal.valid_signals()} if frames else ()
    return any(frame.f_code in installed or _was_given_its_caller(frame) for frame in frames)


def pass_on(error: BaseException) -> None:
    """Raise it again if it is a handler's."""
    if from_handler(error):
        raise error


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, for all but a handler's."""
    try:
        yield
    except kinds as error:
        if from_handler(error):
            raise


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] == __package__


def _code(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler if inspect.isroutine(handler) else type(handler).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler's second argument is the frame that it interrupts."""
    named, rest, _, values = inspect.getargvalues(frame)
    extra = values.get(rest) if rest else None
    given = [*map(values.get, named), *(extra if type(extra) is tuple else ())]
    return frame.f_back is not None and any(each is frame.f_back for each in given)
