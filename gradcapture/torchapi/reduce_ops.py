"""Names a collective's reduce op. c10d's ops box it, and older torch gives Python no way to open the box.

There it is noted on its way into the process group. A collective launched from C++ is taken as a sum, as DDP's are.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch
import torch.distributed as dist

from gradcapture.torchapi.patches import Patches

_REDUCING = (
    "allreduce",
    "allreduce_coalesced",
    "reduce",
    "reduce_scatter",
    "_reduce_scatter_base",
    "reduce_scatter_tensor_coalesced",
)


class _Launching(threading.local):
    name = "sum"


_launching = _Launching()


@functools.cache
def _box_opens() -> bool:
    return torch.classes.c10d.ReduceOp()._has_method("op")


def reduce_op_name(argument: Any) -> str:
    """Call it while the op is being dispatched."""
    if isinstance(argument, str):
        return argument.lower()
    if not isinstance(argument, torch.ScriptObject):
        return _name_among([argument])
    boxed: Any = argument
    return dist.ReduceOp.RedOpType(boxed.op()).name.lower() if _box_opens() else _launching.name


def watch_reduce_ops(patches: Patches) -> None:
    if not _box_opens():
        for method in _REDUCING:
            patches.wrap(dist.ProcessGroup, method, _noting)


def _noting(original: Any) -> Any:
    def launch(*args: Any, **kwargs: Any) -> Any:
        before = _launching.name
        _launching.name = _name_among([*args, *kwargs.values()])
        try:
            return original(*args, **kwargs)
        finally:
            _launching.name = before

    return launch


def _name_among(arguments: list[Any]) -> str:
    """A process group takes the op inside an options object, as a ReduceOp, or as a member of its enum."""
    for argument in arguments:
        given = getattr(argument, "reduceOp", argument)
        if isinstance(given, dist.ReduceOp):
            return getattr(given, "op", given).name.lower()  # type: ignore[union-attr]
    return "sum"
