"""Names and patterns that still have a wrapper's `module.`, as `named_parameters()` and older captures give them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

WRAPPED_CHILD = "module"
"""The name under which a wrapper keeps the user's model, by a convention that every framework follows."""

_WRAPPERS = re.compile(r"((?:[^.]+\.)??)((?:module(?:\.|$))+)")


def wrapper_prefix(name: str) -> tuple[str, str] | None:
    """The start of a name with and without its wrappers: ("actor.module.", "actor.") for "actor.module.head"."""
    found = _WRAPPERS.match(name)
    return (found[0], found[1]) if found else None


def current_pattern(pattern: str, names: Iterable[str]) -> str:
    """The pattern without its wrappers, unless it matches one of the names, or a module above one, as it stands."""
    prefixes = wrapper_prefix(pattern)
    if prefixes is None:
        return pattern
    old, new = prefixes
    rest = pattern.removeprefix(old)
    if "*" in new and not rest.strip("*."):
        return pattern  # "*.module.*" asks for a child of that name, and must not come to mean everything
    if any(fnmatchcase(name, f"{old.removesuffix('.')}.*") for name in names):
        return pattern
    return (new + rest).removesuffix(".") or "*"
