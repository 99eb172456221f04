"""What we need from AOTAutograd and FX's tracer, each with its reason. Nearly all of it is private to torch."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import fx
from torch._functorch import aot_autograd, config
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import _pytree as fx_pytree
from torch.fx.experimental import proxy_tensor
from torch.utils import checkpoint
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from gradcapture.torchapi.compiler.inductor import module_path
from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import outside_transforms

Operator: Any = torch._ops.OpOverload
HigherOrderOperator: Any = torch._ops.HigherOrderOperator
# Every node of a traced graph is made here, while the Python stack still says who asked for it.
CREATE_NODE = fx.proxy.TracerBase, "create_node"
# Frames above this one started the backward pass, and did not write its formulas.
ENGINE_CODE = torch.autograd.graph._engine_run_backward.__code__


def export_joint(stack: contextlib.ExitStack, module: torch.nn.Module, args: Sequence[Any], table: Any) -> Any:
    """AOTAutograd's joint graph, with a descriptor on every input and output. Valid while `stack` is open."""
    return aot_autograd.aot_export_joint_with_descriptors(
        stack, module, tuple(args), decompositions=table, keep_inference_input_mutations=True
    )


def differentiable(exported: Any) -> Callable[..., Any]:
    """An autograd Function over the joint graph's two halves, which Dynamo takes as one call. Changes the graph."""
    return aot_autograd.aot_compile_joint_with_descriptors(exported)


def backward_outside_autocast() -> contextlib.AbstractContextManager[Any]:
    """Jobs call backward after their autocast block. By default the compiler traces it inside."""
    by_default = getattr(config, "backward_pass_autocast", None) == "same_as_forward"
    return config.patch(backward_pass_autocast="off") if by_default else contextlib.nullcontext()


@contextlib.contextmanager
def stand_ins(tensors: Sequence[torch.Tensor], need_grad: Sequence[bool]) -> Iterator[list[torch.Tensor]]:
    """Fake tensors like these, no two sharing memory. Without a shape environment, reading a value raises."""
    with unset_fake_temporarily():
        mode = FakeTensorMode(allow_non_fake_inputs=True)
        fakes = []
        for tensor, needed in zip(tensors, need_grad, strict=True):
            fake: torch.Tensor
            if is_traceable_wrapper_subclass(tensor) or tensor.layout != torch.strided:
                fake = mode.from_tensor(tensor.detach(), static_shapes=True)
            else:
                with mode:
                    fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
            fakes.append(fake.requires_grad_(needed))
        yield fakes


@contextlib.contextmanager
def without_checkpoints(seen: Callable[[], None]) -> Iterator[None]:
    """AOTAutograd ignores the hooks of non-reentrant checkpointing, and fails on the reentrant kind."""

    def run_plainly(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        seen()
        return function(*args)

    def watch(original: Any) -> Any:
        def begin(*args: Any, **kwargs: Any) -> Any:
            seen()
            return original(*args, **kwargs)

        return begin

    patches = Patches()
    patches.set(checkpoint.CheckpointFunction, "apply", staticmethod(run_plainly))
    for name in ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl"):
        patches.wrap(checkpoint, name, watch)
    try:
        yield
    finally:
        patches.restore()


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def memory_of(tensor: torch.Tensor) -> int:
    """The same for tensors that share a storage. Fake tensors have no address."""
    return tensor.untyped_storage()._cdata


def graph_being_traced() -> fx.Graph | None:
    """None in AOTAutograd's first run of the code, which only looks for mutation and aliasing."""
    mode = proxy_tensor.get_proxy_mode()
    return None if mode is None else mode.tracer.graph


def node_of(item: Any) -> fx.Node | None:
    """The node that stands for what a tensor holds now. The tracer knows it beneath the functional wrapper."""
    mode = proxy_tensor.get_proxy_mode()
    if mode is None or not isinstance(item, torch.Tensor):
        return None
    item = outside_transforms(item)
    while is_traceable_wrapper_subclass(item):
        item = outside_transforms(getattr(item, item.__tensor_flatten__()[0][0]))
    fake: Any = from_fun(item)
    slot = proxy_tensor.get_proxy_slot(fake, mode.tracer, None)
    return slot and slot.proxy.node


def interpreted_meta() -> dict[str, Any] | None:
    """The metadata of the node that an Interpreter is running, when the traced code is itself a graph."""
    meta = fx.traceback.current_meta
    return meta if "from_node" in meta else None


def is_adding_gradients() -> bool:
    """Between two autograd nodes, where the engine sums what several of them gave for one tensor."""
    return not fx.traceback.current_meta.get("in_grad_fn")


def regenerated_view() -> fx.Node | None:
    """The view that functionalization is taking again, because its base has changed."""
    return getattr(fx.traceback, "get_current_replay_node", lambda: None)()


def interpreted(module: fx.GraphModule, signature: Any) -> Callable[..., Any]:
    """A `forward` that shows each node's module, line and annotations to the tracer. The generated one does not."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.args
        info = getattr(module.graph._codegen, "pytree_info", None)
        if info is None:
            flat = module.graph.process_inputs(*given)
        else:
            flat = fx_pytree.tree_flatten_spec(_as_exported(given, info.in_spec), info.in_spec)
        return module.graph.process_outputs(fx.Interpreter(module).run(*flat, enable_io_processing=False))

    return forward


def _as_exported(given: tuple[Any, ...], spec: Any) -> Any:
    """`torch.export` describes its inputs as (args, kwargs), and lists the keywords last in the signature."""
    parts = spec.children() if hasattr(spec, "children") else spec.children_specs
    if spec.type is not tuple or [part.type for part in parts] != [tuple, dict]:
        return list(given)
    positional = parts[0].num_children
    return given[:positional], dict(zip(parts[1].context, given[positional:], strict=True))


def size_terms(size: Any) -> tuple[Any, Any, dict[Any, Any]]:
    """A symbolic number's expression, its value in this call (None if it depends on data), and its symbols' values.

    `int(size)` would add a guard, and so change what the job compiles.
    """
    environment = size.node.shape_env
    known = environment.backed_var_to_val if hasattr(environment, "backed_var_to_val") else environment.var_to_val
    return size.node.expr, size.node.hint, known


def uncompiled(model: Any) -> Any:
    """The model or function inside `torch.compile`, which refuses to run under a tracer."""
    if not isinstance(model, torch.nn.Module):
        return getattr(model, "_torchdynamo_orig_callable", model)
    vars(model).pop("_compiled_call_impl", None)
    return model._modules.get("_orig_mod", model)


def exported_path(meta: dict[str, Any]) -> str:
    """A node's module in a graph from `torch.export`, which spells paths plainly, or from Dynamo."""
    path = [("",), *(meta.get("nn_module_stack") or {}).values()][-1][0]
    return module_path(SimpleNamespace(meta=meta)) or "" if "[" in path else path  # type: ignore[arg-type]


def is_compiled(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules


def failed_node_meta(error: BaseException) -> dict[str, Any]:
    """The metadata of the node at which an Interpreter raised this error; empty if none did."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = [frame.f_locals.get("n") for frame in frames if frame.f_code is fx.Interpreter.run_node.__code__]
    return next((node.meta for node in reversed(nodes) if isinstance(node, fx.Node)), {})


def real_object(example: Any) -> Any:
    """Newer tracers pass a process group as an object, inside a fake of it, where older ones pass its name."""
    return getattr(example, "real_obj", example)
