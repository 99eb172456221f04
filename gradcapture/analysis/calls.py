"""A rank's collectives, reduced to what comparing them with other ranks' needs."""

from __future__ import annotations

import functools
import math

from msgspec import Struct, structs

from gradcapture.analysis.flow import Flow
from gradcapture.ir import Collective, Node
from gradcapture.ir.location import Location, location_of
from gradcapture.text.notation import type_text
from gradcapture.text.wording import names_text, where


class Call(Struct, frozen=True):
    """What all ranks with the same graph have in common about one collective."""

    index: int
    """Of its node in `graph.nodes`."""
    place: Location
    phase: str
    dtype: str
    sent: tuple[int, ...]
    received: tuple[int, ...]
    """The number of elements of each tensor."""
    types: str
    carries: tuple[str, ...]
    """The parameters whose weights or gradients it sends."""
    by: str
    """"DDP", or FSDP's name for the work, where they issue it. The module that was running then says little."""
    done: bool
    """False if the recording ends before the collective did."""
    late: bool
    """It came after the update, where ranks may end the step at different points."""

    def describe(self, collective: Collective) -> str:
        what = collective.kind + (f" ({collective.reduce_op})" if collective.reduce_op else "")
        what += f" of {self.types}" if self.types else ""
        if collective.peer is not None:
            what += f" {'from' if collective.kind in ('recv', 'broadcast', 'scatter') else 'to'} rank {collective.peer}"
        what += f" with tag {collective.tag}" if collective.tag else ""
        what += f" for {names_text(self.carries)}" if self.carries else ""
        what += f", by {self.by}," if self.by else ""
        return f"{what} {where(self.place.module, self.place.source)}"


@functools.cache
def shared(ranks: tuple[int, ...]) -> tuple[int, ...]:
    """One copy of each group's members, which every collective of every rank repeats."""
    return ranks


def compact(collective: Collective | None) -> Collective:
    assert collective is not None
    return structs.replace(collective, ranks=shared(collective.ranks))


def find_calls(flow: Flow) -> list[Call]:
    graph = flow.graph
    launches = [(index, node) for index, node in enumerate(graph.nodes) if node.collective]
    if not launches:
        return []
    waits = {node.wait.collective: node.finished for node in graph.nodes if node.wait}
    ddp = any("ddp" in state.attributes for state in graph.parameters.values())
    ended = not any(gap.kind in ("unfinished", "interrupted") for gap in graph.gaps)
    update = max((node.id for node in graph.nodes if node.phase in ("optimizer", "backward")), default=-1)
    first_change = min((node.id for node in flow.updates.values()), default=math.inf)
    calls = []
    for index, node in launches:
        values = node.reads or node.writes
        by = node.scope if node.is_sharding else ""
        if ddp and node.phase == "backward" and node.call is None and node.forward is None:
            by = by or "DDP"
        calls.append(
            Call(
                index=index,
                place=location_of(node),
                phase=node.phase,
                dtype=values[0].dtype if values else "",
                sent=tuple(value.numel for value in node.reads),
                received=tuple(value.numel for value in node.writes),
                types=type_text(values[0]) + (f" and {len(values) - 1} more" if values[1:] else "") if values else "",
                carries=() if by == "DDP" else tuple(_carried(flow, node)),
                by=by,
                done=node.finished and waits.get(node.id, ended),
                late=node.id > update >= 0 and node.id > first_change,
            )
        )
    return calls


def _carried(flow: Flow, node: Node) -> list[str]:
    if node.scope.startswith("FSDP::"):
        return []  # the scope names the module
    copied = (source for value in node.reads for _, source in flow.originals(node, value))
    for values in (node.reads or node.writes, list(copied)):
        # Under FSDP1, each rank's slice of a flat parameter has other names in it.
        if names := flow.gradients.names(values) or (flow.weights.beside if node.is_sharding else flow.weights.names)(
            values
        ):
            return names
    return []
