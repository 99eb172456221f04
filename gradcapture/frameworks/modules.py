"""A model's modules under the paths that the user knows them by, whatever wraps them."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from gradcapture.torchapi.private import own_state

_WRAPPED = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}
_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def _wraps(parent: nn.Module, child_name: str) -> bool:
    return child_name in _WRAPPED or (child_name == "module" and isinstance(parent, _DATA_PARALLEL))


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside DDP, FSDP, compile and checkpoint wrappers."""
    inner = next((child for name, child in own_state(module)[2].items() if _wraps(module, name)), None)
    return module if inner is None else unwrapped(inner)


def walk(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every path in a model, with its module. A wrapper has the same path as what it wraps."""
    stack: list[tuple[str, nn.Module, tuple[int, ...]]] = [(path, module, ())]
    while stack:
        path, module, above = stack.pop()
        yield path, module
        children = own_state(module)[2]
        if children:
            above = (*above, id(module))
            for name, child in reversed(children.items()):
                if isinstance(child, nn.Module) and id(child) not in above:
                    stack.append((path if _wraps(module, name) else join(path, name), child, above))


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def parameters(module: nn.Module) -> Iterator[torch.Tensor]:
    return (param for _, each in walk(module) for param in own_state(each)[0].values() if param is not None)


def has_parameters(module: nn.Module) -> bool:
    return next(parameters(module), None) is not None


def let_go(modules: list[nn.Module]) -> None:
    """Empty a list that may be the last to hold a DDP wrapper, without freeing a process group through it.

    DDP's reducer would free the group with the GIL held, and wait for gloo's threads, which may be waiting for the
    GIL. The group's own Python object releases it first.
    """
    groups = [vars(each).get("process_group") for each in modules if isinstance(each, _DATA_PARALLEL)]
    modules.clear()
    groups.clear()
