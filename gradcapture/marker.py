"""`log_tensor`, the one call that users put in their models. Importing it does not import torch."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

listeners: list[Callable[[Any, str], None]] = []
"""The step that is being recorded, if there is one, and the model that is being traced."""
compiling: list[Callable[[Any], None]] = []
"""What keeps the markers of the graph that Dynamo is building: a capture, and above it our `torch.compile` backend."""
compiled_unseen = False
"""Some marker was compiled while nothing kept it."""


def log_tensor(t: T, name: str) -> T:
    """Name a tensor, and its gradient "NAME.grad", in the captured graph. Returns `t` itself.

    It works anywhere, inside a custom Function's forward or backward too, and does nothing when no capture is on.

        hidden = gradcapture.log_tensor(self.attn(x), "attn_out")
    """
    import torch

    # Dynamo takes the first test as a constant, so compiled code neither breaks here nor guards on the listeners.
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.comptime.comptime(_while_compiling)
    else:
        for listener in listeners:
            listener(t, name)
    return t


def _while_compiling(context: Any) -> None:
    """Dynamo calls this instead of tracing it. With no listener the graph stays as it is."""
    global compiled_unseen
    if compiling:
        compiling[-1](context)
    else:
        compiled_unseen = True


def _scripted(t, name: str):  # type: ignore[no-untyped-def]
    """What TorchScript compiles in place of `log_tensor`. It takes an argument without a type for a tensor."""
    return t


log_tensor.__prepare_scriptable__ = lambda: _scripted  # type: ignore[attr-defined]
