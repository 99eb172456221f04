"""Ends a simulated rank at once, so that no more of its script runs."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
from typing import NoReturn


def end_process(status: int) -> NoReturn:
    """No exception would do: `finally` blocks and exit handlers run after any, and torch's `@record` swallows one."""
    try:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # the script may have closed or replaced it
                stream.flush()  # type: ignore[union-attr]
        for child in multiprocessing.active_children():  # such as a DataLoader's workers
            child.terminate()
    finally:
        os._exit(status)
