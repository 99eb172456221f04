"""Sorts ranks into groups that ran the same ops, and says where the groups part."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from gradcapture.ir import Graph, Node
from gradcapture.ir.location import Location, location_of
from gradcapture.text.notation import type_text
from gradcapture.text.wording import op_at, ranks_do, some

_SHOWN = 4


def _op_hash(node: Node) -> int:
    """Numbers among the arguments are left out: they hold the rank's offsets, and the results of `.item()`."""
    source = node.source
    values = (node.reads or node.writes) if node.collective else (*node.reads, *node.writes)
    types = [(value.dtype, value.shape) for value in values]
    return hash((node.op, node.module, node.phase, source and source.line, *types))


def op_hashes(graph: Graph) -> bytes:
    """One number for each op. Equal hashes mean the same ops, on the same shapes, from the same lines."""
    return array("q", map(_op_hash, graph.nodes)).tobytes()


def _common_length(a: bytes, b: bytes) -> int:
    """How many ops two results of `op_hashes` begin with alike."""
    count = 0
    for first, second in zip(memoryview(a).cast("q"), memoryview(b).cast("q"), strict=False):
        if first != second:
            break
        count += 1
    return count


@dataclass
class Group:
    ranks: list[int]
    parting: Location | None = None
    """Its first op that the step's first group does not run at that point; None if it only ends sooner."""
    types: str = ""


class Groups:
    """Takes the graphs one at a time, and keeps eight bytes an op for each group."""

    def __init__(self) -> None:
        self._steps: dict[int, dict[bytes, Group]] = {}
        self._of_rank: dict[tuple[int, int], Group] = {}

    def add(self, graph: Graph, ops: bytes | None = None) -> None:
        ops = op_hashes(graph) if ops is None else ops
        groups = self._steps.setdefault(graph.step, {})
        if ops not in groups:
            group = Group([])
            first_ops = next(iter(groups), ops)
            index = _common_length(first_ops, ops)
            if first_ops != ops and index < len(graph.nodes):
                node = graph.nodes[index]
                group.parting = location_of(node)
                group.types = ", ".join(map(type_text, (node.reads or node.outputs)[:3]))
            groups[ops] = group
        groups[ops].ranks.append(graph.rank)
        self._of_rank[graph.step, graph.rank] = groups[ops]

    def of_rank(self, step: int, rank: int) -> Group:
        return self._of_rank[step, rank]

    def of_step(self, step: int) -> list[Group]:
        """The first is the group of the lowest rank, with which the others are compared."""
        return list(self._steps.get(step, {}).values())

    def lines(self) -> Iterator[str]:
        """ "step 0: ranks 0-6 agree; rank 7 differs at ...", for the steps that have several ranks."""
        steps: dict[str, list[int]] = {}
        for step in sorted(self._steps):
            first, *others = self.of_step(step)
            if others or len(first.ranks) > 1:
                steps.setdefault(_describe(first, others), []).append(step)
        return (f"{some('step', own)}: {text}" for text, own in steps.items())


def _describe(first: Group, others: list[Group]) -> str:
    parts = [f"{some('rank', first.ranks)} agree"] if len(first.ranks) > 1 else []
    for group in others[:_SHOWN]:
        against = "" if len(first.ranks) > 1 and len(others) == 1 else f" from rank {first.ranks[0]}"
        if group.parting is None:
            parts.append(f"{ranks_do(group.ranks, 'end')} sooner than rank {first.ranks[0]}")
        else:
            types = f" on {group.types}" if group.types else ""
            node = f"node {group.parting.node}, {op_at(group.parting)}{types}"
            parts.append(f"{ranks_do(group.ranks, 'differ')}{against} at {node}")
    if rest := others[_SHOWN:]:
        parts.append(f"{ranks_do((rank for group in rest for rank in group.ranks), 'differ')} in other ways")
    return "; ".join(parts)


def by_value(items: Mapping[int, object]) -> list[list[int]]:
    """The ranks that have the same item, the largest party first."""
    parties: dict[object, list[int]] = {}
    for rank, item in items.items():
        parties.setdefault(item, []).append(rank)
    return sorted(parties.values(), key=lambda ranks: -len(ranks))
