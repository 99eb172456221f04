"""The `gradcapture` command. Commands parse, call and print; each imports what it needs when it runs."""

import sys

from gradcapture.cli import info, run
from gradcapture.errors import GradcaptureError
from gradcapture.text.terminal import say

__all__ = ["main"]

COULD_NOT = 2
_INTERRUPTED = 130


def main(argv: list[str] | None = None) -> int:
    """Run one command and return its exit status."""
    try:
        arguments = run.with_launcher_flag_moved(sys.argv[1:] if argv is None else argv)
        if arguments[:1] == ["run"]:
            # Not through typer, which would read the script's flags and catch its exceptions.
            if not run.asks_for_help(arguments[1:]):
                return run.run(arguments[1:])
            arguments = ["run", "--help"]
        return _command(arguments)
    except GradcaptureError as error:
        say(str(error))
        return COULD_NOT


def _command(arguments: list[str]) -> int:
    try:
        # Loading typer and its converters takes longer than all of `info`.
        if arguments[:1] == ["info"] and (plain := info.plain_arguments(arguments[1:])):
            info.info(*plain)
        else:
            from gradcapture.cli.app import app

            app(arguments, prog_name="gradcapture")
    except KeyboardInterrupt:
        return _INTERRUPTED
    except SystemExit as stop:
        if isinstance(stop.code, int):
            return stop.code
        return 1 if stop.code else 0
    except GradcaptureError:
        raise
    except OSError as error:
        raise GradcaptureError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from error
    except Exception as error:  # Python would exit with 1, which scripts read as a finding.
        raise GradcaptureError(_unexpected(arguments, error)) from error
    return 0


def _unexpected(arguments: list[str], error: Exception) -> str:
    import shlex
    import traceback

    if sys.flags.dev_mode:
        traceback.print_exception(error)
    cause = type(error).__name__
    if lines := str(error).strip().splitlines():
        cause = f"{cause}: {lines[0]}"
    return (
        f"`{shlex.join(arguments)}` failed with {cause[:300]}. Either the capture's records contradict each other, or "
        "this is a bug in gradcapture; PYTHONDEVMODE=1 shows the traceback"
    )
