"""A checkpointed block computes something else the second time, so its gradients belong to another forward pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

from gradcapture.analysis.flow import Flow, numbers_in
from gradcapture.analysis.groups import op_hashes
from gradcapture.analysis.summary import structure_key
from gradcapture.checks.rule import HERE, Draft, Rule
from gradcapture.ir import Fingerprint, Graph, Node, Storage
from gradcapture.ir.location import Location, location_of
from gradcapture.ir.ops import out_of_place_stem, stem
from gradcapture.text.notation import op_text, type_text

_KERNEL_CHOICES = ("mm", "clone", "_to_copy", "copy", "attention", "rnn", "softmax", "empty", "zeros", "ones", "fill")
"""Parts of the names of ops that torch picks, or adds, by whether gradients are on or a cast is cached."""
_RANDOM = {"bernoulli", "native_dropout", "normal", "uniform", "multinomial", "exponential", "poisson", "random"}
_RANDOM |= {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "rrelu_with_noise"}
_ACCUMULATES = {"add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addmm_", "index_add_", "scatter_add_"}
_STATE = "Keep state such as caches and counters out of the block, or pass it in as an argument."
_SEEDS = "Leave preserve_rng_state on, and restore any generator of your own inside the block."

Pair = tuple[int, tuple[int, ...]]
"""A recomputed node, and the forward nodes that it may repeat."""


class RecomputeDiffers(Rule):
    name = "recompute-differs"
    follows = ("recompute-differs",)

    def __init__(self) -> None:
        self._pairs: dict[int, list[Pair]] = {}
        self._telling: WeakKeyDictionary[Graph, list[Pair]] = WeakKeyDictionary()
        """For a graph that stands for several ranks, the pairs that can differ on any of them."""

    def structure(self, flow: Flow) -> Iterable[Draft]:
        if any(node.recompute for node in flow.graph.nodes):
            yield from (draft for _, _, draft in _align(flow) if draft)

    def values(self, graph: Graph) -> Iterable[Draft]:
        """Numbers among the arguments, and fingerprints, differ between graphs that ran the same ops."""
        if graph not in self._telling:
            self._telling[graph] = [pair for pair in self._aligned(graph) if _can_differ(graph, pair)]
        unseen = None
        for id, twin_ids in self._telling[graph]:
            node, twins = graph.node(id), [graph.node(each) for each in twin_ids]
            drafts = [_value_difference(node, twin) for twin in twins]
            if all(drafts):
                yield from filter(None, drafts[:1])
                return
            if _is_random(node) and not node.stats and not node.rng:
                unseen = unseen or node
        if draft := _marker_difference(graph):
            yield draft
        elif unseen:
            text = f"whether {op_text(unseen.op)} {HERE} draws the same numbers when it is recomputed is not known."
            yield Draft(severity="note", text=text, fix="Capture with capture.stats=ops.", place=location_of(unseen))

    def _aligned(self, graph: Graph) -> list[Pair]:
        if not any(node.recompute for node in graph.nodes):
            return []
        key = structure_key(graph, op_hashes(graph))
        if key not in self._pairs:
            aligned = _align(Flow(graph))
            self._pairs[key] = [(node.id, tuple(each.id for each in twins)) for node, twins, _ in aligned if twins]
        return self._pairs[key]


def _can_differ(graph: Graph, pair: Pair) -> bool:
    node = graph.node(pair[0])
    return bool(node.stats) or _is_random(node) or numbers_in(node) != numbers_in(graph.node(pair[1][0]))


def _is_random(node: Node) -> bool:
    drops = "attention" in node.op and any(type(each) is float and 0 < each < 1 for each in node.args)
    return drops or out_of_place_stem(node.op) in _RANDOM


def _draft(node: Node, what: str, fix: str, twin: Node | None = None) -> Draft:
    place = Location(node.id, node.op, (twin or node).module, node.source)
    text = f"a checkpointed block is not recomputed as it first ran: {op_text(node.op)} {HERE} {what}."
    return Draft(severity="error", text=text, fix=fix, key=(node.op, node.source), place=place, spreads=True)


def _types(node: Node) -> str:
    return ", ".join(map(type_text, node.reads)) + " -> " + ", ".join(map(type_text, node.writes[-1:]))


def _shapes(node: Node) -> list[object]:
    return [(value.dtype, value.shape) for value in (*node.reads, *node.outputs[:1])]


def _matters(flow: Flow) -> set[Node]:
    """The recomputed nodes on which backward depends; and where it raised, those that it was waiting for."""
    nodes = flow.graph.nodes
    backward = [node for node in nodes if node.phase == "backward" and not node.recompute]
    roots = [node for node in nodes if node.recompute and node.id in flow.differentiated]
    if not flow.graph.ended:
        done = max((node.id for node in backward if node.writes), default=-1)
        roots += [node for node in nodes if node.id > done and not any(v.storage.external for v in node.writes)]
    return flow.upstream([*backward, *roots]) | set(roots)


def _align(flow: Flow) -> Iterator[tuple[Node, list[Node], Draft | None]]:
    """Each recomputed op with the forward ops that it may repeat, up to the first that repeats none.

    It goes by inputs and lines, not by order, because selective checkpointing and cached casts leave ops out.
    """
    by_line: dict[object, list[Node]] = defaultdict(list)
    by_inputs: dict[object, list[Node]] = defaultdict(list)
    lines = set()
    originals: dict[Storage, Storage] = {}
    matters = _matters(flow)
    for node in flow.graph.nodes:
        if not node.writes or node.region or node.collective or node.wait or node.is_sharding:
            continue
        line = node.op, node.source and (node.source.file, node.source.line)
        inputs = line, *(originals.get(value.storage, value.storage) for value in node.reads)
        if node.phase == "forward":
            by_line[line].append(node)
            by_inputs[inputs].append(node)
            lines.add(line[1])
        elif node.recompute and lines:
            # Outside the block's own modules, a recomputed op counts to the module whose backward asked for it.
            alike = by_inputs.get(inputs) or by_line.get(line, [])
            candidates = [each for each in alike if each.module == node.module] or alike
            twins = [each for each in candidates if _shapes(each) == _shapes(node)]
            if len(twins) == 1:
                originals.update((a.storage, b.storage) for a, b in zip(node.outputs, twins[0].outputs, strict=False))
            if node in matters:
                draft = _structural_difference(node, candidates, twins, line[1] in lines, inputs in by_inputs)
                yield node, twins, draft
                if draft:
                    return


def _structural_difference(
    node: Node, candidates: list[Node], twins: list[Node], line_ran: bool, same_inputs: bool
) -> Draft | None:
    if twins:
        if stem(node.op) in _ACCUMULATES and node.writes[0].storage.external:
            return _draft(node, "updates a tensor from outside the block for a second time", _STATE, twins[0])
        return None
    # Reentrant checkpointing runs forward without gradients, and the first op may be torch's own preparation.
    if any(part in stem(node.op) for part in _KERNEL_CHOICES) and not (
        same_inputs or (stem(node.op) == "addmm" and candidates)
    ):
        return None if line_ran or not node.grad_enabled else _draft(node, "did not run in the forward pass", _STATE)
    if candidates:
        twin = candidates[-1]
        return _draft(node, f"takes {_types(node)}, where the forward pass had {_types(twin)}", _STATE, twin)
    return _draft(node, "did not run in the forward pass", _STATE) if node.grad_enabled else None


def _apart(a: Fingerprint | None, b: Fingerprint | None, dtype: str) -> bool:
    if a is None or b is None or a.hash == b.hash:
        return False
    rounding = {"float64": 1e-9, "float32": 1e-4}.get(dtype, 2e-2 if "float" in dtype else 0.0)
    return a.distance(b) > rounding * max(a.norm, b.norm)


def _result_stats(node: Node) -> tuple[Fingerprint | None, str]:
    """Of its first result. Later ones are workspaces and seeds, and earlier writes are running statistics."""
    first = next(iter(node.outputs), None)
    pairs = zip(node.writes, node.stats, strict=False)
    return next(((stats, value.dtype) for value, stats in pairs if value is first), (None, ""))


def _value_difference(node: Node, twin: Node) -> Draft | None:
    now, then = (", ".join(map(str, numbers_in(each))) for each in (node, twin))
    if now != then and not any(part in stem(node.op) for part in (*_KERNEL_CHOICES, "batch_norm")):
        what = f"is given {now}, where the forward pass had {then}"
        return _draft(node, what, "Draw Python's random numbers, and read counters, outside the block.", twin)
    (stats, dtype), (before, _) = _result_stats(node), _result_stats(twin)
    if stats and before:
        if not _apart(stats, before, dtype):
            return None
        what = f"gives other values, about {stats.distance(before):.3g} away from the first at norm {before.norm:.3g}"
        return _draft(node, what, _SEEDS if _is_random(node) else _STATE, twin)
    if _is_random(node) and node.rng and twin.rng and node.rng != twin.rng:
        return _draft(node, "starts from another random state", _SEEDS, twin)
    return None


def _marker_difference(graph: Graph) -> Draft | None:
    for name, occurrences in graph.markers.items():
        first = [each for each in occurrences if each.phase == "forward"]
        for again in (each for each in occurrences if each.recompute and not name.endswith(".grad")):
            twins = [each for each in first if each.module == again.module and each.shape == again.shape]
            if twins and all(_apart(again.stats, each.stats, again.dtype) for each in twins):
                for node in graph.producers(again)[-1:]:
                    return _draft(node, f"gives marker {name!r} other values", "capture.stats=ops shows the first op.")
    return None
