"""Keeps a deep autograd graph from overflowing the stack when the job frees it.

torch frees a graph in a loop. But in newer releases a node keeps its Python object once we have looked at it, and such
nodes are freed by recursion: a chain of some tens of thousands would crash the job. So some nodes get a `_Break`, which
the recursion cannot pass. It holds only what its node holds, and goes with it.
"""

from __future__ import annotations

import threading
from typing import Any

SAFE_DEPTH = 2000
"""So many nodes need no break."""
_SPACING = 128
_KEY = "gradcapture"


class _Freeing(threading.local):
    waiting: list[object] | None = None


class _Break:
    _thread = _Freeing()

    def __init__(self, following: object) -> None:
        self._following = following

    def __del__(self) -> None:
        waiting = [self._following]
        thread = self._thread
        self._following = None
        if thread.waiting is not None:
            thread.waiting += waiting
            return
        thread.waiting = waiting
        try:
            while waiting:
                waiting.pop()
        finally:
            thread.waiting = None


def maybe_break(node: Any, sequence_nr: int) -> None:
    """Chosen by a hash, because the path through a model of repeated blocks could miss every n-th node."""
    if hash((sequence_nr,)) % _SPACING == 0 and _KEY not in node.metadata:
        node.metadata[_KEY] = _Break(node.next_functions)
