"""What a graph's work depends on, and which of it reaches the step's results."""

from __future__ import annotations

import bisect
from collections.abc import Container, Iterable
from weakref import WeakKeyDictionary

from gradcapture.ir import Graph, Node, Snapshot
from gradcapture.text.notation import op_word

_RANDOM = {
    *("bernoulli", "native_dropout", "fused_dropout", "rand", "rand_like", "randn", "randn_like", "randint"),
    *("randint_like", "randperm", "random", "normal", "uniform", "multinomial", "exponential", "poisson", "binomial"),
    *("cauchy", "geometric", "log_normal", "standard_gamma", "sample_dirichlet", "inductor_seeds"),
}


def is_random(node: Node) -> bool:
    stem = op_word(node.op)
    if "scaled_dot_product" in stem or stem in ("flash_attention_forward", "efficient_attention_forward"):
        dropout = next((each for each in node.args if type(each) is float), node.kwargs.get("dropout_p", 0.0))
        return bool(dropout) and "backward" not in stem
    if stem == "native_dropout":
        return bool(node.args[1]) and node.args[2] is not False
    return stem in _RANDOM


def upstream(graph: Graph, items: Iterable[Node | Snapshot], stop: Container[Node] = ()) -> set[Node]:
    """The ancestors of these items that can be reached without passing through `stop`."""
    found: set[Node] = set()
    stack = list(items)
    while stack:
        for node in graph.producers(stack.pop()):
            if node not in found and node not in stop:
                found.add(node)
                stack.append(node)
    return found


def own_gradient(graph: Graph, name: str) -> Snapshot:
    """A parameter's gradient before buckets mix its history with that of the others."""
    return graph.local_gradients.get(name) or graph.gradients[name]


def losses_of(graph: Graph) -> list[Snapshot]:
    """What each backward pass started from."""
    found = [snapshot for name, snapshot in graph.outputs.items() if name.partition("@")[0] == "loss"]
    return [snapshot for snapshot in found if not graph.gradients or not liveness(graph).idle(snapshot)]


def computing_node(graph: Graph, snapshot: Snapshot) -> Node | None:
    """The op that computed a tensor, and not the ones that only stored it."""
    node = max(graph.dataflow.writers[snapshot], key=lambda each: each.id, default=None)
    while node and node.phase == "backward" and node.forward is None and node.call is None:
        earlier = max(graph.dataflow.writers[node], key=lambda each: each.id, default=None)
        if earlier is None:
            break
        node = earlier
    return node


def unfinished(graph: Graph) -> bool:
    return any(gap.kind in ("interrupted", "unfinished") for gap in graph.gaps)


class Liveness:
    """Tells the passes that train from those that do not, such as a pipeline's trial run to learn its shapes."""

    def __init__(self, graph: Graph) -> None:
        results = [*graph.gradients.values(), *(state.after for state in graph.parameters.values() if state.after)]
        self.nodes = upstream(graph, results) if graph.gradients else set(graph.nodes)
        working = [node for node in self.nodes if node.phase == "forward" and node.reads and node.writes]
        working = [node for node in working if not node.wait and not node.collective]
        self._starts = sorted({snapshot.at for snapshot in graph.inputs.values()})
        self._calls = {bisect.bisect_right(self._starts, node.id) for node in working}
        self.microbatches = {node.microbatch for node in working}
        self.has_idle_call = not self._calls.issuperset(range(1, len(self._starts) + 1))
        # The last ops of a pipeline stage matter only to the next stage.
        handed_on = [each for name, each in graph.outputs.items() if "loss" not in name and not self.idle(each)]
        self.nodes |= upstream(graph, handed_on, stop=self.nodes)

    def in_idle_call(self, node: Node) -> bool:
        call = bisect.bisect_right(self._starts, node.id)
        return node.microbatch not in self.microbatches or (
            node.phase == "forward" and call > 0 and call not in self._calls
        )

    def idle(self, snapshot: Snapshot) -> bool:
        if snapshot.phase == "forward" and self._starts:
            # A call's last marker has the place at which the next call's inputs are named.
            at = snapshot.at
            if not {bisect.bisect_left(self._starts, at), bisect.bisect_right(self._starts, at)} & self._calls:
                return True
        return snapshot.microbatch not in self.microbatches


_known: WeakKeyDictionary[Graph, Liveness] = WeakKeyDictionary()


def liveness(graph: Graph) -> Liveness:
    if graph not in _known:
        _known[graph] = Liveness(graph)
    return _known[graph]


def passes(graph: Graph) -> int:
    """The number of micro-batches, not counting a trial run before them."""
    called = {snapshot.microbatch for snapshot in graph.inputs.values()}
    if len(called) > 1 and any(node.collective and node.collective.kind in ("send", "recv") for node in graph.nodes):
        called &= liveness(graph).microbatches
    return max(len(called), 1)
