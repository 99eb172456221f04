"""Notes markers and custom Functions in the metadata of Dynamo's graph. All of it is private to torch.

A node for a marker would change what the compiler is given: it keeps dead code alive, adds inputs to subgraphs and to
DDP's pieces, and makes equal subgraphs differ. Metadata changes nothing.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx

from gradcapture import marker, signals
from gradcapture.torchapi.patches import Patches

CALLS = "gradcapture_calls"
"""In the metadata of Dynamo's nodes: (name, key) for each custom Function that they are in, outermost first."""
_MARKED = "gradcapture_marked"
"""The notes whose tensor is this node's result."""
_BEFORE = "gradcapture_before"
_AFTER = "gradcapture_after"
"""The notes whose `log_tensor` came just before this node, and just after it."""
_NAME = "gradcapture_name"
"""In a note's metadata: the compiled function, and how its frame reaches the marker's name."""

_calls = itertools.count()


@dataclass(eq=False)
class Note:
    """One call of `log_tensor` in the code that Dynamo has traced."""

    name: str
    meta: dict[str, Any]
    """What a node made at that call would have."""

    def __deepcopy__(self, memo: Any) -> Note:
        return self


@dataclass
class _Pending:
    """A note whose graph Dynamo is still building."""

    note: Note
    graph: fx.Graph
    variable: Any
    """Set for an input that nothing has used yet. Looking at it would add it to the graph."""
    has_moment: bool


@dataclass
class NotedGraph:
    """A graph of Dynamo's with markers or Functions, while its backend compiles it."""

    module: fx.GraphModule
    waiting: set[Note]
    """The notes that no trace has come to yet."""
    tensors: dict[Note, Any] = field(default_factory=dict)


class _Compiling(threading.local):
    graph: NotedGraph | None = None


def watch_dynamo(patches: Patches, trace: Callable[[NotedGraph, Callable[[], Any]], Any]) -> None:
    """Call `trace(graph, run)` in place of AOTAutograd's tracing of each graph that has markers or Functions."""
    compiling = _Compiling()

    def add_note(context: Any) -> None:
        translator = translator_of(context)
        with signals.suppress(Exception):
            if (found := _note(translator)) is not None:
                _pending(translator.output).append(found)

    def is_ours() -> bool:
        """Our own backend keeps markers and Functions its own way."""
        return marker.compiling[-1:] == [add_note]

    def watch_apply(original: Any) -> Any:
        named = naming_functions(original)
        return lambda *args, **kwargs: (named if is_ours() else original)(*args, **kwargs)

    def watch_backend(original: Any) -> Any:
        def call_user_compiler(output: Any, module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
            outer = compiling.graph
            compiling.graph = None
            with signals.suppress(Exception):
                compiling.graph = _finish(module, _pending(output)) if is_ours() else None
            try:
                return original(output, module, *args, **kwargs)
            finally:
                compiling.graph = outer

        return call_user_compiler

    def watch_tracing(original: Any) -> Any:
        def capture_graph(*args: Any, **kwargs: Any) -> Any:
            graph = compiling.graph
            if graph is None:
                return original(*args, **kwargs)
            compiling.graph = None  # a trace inside this one is not of Dynamo's graph
            try:
                return trace(graph, lambda: original(*args, **kwargs))
            finally:
                compiling.graph = graph

        return capture_graph

    patches.add(marker.compiling, add_note)
    patches.when_imported(
        "torch._dynamo.variables.misc", lambda m: patches.wrap(m.AutogradFunctionVariable, "call_apply", watch_apply)
    )
    patches.when_imported(
        "torch._dynamo.output_graph", lambda m: patches.wrap(m.OutputGraph, "call_user_compiler", watch_backend)
    )
    patches.when_imported(
        "torch._functorch.aot_autograd", lambda m: patches.wrap(m, "aot_stage1_graph_capture", watch_tracing)
    )


def _pending(output: Any) -> list[_Pending]:
    """Kept on the graph that Dynamo is building, which it drops when it starts a frame over."""
    return vars(output).setdefault("gradcapture_notes", [])


def naming_functions(original: Any) -> Any:
    """Dynamo turns a Function into subgraphs or inlines it, and keeps no trace of its name."""

    def call_apply(variable: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
        graph = translator.output.current_tracer.graph
        last = next((node for node in reversed(graph.nodes) if node.op != "placeholder"), None)
        pending = _pending(translator.output)
        earlier_notes = len(pending)
        result = original(variable, translator, *args, **kwargs)
        if not variable.fn_cls.__module__.startswith("torch."):
            call = variable.fn_cls.__name__, next(_calls)
            new_nodes = itertools.takewhile(lambda node: node is not last, reversed(graph.nodes))
            inside = [node.meta for node in new_nodes if node.op.startswith("call_")]
            inside += [each.note.meta for each in pending[earlier_notes:] if each.graph is graph]
            for meta in inside:
                meta[CALLS] = (call, *meta.get(CALLS, ()))
        return result

    return call_apply


def _add(node: fx.Node, key: str, note: Note) -> None:
    node.meta[key] = (*node.meta.get(key, ()), note)


def _note(translator: Any) -> _Pending | None:
    """None for what is no tensor, and for `log_tensor` as a frame of its own, which Dynamo will run uncompiled."""
    variable = translator.symbolic_locals["t"]
    is_realized = variable.is_realized()
    kind = variable.python_type() if is_realized else variable.peek_type()
    if translator.parent is None or not issubclass(kind, torch.Tensor):
        return None
    meta = {"nn_module_stack": dict(translator.nn_module_stack), "stack_trace": _stack_trace(translator)}
    name = translator.symbolic_locals["name"]
    if name.is_realized():
        note = Note(str(name.as_python_constant()) if name.is_python_constant() else "marker", meta)
    else:
        # Reading it would add a guard, and blocks that share their compiled code would each be compiled anew.
        note = Note(str(name.peek_value()), meta)
        meta[_NAME] = _identity(translator.output.root_tx.f_code), spelled(name.source)
    tracer = translator.output.current_tracer
    last = next(iter(reversed(tracer.graph.nodes)), None)
    marked = variable.as_proxy().node if is_realized else None
    if marked is not None:
        _add(marked, _MARKED, note)
    if last is not None and last.op == "placeholder":
        # A Function's backward is copied to another graph, where only the placeholders can still be found.
        is_given = marked is not None and marked.graph is tracer.graph
        last = None if tracer.parent is None else marked if is_given else last
    if last is not None:
        _add(last, _AFTER, note)
    return _Pending(note, tracer.graph, None if is_realized else variable, last is not None)


def spelled(source: Any) -> str:
    """How a compiled frame reaches an object, as an expression in its locals `L` and globals `G`."""
    return source.name() if callable(source.name) else source.name


def _identity(code: CodeType) -> tuple[str, int, str]:
    """What a function has in common with Dynamo's rewriting of it."""
    return code.co_filename, code.co_firstlineno, code.co_name


def name_now(meta: dict[str, Any]) -> str | None:
    """A marker's name in the compiled call that is running, where it is a variable that Dynamo does not guard."""
    if _NAME not in meta:
        return None
    code, expression = meta[_NAME]
    frame: FrameType | None = sys._getframe()
    while frame is not None and _identity(frame.f_code) != code:
        frame = frame.f_back
    if frame is not None:
        with signals.suppress(Exception):
            return str(eval(expression, {"L": frame.f_locals, "G": frame.f_globals}))
    return None


def _stack_trace(translator: Any) -> str:
    frames = []
    while (translator := translator.parent) is not None:
        frames.append(translator.frame_summary())
    return "".join(traceback.format_list(frames[::-1]))


def _finish(module: fx.GraphModule, pending: list[_Pending]) -> NotedGraph | None:
    """Tie notes to the nodes that did not exist when they were made. None if the graph has nothing to keep."""
    for each in pending:
        if each.variable is not None:
            for node in module.graph.find_nodes(op="placeholder"):
                if node.meta["grapharg"].source == each.variable.source:
                    _add(node, _MARKED, each.note)
        if not each.has_moment:
            for node in itertools.islice((node for node in each.graph.nodes if node.op != "placeholder"), 1):
                _add(node, _BEFORE, each.note)
    if pending or any(CALLS in node.meta for node in nodes_at_any_depth(module)):
        return NotedGraph(module, {each.note for each in pending})
    return None


def nodes_at_any_depth(module: fx.GraphModule) -> Iterator[fx.Node]:
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            yield from each.graph.nodes


def function_halves(module: fx.GraphModule) -> Iterator[tuple[fx.GraphModule, fx.GraphModule]]:
    """The forward and backward subgraph of each of the user's Functions. Forward returns (outputs, what it saves)."""
    for node in nodes_at_any_depth(module):
        if CALLS in node.meta and getattr(node.target, "__name__", "") == "autograd_function_apply":
            forward, backward = node.all_input_nodes[:2]
            owner = node.graph.owning_module
            yield getattr(owner, str(forward.target)), getattr(owner, str(backward.target))


class _KeepingMetadata(fx.Interpreter):
    """Like a graph's generated code, it leaves the tracer the metadata of the node that called it."""

    def _set_current_node(self, node: fx.Node) -> Any:
        return contextlib.nullcontext()


@contextlib.contextmanager
def following_notes(
    graph: NotedGraph, marked: Callable[[Any, Note], bool], saved: Callable[[list[Any]], None]
) -> Iterator[None]:
    """While AOTAutograd interprets Dynamo's graph, call `marked` for each note, and `saved` for each Function.

    `marked` says whether it took the note. It is then not called again, as in a checkpoint's recomputation.
    """
    patches = Patches()
    forwards = set()
    for halves in function_halves(graph.module):
        forwards.add(halves[0].graph)
        for half in halves:  # older torch calls their generated code
            patches.set(half, "forward", _KeepingMetadata(half).run)

    def tell(notes: tuple[Note, ...]) -> None:
        for note in notes:
            if note in graph.waiting and marked(graph.tensors.get(note), note):
                graph.waiting.remove(note)

    def watch(original: Any) -> Any:
        def run_node(interpreter: fx.Interpreter, node: fx.Node) -> Any:
            tell(node.meta.get(_BEFORE, ()))
            result = original(interpreter, node)
            graph.tensors.update(dict.fromkeys(node.meta.get(_MARKED, ()), result))
            tell(node.meta.get(_AFTER, ()))
            if node.op == "output" and node.graph in forwards:
                saved(result[1])
            return result

        return run_node

    patches.wrap(fx.Interpreter, "run_node", watch)
    try:
        yield
    finally:
        patches.restore()
        graph.tensors.clear()


def translator_of(context: Any) -> Any:
    """What is tracing the `log_tensor` call that Dynamo is looking at."""
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
