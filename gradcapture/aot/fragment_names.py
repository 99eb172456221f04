"""Names a fragment's inputs and modules as a recording would. Dynamo knows them only by their variables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from gradcapture.aot.importer import FlatArgument
from gradcapture.aot.subject import positional_names
from gradcapture.frameworks.modules import join, unwrapped, walk
from gradcapture.frameworks.registry import PRIVATE_WRAPPED_CHILDREN, local_part
from gradcapture.torchapi.compiler import dynamo
from gradcapture.torchapi.private import own_state

_PLUMBING = {"_modules", "_parameters", "_buffers", "__dict__", *PRIVATE_WRAPPED_CHILDREN}


def _words(source: str) -> list[str]:
    """ "L['self']._modules['fc']._parameters['bias']" gives self, fc, bias."""
    source = re.sub(r"list\(dict\.keys\(.*?\)\)", "", source)  # a key that is known only by its position
    inside = re.search(r"\b[LG]\[(.*)", source)
    return [word for word in re.findall(r"[^\s.\[\]'\"(),]+", inside[1] if inside else source) if word not in _PLUMBING]


class FragmentNames:
    """After a graph break `self` may be any submodule, so objects are looked up in the outermost running model."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], running: Sequence[nn.Module]) -> None:
        self._paths: dict[str, str] = {}
        self._state: dict[int, FlatArgument] = {}
        if running:
            self._learn_names(running[0])
        self._called = unwrapped(running[-1]) if running else None
        self._innermost = self._paths.get(str(id(running[-1])), "") if running else ""
        origins = [dynamo.origin_of(node) for node in module.graph.find_nodes(op="placeholder")]
        pairs = zip(origins, examples, strict=False)
        inputs = [(source, example if real is None else real) for (source, real), example in pairs]
        self._inputs: dict[int | str, tuple[str, Any]] = dict(enumerate(inputs))
        self._inputs.update(dynamo.held_by(module).items())
        strangers = (source for source, real in inputs if id(real) not in self._state)
        holders = {_words(source)[0] for source in strangers if re.search("_parameters|_buffers", source)}
        self._prefixed = len(holders) > 1 or any(id(real) in self._state for _, real in inputs)
        """With several models, names start with the variable that holds theirs."""
        last = module.graph.output_node().args[0]
        count = len(last) if isinstance(last, list | tuple) else 1
        self.outputs = ["output"] if count == 1 else [f"output.{index}" for index in range(count)]

    def _learn_names(self, model: nn.Module) -> None:
        for path, module in walk(model):
            self._paths.setdefault(str(id(module)), path)
            parameters, buffers, _ = own_state(module)
            for table, held in (("parameters", parameters), ("buffers", buffers)):
                for key, tensor in held.items():
                    name = join(path, key)
                    given = self._state.setdefault(id(tensor), FlatArgument(table, name))
                    if given.name != name:
                        given.aliases += (name,)

    def given(self) -> dict[int | str, FlatArgument]:
        found = {}
        taken = set()
        for key, (source, real) in self._inputs.items():
            given = self._state.get(id(real)) or self._stranger(source, real)
            while given.name in taken:
                given = FlatArgument(given.table, given.name + "_")
            taken.add(given.name)
            if isinstance(real, torch.Tensor):
                given.needs_grad = real.requires_grad
                given.sharding = local_part(real)[1]
            found[key] = given
        return found

    def _stranger(self, source: str, real: Any) -> FlatArgument:
        words = _words(source)
        if "._parameters" in source or "._buffers" in source:
            return FlatArgument("buffers" if "._buffers" in source else "parameters", self._path(words))
        if isinstance(real, nn.Parameter):
            return FlatArgument("parameters", ".".join(words).removeprefix("self."))
        if words[0] == "self" and len(words) > 1:
            return FlatArgument("externals", join(self._innermost, ".".join(words[1:])))
        if words[0] == "kwargs" and len(words) > 1:
            words = words[1:]
        elif words[0] == "args" and len(words) > 1 and words[1].isdigit():  # as in Dynamo's wrapper of torch's modules
            words = [positional_names(self._called, int(words[1]) + 1)[int(words[1])], *words[2:]]
        return FlatArgument("inputs", ".".join(words).lstrip("_"))

    def _path(self, words: list[str]) -> str:
        return ".".join(words if self._prefixed else words[1:])

    def module(self, meta: dict[str, Any]) -> str:
        stack = meta.get("nn_module_stack")
        if not stack:
            return self._innermost
        key, (source, _) = list(stack.items())[-1]
        known = self._paths.get(str(key).partition("@")[0])
        return self._path(_words(source)) if known is None else known
