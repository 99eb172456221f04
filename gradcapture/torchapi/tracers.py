"""Where torch's tracers and exporters do their work. All of it is private to torch.

A script may have imported the public functions before we could wrap them, so these are what those call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gradcapture.torchapi.patches import Patches

_ENTRIES = {
    # torch.jit.trace, and so TensorBoard's add_graph. After tracing, it runs the model again to check the trace.
    "torch._C": (
        "_create_function_from_trace",
        "_create_function_from_trace_with_dict",
        "_create_graph_by_tracing",
        "ScriptModule._create_method_from_trace",
        "ScriptModule._create_method_from_trace_with_dict",
        # Printing a trace prints its constants, and a mode cannot pass on the ops for one such as the 2 in x * 2.
        "Graph.__repr__",
        "Graph.str",
        "Node.__repr__",
    ),
    "torch.utils.tensorboard._pytorch_graph": ("parse",),
    "torch.jit._trace": ("_check_trace",),
    # symbolic_trace and make_fx
    "torch.fx._symbolic_trace": ("Tracer.trace",),
    "torch.export._trace": ("_export",),
    "torch.export._draft_export": ("draft_export",),
    "torch.onnx._internal.exporter._compat": ("export_compat",),
    "torch.onnx._internal.exporter._onnx_program": ("ONNXProgram.save",),
    "torch.onnx._internal.torchscript_exporter.utils": ("_export",),
}


def watch_tracers(patches: Patches, make: Callable[[Any], Any]) -> None:
    """Replace each by `make(original)`."""

    def patch(paths: tuple[str, ...], module: ModuleType) -> None:
        for path in paths:
            owner, _, name = path.rpartition(".")
            patches.wrap(getattr(module, owner) if owner else module, name, make)

    for module, paths in _ENTRIES.items():
        patches.when_imported(module, functools.partial(patch, paths))

    def watch_dynamo_export(original: Any) -> Any:
        def export(*args: Any, **kwargs: Any) -> Any:
            """Without the example inputs, it returns the function that takes them and does the work."""
            result = make(original)(*args, **kwargs)
            return make(result) if callable(result) else result

        return export

    patches.when_imported("torch._dynamo", lambda module: patches.wrap(module, "export", watch_dynamo_export))
