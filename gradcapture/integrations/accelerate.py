"""What `attach` takes from an Accelerator. accelerate is not imported: whoever has an Accelerator has done that."""

import sys
import weakref
from collections.abc import Callable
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


def run_finder(accelerator: Any) -> Callable[[], Any]:
    """A way to get the run of its wandb tracker, which need not be `wandb.run`, without keeping its models alive."""
    if accelerator is None:
        return lambda: None
    weak = weakref.ref(accelerator)

    def find() -> Any:
        trackers = getattr(weak(), "trackers", ())
        return next((getattr(tracker, "run", None) for tracker in trackers if tracker.name == "wandb"), None)

    return find
