"""Which of the job's optimizers end its steps."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from gradcapture.errors import ConfigError
from gradcapture.frameworks import registry
from gradcapture.frameworks.modules import parameters
from gradcapture.record.job.states import OptimizerUse
from gradcapture.record.observers.parameters import optimizer_parameters


class FollowedOptimizers:
    """Those that the user gave, or else all that the job has. They are held weakly."""

    def __init__(self, given: list[Any] | None, look_for_existing: bool) -> None:
        self.are_given = given is not None
        optimizers = given or []
        if given is None and look_for_existing:
            optimizers = existing_optimizers()
        self.members: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary(dict.fromkeys(optimizers))
        """An ordered set."""
        self.use = OptimizerUse.MADE if optimizers else OptimizerUse.NONE
        self.latest_is_followed = True
        """Whether the optimizer that last began an update is one of them."""
        self.latest: set[int] = set()
        """The ids of those that stepped in the latest step."""

    def made(self, optimizer: Any) -> None:
        self.members[optimizer] = None
        if self.use is OptimizerUse.NONE:
            self.use = OptimizerUse.MADE

    def begins_update(self, optimizer: Any) -> bool:
        """Returns whether it is followed."""
        if self.are_given:
            self.latest_is_followed = optimizer in self.members
        else:
            self.members[optimizer] = None
        return self.latest_is_followed

    def left_out(self, stepped: set[int], models: Iterable[nn.Module]) -> list[Any]:
        """Those that train a part of these models which none of the `stepped`, given by their ids, trains."""
        if all(id(optimizer) in stepped for optimizer in self.members):
            return []
        trainable = {id(param) for model in models for param in parameters(model) if param.requires_grad}
        held = {optimizer: set(map(id, optimizer_parameters(optimizer))) for optimizer in self.members}
        updated = set().union(*(params for optimizer, params in held.items() if id(optimizer) in stepped))
        return [optimizer for optimizer, params in held.items() if params & trainable and not params & updated]


def existing_optimizers() -> list[Any]:
    """Every optimizer in the process. `isinstance` would run the code of proxies and lazy modules."""
    return [item for item in gc.get_objects() if issubclass(type(item), torch.optim.Optimizer)]


def given_optimizers(given: Any) -> list[Any] | None:
    """The torch optimizers in what the user passed: one, or a list or dict of them, each perhaps wrapped."""
    if given is None:
        return None
    if isinstance(given, Mapping):
        given = given.values()
    elif not isinstance(given, Iterable):
        given = [given]
    optimizers = [registry.stepping_optimizer(optimizer) for optimizer in given]
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(
                f"attach(model, optimizer, config) expected a torch optimizer and got {type(optimizer).__name__}; "
                "for other kinds pass None, and call hook.step() after each update"
            )
    return optimizers
