"""What `attach` takes from an Accelerator. accelerate is not imported: whoever has an Accelerator has done that."""

import sys
from typing import Any


def is_accelerator(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", ()))


def prepared(accelerator: Any) -> tuple[Any, list[Any] | None]:
    """Its model and optimizers, each None if they are better found by watching the job."""
    import torch

    # accelerate has no public list of what it has prepared.
    models, optimizers = getattr(accelerator, "_models", []), getattr(accelerator, "_optimizers", [])
    usual = [each for each in optimizers if isinstance(getattr(each, "optimizer", each), torch.optim.Optimizer)]
    return models[0] if len(models) == 1 else None, usual or None


def tracked_run(accelerator: Any) -> Any:
    """The run of its wandb tracker, if this process has one. It need not be `wandb.run`."""
    runs = [getattr(tracker, "run", None) for tracker in accelerator.trackers if tracker.name == "wandb"]
    return runs[0] if runs else None
