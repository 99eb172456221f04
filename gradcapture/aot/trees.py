"""Takes the tensors out of nested arguments and results, under the names that a recording gives them, and back.

Unlike torch's pytrees, it also opens dataclasses and plain objects, such as a cache, that nobody has registered.
"""

from __future__ import annotations

import dataclasses
import enum
import types
from collections.abc import Mapping
from typing import Any

import torch

TreeLayout = tuple[str, Any, Any]
"""("tensor", its name, None), ("constant", the object, None), or (how it is built, its type, its parts by key)."""

_MAX_DEPTH = 8
_CLOSED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, torch.nn.Module)


def take_apart(item: Any, path: str, tensors: dict[str, torch.Tensor], depth: int = 0) -> TreeLayout:
    """Add the tensors in `item` to `tensors`, and return the rest."""
    if isinstance(item, torch.Tensor):
        while path in tensors:  # the keys "a.b", and "a" with "b" inside
            path += "_"
        tensors[path] = item
        return "tensor", path, None
    how, parts = _parts(item) if depth < _MAX_DEPTH else ("", {})
    count = len(tensors)
    layouts = {
        key: take_apart(part, f"{path}.{key}" if path else str(key), tensors, depth + 1) for key, part in parts.items()
    }
    if not how or (how == "object" and len(tensors) == count):
        return "constant", item, None
    return how, type(item), layouts


def _parts(item: Any) -> tuple[str, dict[Any, Any]]:
    if item is None or isinstance(item, (bool, int, float, str, *_CLOSED)):
        return "", {}
    if isinstance(item, Mapping):
        return "keywords" if dataclasses.is_dataclass(item) else "mapping", dict(item.items())
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return "keywords", dict(zip(item._fields, item, strict=True))
    if isinstance(item, (list, tuple)):  # not `list | tuple`, which older Dynamo cannot trace
        return "sequence", dict(enumerate(item))
    if dataclasses.is_dataclass(item):
        return "object", {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
    return ("object", dict(vars(item))) if hasattr(item, "__dict__") else ("", {})


def put_together(layout: TreeLayout, tensors: Mapping[str, torch.Tensor]) -> Any:
    how, what, layouts = layout
    if layouts is None:
        return tensors[what] if how == "tensor" else what
    parts = {key: put_together(part, tensors) for key, part in layouts.items()}
    if how == "sequence":
        return what(list(parts.values()))
    if how == "keywords":
        return what(**parts)
    if how == "mapping":
        return parts if what is dict or hasattr(what, "default_factory") else what(parts)
    made = object.__new__(what)
    for name, part in parts.items():
        object.__setattr__(made, name, part)
    return made


def difference(traced: TreeLayout, given: TreeLayout, path: str = "") -> str | None:
    """The first thing in which two layouts differ, in words."""
    if traced[0] != given[0] or (traced[0] == "constant" and not (traced[1] is given[1] or traced[1] == given[1])):
        return f"{path} was {_spelled(traced)}, and is now {_spelled(given)}"
    if traced[2] is None:
        return None
    if set(traced[2]) != set(given[2]):
        return f"{path or 'the call'} had {list(traced[2])}, and now has {list(given[2])}"
    for key, part in traced[2].items():
        found = difference(part, given[2][key], f"{path}.{key}" if path else str(key))
        if found:
            return found
    return None


def _spelled(layout: TreeLayout) -> str:
    return {"tensor": "a tensor", "constant": repr(layout[1])}.get(layout[0]) or f"a {layout[1].__name__}"
