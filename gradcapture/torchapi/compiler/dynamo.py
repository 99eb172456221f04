"""What the backend needs from Dynamo, each with its reason. All of it is private to torch."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo import convert_frame, utils
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._dynamo.exc import SkipFrame
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._functorch.partitioners import default_partition
from torch._logging import _internal as logs

from gradcapture.torchapi.compiler.notes import function_halves, naming_functions, spelled, translator_of
from gradcapture.torchapi.patches import Patches


def keep_calls_of(function: Callable[..., None]) -> None:
    """Dynamo removes nodes whose result nothing uses, unless it is told that they matter."""
    fx.node.has_side_effect(function)


def watch_frames(backend: Any, around: Callable[[Any, CodeType], contextlib.AbstractContextManager[Any]]) -> None:
    """Compile each frame for `backend` inside `around(options, code)`. Frames for other backends pass through.

    A backend is called only when there is a graph, so it would never learn of code that gave none. The context gives
    a list, to which an error is added if Dynamo gives up on the frame without raising it.
    """

    def watch(original: Any) -> Any:
        signature = inspect.signature(original)

        def compile(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            options = _options(given["compiler_fn"], backend)
            if options is None:
                return original(*args, **kwargs)
            patches = Patches()
            patches.wrap(AutogradFunctionVariable, "call_apply", naming_functions)
            try:
                with around(options, given["code"]) as swallowed:
                    patches.wrap(InstructionTranslator, "run", functools.partial(_noting_skips, swallowed))
                    return original(*args, **kwargs)
            finally:
                patches.restore()

        return compile

    Patches().wrap(convert_frame, "_compile", watch)


def _options(compiler: Any, backend: Any) -> dict[str, Any] | None:
    """The `options` of `torch.compile`, if `backend` lies beneath Dynamo's wrappers and DDP's graph splitter."""
    options: dict[str, Any] = {}
    while compiler is not None and compiler is not backend:
        owner = getattr(compiler, "__self__", compiler)
        if type(owner).__name__ == "_TorchCompileWrapper":
            options = owner.kwargs.get("options", {})
        inner = (
            getattr(owner, name, None) for name in ("backend_compile_fn", "_torchdynamo_orig_backend", "compiler_fn")
        )
        compiler = next((each for each in inner if each is not None), None)
    return None if compiler is None else options


def _noting_skips(swallowed: list[Exception], original: Any) -> Any:
    """Older Dynamo skips a frame with a graph break in a loop as quietly as one that has no ops."""

    def run(translator: Any) -> Any:
        try:
            return original(translator)
        except SkipFrame as error:
            if "graph break" in str(error):
                skip: Any = RuntimeError(str(error))
                skip.real_stack = [translator.frame_summary()]
                swallowed.append(skip)
            raise

    return run


def add_marker(mark: Callable[[Any, str], None], context: Any) -> None:
    """Put the `log_tensor` call that Dynamo is looking at into its graph, as a call of `mark`."""
    translator = translator_of(context)
    tensor = context.get_local("t")
    name = context.get_local("name")
    with contextlib.suppress(NotImplementedError):  # as in a recording, what is no tensor is ignored
        if translator.parent is not None and issubclass(tensor.python_type(), torch.Tensor):
            text = str(name.as_python_constant()) if name.is_python_constant() else "marker"
            proxy = translator.output.create_proxy("call_function", mark, (tensor.as_proxy(), text), {})
            proxy.node.meta["example_value"] = None


def open_functions(module: fx.GraphModule, note_saved: Callable[[Sequence[Any]], None]) -> None:
    """Make each Function's subgraphs show the tracer their lines, and show `note_saved` what backward needs.

    Older torch calls their generated code, which has no lines.
    """
    for forward, backward in function_halves(module):
        last = forward.graph.output_node()
        with forward.graph.inserting_before(last):
            forward.graph.call_function(note_saved, (last.args[0][1],))  # type: ignore[index]
        forward.recompile()
        for half in (forward, backward):
            vars(half)["forward"] = functools.partial(_interpret, half)


def _interpret(module: fx.GraphModule, *args: Any) -> Any:
    return fx.Interpreter(module).run(*args)


def breaks() -> list[Any]:
    """Every graph break so far, with its `reason` and `user_stack`."""
    return utils.graph_break_reasons


def stack_of(error: BaseException) -> Sequence[Any]:
    """The user's frames at the point where Dynamo gave up."""
    return getattr(error, "real_stack", None) or ()


def origin_of(placeholder: fx.Node) -> tuple[str, Any]:
    """How the frame reaches an input of Dynamo's graph, as in "L['self']._parameters['bias']", and the real object."""
    source = getattr(placeholder, "_dynamo_source", None)
    argument = placeholder.meta.get("grapharg")
    return _spelled(source, placeholder.name), argument and argument.example


def held_by(module: fx.GraphModule) -> dict[str, tuple[str, Any]]:
    """Likewise for the tensors that Dynamo builds into its graph, such as an optimizer's state, by name."""
    sources = getattr(module, "_param_name_to_source", None) or {}
    held = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {name: (_spelled(sources.get(name), name), tensor) for name, tensor in held}


def _spelled(source: Any, otherwise: str) -> str:
    return otherwise if source is None else spelled(source)


def running_modules() -> list[nn.Module]:
    """The modules whose call led to the frame that is being compiled, outermost first."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__ or frame.f_code is nn.Module._wrapped_call_impl.__code__:
            found.append(frame.f_locals["self"])
        frame = frame.f_back
    return found[::-1]


def compile_unchanged(
    module: fx.GraphModule, inputs: Sequence[Any], look: Callable[[fx.GraphModule], Callable[[set[str]], None]]
) -> Any:
    """Go through AOTAutograd, and run its graphs op by op.

    `look` gets the joint graph, or the forward one if no gradient is needed. What it returns gets the names of the
    nodes in the backward half.
    """

    def partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        then = look(joint)
        forward, backward = default_partition(joint, *args, **kwargs)
        then({node.name for node in backward.graph.nodes if node.op == "call_function"})
        return forward, backward

    def inference(forward: fx.GraphModule, examples: Any) -> Any:
        look(forward)(set())
        return boxed_nop(forward, examples)

    compilers = {"fw_compiler": boxed_nop, "bw_compiler": boxed_nop, "inference_compiler": inference}
    return aot_autograd(**compilers, partition_fn=partition, keep_inference_input_mutations=True)(module, inputs)


@contextlib.contextmanager
def logging_graphs() -> Iterator[None]:
    before = copy.deepcopy(logs._get_log_state())
    torch._logging.set_logs(graph_code=True, graph_breaks=True, recompiles=True, aot_graphs=True)
    try:
        yield
    finally:
        logs._set_log_state(before)
        logs._init_logs()
