"""The wrappers of `torch.compile` and of `checkpoint_wrapper`, which change only the names in a model."""

from __future__ import annotations

from gradcapture.frameworks.adapter import Adapter


class TorchWrappersAdapter(Adapter):
    name = "torch"
    wrapped_children = ("_orig_mod", "_checkpoint_wrapped_module")
