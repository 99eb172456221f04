"""What the tests of selection share."""

import dataclasses
import tempfile
from pathlib import Path

import gradcapture
from gradcapture.ir import Run
from gradcapture.passes.validate import validate


def record(model, step, **settings):
    """The graph of `step()`, captured into the test's own folder."""
    folder = Path(tempfile.mkdtemp(dir=Path.cwd())) / "capture"
    with gradcapture.capture(model, dir=str(folder), tensors=True, formats=[], strict=True, **settings) as capture:
        step()
    validate(capture.graph)
    return capture.graph


def select(source, wrt, **options):
    """`gradcapture.select`, with every graph of the result validated."""
    selected = gradcapture.select(source, wrt, **options)
    for graphs in map(selected.graphs, selected.steps) if hasattr(selected, "steps") else [[selected]]:
        validate(*graphs)
    return selected


def replay(source):
    """`gradcapture.replay`, which must match the recording."""
    result = gradcapture.replay(source)
    assert result.ok, result.verdict()
    return result


def ops(graph, phase=None):
    """The names of the ops, as in "mm"."""
    return [node.op.split(".")[1] for node in graph.nodes if phase in (None, node.phase)]


def collectives(graph):
    return [(node.collective.kind, node.collective.bytes) for node in graph.nodes if node.collective]


def dead_nodes(graph, wanted):
    """By the graph type's own edges, which share no code with selection."""
    alive = set(graph.ancestors(wanted))
    return [node for node in graph.nodes if node not in alive]


def with_saved_bytes_changed(run, rank, choose):
    """The same run, except that what `choose(graph)` held on one rank is now zero."""

    def read(of, step, selected):
        graph = run.graph(of, step)
        if of != rank:
            return graph
        keys = [key for _, key in choose(graph).value.storage.saved]
        assert keys
        return dataclasses.replace(graph, saved={**graph.saved, **{key: bytes(len(graph.saved[key])) for key in keys}})

    return Run(run.info, read, run.path)
