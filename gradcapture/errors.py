"""The exceptions and warnings that gradcapture raises."""

import difflib
from collections.abc import Iterable


class GradcaptureError(Exception):
    """The root of all our errors. The message names the cause and the fix; the CLI prints it and exits with 2."""


class ConfigError(GradcaptureError, ValueError):
    """A setting or argument is unknown or has a bad value."""


class FormatError(GradcaptureError):
    """A folder or file is not a capture that this version can read."""


class GradcaptureWarning(UserWarning):
    """Something was left out of a capture. Training goes on."""


def is_clean_exit(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and not error.code)


def nearest(name: str, names: Iterable[str], count: int = 3) -> list[str]:
    """The names most like `name`, best first, for "did you mean" messages."""
    return difflib.get_close_matches(name, list(names), n=count, cutoff=0.0)
