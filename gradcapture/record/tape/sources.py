"""Finds the user's line on the Python stack."""

from __future__ import annotations

import linecache
import sys
from types import CodeType, FrameType

from msgspec import Struct

from gradcapture.store.records import SourceRecord
from gradcapture.store.writer import GraphWriter
from gradcapture.text.notation import encodable
from gradcapture.torchapi.frames import (
    is_users,
    user_frames,
)

_MAX_CALLERS = 8


class SeenLine(Struct, eq=False, gc=False):
    """A line that has been seen running. Finding one writes no record, and so needs no lock."""

    code: CodeType
    line: int | None
    number: int | None = None


class Sources:
    def __init__(self, writer: GraphWriter, with_text: bool) -> None:
        self._writer = writer
        self._with_text = with_text
        self._numbers: dict[tuple[str, int, int | None], int] = {}
        self._lines: dict[tuple[int, int], SeenLine] = {}

    def line(self, stop: CodeType | None = None, skip: int = 0) -> SeenLine | None:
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
                return self._lines.get(key) or self._lines.setdefault(key, SeenLine(code, frame.f_lineno))
            if code is stop:
                return None
            frame = frame.f_back
        return None

    def number_of(self, line: SeenLine | None) -> int | None:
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
