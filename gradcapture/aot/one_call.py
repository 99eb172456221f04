"""`gradcapture.dynamo_and_dump`: the `torch.compile` backend as one call."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from gradcapture.aot.backend import Target, backend
from gradcapture.aot.dump import Dump, settings_of
from gradcapture.errors import ConfigError
from gradcapture.ir import Gap, Run
from gradcapture.render.excerpt import Excerpt
from gradcapture.render.files import FORMATS
from gradcapture.store.folder import load
from gradcapture.text.terminal import print_text
from gradcapture.torchapi.compiler import dynamo

_PRINTED = ("code", "table")


def dynamo_and_dump(
    model: Any,
    fn: Callable[[Any], Any],
    dirname: str | os.PathLike[str] | None = None,
    formats: Sequence[str] = ("code",),
    *,
    compile_model_or_fn: str = "model",
    rank: int | None = None,
    logs: bool = False,
    forward_only: bool = False,
) -> Run:
    """Run `fn(model)` once, with the model or all of `fn` compiled, and write its fragments. Returns this rank's.

        run = gradcapture.dynamo_and_dump(model, lambda model: model(x).sum().backward(), dirname="out")

    Rank 0 also prints the formats "code" and "tabular". `logs` turns on Dynamo's logs of graphs and graph breaks.
    """
    if compile_model_or_fn not in ("model", "fn"):
        raise ConfigError(f'compile_model_or_fn must be "model" or "fn", not {compile_model_or_fn!r}')
    if not callable(fn) or (compile_model_or_fn == "model" and not callable(model)):
        raise ConfigError("dynamo_and_dump(model, fn) takes a model, and a function that runs a step: fn(model)")
    if rank is not None and (type(rank) is not int or rank < 0):
        raise ConfigError(f"rank must be a whole number from 0, or None for this process's, not {rank!r}")
    formats = ["table" if name == "tabular" else name for name in ([formats] if isinstance(formats, str) else formats)]
    dump = Dump(settings_of({"dir": dirname, "formats": formats}), rank)
    target = Target(dump, model if isinstance(model, nn.Module) else None, backward=not forward_only)
    settings: dict[str, Any] = {"backend": backend, "dynamic": False, "options": {"target": target}}
    torch.compiler.reset()  # or code that Dynamo has given up on before would be left out in silence
    try:
        with dynamo.logging_graphs() if logs else contextlib.nullcontext():
            if compile_model_or_fn == "model":
                fn(torch.compile(model, **settings))
            else:
                torch.compile(fn, **settings)(model)
    except BaseException as error:
        dump.close(error)
        raise
    if not dump.steps:
        dump.add_gaps([Gap("not_compiled", f"nothing was compiled: the {compile_model_or_fn} ran no tensor op")])
    dump.close()
    run = load(dump.path)
    if dump.rank != 0:
        return run
    for step in run.steps:
        for name in dump.config.capture.formats:
            if name in _PRINTED:
                print_text(FORMATS[name].render(Excerpt(run.graph(step=step))) + "\n")
    return run
