"""Finds the user's line on the Python stack."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from msgspec import Struct

from gradcapture.store.records import SourceRecord
from gradcapture.store.writer import GraphWriter

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_TORCH = str(Path(torch.__file__).parent) + os.sep
_OPS = f"{_TORCH}_ops.py"
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_PLUMBING = tuple(f"-packages{os.sep}{name}{os.sep}" for name in ("accelerate", "triton"))
_GENERATED = ("<frozen ", "<eval_with_key>", "<aot_", "<subclass_", "<runtime_", "<generated")
_MAX_CALLERS = 8


@functools.cache
def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE) and not file.startswith(f"{_PACKAGE}demo{os.sep}")


@functools.cache
def is_users(file: str) -> bool:
    """Model libraries count as the user's code; torch, the standard library and launch plumbing do not."""
    if is_ours(file) or file.startswith((_TORCH, *_GENERATED)) or any(part in file for part in _PLUMBING):
        return False
    return not file.startswith(_STDLIB) or f"-packages{os.sep}" in file


def caller_frame() -> FrameType | None:
    """The Python code that made the op which is being recorded."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (is_ours(file := frame.f_code.co_filename) or file == _OPS):
        frame = frame.f_back
    return frame


def caller_file() -> str:
    frame = caller_frame()
    return "" if frame is None else frame.f_code.co_filename


def user_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def variables() -> Iterator[tuple[str, Any]]:
    """The variables of the user's frames, outermost first."""
    for frame in reversed(list(user_frames())):
        local = frame.f_locals
        found = [*frame.f_globals.items(), *local.items()]
        # Before Python 3.13, looking makes the frame keep a copy of its variables, and so their tensors, alive.
        # The three references are the frame's, `local` and the argument; a fourth means that the job holds `locals()`.
        if type(local) is dict and frame.f_code.co_flags & 1 and sys.getrefcount(local) <= 3:
            local.clear()
        yield from found


class Line(Struct, eq=False, gc=False):
    """A line that has been seen running. Finding one writes no record, and so needs no lock."""

    code: CodeType
    line: int | None
    number: int | None = None


class Sources:
    def __init__(self, writer: GraphWriter, with_text: bool) -> None:
        self._writer, self._with_text = writer, with_text
        self._numbers: dict[tuple[str, int, int | None], int] = {}
        self._lines: dict[tuple[int, int], Line] = {}

    def line(self, stop: CodeType | None = None, skip: int = 0) -> Line | None:
        """The innermost line of the user's, `skip` frames above the caller or more. None if `stop` comes first."""
        try:
            frame: FrameType | None = sys._getframe(1 + skip)
        except ValueError:  # a thread of autograd's, with no Python code above ours
            return None
        while frame is not None:
            code = frame.f_code
            if is_users(code.co_filename):
                # By instruction, because `f_lineno` searches the function's whole table of lines.
                key = id(code), frame.f_lasti
                return self._lines.get(key) or self._lines.setdefault(key, Line(code, frame.f_lineno))
            if code is stop:
                return None
            frame = frame.f_back
        return None

    def number_of(self, line: Line | None) -> int | None:
        if line is None:
            return None
        if line.number is None:
            line.number = self.number(line.code.co_filename, line.line, line.code.co_name)
        return line.number

    def with_callers(self) -> int | None:
        number = None
        for frame in reversed(list(user_frames())[:_MAX_CALLERS]):
            number = self.number(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, number)
        return number

    def number(self, file: str, line: int | None, function: str, caller: int | None = None) -> int:
        key = file, line or 0, caller
        number = self._numbers.get(key)
        if number is None:
            text = linecache.getline(file, key[1]).strip() if self._with_text else None
            record = SourceRecord(encodable(file), key[1], function, text, caller)
            number = self._numbers[key] = self._writer.source(record)
        return number


def encodable(text: str) -> str:
    """File names and arguments can hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()
