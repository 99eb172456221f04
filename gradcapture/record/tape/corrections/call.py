"""One call of an op, as the corrections hand it to the mode."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Call(NamedTuple):
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    layers: Sequence[Any] = ()
    """The dispatch keys to switch on for its kernel."""
    opaque: bool = False
    """The op and its arguments do not say what it computes."""


Run = Callable[[Call], Any]
"""Runs a call as one op, and records it."""
