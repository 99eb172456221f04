"""Finds the user's line on the Python stack."""

from __future__ import annotations

import linecache
import sys
from collections.abc import Mapping, Sequence
from threading import get_ident
from types import CodeType, FrameType
from typing import TYPE_CHECKING

from msgspec import Struct
from torch import nn

from gradcapture.ir.node import is_installed
from gradcapture.store.records import SourceRecord
from gradcapture.store.writer import GraphWriter
from gradcapture.text.notation import encodable
from gradcapture.torchapi.frames import is_in_package, is_users, user_frames

if TYPE_CHECKING:
    from gradcapture.record.tape.context import ThreadState

_MAX_CALLERS = 8
_SKIPPED = 0
_INSTALLED = 1
_PROJECT = 2


class SeenLine(Struct, eq=False, gc=False):
    """A line that has been seen running. Finding one writes no record, and so needs no lock."""

    code: CodeType
    line: int | None
    caller: SeenLine | None = None
    """For a line in an installed package, the nearest one in the user's project."""
    number: int | None = None


class ModuleCall(Struct, eq=False, gc=False):
    """A running call of a module. The stack above it stands still, so it is searched once, and not for each op."""

    parent: ModuleCall | None
    searched: bool = False
    project_line: SeenLine | None = None


class _FileKinds(dict[str, int]):
    def __init__(self, library: Sequence[str]) -> None:
        self._library = library

    def __missing__(self, file: str) -> int:
        if not is_users(file) or any(is_in_package(file, name) for name in self._library):
            kind = _SKIPPED
        else:
            kind = _INSTALLED if is_installed(file) else _PROJECT
        self[file] = kind
        return kind


class Sources:
    def __init__(self, writer: GraphWriter, with_text: bool, library: Sequence[str] = ()) -> None:
        """`library` names more packages whose lines are never an op's source."""
        self._writer = writer
        self._with_text = with_text
        self._kinds = _FileKinds(library)
        self._module_call_code = getattr(nn.Module.__call__, "__code__", None)
        self._numbers: dict[tuple[str, int, int | None], int] = {}
        self._lines: dict[tuple[object, ...], SeenLine] = {}

    def is_users(self, file: str) -> bool:
        return self._kinds[file] != _SKIPPED

    def line(
        self, stop: CodeType | None = None, skip: int = 0, threads: Mapping[int, ThreadState] | None = None
    ) -> SeenLine | None:
        """The innermost line of the user's, `skip` frames above the caller or more. None if `stop` comes first.

        `threads` has each thread's running module calls, which only shorten the search.
        """
        try:
            frame: FrameType | None = sys._getframe(1 + skip)
        except ValueError:  # a thread of autograd's, with no Python code above ours
            return None
        kinds = self._kinds
        module_call_code = self._module_call_code
        module_calls = 0
        while frame is not None:
            code = frame.f_code
            kind = kinds[code.co_filename]
            if kind == _PROJECT:
                # By instruction, because `f_lineno` searches the function's whole table of lines.
                key = id(code), frame.f_lasti
                return self._lines.get(key) or self._lines.setdefault(key, SeenLine(code, frame.f_lineno))
            if kind:
                call = None if threads is None else threads[get_ident()].scopes[-1].module_call
                while module_calls and call is not None:  # those of torch's own modules, which lie below this frame
                    call = call.parent
                    module_calls -= 1
                caller = self._project_line(frame.f_back, stop, call)
                pair = id(code), frame.f_lasti, caller
                return self._lines.get(pair) or self._lines.setdefault(pair, SeenLine(code, frame.f_lineno, caller))
            if code is stop:
                return None
            if code is module_call_code:
                module_calls += 1
            frame = frame.f_back
        return None

    def _project_line(self, frame: FrameType | None, stop: CodeType | None, call: ModuleCall | None) -> SeenLine | None:
        while frame is not None:
            code = frame.f_code
            if code is self._module_call_code and call is not None:
                if not call.searched:
                    call.project_line = self._project_line(frame.f_back, stop, call.parent)
                    call.searched = True
                return call.project_line
            if self._kinds[code.co_filename] == _PROJECT:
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
            line.number = self.number(line.code.co_filename, line.line, line.code.co_name, self.number_of(line.caller))
        return line.number

    def with_callers(self) -> int | None:
        """The innermost lines of the user's, and among them always the nearest in the project."""
        frames = [frame for frame in user_frames() if self.is_users(frame.f_code.co_filename)]
        kept = frames[:_MAX_CALLERS]
        nearest = next((frame for frame in frames if self._kinds[frame.f_code.co_filename] == _PROJECT), None)
        if nearest is not None and nearest not in kept:
            kept.append(nearest)
        number = None
        for frame in reversed(kept):
            number = self.number(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, number)
        return number

    def innermost(self, lines: Sequence[tuple[str, int, str]], outside: int | None) -> int | None:
        """The source of an op in compiled code, from its lines, outermost first. `outside` is that of the region."""
        own = [line for line in lines if self.is_users(line[0])]
        if not own:
            return outside
        in_project = [line for line in own if self._kinds[line[0]] == _PROJECT]
        if not in_project or in_project[-1] is own[-1]:
            return self.number(*own[-1])
        return self.number(*own[-1], self.number(*in_project[-1]))

    def number(self, file: str, line: int | None, function: str, caller: int | None = None) -> int:
        key = file, line or 0, caller
        number = self._numbers.get(key)
        if number is None:
            text = linecache.getline(file, key[1]).strip() if self._with_text else None
            record = SourceRecord(encodable(file), key[1], function, text, caller)
            number = self._numbers[key] = self._writer.source(record)
        return number
