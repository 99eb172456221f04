"""Keeps Python's cycle collector out of work that makes many objects and no garbage."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Each collection would walk the objects made so far, and in a training process all of torch's as well.

    Only the caller that finds the collector on touches it, so this nests, threads cannot leave it off between them,
    and a user who turned it off keeps it off.
    """
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
