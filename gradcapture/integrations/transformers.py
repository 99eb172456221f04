"""A callback for the transformers Trainer."""

from typing import Any

import torch
from transformers import TrainerCallback

from gradcapture.config import resolve
from gradcapture.integrations.entry import attach
from gradcapture.record.job.hook import Hook

__all__ = ["CaptureCallback"]


class CaptureCallback(TrainerCallback):
    """Captures the chosen steps of `trainer.train()`. `config` is anything that `attach` takes.

        Trainer(model, arguments, callbacks=[CaptureCallback({"dir": "out", "steps": [0, 2]})])

    A step runs from the Trainer's `on_step_begin` to its `on_step_end`, so it has no evaluation or saving in it.
    """

    def __init__(self, config: Any = None) -> None:
        self._config = resolve(config)
        self._hook: Hook | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_train_end(args, state, control)  # an earlier `train()` may have raised
        optimizer = kwargs.get("optimizer")
        is_usual = isinstance(getattr(optimizer, "optimizer", optimizer), torch.optim.Optimizer)
        self._hook = attach(kwargs.get("model"), optimizer if is_usual else None, self._config)
        self._hook._mark(inside_step=False)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hook is not None:
            self._hook._mark(inside_step=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._hook is not None:
            self._hook._mark(inside_step=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        hook = self._hook
        self._hook = None
        if hook is not None:
            hook.close()
