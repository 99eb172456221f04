"""Writes to the terminal: messages during a job to stderr, because stdout is the job's, and results to stdout."""

import os
import sys

from gradcapture import signals


def say(message: str) -> None:
    """Write one plain line, whatever names and paths the message quotes, and in one piece, as ranks share a stream."""
    line = " ".join(part.strip() for part in message.splitlines())
    line = "".join(char if char.isprintable() else _escaped(char) for char in line)
    with signals.suppress(OSError, ValueError):  # the job may have closed its stderr
        sys.stderr.write(f"gradcapture: {line}\n")


def _escaped(char: str) -> str:
    return char.encode("unicode_escape").decode()


def print_text(text: str) -> None:
    """Write to stdout. A reader that leaves early, as `head` does, is not an error."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or Python fails to flush again as it exits.
