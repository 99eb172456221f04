"""Turns a value, as someone wrote it, into the type that the schema declares."""

import numbers
import os
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from gradcapture.errors import ConfigError, nearest

_FLAGS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_SWITCHED_OFF = ("none", "disabled")
"""The choices that `off` and `false` stand for."""
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "null"}


def convert(key: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`. Raises a ConfigError that says what `key` takes."""
    try:
        return _convert(value, kind)
    except ValueError:
        raise ConfigError(f"{key} must be {_describe(kind)}, not {value!r}.{_advice(value, kind)}") from None


def holds_text(kind: Any) -> bool:
    """Whether this is free text, or a list of it."""
    return kind is str or any(holds_text(part) for part in get_args(kind))


def _convert(value: Any, kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        if value is None:
            return _convert(value, NoneType if NoneType in parts else object)
        for part in parts:
            try:
                return _convert(value, part)
            except ValueError:
                continue
    elif origin is list:
        return [_convert(item, parts[0]) for item in _items(value)]
    elif origin is Literal:
        word = str(value).strip().lower() if isinstance(value, str | bool) else ""
        for choice in parts:
            if word == choice or (choice in _SWITCHED_OFF and _FLAGS.get(word) is False):
                return choice
    elif kind is NoneType and value is None:
        return None
    elif kind is bool and str(value).strip().lower() in _FLAGS:
        return _FLAGS[str(value).strip().lower()]
    elif kind is int and isinstance(value, str | numbers.Integral) and not isinstance(value, bool):
        return int(value)
    elif kind is float and isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        return float(value)
    elif kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    raise ValueError(value)


def _items(value: Any) -> list[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        try:
            return list(value)
        except TypeError:  # an array with no dimensions
            raise ValueError(value) from None
    return [] if value is None else [value]


def _describe(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return ", or ".join(_describe(part) for part in parts)
    if origin is list:
        return "a list in which each item is " + _describe(parts[0])
    if origin is Literal:
        return parts[0] if len(parts) == 1 else "one of " + ", ".join(parts)
    return _NOUNS[kind]


def _choices(kind: Any) -> list[str]:
    return [kind] if isinstance(kind, str) else [choice for part in get_args(kind) for choice in _choices(part)]


def _advice(value: Any, kind: Any) -> str:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if holds_text(kind) and any(isinstance(item, numbers.Number) for item in items):
        return " Put text that looks like a number in quotes."
    choices = _choices(kind)
    wrong = [item for item in items if isinstance(item, str) and item.isalpha() and item.lower() not in choices]
    return f" Did you mean {nearest(wrong[0].lower(), choices)[0]}?" if wrong and choices else ""
