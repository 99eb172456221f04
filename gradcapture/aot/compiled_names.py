"""Carries markers and custom Functions from Dynamo's graph to the graphs that its backend is given.

Each node of AOTAutograd's trace gets a tag in its metadata, which the compiler's passes and its partitioner keep.
`aot/kept_names.py` reads the tags.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import fx

from gradcapture import signals
from gradcapture.torchapi.compiler import inductor, notes
from gradcapture.torchapi.patches import Patches

if TYPE_CHECKING:
    from gradcapture.aot.observer import Mark
    from gradcapture.aot.provenance import Provenance

TAG = "gradcapture_traced"


@dataclass(eq=False)
class Trace:
    """What was seen while AOTAutograd traced one graph, forward and backward."""

    graph: fx.Graph
    provenance: Provenance
    marks: list[Mark]
    noted: notes.NotedGraph


@dataclass(eq=False)
class Tag:
    trace: Trace
    node: fx.Node

    def __deepcopy__(self, memo: Any) -> Tag:
        return self

    def __reduce__(self) -> Any:
        """It means nothing in another process, or in a cache."""
        return type(None), ()


def watch_compiled_names(patches: Patches, interpret: Callable[..., Any]) -> None:
    """`interpret(graph, inputs, run)` is called for each graph with names that `aot_eager` is about to run."""
    notes.watch_dynamo(patches, _trace)
    inductor.watch_interpreted_calls(patches, _has_tags, interpret)


def _has_tags(module: fx.GraphModule) -> bool:
    return any(TAG in node.meta for node in module.graph.nodes)


def _trace(noted: notes.NotedGraph, run: Callable[[], Any]) -> Any:
    # These import the compiler, which a job that compiles nothing must not wait for.
    from gradcapture.aot.observer import Observer
    from gradcapture.aot.provenance import Provenance

    observer = Observer(Provenance(lambda meta: ""))

    def marked(tensor: Any, note: notes.Note) -> bool:
        earlier = len(observer.marks)
        observer.log_tensor(tensor, note.name, note.meta)
        return len(observer.marks) > earlier

    with observer.watching(), notes.following_notes(noted, marked, observer.saved):
        captured = run()
    with signals.suppress(Exception):
        module = captured.graph_module
        if _put_back(observer.made_early, module.graph):
            module.recompile()
        trace = Trace(module.graph, observer.provenance, observer.marks, noted)
        for node in module.graph.nodes:
            if node in observer.provenance.attributions:
                node.meta[TAG] = Tag(trace, node)
    return captured


def _put_back(made_early: list[fx.Node], graph: fx.Graph) -> bool:
    """Move the nodes that our look at a tensor made to where its first use would have made them."""
    remaining = [node for node in made_early if node.graph is graph and node.users]
    for node in reversed(remaining):
        min(node.users).prepend(node)
    return bool(remaining)
