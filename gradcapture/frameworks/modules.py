"""A model's modules under the paths that the user knows them by, whatever wraps them."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from gradcapture.frameworks.registry import process_groups, wraps
from gradcapture.ir.names import WRAPPED_CHILD
from gradcapture.torchapi.private import own_state


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module just inside a wrapper. None if this is no wrapper."""
    _, _, children = own_state(module)
    for name, child in children.items():
        if wraps(module, name):
            return child
    return None


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside all wrappers."""
    inner = wrapped_by(module)
    return module if inner is None else unwrapped(inner)


def _only_holds_module(module: nn.Module) -> bool:
    """Whether it has the shape of a wrapper: one child, called `module`, and no parameter or buffer of its own."""
    params, buffers, children = own_state(module)
    return len(children) == 1 and WRAPPED_CHILD in children and not params and not buffers


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every path in a model, with its module. A wrapper has the same path as what it wraps.

    Around the whole model, a wrapper is known by its shape. Further in, a residual block has that shape too, so only
    the wrappers that an adapter knows count there.
    """
    top = path
    stack: list[tuple[str, nn.Module, tuple[int, ...]]] = [(path, module, ())]
    while stack:
        path, module, above = stack.pop()
        yield path, module
        children = own_state(module)[2]
        if children:
            above = (*above, id(module))
            wraps_model = path == top and _only_holds_module(module)
            for name, child in reversed(children.items()):
                if isinstance(child, nn.Module) and id(child) not in above:
                    stack.append((path if wraps_model or wraps(module, name) else join(path, name), child, above))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def parameters(module: nn.Module) -> Iterator[torch.Tensor]:
    for _, each in walk(module):
        for parameter in own_state(each)[0].values():
            if parameter is not None:
                yield parameter


def has_parameters(module: nn.Module) -> bool:
    return next(parameters(module), None) is not None


def let_go(modules: list[nn.Module]) -> None:
    """Empty a list that may be the last to hold a wrapper, without freeing a process group through that wrapper."""
    groups = [group for module in modules for group in process_groups(module)]
    modules.clear()
    groups.clear()
