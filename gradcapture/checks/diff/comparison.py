"""Compares step after step, and keeps causes apart from their repeats and consequences."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gradcapture.checks.diff.flow import unfinished, upstream
from gradcapture.checks.diff.ledger import Ledger
from gradcapture.checks.diff.messages import notes
from gradcapture.checks.diff.messages.gradients import gradient_differences, update_differences
from gradcapture.checks.diff.messages.places import first_place
from gradcapture.checks.diff.messages.wording import some, where
from gradcapture.checks.diff.result import Diff, Difference
from gradcapture.checks.diff.sides import Plan
from gradcapture.checks.diff.structure.alignment import Alignment, align
from gradcapture.checks.diff.structure.edits import Edit, edits
from gradcapture.checks.diff.structure.outline import outline_edits, parameter_edits
from gradcapture.checks.diff.values.group import Values
from gradcapture.checks.diff.values.names import Renaming
from gradcapture.checks.diff.values.pairing import Pairing
from gradcapture.checks.diff.values.tolerance import Tolerance
from gradcapture.errors import GradcaptureError
from gradcapture.ir import Graph, Node, Run
from gradcapture.ir.collector import collector_paused
from gradcapture.text.notation import op_text

_ROUNDING = 1e-6
"""Weights that are further apart than this after a difference are taken to be its consequence."""

Located = tuple[Graph, Graph, Edit]
"""An edit, after the reference's graph and the run's that show it."""


def diff(
    reference: Run | Graph,
    run: Run | Graph,
    *,
    ranks: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Diff:
    """List how a run departs from a reference, in structure and in value. The list is empty if they agree.

        for difference in gradcapture.diff(gradcapture.load("one-process"), gradcapture.load("ddp")):
            print(difference.message)   # All gradients are the reference's times 2.00, the world size. ...

    `ranks` and `steps` each choose one from the reference and one from the run. By default all ranks are compared,
    in every step that both have. The result's `notes` say what was compared and what could not be.
    """
    plan = Plan(reference, run, ranks, steps)
    comparison = _Comparison(plan)
    for pair in plan.steps:
        comparison.add_step(pair)
    return comparison.finish()


class _Step:
    """What one pair of steps shows, before earlier steps are taken into account."""

    def __init__(self, plan: Plan, steps: tuple[int, int], renamed: dict[int, Renaming]) -> None:
        groups = plan.groups(steps)
        tolerance = Tolerance.of(graph for group in groups for graph in (*group.reference, *group.run))
        self.number, self.alike = steps[1], groups[0].alike
        self.ranks = {graph.rank for group in groups for graph in group.run}
        self.one_job = plan.within_one_job(groups[0].reference[0], groups[0].run[0])
        self.values = values = [Values(Pairing(group, tolerance, renamed)) for group in groups]
        self.alignments: list[Alignment | None] = [
            align(group.reference[0], group.run[0]) if self.alike else None for group in groups
        ]
        self.differ = any(each.differ for each in values)
        self.scaled = self.differ and all(each.only_scaled for each in values if each.differ)
        self.other_weights = any(each.start.weights for each in values)
        self.drifted = self.other_weights or any(each.start.drift > _ROUNDING for each in values)
        # Data that only seems to differ is vouched for by gradients that agree, or that are exact multiples.
        self.other_start = any(each.start.differs or (each.start.may_differ and not self.scaled) for each in values)

    def edits(self) -> Iterator[Located]:
        for values, alignment in zip(self.values, self.alignments, strict=True):
            references, runs = values.pairing.reference, values.pairing.run
            for graph in filter(unfinished, runs) if not any(map(unfinished, references)) else ():
                last = f" after {op_text(graph.nodes[-1].op)}" if graph.nodes else ""
                yield references[0], graph, Edit(f"stops before the end of the step{last}", [], graph.nodes[-1:])
            found = edits(alignment, not self.other_start) if alignment else parameter_edits(values)
            yield from ((references[0], runs[0], edit) for edit in found)

    def outline(self) -> list[Located]:
        pairing = self.values[0].pairing
        return [] if self.alike else [(pairing.reference[0], graph, edit) for graph, edit in outline_edits(pairing)]

    def value_differences(self, edited: bool) -> list[Difference]:
        first = first_place(self.values, self.alignments)
        return [*filter(None, [first]), *gradient_differences(self.values, edited)] or [
            *update_differences(self.values)
        ]

    def cause(self, changes: list[Located], first: Difference) -> Edit | None:
        """The first edit that the first wrong value was computed from."""
        sources = set().union(*(_sources(values, first) for values in self.values))
        for _, _, edit in changes:
            nodes = [*edit.reference, *edit.run, *edit.following[0], *edit.following[1]]
            if not sources.isdisjoint(nodes) or (edit.parameters and not edit.lead and self.alike):
                return edit
        return None


def _sources(values: Values, first: Difference) -> set[Node]:
    found: set[Node] = set()
    for graphs, places in ((values.pairing.reference, first.in_reference), (values.pairing.run, first.in_run)):
        for graph in graphs:
            nodes = [graph.node(id) for at in places if at.rank == graph.rank for id in at.nodes]
            if first.kind == "update":
                results = [graph.parameters[name].after for name in first.parameters if name in graph.parameters]
            else:
                results = [graph.gradients.get(name) for name in first.parameters if first.kind != "op" or not nodes]
            found |= {*nodes, *upstream(graph, [*nodes, *filter(None, results)])}
    return found


class _Comparison:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._ledger = Ledger()
        self._renamed: dict[int, Renaming] = {}
        self._notes: dict[str, list[int]] = defaultdict(list)
        self._ranks: set[int] = set()
        self._parted: int | None = None
        """The first step that differed, or whose values could not be compared."""
        self._agreed: int | None = None
        self._compared = False

    @collector_paused()
    def add_step(self, steps: tuple[int, int]) -> None:
        step = _Step(self._plan, steps, self._renamed)
        self._ranks |= step.ranks
        self._compared |= step.alike
        said = list(notes.about_capture(step.values))
        changes, outline = list(step.edits()), step.outline()
        found: list[Difference] = []
        if self._parted is not None and step.drifted:
            said.append(f"values were not compared, because the weights have been apart since step {self._parted}")
        elif step.other_start and (step.differ or step.other_weights):
            changes += outline
            if step.one_job:
                said.append(f"the values are not comparable, since {notes.unequal_starts(step.values)}")
            else:
                self._ledger.add(notes.incomparable(step.values, step.number, self._agreed))
                self._part(step)
        else:
            # Parallel code has ops of its own, so these count only where the values do not vouch for them.
            if step.differ and not step.scaled and not step.values[0].gradients.agreeing:
                changes += outline
            elif outline and not step.differ and (lead := outline[0][2].lead):
                said.append(f"the run {outline[0][2].what},{where(lead)}, which changed no result")
            found = step.value_differences(edited=bool(changes))
            said += notes.about_values(step.values, agree=not found)
            self._compared |= any(each.gradients.agreeing or each.markers for each in step.values)
            if found or changes:
                self._part(step)
            else:
                self._agreed = step.number
        for reference, run, edit in changes:
            self._ledger.add_edit(reference, run, edit, of_one_rank=step.alike or edit.lead is not None)
        if cause := step.cause(changes, found[0]) if changes and found else None:
            self._ledger.add_effects(cause, found)
        for difference in found if cause is None else ():
            self._ledger.add(difference)
        for note in said:
            self._notes[note].append(step.number)

    def _part(self, step: _Step) -> None:
        self._parted = step.number if self._parted is None else self._parted

    def finish(self) -> Diff:
        result = Diff(self._plan)
        result += self._ledger.differences(self._ranks)
        for note, steps in self._notes.items():
            result.notes.append(note if len(steps) == len(self._plan.steps) else f"{some('step', steps)}: {note}")
        result.notes += notes.about_steps(self._plan)
        if not result and not self._compared:
            reasons = "; ".join(result.notes) or "they have no gradient or marker in common"
            raise GradcaptureError(f"nothing in the run could be compared with the reference: {reasons}")
        return result
