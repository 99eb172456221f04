"""Gets between a custom `autograd.Function` and its caller. How `apply` reaches C++ is private to torch, and varies."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import function

from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import function_class, never_compiled, passes_through

Around = Callable[[type, tuple[Any, ...], Callable[[], Any], Any], Any]
"""Called as `around(cls, args, run, ctx)` in the caller's grad mode, and returns `run()`. It must pass through Dynamo.

`ctx` is None unless only `forward` could be wrapped. Then autograd's node exists already, and the outputs are not yet
tied to it.
"""

_C_APPLY: Any = vars(torch._C._FunctionBase)["apply"]
_STRAIGHT_TO_C = vars(function.Function).get("apply") is _C_APPLY
"""Otherwise `apply` ends in `super().apply`, so a method on its base also sees an earlier `f = MyFunction.apply`."""


class _Entering(threading.local):
    cls: type | None = None
    """The Function whose `apply` has come through our wrapper, until its context is made."""


def watch_functions(patches: Patches, around: Around) -> None:
    owner = function.Function if _STRAIGHT_TO_C else function._SingleLevelFunction
    original = vars(owner).get("apply", _C_APPLY)
    entering = _Entering()

    @passes_through
    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        entering.cls = cls
        try:
            return around(cls, args, functools.partial(original.__get__(None, cls), *args, **kwargs), None)
        finally:
            entering.cls = None

    patches.set(owner, "apply", classmethod(apply))
    if _STRAIGHT_TO_C:
        _watch_aliases(patches, around, entering)


def watch_unpacking(patches: Patches, notify: Callable[[tuple[Any, ...]], None]) -> None:
    """Tell what `ctx.saved_tensors` gives. We may not ask it ourselves: under checkpointing it answers only once."""
    original = vars(torch._C._FunctionBase)["saved_tensors"]

    @passes_through
    def saved_tensors(ctx: Any) -> tuple[Any, ...]:
        saved = original.__get__(ctx)
        if not torch.compiler.is_dynamo_compiling():
            notify(saved)
        return saved

    patches.set(function.BackwardCFunction, "saved_tensors", property(saved_tensors))


def _watch_aliases(patches: Patches, around: Around, entering: _Entering) -> None:
    """An `f = MyFunction.apply` taken earlier is C++. It makes a context, and only then looks up `forward`.

    `forward` is replaced just for that moment, because Dynamo would trace a lasting wrapper and guard on it.
    """
    replaced: dict[type, Patches] = {}

    @never_compiled
    def intercept(cls: Any, ctx: Any) -> None:
        original = cls.forward
        grad_mode = torch.is_grad_enabled()
        thread = threading.get_ident()
        once = Patches()

        @passes_through
        def forward(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            once.restore()
            del replaced[cls]
            run = functools.partial(_without_grad, original, args, kwargs)
            with torch.set_grad_enabled(grad_mode):
                return around(cls, args[1:] if args and args[0] is ctx else args, run, ctx)

        if replaced.setdefault(cls, once) is once:
            once.set(cls, "forward", staticmethod(functools.wraps(original)(forward)))

    def watch_context(original: Any) -> Any:
        def __init__(ctx: Any, *args: Any, **kwargs: Any) -> None:
            original(ctx, *args, **kwargs)
            cls = function_class(ctx)
            expected = entering.cls
            entering.cls = None
            if cls is not expected:
                intercept(cls, ctx)

        return __init__

    def restore_unused() -> None:
        for once in list(replaced.values()):
            once.restore()

    patches.wrap(function.BackwardCFunction, "__init__", watch_context)
    patches.on_restore(restore_unused)


@passes_through
def _without_grad(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with torch.no_grad():
        return forward(*args, **kwargs)
