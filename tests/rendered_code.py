"""Renders a graph, and reads the `code` format back with Python's own parser."""

import ast

from gradcapture.render.excerpt import Excerpt
from gradcapture.render.files import FORMATS


def text(graph, format="code", phase="joint", module=None):
    return FORMATS[format].render(Excerpt(graph, phase, module))


def variables(code):
    """The arguments of the function, the variables that it sets, and those that it reads."""
    (function,) = ast.parse(code).body
    names = [node for statement in function.body for node in ast.walk(statement) if isinstance(node, ast.Name)]
    read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    known = {"aten", "c10d", "torch", "gradcapture", "ctx", "log_tensor", "group", "f32", "i64", "Lin", "recompute"}
    stored = [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return [argument.arg for argument in function.args.args], stored, read - known


def blocks(code):
    """Each `with` block as its path of names, with the ops directly inside."""

    def walk(statements, path):
        for statement in statements:
            if isinstance(statement, ast.With):
                inside = (*path, ast.unparse(statement.items[0].context_expr.func))
                plain = [part for part in statement.body if not isinstance(part, ast.With)]
                yield inside, [ast.unparse(part.value.func) for part in plain if isinstance(part.value, ast.Call)]
                yield from walk(statement.body, inside)

    return list(walk(ast.parse(code).body[0].body, ()))
