"""The accelerator's streams, events and graphs, whichever kind it is."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from gradcapture import signals


def accelerator_type() -> str | None:
    """That of this build of torch, as "cuda". To ask starts nothing on a device."""
    accelerator = torch.accelerator.current_accelerator()
    return None if accelerator is None else accelerator.type


def _device_module() -> Any:
    kind = accelerator_type()
    return None if kind is None else getattr(torch, kind, None)


def python_class(name: str) -> type | None:
    """The accelerator's own `Stream` or `Event`. torch's generic ones are C types, whose methods cannot be wrapped."""
    found = getattr(_device_module(), name, None)
    return None if found is getattr(torch, name) else found


def default_stream(stream: torch.Stream) -> torch.Stream:
    """That of the same device. Where the accelerator does not say, this one serves."""
    find = getattr(_device_module(), "default_stream", None)
    return stream if find is None else find(stream.device_index)


def device_syncs() -> list[tuple[Any, str]]:
    """Where the public `synchronize` functions end up. A script may have imported those before we could wrap them."""
    kind = accelerator_type()
    return [] if kind is None else [(torch._C, "_accelerator_synchronizeDevice"), (torch._C, f"_{kind}_synchronize")]


def graph_classes() -> list[type]:
    """The likes of `torch.cuda.CUDAGraph`."""
    kind = accelerator_type()
    if kind is None:
        return []
    found = getattr(_device_module(), f"{kind.upper()}Graph", None), getattr(torch.accelerator, "Graph", None)
    return [each for each in found if each is not None]


def is_capturing_graph() -> bool:
    """Whether the current stream is."""
    module = _device_module()
    if not hasattr(module, "is_current_stream_capturing"):
        return False
    return module.is_initialized() and module.is_current_stream_capturing()


class Progress:
    """Tells, with no wait, whether some streams have finished all that they had been given when it was made."""

    def __init__(self, streams: Iterable[torch.Stream]) -> None:
        self._events: list[torch.Event] | None = None
        with signals.suppress(RuntimeError):  # a device that has failed finishes nothing
            self._events = [stream.record_event() for stream in streams]

    def is_reached(self) -> bool:
        with signals.suppress(RuntimeError):
            return self._events is not None and all(event.query() for event in self._events)
        return False
