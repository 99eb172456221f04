"""`gradcapture.trace`: a model's forward and backward graph, without running it."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from gradcapture import signals
from gradcapture.aot.importer import Importer
from gradcapture.aot.joint import Joint, JointModule
from gradcapture.aot.observer import Observer
from gradcapture.aot.provenance import Provenance
from gradcapture.aot.subject import TraceSubject
from gradcapture.errors import ConfigError, GradcaptureError
from gradcapture.execute.fx.decompose import Table
from gradcapture.frameworks import registry
from gradcapture.frameworks.modules import unwrapped, wrapped_by
from gradcapture.ir import Gap
from gradcapture.ir.names import current_pattern
from gradcapture.passes.select import select
from gradcapture.passes.select.targets import GradientNames, no_match, patterns_of, resolve
from gradcapture.text.notation import describe_error
from gradcapture.torchapi import identity
from gradcapture.torchapi.compiler import aot_autograd
from gradcapture.torchapi.compiler.collectives import functional_collectives
from gradcapture.torchapi.compiler.fx import decomposition_table
from gradcapture.torchapi.environment import onednn
from gradcapture.torchapi.frames import is_users

_DATA_DEPENDENT = re.compile("DataDependent|DynamicOutputShape")


class TraceError(GradcaptureError):
    """A model needs real data, or real ranks, to run."""


def trace(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    args: Sequence[Any] | torch.Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    decompositions: str | Table | None = None,
    wrt: str | Iterable[str] | None = None,
) -> Joint:
    """The joint forward and backward graph of `model(*args, **kwargs)`. Nothing is computed or changed.

    `decompositions` is "core_aten" or a table. `wrt` keeps only the gradients that it names, as in `select`.

    >>> joint = gradcapture.trace(nn.Linear(3, 2), (torch.randn(4, 3),))
    >>> [(each.kind, each.name) for each in joint.descriptors().outputs]
    [('output', 'output'), ('parameter_gradient', 'weight'), ('parameter_gradient', 'bias')]
    """
    subject = TraceSubject(*_checked(model, args, kwargs))
    table = _table(decompositions)
    patterns = () if wrt is None else patterns_of(wrt)
    narrowed = bool(patterns) and _differentiate(subject, patterns)
    provenance = Provenance(subject.module_of, subject.running)
    observer = Observer(provenance)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(bool(patterns) or torch.is_grad_enabled()))
        stack.enter_context(aot_autograd.backward_outside_autocast())
        if any(isinstance(module, torch.nn.LSTM) for _, module in subject.modules):
            # Its LSTM kernel keeps nothing for backward when it runs without grad mode, as a compiled forward does.
            stack.enter_context(onednn(enabled=False))
        fakes = stack.enter_context(
            aot_autograd.stand_ins(subject.tensors, [each.needs_grad for each in subject.given])
        )
        try:
            with subject.as_function() as function, observer.watching(), functional_collectives():
                exported = aot_autograd.export_joint(stack, function, fakes, table)
        except Exception as error:
            signals.pass_on(error)
            raise _cannot_trace(subject, error, provenance) from error
        importer = Importer(exported.graph_module, observer, dict(enumerate(subject.given)), subject.outputs)
        function_or_error: Callable[..., Any] | Exception
        try:  # only possible while the stack is open, and the graph is of use even if this fails
            function_or_error = aot_autograd.differentiable(exported)
        except Exception as error:
            signals.pass_on(error)
            function_or_error = error
    graph = importer.graph(all_markers=not narrowed)
    graph.origin = "traced"
    graph.rank, graph.world_size = identity.rank_and_world() or (0, 1)
    if subject.checkpoints:
        graph.gaps.append(
            Gap("checkpoint", "checkpointed code is traced as plain code; a recording shows it run twice")
        )
    for pattern in patterns:
        if resolve(pattern, [GradientNames(graph)]) is None:
            raise no_match(pattern, [GradientNames(graph)], "in this model")
    graph = select(graph, patterns) if patterns and not narrowed else graph
    return Joint.of(graph, JointModule(subject, function_or_error, graph.outputs))


def _checked(model: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]:
    model = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    if not callable(model):
        raise ConfigError(f"trace takes a module, a function or an ExportedProgram, not a {type(model).__name__}")
    args = (args,) if isinstance(args, torch.Tensor) else args
    if not isinstance(args, tuple | list) or not isinstance(kwargs or {}, Mapping):
        raise ConfigError("trace takes the model's arguments as a tuple and a dict: trace(model, (x,), {'mask': mask})")
    return _bare(model), args, dict(kwargs or {})


def _bare(model: Any) -> Any:
    """The model inside `torch.compile`, and inside a wrapper that only reduces gradients. Neither can be traced."""
    if aot_autograd.is_compiled(model):
        return unwrapped(model)
    if isinstance(model, torch.nn.Module) and registry.only_reduces_gradients(model):
        return _bare(wrapped_by(model))
    return model


def _table(decompositions: str | Table | None) -> dict[Any, Any] | None:
    if decompositions == "core_aten":
        decompositions = decomposition_table("core_aten")[0]
    if not (decompositions is None or isinstance(decompositions, Mapping)):
        raise ConfigError(
            f'decompositions must be "core_aten" or a dict from operator to function, not {decompositions!r}; '
            'for prims, use to_fx(joint, "prims")'
        )
    return dict(decompositions.items()) if decompositions else None


def _differentiate(subject: TraceSubject, patterns: Sequence[str]) -> bool:
    """Make just the chosen parameters and inputs need a gradient. False if a pattern can only mean a marker."""
    found = [_matches(subject, pattern) for pattern in patterns]
    chosen = {index for indices in found for index in indices}
    for index, given in enumerate(subject.given):
        given.needs_grad = index in chosen or (given.needs_grad and not all(found))
    return all(found)


def _matches(subject: TraceSubject, pattern: str) -> list[int]:
    """A frozen parameter counts only if it is named in full."""
    kind, _, glob = pattern.partition(":") if re.match("(param|input|marker):", pattern) else ("", "", pattern)
    glob = current_pattern(glob, (given.name for given in subject.given))
    for table in {"param": ["parameters"], "input": ["inputs"], "marker": []}.get(kind, ["parameters", "inputs"]):
        found = [
            index
            for index, (given, tensor) in enumerate(zip(subject.given, subject.tensors, strict=True))
            if given.table == table and (tensor.is_floating_point() or tensor.is_complex())
            for name in (given.name, *given.aliases)
            if name == glob or (fnmatchcase(name, glob) and (table == "inputs" or tensor.requires_grad))
        ]
        if found:
            return found
    return []


def _cannot_trace(subject: TraceSubject, error: Exception, provenance: Provenance) -> TraceError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    if frames:
        where = f" at {frames[-1].filename}:{frames[-1].lineno} ({frames[-1].line})"
    else:
        source = provenance.line_in(aot_autograd.failed_node_meta(error))
        where = f" at {source} ({source.text})" if source else ""
    if _DATA_DEPENDENT.search(type(error).__name__):
        why = f"what it does depends on the values in a tensor ({getattr(error, 'func', 'a shape')})"
    else:
        why = describe_error(error)
    name = getattr(subject.model, "__name__", type(subject.model).__name__)
    return TraceError(
        f"{name} cannot be traced{where}: {why}. If it runs on real data, record it instead: "
        "`with gradcapture.capture(model) as cap: ...` takes any code"
    )
