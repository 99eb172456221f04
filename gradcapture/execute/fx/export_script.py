"""`show --format py`: a graph as a file that runs with torch alone.

The capture may come from a stranger. So every name in the file is an identifier, every operator has passed
`find_operator`, and all other text is in string literals or one-line comments.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from msgspec import structs
from torch import fx

from gradcapture.errors import ConfigError
from gradcapture.execute.fx.builder import FxBuilder
from gradcapture.execute.fx.program import Argument, FxProgram, program_of
from gradcapture.ir import Graph
from gradcapture.ir.ops import namespace
from gradcapture.passes.select import select
from gradcapture.render.code import header
from gradcapture.render.code.statements import INDENT, WIDTH, filled
from gradcapture.render.excerpt import JOINT, Excerpt
from gradcapture.render.names import RESERVED
from gradcapture.text.notation import printable, quoted, type_text
from gradcapture.torchapi.operators import registering_module

_ASSERTIONS = (torch.ops.aten._assert_async.msg, torch.ops.aten._assert_scalar.default)
_SUPPORT = '''
def check(holds, message):
    """The recording is right only for inputs on which Python decides as it did then."""
    if not holds:
        if STRICT:
            raise RuntimeError(message)
        print("note:", message)


def check_arguments(given):
    for name, (shape, _, dtype, *_) in ARGUMENTS.items():
        if (list(given[name].shape), given[name].dtype) != (shape, dtype):
            raise ValueError(f"{name} must have shape {shape} and dtype {dtype}")


def example_inputs():
    """Made-up tensors with the recorded layouts and, where the capture knows them, ranges."""
    tensors = {}
    for name, (shape, strides, dtype, device, low, high) in ARGUMENTS.items():
        size = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides))
        data = low + (high - low) * torch.rand(size, dtype=torch.float64)
        data = data if dtype.is_floating_point or dtype.is_complex else data.round()
        tensors[name] = data.to(device, dtype).as_strided(shape, strides)
    return tensors


if __name__ == "__main__":
    STRICT = False
    torch.manual_seed(0)
    results = step(**example_inputs())
    results = [results] if torch.is_tensor(results) else results
    for name, tensor in zip(RESULTS, results.values() if isinstance(results, dict) else results):
        print(ascii(name), tensor.dtype, list(tensor.shape))
'''


def render_script(excerpt: Excerpt) -> str:
    program = program_of(_runnable_part(excerpt), functional=False, guards=True)
    builder = FxBuilder(program)
    _name_variables(builder.graph)
    assumptions = [f"#   {printable(line)}" for line in dict.fromkeys([*program.unguarded, *program.notes])]
    libraries = sorted({"aten"} | {namespace(node.op) for node in program.nodes})
    lines = [
        *header(excerpt),
        "#",
        "# Import `step` and call it on your own tensors, or run this file to try it on made-up ones.",
    ]
    if assumptions:
        lines += ["#", "# It takes for granted that:", *assumptions]
    lines += ["", "import torch"]
    for module in sorted({registering_module(node.op) or "" for node in program.nodes} - {""}):
        lines.append(f"import {module}  # registers some of the operators")
    lines += [
        "",
        *(f"{library} = torch.ops.{library}" for library in libraries),
        "STRICT = True",
        "",
        "",
        *_function(program, builder),
        "",
        "",
        "RESULTS = [",
        *(INDENT + line for line in filled(map(quoted, program.returns), WIDTH - len(INDENT)) if line),
        "]",
        "ARGUMENTS = {  # shape, strides, dtype, device, and the range of the elements",
        *(f"{INDENT}{quoted(argument.identifier)}: {_description(argument)}," for argument in program.arguments),
        "}",
        "",
    ]
    return "\n".join(lines) + "\n" + _SUPPORT


def _runnable_part(excerpt: Excerpt) -> Graph:
    graph = excerpt.graph
    if excerpt.module is not None or excerpt.phase not in (JOINT, "forward", "backward"):
        raise ConfigError(
            "--format py writes a whole step, its forward or backward pass, or a selection; "
            "leave out --module and this --phase, or use --format code"
        )
    if excerpt.phase == "backward":
        return select(graph, graph.selection or ["param:*"], backward_only=True)
    if excerpt.phase == JOINT:
        return graph
    outputs = {name: snapshot for name, snapshot in graph.outputs.items() if name in excerpt.results}
    needed = {*excerpt.nodes, *graph.ancestors(excerpt.nodes)}
    states: dict[str, Any] = {
        table: {name: structs.replace(state, after=None) for name, state in getattr(graph, table).items()}
        for table in ("parameters", "buffers")
    }
    empty: dict[str, Any] = {
        table: {} for table in ("optimizer_state", "gradients", "local_gradients", "input_gradients", "markers")
    }
    nodes = [node for node in graph.nodes if node in needed]
    return dataclasses.replace(graph, nodes=nodes, outputs=outputs, selection=(), **states, **empty)


def _name_variables(graph: fx.Graph) -> None:
    """FX's own names may differ from the arguments', and may hide those that the file needs."""
    taken = {*RESERVED, *(str(node.target) for node in graph.find_nodes(op="placeholder"))}
    for node in graph.nodes:
        name = str(node.target) if node.op == "placeholder" else node.name
        while node.op != "placeholder" and name in taken:
            name += "_"
        taken.add(name)
        node.meta["variable"] = name


def _function(program: FxProgram, builder: FxBuilder) -> Iterator[str]:
    yield "def step("
    for argument in program.arguments:
        own = f", {printable(argument.name)}" if argument.name != argument.identifier else ""
        yield f"{INDENT}{argument.identifier},  # {type_text(argument.value)}{own}"
    yield "):"
    yield f"{INDENT}check_arguments(locals())"
    heading = ""
    for node in builder.graph.nodes:
        if node.op == "placeholder":
            continue
        if _heading(node) not in ("", heading):
            heading = _heading(node)
            yield from ("", f"{INDENT}# {printable(heading)}")
        indent = INDENT
        if node.meta.get("no_grad"):
            yield f"{INDENT}with torch.no_grad():"
            indent += INDENT
        yield from (indent + line for line in _statement(node, builder))


def _heading(node: fx.Node) -> str:
    custom = node.meta.get("custom", {})
    place, _, text = node.meta.get("stack_trace", "").strip().partition("\n")
    file, _, line = place.rpartition(", in ")[0].removeprefix('File "').rpartition('", line ')
    source = f"{file.rpartition('/')[2]}:{line}: {text.strip()}".removesuffix(": ") if place else ""
    return " | ".join(filter(None, (custom.get("phase"), custom.get("module"), source)))


def _statement(node: fx.Node, builder: FxBuilder) -> list[str]:
    if node.op == "output":
        (result,) = node.args
        if not isinstance(result, dict):
            return [f"return {_literal(result)}"]
        return ["return {", *(f"{INDENT}{quoted(name)}: {_literal(item)}," for name, item in result.items()), "}"]
    if node.op == "get_attr":
        constant = builder.constants[str(node.target)]
        options = f"dtype={constant.dtype}, device={_literal(constant.device)}"
        return [f"{_literal(node)} = torch.tensor({_literal(constant.tolist())}, {options})"]
    args = [_literal(item) for item in node.args] + [f"{key}={_literal(item)}" for key, item in node.kwargs.items()]
    target = f"{_literal(node)} = " if node.users else ""
    if node.target is operator.getitem:
        return [f"{target}{args[0]}[{args[1]}]"]
    if node.target is operator.eq:
        return [f"{target}{args[0]} == {args[1]}"]
    start = "check(" if node.target in _ASSERTIONS else f"{target}{node.target}("
    if len(start) + sum(len(part) + 2 for part in args) < WIDTH - len(INDENT):
        return [f"{start}{', '.join(args)})"]
    pieces = (piece for part in args for piece in (part.split(", ") if '"' not in part else [part]))
    return [start, *(INDENT + line for line in filled(pieces, WIDTH - 2 * len(INDENT))), ")"]


def _literal(item: Any) -> str:
    if isinstance(item, fx.Node):
        return item.meta["variable"]
    if isinstance(item, list):
        return f"[{', '.join(map(_literal, item))}]"
    if isinstance(item, tuple):
        return f"({', '.join(map(_literal, item))},)"
    if isinstance(item, str | torch.device):
        return quoted(str(item))
    if isinstance(item, complex):
        return f"complex({_literal(item.real)}, {_literal(item.imag)})"
    if isinstance(item, float) and math.isnan(item):
        return "torch.nan"
    if isinstance(item, float) and math.isinf(item):
        return "torch.inf" if item > 0 else "-torch.inf"
    return repr(item)


def _description(argument: Argument) -> str:
    value = argument.value
    stats = argument.snapshot and argument.snapshot.stats
    dtype = getattr(torch, value.dtype)
    low, high = (0.0, 1.0) if dtype.is_floating_point or dtype.is_complex else (0, 0)
    if stats and math.isfinite(stats.max - stats.min):
        low, high = float(f"{stats.min:.9g}"), float(f"{stats.max:.9g}")
    return _literal((list(value.shape), list(value.strides), dtype, value.device, low, high)).replace(",)", ")")
