"""The work that is bound to differ between two steps or two ranks of a healthy job."""

from __future__ import annotations

from collections.abc import Callable

from gradcapture.analysis.training import after_update, before_model, training_work
from gradcapture.ir import Graph, Node, Storage
from gradcapture.ir.matching import is_point_to_point
from gradcapture.ir.ops import stem
from gradcapture.ir.randomness import is_random

NodeTest = Callable[[Node], bool]

_SHARD_LAYOUT_OPS = {"view", "slice", "new_zeros", "copy_"}


def expected_nodes(graph: Graph, other: Graph) -> set[Node]:
    """The nodes of `graph` that need no like counterpart in `other`."""
    tests: list[NodeTest] = []
    if graph.step != other.step:
        tests += _tests_between_steps(graph, other)
    if graph.rank != other.rank:
        tests += _tests_between_ranks(graph, other)
    found = _around_training(graph, other)
    if tests:
        found.update(node for node in graph.nodes if any(test(node) for test in tests))
    return found


def _around_training(graph: Graph, other: Graph) -> set[Node]:
    """Data is prepared, and results are logged, as the step and the rank require.

    Where the other graph has none of that, it may be a block's, or an older release's, which began at the model.
    """
    found: set[Node] = set()
    for part in (before_model, after_update):
        nodes = [node for node in part(graph) if not _is_pipelines(node)]
        if graph.step != other.step or not part(other):
            found.update(nodes)
        elif graph.rank != other.rank:
            found.update(node for node in nodes if node.collective is None)
    return found


def _is_pipelines(node: Node) -> bool:
    return node.collective is not None and is_point_to_point(node.collective)


def _handles_gradients(node: Node) -> bool:
    """A first gradient is adopted and later ones are added; DDP starts with one bucket and then makes several."""
    bookkeeping = node.autograd in (None, "AccumulateGrad") and node.forward is None and node.call is None
    return node.phase == "backward" and bookkeeping and not node.recompute


def _is_ddp(graph: Graph) -> bool:
    return any("ddp" in state.attributes for state in graph.parameters.values())


def _tests_between_steps(graph: Graph, other: Graph) -> list[NodeTest]:
    training = training_work(graph).nodes
    tests: list[NodeTest] = [_handles_gradients, _handles_shards]
    tests.append(lambda node: node not in training and _is_local_housekeeping(node))
    if _makes_state(graph) or _makes_state(other):
        # Later steps update the state where the first one sets it, as SGD does with its momentum.
        state = {each.value.storage for each in graph.optimizer_state.values()}
        tests.append(lambda node: _handles_optimizer_state(node, state))
    if graph.step == 0:  # trial passes, exchanges of shapes, caches being filled
        start_up = _constant_nodes(graph) | _fsdp_start_up(graph)
        tests.append(lambda node: node not in training or node in start_up)
    if 0 in (graph.step, other.step) and any(training_work(each).has_idle_call for each in (graph, other)):
        # The messages of a pipeline's trial pass cannot be told from the real ones.
        tests.append(_passes_message)
    if graph.step == 1 and _is_ddp(graph):  # the buckets are rebuilt before the model is called
        first = min((node.id for node in graph.nodes if node.module and node.phase == "forward"), default=0)
        tests.append(lambda node: node.id < first and node.role is not None and node.role.framework == "ddp")
    return tests


def _handles_optimizer_state(node: Node, state: set[Storage]) -> bool:
    if node.phase != "optimizer":
        return False
    return not node.writes or any(value.storage in state for value in node.writes)


def _fsdp_start_up(graph: Graph) -> set[Node]:
    """Before its first gather, FSDP2 may view its shards anew, and copy uneven ones into padded tensors."""
    start = next((node.id for node in graph.nodes if node.is_sharding), 0)
    shards = {state.value.storage for state in graph.parameters.values()}
    found = set()
    for node in graph.nodes:
        if node.id >= start:
            break
        if stem(node.op) in _SHARD_LAYOUT_OPS and all(value.storage in shards for value in node.inputs):
            found.add(node)
            shards.update(value.storage for value in node.outputs)
    return found


def _passes_message(node: Node) -> bool:
    if node.collective is not None:
        return is_point_to_point(node.collective)
    return node.wait is not None or not (node.reads or node.writes or node.module)


def _constant_nodes(graph: Graph) -> set[Node]:
    """Those that depend on no weight and no data, such as a mask or a table that is built once and kept."""
    storages = {state.value.storage for state in graph.buffers.values()}
    found = set()
    for node in graph.nodes:
        if node.collective is None and not is_random(node) and all(value.storage in storages for value in node.inputs):
            found.add(node)
            storages.update(value.storage for value in node.outputs)
        else:
            storages.difference_update(value.storage for value in node.writes)
    return found


def _makes_state(graph: Graph) -> bool:
    return any(not state.value.storage.external for state in graph.optimizer_state.values())


def _is_local_housekeeping(node: Node) -> bool:
    """Outside forward and backward: the update, logging, loading the next batch and clearing gradients."""
    return node.phase in ("other", "optimizer") and node.collective is None


def _handles_shards(node: Node) -> bool:
    """FSDP pads, allocates and copies as the rank and the step require."""
    return node.is_sharding and node.collective is None


def _tests_between_ranks(graph: Graph, other: Graph) -> list[NodeTest]:
    tests: list[NodeTest] = [_handles_shards]
    shared = graph.parameters.keys() & other.parameters.keys()
    if any(graph.parameters[name].shape != other.parameters[name].shape for name in shared):
        tests.append(_pads_or_cuts)
    if _updated(graph) != _updated(other):  # under ZeRO and FSDP1, each rank updates parameters of its own
        tests.append(_is_local_housekeeping)
    return tests


def _pads_or_cuts(node: Node) -> bool:
    """Uneven shards are padded for a collective, and cut to size again."""
    return stem(node.op) == "constant_pad_nd" or not (node.reads or node.collective)


def _updated(graph: Graph) -> set[str]:
    """The parameters that this rank's own arithmetic changes."""
    writers = graph.dataflow.writers
    return {
        name
        for name, state in graph.parameters.items()
        if state.after and any(node.collective is None and node.wait is None for node in writers[state.after])
    }
