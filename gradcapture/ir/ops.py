"""Tables of what is known about single operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gradcapture.ir import Node

T = TypeVar("T")


@functools.lru_cache(maxsize=4096)
def family(op: str) -> str:
    """An operator without its overload: "aten.mm" for "aten.mm.default" and "aten.mm.out"."""
    return ".".join(op.split(".", 2)[:2])


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    """An argument that may have been given by position, by name, or not at all."""
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


class Registry(Generic[T]):
    """One entry for each operator, for all its overloads."""

    def __init__(self) -> None:
        self._entries: dict[str, T] = {}

    def register(self, *families: str) -> Callable[[T], T]:
        def add(entry: T) -> T:
            for name in families:
                if name in self._entries:
                    raise ValueError(f"{name} is registered twice")
                self._entries[name] = entry
            return entry

        return add

    def get(self, op: str) -> T | None:
        return self._entries.get(family(op))
