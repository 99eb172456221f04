"""The work that is bound to differ between two steps or two ranks of a healthy job."""

from __future__ import annotations

from collections.abc import Callable

from gradcapture.checks.diff.flow import is_random, liveness
from gradcapture.ir import Graph, Node

_SHARDING_SCOPES = ("FSDP::", "FullyShardedDataParallel._", "RegisterPostBackward")


def expected_nodes(graph: Graph, other: Graph) -> set[Node]:
    """The nodes of `graph` that need no like counterpart in `other`."""
    rules: list[Callable[[Node], bool]] = []
    if graph.step != other.step:
        rules += [_handles_gradients, *_once_only(graph, other), _bystander(graph)]
    if graph.rank != other.rank:
        rules += _own_share(graph, other)
    return {node for node in graph.nodes if any(rule(node) for rule in rules)} if rules else set()


def _handles_gradients(node: Node) -> bool:
    """A first gradient is adopted and later ones are added; DDP starts with one bucket and then makes several."""
    bookkeeping = node.autograd in (None, "AccumulateGrad") and node.forward is None and node.call is None
    return node.phase == "backward" and bookkeeping and not node.recompute


def _is_ddp(graph: Graph) -> bool:
    return any("ddp" in state.attributes for state in graph.parameters.values())


def _once_only(graph: Graph, other: Graph) -> list[Callable[[Node], bool]]:
    rules: list[Callable[[Node], bool]] = [_pads_or_allocates]
    if _makes_state(graph) or _makes_state(other):
        # Later steps update the state where the first one sets it, as SGD does with its momentum.
        state = {each.value.storage for each in graph.optimizer_state.values()}
        rules.append(
            lambda node: (
                node.phase == "optimizer" and (not node.writes or any(value.storage in state for value in node.writes))
            )
        )
    if graph.step == 0:  # trial passes, exchanges of shapes, caches being filled
        live, constant = liveness(graph).nodes, _constant_nodes(graph)
        rules.append(lambda node: node not in live or node in constant)
        rules.append(_fsdp_start_up(graph).__contains__)
    if 0 in (graph.step, other.step) and any(liveness(each).has_idle_call for each in (graph, other)):
        # The messages of a pipeline's trial pass cannot be told from the real ones.
        rules.append(_passes_message)
    if graph.step == 1 and _is_ddp(graph):  # the buckets are rebuilt before the model is called
        first = min((node.id for node in graph.nodes if node.module and node.phase == "forward"), default=0)
        rules.append(lambda node: node.id < first and node.scope.startswith("DistributedDataParallel"))
    return rules


def _fsdp_start_up(graph: Graph) -> set[Node]:
    """Before its first scope, FSDP2 may view its shards anew, and copy uneven ones into padded tensors."""
    start = next((node.id for node in graph.nodes if node.scope.startswith(_SHARDING_SCOPES)), 0)
    shards = {state.value.storage for state in graph.parameters.values()}
    found = set()
    for node in graph.nodes:
        if node.id >= start:
            break
        lays_out = node.op.startswith(("aten.view.", "aten.slice.", "aten.new_zeros.", "aten.copy_."))
        if lays_out and all(value.storage in shards for value in node.inputs):
            found.add(node)
            shards.update(value.storage for value in node.outputs)
    return found


def _passes_message(node: Node) -> bool:
    if node.collective is not None:
        return node.collective.kind in ("send", "recv")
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


def _bystander(graph: Graph) -> Callable[[Node], bool]:
    """Logging, loading the next batch and clearing gradients, which fall to one step or another."""
    live = liveness(graph).nodes
    return lambda node: node.phase in ("other", "optimizer") and node not in live and node.collective is None


def _pads_or_allocates(node: Node) -> bool:
    return node.scope.startswith(_SHARDING_SCOPES) and node.collective is None


def _own_share(graph: Graph, other: Graph) -> list[Callable[[Node], bool]]:
    rules: list[Callable[[Node], bool]] = [_pads_or_allocates]
    shared = graph.parameters.keys() & other.parameters.keys()
    if any(graph.parameters[name].shape != other.parameters[name].shape for name in shared):
        # Uneven shards are padded for a collective, and cut to size again.
        rules.append(lambda node: "constant_pad_nd" in node.op or not (node.reads or node.collective))
    if _updated(graph) != _updated(other):  # under ZeRO and FSDP1, each rank updates parameters of its own
        rules.append(lambda node: node.phase in ("optimizer", "other") and node.collective is None)
    return rules


def _updated(graph: Graph) -> set[str]:
    """The parameters that this rank's own arithmetic changes."""
    writers = graph.dataflow.writers
    return {
        name
        for name, state in graph.parameters.items()
        if state.after and any(node.collective is None and node.wait is None for node in writers[state.after])
    }
