"""Which of torch's functions the job is in. A mode sees only the ops that the function is made of."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from types import CodeType, FrameType
from typing import Any

import torch

from gradcapture.torchapi.frames import caller_frame, local_variables

_GLOBAL_LOADS = {"LOAD_GLOBAL"}
_LOCAL_LOADS = {"LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_NO_LOADS = {"PUSH_NULL", "EXTENDED_ARG", "KW_NAMES", "LOAD_CONST"}
"""Parts of the call that may be given the callee's place in the source."""


def is_running(functions: tuple[Any, ...]) -> bool:
    running = running_function()
    return any(running is function for function in functions)  # `in` would run the `__eq__` of the job's object


def is_in_matmul() -> bool:
    frame = caller_frame()
    if frame is not None and _operator(frame.f_code, frame.f_lasti) in ("@", "@="):
        return True
    return is_running((torch.matmul, torch.linalg.matmul, torch.Tensor.matmul))


@functools.lru_cache(maxsize=4096)
def _operator(code: CodeType, offset: int) -> str | None:
    instruction = _instructions_until(code, offset)[-1]
    return instruction.argrepr if instruction.opname == "BINARY_OP" else None


def _instructions_until(code: CodeType, offset: int) -> list[dis.Instruction]:
    return list(itertools.takewhile(lambda each: each.offset <= offset, dis.get_instructions(code)))


def running_function() -> Any:
    """The object that the innermost Python code is calling, or None unless it is written as `name.name.name(...)`.

    None of the job's code runs for the answer.
    """
    frame = caller_frame()
    if frame is None:
        return None
    loads = _callee_loads(frame.f_code, frame.f_lasti)
    if not loads:
        return None
    found = _variable(frame, loads[0])
    for load in loads[1:]:
        owner = torch._C._VariableFunctions if found is torch._VF else found  # which only forwards to it
        found = inspect.getattr_static(owner, load.argval, None)
    return found.__func__ if type(found) is staticmethod else found


def _variable(frame: FrameType, load: dis.Instruction) -> Any:
    local = {} if load.opname in _GLOBAL_LOADS else local_variables(frame)
    return local.get(load.argval, frame.f_globals.get(load.argval))


@functools.lru_cache(maxsize=4096)
def _callee_loads(code: CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions that fetch the callee of the call at `offset`. They begin at the call's own line and column."""
    before = _instructions_until(code, offset)
    call = before[-1].positions
    if "CALL" not in before[-1].opname or call is None or call.col_offset is None:
        return []
    loads: list[dis.Instruction] = []
    for instruction in reversed(before):
        span = instruction.positions
        if span is None or span == call or instruction.opname in _NO_LOADS:
            continue
        if (span.lineno, span.col_offset) != (call.lineno, call.col_offset):
            continue
        loads.insert(0, instruction)
        if instruction.opname not in _ATTRIBUTE_LOADS:
            return loads if instruction.opname in _GLOBAL_LOADS | _LOCAL_LOADS else []
    return []
