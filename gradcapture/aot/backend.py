"""`torch.compile(model, backend="gradcapture")`: writes each compiled fragment as one step of a capture.

Torch finds `backend` by its entry point, and imports this module only when it is asked for.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any

from torch import fx, nn, optim

from gradcapture import marker
from gradcapture.aot.dump import Dump, settings_of
from gradcapture.aot.fragment_names import FragmentNames
from gradcapture.aot.importer import Importer
from gradcapture.aot.observer import Observer, mark, note_saved
from gradcapture.aot.provenance import Provenance
from gradcapture.errors import is_clean_exit
from gradcapture.frameworks import registry
from gradcapture.frameworks.modules import unwrapped
from gradcapture.ir import Gap, Graph
from gradcapture.text.notation import encodable
from gradcapture.text.terminal import say
from gradcapture.torchapi.compiler import aot_autograd, dynamo
from gradcapture.torchapi.frames import is_users

_OPTIMIZERS = os.path.dirname(optim.__file__) + os.sep


@dataclass
class Target:
    """Where fragments go."""

    dump: Dump
    model: nn.Module | None = None
    backward: bool = True


@dataclass
class _CompiledFrame:
    """One function, or the rest of one after a graph break, that Dynamo is compiling. DDP may cut it into several."""

    target: Target
    code: CodeType | None
    graphs: list[Graph] = field(default_factory=list)


_frames: list[_CompiledFrame] = []
_targets: dict[str, Target] = {}


def backend(module: fx.GraphModule, inputs: Sequence[Any], *, options: Any = None, mode: str | None = None) -> Any:
    """Run the fragment as traced, op by op. `options` are `capture.*` keys; `mode` only means something to Inductor."""
    with contextlib.nullcontext() if _frames else _compiling(options or {}, None):
        return _compile(_frames[-1], module, inputs)


def _compile(frame: _CompiledFrame, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    target = frame.target
    running = dynamo.running_modules() or ([] if target.model is None else [target.model])
    names = FragmentNames(module, inputs, running)
    given = names.given()
    observer = Observer(Provenance(names.module))
    dynamo.open_functions(module, note_saved)
    seen: list[tuple[Importer, set[str]]] = []

    def look(joint: fx.GraphModule) -> Callable[[set[str]], None]:
        try:
            importer = Importer(joint, observer, given, names.outputs)
        except Exception as error:
            target.dump.fail(error)
            return lambda again: None
        return lambda again: seen.append((importer, again))

    with observer.watching(), aot_autograd.backward_outside_autocast():
        compiled = dynamo.compile_unchanged(module, inputs, look)
    if not target.dump.wanted:
        return compiled
    for importer, again in seen:
        try:
            graph = importer.graph(again, backward=target.backward)
        except Exception as error:
            target.dump.fail(error)
            continue
        graph.origin = "compiled"
        graph.fragment = _title(frame.code, running)
        if frame.code is not None and frame.code.co_filename.startswith(_OPTIMIZERS):
            for node in graph.nodes:
                node.phase = "optimizer"
        for what in registry.work_outside_compiled_code(running):
            graph.gaps.append(Gap("not_compiled", f"{what} outside the compiled code; a recording shows that"))
        frame.graphs.append(graph)
    return compiled


def _title(code: CodeType | None, running: Sequence[nn.Module]) -> str:
    """Dynamo names the rest of a function after the line at which it resumes."""
    if code is None or not is_users(code.co_filename):
        if running:
            return f"{type(unwrapped(running[-1])).__name__}.forward"
        return code.co_name if code else "forward"
    name = code.co_name
    line = str(code.co_firstlineno)
    if name.startswith("torch_dynamo_resume_in_"):
        name, _, line = name.removeprefix("torch_dynamo_resume_in_").rpartition("_at_")
        name += ", resumed"
    return encodable(f"{name} ({Path(code.co_filename).name}:{line})")


@contextlib.contextmanager
def _compiling(options: Mapping[str, Any], code: CodeType | None) -> Iterator[list[Exception]]:
    frame = _CompiledFrame(_target(options), code)
    first = len(dynamo.breaks())
    _frames.append(frame)
    marker.compiling.append(functools.partial(dynamo.add_marker, mark))
    errors: list[Exception] = []
    try:
        yield errors
    except Exception as error:
        errors.append(error)
        raise
    finally:
        marker.compiling.pop()
        _frames.pop()
        if errors:
            frame.graphs.clear()  # Dynamo runs the function without them
            what = f"{code.co_name if code else 'a function'} was not compiled, because of what happens"
            gaps = [_gap("not_compiled", what, str(each), dynamo.stack_of(each), code) for each in errors]
        else:
            what = "the graph breaks, and leaves out the code"
            breaks = dynamo.breaks()[first:]
            gaps = [_gap("graph_break", what, each.reason, each.user_stack, code) for each in breaks]
        _write(frame, [gap for gap in dict.fromkeys(gaps) if gap])


def _gap(kind: str, what: str, reason: str, stack: Sequence[Any], code: CodeType | None) -> Gap | None:
    """None for torch's own frames, and for the call of `backward`, whose work is in the fragments."""
    lines = [(frame.filename, frame.lineno) for frame in stack]
    if not lines and code is not None:
        lines = [(code.co_filename, code.co_firstlineno)]
    lines = [line for line in lines if is_users(line[0])]
    reason = next(iter(reason.strip().splitlines()), "")
    if not lines or "Tensor.backward()" in reason:
        return None
    return Gap(kind, encodable(f"{what} at {lines[-1][0]}:{lines[-1][1]}: {reason}"))


def _write(frame: _CompiledFrame, gaps: list[Gap]) -> None:
    dump = frame.target.dump
    try:
        for part, graph in enumerate(frame.graphs, 1):
            if len(frame.graphs) > 1:
                graph.fragment += f", part {part} of {len(frame.graphs)}"
            if graph is frame.graphs[-1]:
                graph.gaps += gaps
            dump.add(graph)
        dump.add_gaps(gaps)
    except Exception as error:
        dump.fail(error)


def _target(options: Mapping[str, Any]) -> Target:
    """All that a process compiles for one folder makes one capture, which ends with the process."""
    if isinstance(options.get("target"), Target):
        return options["target"]
    config = settings_of(options)
    key = os.path.abspath(os.path.expanduser(config.capture.dir or "gradcapture-runs/"))
    known = _targets.get(key)
    if known is not None and (not known.dump.wanted or known.dump.path.is_dir()):
        known.dump.config = config
        return known
    dump = Dump(config)
    earlier = getattr(sys, "last_value", None)
    _targets[key] = Target(dump)

    def close() -> None:
        error = sys.exception() or getattr(sys, "last_value", None)
        dump.close(None if error is earlier or is_clean_exit(error) else error)

    atexit.register(close)
    if multiprocessing.parent_process() is not None:  # its workers skip atexit
        multiprocessing.util.Finalize(None, close, exitpriority=0)
    if dump.rank == (0 if config.capture.ranks == "all" else min(config.capture.ranks)):
        say(f"compiled fragments go to {dump.dir}; start with: gradcapture info {shlex.quote(str(dump.dir))}")
    return _targets[key]


dynamo.keep_calls_of(mark)
dynamo.keep_calls_of(note_saved)
dynamo.watch_frames(backend, _compiling)
