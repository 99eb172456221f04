"""Works out from a Triton kernel's source which of its tensors it may write."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from gradcapture import signals

_BUILTINS = {"range", "min", "max", "int", "float", "len", "isinstance", "print"}


@functools.cache
def written_arguments(function: Callable[..., Any], names: tuple[str, ...]) -> list[str]:
    """Those whose pointers can reach a store, an atomic, or another kernel. All of them, if there is no source."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError) as error:
        signals.pass_on(error)
        return list(names)
    made_from: dict[str, set[str]] = {}
    pending: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                for name in _names(target):
                    made_from.setdefault(name, set()).update(_names(node.value))
        elif isinstance(node, ast.Call):
            pending += (name for target in _write_targets(node, function) for name in _names(target))
    written = set()
    while pending:
        name = pending.pop()
        if name not in written:
            written.add(name)
            pending += made_from.get(name, ())
    return [name for name in names if name in written]


def _callee(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _write_targets(call: ast.Call, function: Callable[..., Any]) -> list[ast.expr]:
    name = _callee(call)
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    owner = call.func.value if isinstance(call.func, ast.Attribute) else None
    home = function.__globals__.get(ast.unparse(call.func).partition(".")[0])
    of_triton = (getattr(home, "__module__", None) or getattr(home, "__name__", "")).startswith("triton.language")
    if "store" in name or name.startswith("atomic_") or name == "scatter":
        pointer = [keyword.value for keyword in call.keywords if keyword.arg in ("pointer", "desc")] or call.args[:1]
        return pointer if of_triton else [*arguments, *filter(None, [owner])]
    is_method = owner is not None and not inspect.ismodule(home)
    return [] if of_triton or is_method or name in _BUILTINS else arguments


def _names(node: ast.AST) -> Iterator[str]:
    """The variables in an expression. What is loaded through a pointer is data, and no longer the pointer."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and _callee(node) == "load"):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)
