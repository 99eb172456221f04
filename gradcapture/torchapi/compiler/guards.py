"""Keeps older Dynamo from compiling a function anew for every call under our mode. All of it is private to torch.

Its guards compare the thread's dispatch keys, which a mode adds to, but are built with all modes off. They would never
hold in a captured step, and at the limit on recompilations the job would go on uncompiled. Built under a mode, they
cost one more compilation. Newer guards ignore those keys.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import PassiveMode, never_compiled, switched, watching_modes

GUARDS_IGNORE_MODES = hasattr(torch._C._dynamo.guards, "set_is_in_mode_without_ignore_compile_internals")


class _Inert(PassiveMode):
    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        return func(*args, **(kwargs or {}))


class _Frame(threading.local):
    under_mode = False
    """The frame that is being compiled was called with a mode on."""


def keep_modes_out_of_dynamo(patches: Patches) -> None:
    """Dynamo takes all modes off while it compiles, except inside DDP, where ours would see its symbolic tensors."""

    def patch(convert_frame: Any) -> None:
        def watch(original: Any) -> Any:
            def compile(*args: Any, **kwargs: Any) -> Any:
                with convert_frame._disable_current_modes() if watching_modes() else contextlib.nullcontext():
                    return original(*args, **kwargs)

            return compile

        patches.wrap(convert_frame, "_compile", watch)

    patches.when_imported("torch._dynamo.convert_frame", patch)


def keep_guards_true(patches: Patches) -> None:
    frame = _Frame()

    def watch_entry(original: Any) -> Any:
        @contextlib.contextmanager
        def disable_current_modes() -> Iterator[None]:
            before = frame.under_mode
            frame.under_mode = torch._C._len_torch_dispatch_stack() > 0
            try:
                with original():
                    yield
            finally:
                frame.under_mode = before

        return disable_current_modes

    def watch_guards(original: Any) -> Any:
        def __init__(*args: Any, **kwargs: Any) -> None:
            with switched(_Inert(), on=frame.under_mode):
                original(*args, **kwargs)

        return __init__

    def patch(convert_frame: Any) -> None:
        patches.wrap(convert_frame, "_disable_current_modes", watch_entry)
        patches.wrap(convert_frame.CheckFunctionManager, "__init__", watch_guards)

    if not GUARDS_IGNORE_MODES:
        patches.when_imported("torch._dynamo.convert_frame", patch)
