"""The user's model as a function of flat tensors, which is what AOTAutograd traces."""

from __future__ import annotations

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from gradcapture.aot.importer import FlatArgument
from gradcapture.aot.provenance import Entered
from gradcapture.aot.trees import TreeLayout, put_together, take_apart
from gradcapture.errors import ConfigError
from gradcapture.frameworks.modules import join, walk
from gradcapture.frameworks.registry import local_part
from gradcapture.torchapi.compiler import aot_autograd
from gradcapture.torchapi.private import own_state

_CONTAINERS = (list, dict, set, collections.OrderedDict, collections.defaultdict, collections.deque)

Slot = tuple[dict[str, Any], str]
"""Where a module keeps a tensor."""


class TraceSubject:
    """The model's parameters, buffers and other tensors come first, then the tensors among the arguments."""

    def __init__(self, model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.model = model
        self.modules = list(walk(model)) if isinstance(model, nn.Module) else []
        self.given: list[FlatArgument] = []
        self.tensors: list[torch.Tensor] = []
        self.slots: list[list[Slot]] = []
        for table in ("parameters", "buffers", "externals"):
            self._find_state(table)
        try:
            _signature(model).bind(*args, **kwargs)
        except TypeError as error:
            raise ConfigError(f"args and kwargs do not fit a model that takes {_signature(model)}: {error}") from None
        self.positional = positional_names(model, len(args))
        self._count = len(args)
        inputs: dict[str, torch.Tensor] = {}
        self.layout = take_apart({**dict(zip(self.positional, args, strict=False)), **kwargs}, "", inputs)
        for name, tensor in inputs.items():
            self._add(FlatArgument("inputs", name, tensor.requires_grad), tensor)
        self.running: list[Entered] = []
        """The modules whose forward has begun."""
        self._graphs = {path for path, module in self.modules if isinstance(module, fx.GraphModule)}
        self.checkpoints = False
        self.outputs: list[str] = []
        self.output_layout: TreeLayout = ("constant", None, None)

    def _add(self, given: FlatArgument, tensor: torch.Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            raise ConfigError(f"{given.name} has no shape yet; call the model once before tracing it")
        given.sharding = local_part(tensor)[1]
        self.given.append(given)
        self.tensors.append(tensor)

    def _find_state(self, table: str) -> None:
        known = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        for path, module in self.modules:
            held = {"parameters": own_state(module)[0], "buffers": own_state(module)[1]}.get(table, vars(module))
            for key, tensor in held.items():
                if not isinstance(tensor, torch.Tensor):
                    continue
                index = known.setdefault(id(tensor), len(self.tensors))
                if index == len(self.tensors):
                    self._add(FlatArgument(table, join(path, key), tensor.requires_grad and tensor.is_leaf), tensor)
                    self.slots.append([])
                else:
                    self.given[index].aliases += (join(path, key),)
                self.slots[index].append((held, key))

    def module_of(self, meta: dict[str, Any]) -> str:
        """A GraphModule's nodes come from submodules that no longer run."""
        return aot_autograd.exported_path(meta) if self.running and self.running[-1].path in self._graphs else ""

    @contextlib.contextmanager
    def as_function(self) -> Iterator[nn.Module]:
        """A module without state that runs the model.

        The stand-ins stay in the model until the block ends, since a Function may call it again during backward.
        """
        restore = _keep([module for _, module in self.modules])

        def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            restore()  # AOTAutograd runs the model twice
            self._prepare()
            with fx.traceback.preserve_node_meta():
                return self._run(tensors)

        flat = nn.Module()
        flat.forward = run
        try:
            with aot_autograd.without_checkpoints(lambda: setattr(self, "checkpoints", True)):
                yield flat
        finally:
            restore()

    def _prepare(self) -> None:
        entered = self.running

        def leave(*_: Any) -> None:
            entered.pop()

        for module, path in {module: path for path, module in reversed(self.modules)}.items():
            if isinstance(module, torch.jit.ScriptModule):
                continue
            module.register_forward_pre_hook(lambda *_, path=path: entered.append(Entered(path)), prepend=True)
            module.register_forward_hook(leave, always_call=True)
            children = own_state(module)[2]
            children.update({name: aot_autograd.uncompiled(child) for name, child in children.items()})
            if isinstance(module, fx.GraphModule):
                vars(module)["forward"] = aot_autograd.interpreted(module, inspect.signature(module.forward))

    def _run(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        for slots, tensor in zip(self.slots, tensors, strict=False):
            for held, key in slots:
                held[key] = tensor
        inputs = {
            given.name: tensor for given, tensor in zip(self.given, tensors, strict=True) if given.table == "inputs"
        }
        named = put_together(self.layout, inputs)
        args = [named.pop(name) for name in self.positional[: self._count]]
        result = aot_autograd.uncompiled(self.model)(*args, **named)
        outputs: dict[str, torch.Tensor] = {}
        self.output_layout = take_apart(result, "output", outputs)
        self.outputs = list(outputs)
        results = _apart(list(outputs.values()), tensors)
        for given, slots, tensor in zip(self.given, self.slots, tensors, strict=False):
            now = slots[0][0].get(slots[0][1])
            if given.table == "buffers" and now is not tensor and isinstance(now, torch.Tensor):
                self._reassigned(given.name, tensor, now)
        return results

    def _reassigned(self, name: str, before: torch.Tensor, after: torch.Tensor) -> None:
        """`self.mean = ...` is an update of the buffer, just as `self.mean.copy_(...)` is."""
        if (before.shape, before.dtype) != (after.shape, after.dtype):
            raise ValueError(f"it replaces the buffer {name} by a tensor of another shape or dtype")
        before.data.copy_(after.detach())


def _apart(outputs: list[torch.Tensor], inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Copy the outputs that share memory with an input or each other. AOTAutograd would give them no tangent."""
    uses = collections.Counter(id(aot_autograd.base_of(tensor)) for tensor in (*outputs, *inputs))
    shared = (output.requires_grad and uses[id(aot_autograd.base_of(output))] > 1 for output in outputs)
    return tuple(output.clone() if copy else output for output, copy in zip(outputs, shared, strict=True))


def positional_names(model: Any, count: int) -> list[str]:
    """The names of a model's positional arguments, at least `count` of them. Those in `*args` are numbered."""
    signature = _signature(model)
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [name for name, each in signature.parameters.items() if each.kind in kinds]
    return names + [f"arg{index}" for index in range(len(names), count)]


def _signature(model: Any) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except (TypeError, ValueError):  # torch's functions in C have none
        return inspect.signature(lambda *args, **kwargs: None)


def _keep(modules: list[nn.Module]) -> Callable[[], None]:
    """Returns a function that puts back the modules' attributes, so that no fake tensor is left in the model."""
    tables = [vars(module) for module in modules]
    containers: list[Any] = [
        *tables,
        *(item for table in tables for item in table.values() if type(item) in _CONTAINERS),
    ]
    kept = [(container, container.copy()) for container in containers]

    def restore() -> None:
        for container, contents in kept:
            container.clear()
            (container.update if hasattr(container, "update") else container.extend)(contents)

    return restore
