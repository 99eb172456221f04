"""What `attach` takes from an Accelerator. accelerate is not imported: whoever has an Accelerator has done that."""

import sys
import weakref
from collections.abc import Callable
from typing import Any


def is_accelerator(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", ()))


# accelerate has no public list of what it has prepared.
def prepared_model(accelerator: Any) -> Any:
    """None if it has several or none, which are better found by watching the job."""
    models = getattr(accelerator, "_models", [])
    return models[0] if len(models) == 1 else None


def prepared_optimizers(accelerator: Any) -> list[Any] | None:
    """None if it has no torch optimizer."""
    import torch

    optimizers = getattr(accelerator, "_optimizers", [])
    usual = [each for each in optimizers if isinstance(getattr(each, "optimizer", each), torch.optim.Optimizer)]
    return usual or None


def run_finder(accelerator: Any) -> Callable[[], Any]:
    """A way to get the run of its wandb tracker, which need not be `wandb.run`, without keeping its models alive."""
    weak = weakref.ref(accelerator)

    def find() -> Any:
        for tracker in getattr(weak(), "trackers", ()):
            if tracker.name == "wandb":
                return getattr(tracker, "run", None)
        return None

    return find
