"""Writing to a stream that may be a pipe, or a terminal with a narrow encoding."""

from __future__ import annotations

import os
import sys


def print_text(text: str) -> None:
    """Write to stdout. A reader that leaves early, as `head` does, is not an error."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python fails to flush again as it exits.
