"""Notices a script that is about to save simulated weights, which mean nothing, or to destroy a real checkpoint."""

from __future__ import annotations

import functools
import io
import os
import stat
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from gradcapture.torchapi.frames import is_in_package, is_standard_library
from gradcapture.torchapi.patches import Patches

_WRITERS: dict[str, dict[str, str | None]] = {
    "torch": {"save": "f"},
    "torch.serialization": {"save": "f"},
    "torch.jit": {"save": "f"},
    "torch.jit._script": {"RecursiveScriptModule.save": "f"},
    "torch.export": {"save": "f"},
    "torch.onnx._internal.exporter._onnx_program": {"ONNXProgram.save": "destination"},
    "torch.onnx._internal.torchscript_exporter.utils": {"_export": None},
    "torch.distributed.checkpoint": {"save": None, "async_save": None},
    "torch.distributed.checkpoint.state_dict_saver": {"save": None, "async_save": None, "save_state_dict": None},
    "safetensors.torch": {"save_file": "filename"},
    "safetensors.numpy": {"save_file": "filename"},
    "lightning.fabric.utilities.cloud_io": {"_atomic_save": "filepath"},
    "lightning_fabric.utilities.cloud_io": {"_atomic_save": "filepath"},
}
"""By module, the functions that write tensors, each with the name of its second argument if that is the file."""

_DESTROYS: dict[str, Callable[..., list[tuple[Any, int]]]] = {
    "open": lambda path, mode, flags: [(path, -1)] if flags & os.O_TRUNC else [],
    "os.truncate": lambda path, length: [(path, -1)],
    "os.remove": lambda path, folder: [(path, folder)],
    "os.rename": lambda source, target, source_folder, target_folder: [
        (source, source_folder),
        (target, target_folder),
    ],
}
"""From the arguments of Python's audit event: the paths, each with the descriptor of its folder or -1."""

_KEEP_CACHES = ("torch._dynamo", "torch._functorch", "torch._inductor", "torch.utils", "triton", "wandb")
"""Packages that replace older files of their own: compiled code, locks, links to the latest log."""


def watch_saves(patches: Patches, before_save: Callable[[Any], None]) -> None:
    """Call `before_save` whenever the script is about to write tensors, with the file if that is known."""

    def watch_writer(keyword: str | None, original: Any) -> Any:
        def write(*args: Any, **kwargs: Any) -> Any:
            file = keyword and (args[1] if len(args) > 1 else kwargs.get(keyword))
            if not isinstance(file, io.BytesIO):  # that is how a tensor is pickled
                before_save(file)
            return original(*args, **kwargs)

        return write

    def watch_module(module: ModuleType) -> None:
        for path, keyword in _WRITERS[module.__name__].items():
            owner, _, name = path.rpartition(".")
            patches.wrap(getattr(module, owner) if owner else module, name, functools.partial(watch_writer, keyword))

    for module_name in _WRITERS:
        patches.when_imported(module_name, watch_module)


def watch_older_files(started: float, before_loss: Callable[[str], None]) -> None:
    """Call `before_loss` whenever Python is about to overwrite, move or remove a file from before `started`.

    It lasts for the life of the process.
    """

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _DESTROYS:
            for path, folder in _DESTROYS[event](*arguments):
                if is_older_file(path, started, folder) and not _is_cache_upkeep(sys._getframe().f_back):
                    before_loss(os.fsdecode(path))

    sys.addaudithook(audit)


def is_older_file(path: Any, started: float, folder: int = -1) -> bool:
    """A folder counts too. An empty file, such as a lock, does not."""
    if not isinstance(path, str | bytes | os.PathLike):
        return False
    try:
        status = os.stat(path, dir_fd=None if folder < 0 else folder)
    except (OSError, ValueError):
        return False
    has_contents = stat.S_ISDIR(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size > 0)
    return has_contents and status.st_mtime < started


def _is_cache_upkeep(frame: FrameType | None) -> bool:
    """Whether it is one of `_KEEP_CACHES` that asks, or the import system with its bytecode."""
    if frame is not None and frame.f_code.co_filename.startswith("<frozen importlib"):
        return True
    while frame is not None and is_standard_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and any(is_in_package(frame.f_code.co_filename, name) for name in _KEEP_CACHES)
