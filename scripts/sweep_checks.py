"""What the sweep asks of one program. The truth is the same program, run without a capture."""

from __future__ import annotations

import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from sweep_programs import Program, Recipe

import gradcapture
from gradcapture.execute.fx.program import program_of
from gradcapture.execute.replay.machine import Machine
from gradcapture.ir import Graph

Results = dict[str, torch.Tensor]


@dataclass
class Outcome:
    skipped: str | None = None
    """Why the program says nothing about a capture."""
    gaps: list[str] = field(default_factory=list)
    """As "kind: message"."""
    changed: str | None = None
    """How the results differed, where a `changed_result` gap says that they may."""
    faults: dict[str, str] = field(default_factory=dict)
    """By the name of the check."""


def check(recipe: Recipe, announce: Callable[[str], None]) -> Outcome:
    """`announce` is told each check's name before it begins, since any of them may end the process."""
    folder = Path(tempfile.mkdtemp(prefix="sweep"))
    try:
        with warnings.catch_warnings(action="ignore"):
            return _check(recipe, folder, announce)
    finally:
        shutil.rmtree(folder)


def _check(recipe: Recipe, folder: Path, announce: Callable[[str], None]) -> Outcome:
    announce("plain")
    try:
        plain = _run(_seeded(recipe))
    except Exception as error:
        return Outcome(skipped=f"torch itself raises {_described(error)}")

    announce("capture")
    try:
        program = _seeded(recipe)
        with gradcapture.capture(program.model, dir=str(folder), tensors=True, formats=[], strict=True) as capture:
            captured = _run(program)
        graph = capture.graph
        # Without saved tensors, most ops take the recorder's other path.
        program = _seeded(recipe)
        with gradcapture.capture(program.model, dir=str(folder / "quick"), formats=[], strict=True):
            quick = _run(program)
    except Exception as error:
        return Outcome(faults={"capture": _described(error)})

    outcome = Outcome(gaps=[f"{gap.kind}: {gap.message}" for gap in graph.gaps])
    changed = _difference(plain, captured) or _difference(plain, quick)
    if any(gap.kind == "changed_result" for gap in graph.gaps):
        outcome.changed = changed
    elif changed:
        outcome.faults["bits"] = changed
    for name, one_check in (("replay", _replay), ("select", _select), ("to_fx", _to_fx)):
        announce(name)
        try:
            fault = one_check(graph, captured)
        except Exception as error:
            fault = _described(error)
        if fault:
            outcome.faults[name] = fault
    return outcome


def _seeded(recipe: Recipe) -> Program:
    torch.default_generator.manual_seed(0)
    program = recipe()
    torch.default_generator.manual_seed(1)
    return program


def _run(program: Program) -> Results:
    return program.run() | {"the random state": torch.get_rng_state()}


def _replay(graph: Graph, captured: Results) -> str | None:
    result = gradcapture.replay(graph)
    if not result.ok:
        return result.verdict()
    gradients = {f"{name}.grad": gradient for name, gradient in result.gradients.items()}
    return _difference_where_named(captured, result.outputs | gradients | result.parameters | result.buffers)


def _select(graph: Graph, captured: Results) -> str | None:
    """One gradient at a time, so that the kernels which compute several are taken apart."""
    for name in _some(list({**graph.input_gradients, **graph.gradients})):
        result = gradcapture.replay(gradcapture.select(graph, [name]))
        if not result.ok:
            return f"{name}: {result.verdict()}"
        if difference := _difference_where_named(captured, {f"{name}.grad": result.gradients[name]}):
            return difference
    return None


def _some(names: list[str], most: int = 6) -> list[str]:
    return names[:: len(names) // most + 1]


def _to_fx(graph: Graph, captured: Results) -> str | None:
    module = gradcapture.to_fx(graph)
    program = program_of(graph, functional=False, guards=True)
    machine = Machine(program.graph)
    arguments = {argument.name: machine.tensor(argument.value) for argument in program.arguments}
    for node in graph.nodes:
        for index, key in enumerate(node.saved if node.opaque else ()):
            ending = f"_{node.id}.received" + (f".{index}" if len(node.saved) > 1 else "")
            for argument in program.arguments:
                if argument.name.endswith(ending) and key is not None:
                    machine.feed(argument.value, key)
    first_draw = next((node for node in graph.nodes if node.rng is not None), None)
    if first_draw is not None:  # Some entries seed the generator themselves.
        torch.set_rng_state(torch.frombuffer(bytearray(graph.saved[first_draw.rng]), dtype=torch.uint8))
    returned = module(*arguments.values())
    if isinstance(returned, torch.Tensor):
        returned = (returned,)
    if isinstance(returned, tuple):
        returned = {f"output.{index}": tensor for index, tensor in enumerate(returned)}
    return _difference_where_named(captured, arguments | returned)


def _difference_where_named(expected: Results, got: Results) -> str | None:
    names = expected.keys() & got.keys()
    return _difference({name: expected[name] for name in names}, {name: got[name] for name in names}, layout=False)


def _difference(expected: Results, got: Results, layout: bool = True) -> str | None:
    if expected.keys() != got.keys():
        return f"only one run has {sorted(expected.keys() ^ got.keys())}"
    for name in sorted(expected):
        pairs = zip(_facts(expected[name], layout), _facts(got[name], layout), strict=True)
        for (what, first), (_, second) in pairs:
            if first != second:
                return f"{name} has other {what}" + ("" if what == "bits" else f": {second}, not {first}")
    return None


def _facts(tensor: torch.Tensor, layout: bool) -> Iterator[tuple[str, object]]:
    yield "dtype and shape", (tensor.dtype, tuple(tensor.shape))
    if layout:  # Later ops choose their kernels by these.
        yield "flags", {"requires_grad": tensor.requires_grad, "inference": tensor.is_inference()}
        if tensor.layout is torch.strided and tensor.numel():
            yield "strides", [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    with torch.inference_mode(tensor.is_inference()):  # `to_dense` fails on a sparse inference tensor outside it.
        dense = tensor.detach().to_dense()
    flat = torch.empty(dense.numel(), dtype=dense.dtype)
    flat.view(dense.shape).copy_(dense)
    yield "bits", flat.view(torch.uint8).numpy().tobytes()


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
