"""Lets a job give a fake parameter other memory, as `Module.to` and a framework's flat buffer do."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import hidden

_DATA: Any = torch.Tensor.data


class MovableParameters:
    def __init__(self, mode: FakeTensorMode, stand_in: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._mode = mode
        self._stand_in = stand_in
        self._swap_tensors = torch.utils.swap_tensors

    def install(self, patches: Patches) -> None:
        patches.set(torch.utils, "swap_tensors", self._swap)
        patches.set(FakeTensor, "data", property(_DATA.__get__, self._set_data))

    def _swap(self, first: torch.Tensor, second: torch.Tensor) -> None:
        """`Module.to` sets a real parameter's `.data`, but swaps a fake one. The job must not notice the difference.

        So weak references, for which torch would refuse, stay with the parameter, and so do the job's attributes.
        """
        self._mode.fake_tensor_converter.meta_converter.tensor_memo.clear()
        if not isinstance(first, FakeTensor):
            return self._swap_tensors(first, second)
        of_any_fake = {*vars(self._stand_in(torch.empty(0))), "_is_param"}
        attributes = {name: item for name, item in vars(first).items() if name not in of_any_fake}
        unchecked = Patches()
        unchecked.set(torch.utils, "weakref", SimpleNamespace(getweakrefs=lambda tensor: []))
        try:
            self._swap_tensors(first, second)
        finally:
            unchecked.restore()
        vars(first).update({**attributes, **vars(first)})

    def _set_data(self, tensor: FakeTensor, data: torch.Tensor) -> None:
        """A parameter that is moved into real memory becomes real, so that it stays a view of that memory."""
        if tensor.fake_mode is not self._mode or type(data) not in (torch.Tensor, nn.Parameter):
            _DATA.__set__(tensor, data)
        elif isinstance(tensor, nn.Parameter):
            with hidden():
                self._swap(tensor, torch.Tensor._make_subclass(nn.Parameter, data, tensor.requires_grad))
        else:
            _DATA.__set__(tensor, self._stand_in(data))
