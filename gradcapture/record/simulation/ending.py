"""Keeps a script from saving simulated weights, which mean nothing, over its real checkpoint."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from gradcapture.torchapi.patches import Patches

_CHECKPOINT_WRITERS = {
    "torch.distributed.checkpoint": ("save", "async_save"),
    "torch.distributed.checkpoint.state_dict_saver": ("save", "async_save", "save_state_dict"),
    "safetensors.torch": ("save_file",),
}
"""Besides `torch.save`. The frameworks' own ways to save all end in one of these."""


def watch_saves(patches: Patches, before_save: Callable[[], None]) -> None:
    """Call `before_save` whenever the script is about to write tensors to a file."""

    def watch_torch_save(original: Any) -> Any:
        def save(obj: object, f: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(f, io.BytesIO):  # that is how a tensor is pickled
                before_save()
            return original(obj, f, *args, **kwargs)

        return save

    def watch_writer(original: Any) -> Any:
        def write(*args: Any, **kwargs: Any) -> Any:
            before_save()
            return original(*args, **kwargs)

        return write

    def watch_module(module: ModuleType) -> None:
        for name in _CHECKPOINT_WRITERS[module.__name__]:
            patches.wrap(module, name, watch_writer)

    patches.wrap(torch, "save", watch_torch_save)
    for module_name in _CHECKPOINT_WRITERS:
        patches.when_imported(module_name, watch_module)


def end_process(status: int) -> NoReturn:
    """No exception would do: `finally` blocks and exit handlers run after any, and torch's `@record` swallows one."""
    try:
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # the script may have closed or replaced it
                stream.flush()  # type: ignore[union-attr]
        for child in multiprocessing.active_children():  # such as a DataLoader's workers
            child.terminate()
    finally:
        os._exit(status)
