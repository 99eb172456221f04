"""Reversible changes to other libraries' attributes."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gradcapture.torchapi.private import passes_through

_ABSENT = object()


class Patches:
    """A wrapper can outlive `restore`, in a bound method or under a later patch, so it must then only pass through."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, replacement: Any) -> None:
        before = vars(owner).get(name, _ABSENT)

        def undo() -> None:
            if vars(owner).get(name) is not replacement:
                return
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self._undo.append(undo)
        setattr(owner, name, replacement)

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace a function or method, if this version of the library has it, by `make(original)`."""
        original = getattr(owner, name, None)
        if original is not None:
            wrapper = passes_through(make(original))
            self.set(owner, name, functools.wraps(original)(wrapper) if inspect.isfunction(original) else wrapper)

    def add(self, items: list[Any], item: Any) -> None:
        self._undo.append(lambda: items.remove(item) if item in items else None)
        items.append(item)

    def when_imported(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        """Patch a module now, or as soon as the job imports it. Importing it ourselves could take seconds."""
        if name in sys.modules:
            patch(sys.modules[name])
            return
        finder = _ImportWatch(name, patch)
        self._undo.append(finder.stop)
        sys.meta_path.insert(0, finder)

    def on_restore(self, undo: Callable[[], object]) -> None:
        """It may be called twice, if a signal cuts `restore` short."""
        self._undo.append(undo)

    def restore(self) -> None:
        while self._undo:
            self._undo[-1]()
            self._undo.pop()


class _ImportWatch(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._patch = patch
        self._watching = True

    def stop(self) -> None:
        self._watching = False
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._name or not self._watching:
            return None
        self._watching = False
        spec: Any = importlib.util.find_spec(name)
        self._watching = True
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self._watching:
                self._patch(module)

        spec.loader.exec_module = exec_module
        return spec
