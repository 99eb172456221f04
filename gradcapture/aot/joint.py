"""What `trace` returns: a Graph that can also be saved, and turned back into a module."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradcapture.aot.dump import Dump, settings_of
from gradcapture.aot.subject import TraceSubject
from gradcapture.aot.trees import difference, put_together, take_apart
from gradcapture.errors import ConfigError, GradcaptureError
from gradcapture.ir import Graph
from gradcapture.ir.descriptors import UPDATED
from gradcapture.text.notation import describe_error
from gradcapture.torchapi.tensors import short_name


class JointModule(nn.Module):
    """Runs the joint graph's forward half, and leaves its backward half to autograd. `model` holds the weights."""

    def __init__(
        self, subject: TraceSubject, function: Callable[..., Any] | Exception, outputs: Collection[str]
    ) -> None:
        super().__init__()
        self.model = subject.model
        self.function = function
        self._slots = [slots[0] for slots in subject.slots]
        self._positional = subject.positional
        self._layout = subject.layout
        self._outputs = subject.outputs
        self._output_layout = subject.output_layout
        self._updated = [index for index, given in enumerate(subject.given) if given.name + UPDATED in outputs]
        self._expected = [
            (given.name, tuple(tensor.shape), tensor.dtype, tensor.stride(), given.needs_grad)
            for given, tensor in zip(subject.given, subject.tensors, strict=True)
        ]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        names = [self._positional[i] if i < len(self._positional) else f"arg{i}" for i in range(len(args))]
        inputs: dict[str, torch.Tensor] = {}
        changed = difference(self._layout, take_apart({**dict(zip(names, args, strict=True)), **kwargs}, "", inputs))
        if changed:
            raise ConfigError(f"the graph holds only for arguments like those that it was traced with: {changed}")
        tensors = [held[key] for held, key in self._slots]
        tensors += [inputs[expected[0]] for expected in self._expected[len(tensors) :]]
        fitted = [_fitted(tensor, *expected) for tensor, expected in zip(tensors, self._expected, strict=True)]
        results = self.function(*fitted)  # type: ignore[operator]
        for index in self._updated:
            if fitted[index].stride() != tensors[index].stride():
                tensors[index].copy_(fitted[index])
        return put_together(self._output_layout, dict(zip(self._outputs, results, strict=True)))


def _fitted(
    tensor: torch.Tensor, name: str, shape: tuple[int, ...], dtype: torch.dtype, strides: Any, needs_grad: bool
) -> torch.Tensor:
    """The graph has the traced shapes among its arguments, and would be wrong for others without saying so."""
    if tuple(tensor.shape) != shape or tensor.dtype != dtype:
        was = f"{short_name(dtype)}{list(shape)}"
        now = f"{short_name(tensor.dtype)}{list(tensor.shape)}"
        raise ConfigError(f"{name} was traced as {was}, and the graph does not hold for {now}; trace it again")
    tensor = tensor if needs_grad or not tensor.requires_grad else tensor.detach()
    if tensor.layout is not torch.strided or tensor.stride() == strides or 0 in strides:
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


@dataclass(eq=False, repr=False, kw_only=True)
class Joint(Graph):
    _module: JointModule

    @classmethod
    def of(cls, graph: Graph, module: JointModule) -> Joint:
        return cls(**{field.name: getattr(graph, field.name) for field in dataclasses.fields(Graph)}, _module=module)

    def to_module(self) -> nn.Module:
        """A differentiable module that is called like the model, shares its weights, and runs this graph.

        >>> torch.compile(joint.to_module(), fullgraph=True)(x).sum().backward()
        """
        if isinstance(self._module.function, Exception):
            why = describe_error(self._module.function)
            raise GradcaptureError(f"torch cannot split this graph into forward and backward ({why}); try to_fx")
        return self._module

    def save(self, dir: str | os.PathLike[str] | None = None, **settings: Any) -> Path:
        """Write the graph as step 0 of an ordinary capture, and return the folder. Keywords are `capture.*` keys."""
        dump = Dump(settings_of({"dir": dir, **settings}))
        dump.add(dataclasses.replace(self))
        dump.close()
        return dump.dir
