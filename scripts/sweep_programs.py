"""Small programs made from the op, module and optimizer databases that torch tests itself with."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.testing._internal import common_methods_invocations, common_modules, common_optimizers
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "autocast": torch.float32}
GRAD_MODES = {"gradients": torch.enable_grad, "no_grad": torch.no_grad, "inference_mode": torch.inference_mode}
_MOST_SAMPLES_DRAWN = 300
"""Some entries have thousands, and making them takes longer than running the chosen few."""


class Program(NamedTuple):
    """Runs once."""

    model: nn.Module
    run: Callable[[], dict[str, torch.Tensor]]
    """Returns the results, under the names that `to_fx` gives them, and the model's state afterwards."""
    optimizer: torch.optim.Optimizer | None = None


Recipe = Callable[[], Program]


class Case(NamedTuple):
    database: str
    entry: str
    precision: str
    grad_mode: str
    info: Any

    @property
    def name(self) -> str:
        return "/".join(self[:4])

    def recipes(self, count: int) -> list[tuple[int, Recipe]]:
        """Up to `count` of the entry's samples, with their numbers. The case's name decides which."""
        torch.default_generator.manual_seed(0)
        made = _DATABASES[self.database](self)
        drawn = list(enumerate(itertools.islice(made, _MOST_SAMPLES_DRAWN)))
        return sorted(random.Random(self.name).sample(drawn, min(count, len(drawn))))


def all_cases() -> list[Case]:
    entries = [("op", info.full_name, info) for info in common_methods_invocations.op_db]
    entries += [("module", info.name, info) for info in common_modules.module_db]
    cases = {}
    for (database, entry, info), precision, grad_mode in itertools.product(entries, PRECISIONS, GRAD_MODES):
        # A module's dtypes are those that torch tests it in, and most modules work in more.
        if database == "module" or PRECISIONS[precision] in info.supported_dtypes("cpu"):
            case = Case(database, entry, precision, grad_mode, info)
            cases[case.name] = case
    for info, precision in itertools.product(common_optimizers.optim_db, ("float32", "bfloat16")):
        case = Case("optimizer", info.optim_cls.__name__, precision, "gradients", info)
        cases[case.name] = case
    return list(cases.values())


class _Call(nn.Module):
    """Gives a call's tensors, and those that it returns, a flat list of names."""

    def __init__(self, function: Callable[..., Any], arguments: Any) -> None:
        super().__init__()
        self.function = function
        self._leaves, self._structure = tree_flatten(arguments)

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._structure)
        return _tensors_in(self.function(*args, **kwargs))


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _call_program(case: Case, function: Callable[..., Any], arguments: Any, number: int) -> Program:
    """Every third sample gets tensors with gaps in memory, and without gradients every other one is frozen."""
    model = _Call(copy.deepcopy(function) if isinstance(function, nn.Module) else function, arguments)
    frozen = case.grad_mode != "gradients" and number % 2 == 1
    tensors = [_leaf(tensor, frozen, spaced=number % 3 == 2) for tensor in _tensors_in(arguments)]
    if frozen:
        for parameter in model.parameters():
            parameter.requires_grad = False  # A lazy one refuses `requires_grad_`.

    def run() -> dict[str, torch.Tensor]:
        with GRAD_MODES[case.grad_mode](), _autocast(case):
            outputs = model(*tensors)
        results = {f"output.{index}": output for index, output in enumerate(outputs)}
        roots = [output.to_dense() for output in outputs if output.requires_grad and case.grad_mode == "gradients"]
        if roots:
            torch.autograd.backward(roots, [_seed(root.shape, root.dtype) for root in roots])
        leaves = [*((f"arg{index}", tensor) for index, tensor in enumerate(tensors)), *model.named_parameters()]
        results |= {f"{name}.grad": leaf.grad for name, leaf in leaves if leaf.grad is not None}
        return results | dict(leaves) | dict(model.named_buffers())

    return Program(model, run)


def _autocast(case: Case) -> Any:
    return torch.autocast("cpu") if case.precision == "autocast" else contextlib.nullcontext()


def _leaf(tensor: torch.Tensor, frozen: bool, spaced: bool) -> torch.Tensor:
    leaf = copy.deepcopy(tensor.detach()) if tensor.layout is torch.strided else tensor.detach().clone()
    if spaced and leaf.layout is torch.strided and leaf.is_floating_point() and leaf.dim():
        leaf = torch.stack([leaf, leaf], -1)[..., 0]
    return leaf.requires_grad_(tensor.requires_grad and not frozen)


@functools.lru_cache(maxsize=64)
def _seed(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """With ones, many gradients would be zero, or exact in any order."""
    return torch.arange(4.0, shape.numel() + 4).sin().view(shape).to(dtype)


def _op_recipes(case: Case) -> Iterator[Recipe]:
    info = case.info
    dtype = PRECISIONS[case.precision]
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    function = functools.partial(_filled, info.op) if _leaves_memory_unset(info) else info.op
    for number, sample in enumerate(info.sample_inputs("cpu", dtype, requires_grad=differentiable, set_seed=False)):
        if info.name == "linalg.lstsq" and sample.kwargs.get("driver", "gelsy") == "gelsy":
            continue  # Two runs of it differ, also without a capture.
        arguments = (sample.input, *sample.args), sample.kwargs
        yield functools.partial(_call_program, case, function, arguments, number)


def _leaves_memory_unset(info: Any) -> bool:
    return "empty" in info.name or info.name.startswith("resize")


def _filled(function: Callable[..., torch.Tensor], *args: Any, **kwargs: Any) -> torch.Tensor:
    return function(*args, **kwargs).detach().fill_(1)


def _module_recipes(case: Case) -> Iterator[Recipe]:
    info = case.info
    dtype = PRECISIONS[case.precision]
    numbers = itertools.count()
    for training in (True, False) if info.train_and_eval_differ else (True,):
        for sample in info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=True, training=training):
            if sample.forward_input is not None:
                yield functools.partial(_module_program, case, sample, training, next(numbers))


def _module_program(case: Case, sample: Any, training: bool, number: int) -> Program:
    args, kwargs = copy.deepcopy((sample.constructor_input.args, sample.constructor_input.kwargs))
    module = case.info.module_cls(*args, **kwargs).to(PRECISIONS[case.precision]).train(training)
    return _call_program(case, module, (sample.forward_input.args, sample.forward_input.kwargs), number)


def _optimizer_recipes(case: Case) -> Iterator[Recipe]:
    dtype = PRECISIONS[case.precision]
    settings = common_optimizers._get_optim_inputs_including_global_cliquey_kwargs
    for number, sample in enumerate(settings("cpu", dtype, case.info, skip=("differentiable",))):
        is_fused_sgd = case.entry == "SGD" and sample.kwargs.get("fused") and sample.kwargs.get("momentum")
        if is_fused_sgd and dtype is torch.bfloat16:
            continue  # Its CPU kernel gives other results on each run, also without a capture.
        yield functools.partial(_optimizer_program, case, sample.kwargs, number)


def _optimizer_program(case: Case, settings: dict[str, Any], number: int) -> Program:
    """The optimizer's first step, which makes its state, or for every other sample its second."""
    dtype = PRECISIONS[case.precision]
    if case.info.only_supports_sparse_grads:
        model: nn.Module = nn.Embedding(9, 4, sparse=True, dtype=dtype)
        batch = torch.tensor([1, 5, 1])
    else:
        model = nn.Sequential(nn.Linear(5, 7, bias=False), nn.Tanh(), nn.Linear(7, 3, bias=False)).to(dtype)
        batch = torch.randn(4, 5, dtype=dtype)
    optimizer = case.info.optim_cls(model.parameters(), **copy.deepcopy(settings))

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = model(batch).square().mean()
        value.backward()
        return value

    def run() -> dict[str, torch.Tensor]:
        if case.info.step_requires_closure:
            optimizer.step(loss)
        else:
            loss()
            optimizer.step()
        return dict(model.named_parameters())

    if number % 2:
        run()
        optimizer.zero_grad()
    return Program(model, run, optimizer)


_DATABASES = {"op": _op_recipes, "module": _module_recipes, "optimizer": _optimizer_recipes}
