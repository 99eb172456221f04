"""The two ways in from Python, `capture` and `attach`. They join the recorder to wandb and accelerate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from gradcapture.config import resolve
from gradcapture.errors import ConfigError
from gradcapture.integrations import accelerate
from gradcapture.integrations.wandb.destination import WandbDestination
from gradcapture.record.job.block import Capture
from gradcapture.record.job.hook import Hook
from gradcapture.record.job.optimizers import given_optimizers
from gradcapture.record.job.watcher import LoopOptions
from gradcapture.record.models import Models

ModelArgument = nn.Module | Mapping[str, nn.Module | torch.Tensor] | None


def capture(model: ModelArgument = None, **settings: Any) -> Capture:
    """Record a block of code as step 0. The keywords are the `capture.*` keys.

        with gradcapture.capture(model, dir="out") as cap:
            model(x).sum().backward()
        cap.graph.gradients["linear.weight"]

    Without `model`, the modules that the block calls are found. `{name: model}` gives each one's names a prefix.
    """
    config = resolve({"capture": settings})
    if "steps" not in settings:
        config.capture.steps = [0]
    if not config.capture.wants_step(0):
        raise ConfigError("a capture block is step 0; to choose among a loop's steps, use gradcapture.attach")
    return Capture(Models(model), config, WandbDestination())


def attach(
    model: Any = None,
    optimizer: Any = None,
    config: Any = None,
    *,
    accelerator: Any = None,
    global_step: Callable[[], int] | None = None,
) -> Hook:
    """Capture the chosen steps of the training loop that follows.

        hook = gradcapture.attach(model, optimizer, {"capture": {"dir": "out", "steps": [0, 2]}})

    `optimizer` may be several, or None to follow whichever the job has. docs/config.md lists the forms of `config`.
    An Accelerator, in place of the model or as `accelerator`, supplies what it has prepared and its wandb tracker.
    `global_step` returns how many steps the job has finished, for a loop whose count we cannot find.
    """
    if accelerate.is_accelerator(model):
        accelerator = model
        model = None
    destination = WandbDestination()
    if accelerator is not None:
        if not accelerate.is_accelerator(accelerator):
            raise ConfigError(f"accelerator must be an accelerate.Accelerator, not {type(accelerator).__name__}")
        if model is None:
            model = accelerate.prepared_model(accelerator)
        if optimizer is None:
            optimizer = accelerate.prepared_optimizers(accelerator)
        destination = WandbDestination(accelerate.run_finder(accelerator))
    if global_step is not None and not callable(global_step):
        raise ConfigError("global_step must be a function, as in global_step=lambda: step")
    options = LoopOptions(whole_job=False, global_step=global_step)
    return Hook(resolve(config), Models(model), given_optimizers(optimizer), options, destination)
