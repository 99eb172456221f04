"""Collects differences, so that each is listed once, with its repeats and its consequences."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from gradcapture.checks.diff.messages.wording import some, where
from gradcapture.checks.diff.result import Difference, place
from gradcapture.checks.diff.structure.edits import Edit
from gradcapture.ir import Graph
from gradcapture.text.notation import listed

_DURING = {"backward": " during backward", "optimizer": " during the update"}


@dataclass
class _Entry:
    difference: Difference
    ranks: set[int] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)
    modules: dict[str, None] = field(default_factory=dict)
    effects: str = ""


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def add(self, difference: Difference) -> None:
        ratio = difference.ratio and f"{difference.ratio:.2g}"
        self._enter((difference.kind, difference.module, ratio), difference)

    def _enter(self, key: Hashable, difference: Difference) -> _Entry:
        entry = self._entries.setdefault(key, _Entry(difference))
        entry.steps.add(difference.step)
        return entry

    def add_edit(self, reference: Graph, run: Graph, edit: Edit, of_one_rank: bool = True) -> None:
        lead, location = edit.lead, ""
        if lead is not None:
            during = "" if lead.call else _DURING.get(lead.phase, "")
            location = f",{during}{where(lead)}".rstrip(",")
        states = (graph.parameters.get(name) for name in edit.parameters[:1] for graph in (reference, run))
        owner = next(filter(None, states), None)
        difference = Difference(
            kind="structure",
            message=f"The run {edit.what}{location}.",
            step=run.step,
            parameters=list(edit.parameters),
            module=lead.module if lead else owner.module if owner else None,
            source=lead.source if lead else None,
        )
        entry = self._enter(edit.key, difference)
        entry.ranks.update([run.rank] * of_one_rank)
        entry.modules.update({lead.module: None} if lead and lead.module else {})
        entry.difference.in_reference += place(reference, [*edit.reference, *edit.following[0]])
        entry.difference.in_run += place(run, [*edit.run, *edit.following[1]])

    def add_effects(self, cause: Edit, effects: list[Difference]) -> None:
        """Values that differ because of an edit are part of that difference."""
        entry = self._entries[cause.key]
        if entry.effects:
            return
        gradients = [each for each in effects if each.kind == "gradient"]
        names = (name for each in (*effects, entry.difference) for name in each.parameters)
        entry.difference.parameters = list(dict.fromkeys(names))
        entry.difference.ratio = gradients[0].ratio if len(gradients) == 1 else None
        messages = dict.fromkeys(each.message for each in (effects[0], *gradients[:1]))
        entry.effects = " ".join([" Values part from there on.", *messages])

    def differences(self, ranks: set[int]) -> Iterator[Difference]:
        """`ranks` are the run's ranks that were compared."""
        for entry in self._entries.values():
            seen = []
            if entry.ranks and len(ranks) > 1:
                seen.append(f"on {some('rank', list(entry.ranks))}" + " only" * (entry.ranks != ranks))
            if len(entry.modules) > 1:
                seen.append(f"in {listed(list(entry.modules))}")
            if len(entry.steps) > 1:
                seen.append(f"in {some('step', list(entry.steps))}")
            entry.difference.message += f" Seen {', '.join(seen)}." * bool(seen) + entry.effects
            yield entry.difference
