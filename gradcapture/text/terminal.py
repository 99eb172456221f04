"""Messages for the person at the terminal. They go to stderr, because stdout is the job's."""

import sys

from gradcapture import signals


def say(message: str) -> None:
    """Write one plain line, whatever names and paths the message quotes, and in one piece, as ranks share a stream."""
    line = " ".join(part.strip() for part in message.splitlines())
    line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
    with signals.suppress(OSError, ValueError):  # the job may have closed its stderr
        sys.stderr.write(f"gradcapture: {line}\n")
