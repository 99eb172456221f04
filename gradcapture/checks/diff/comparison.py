"""Compares step after step, and keeps causes apart from their repeats and consequences."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from gradcapture.checks.diff import notes
from gradcapture.checks.diff.alignment import Alignment, align
from gradcapture.checks.diff.findings import first_place, gradient_differences, update_difference
from gradcapture.checks.diff.flow import unfinished, upstream
from gradcapture.checks.diff.names import Renaming
from gradcapture.checks.diff.outline import outline_edits
from gradcapture.checks.diff.pairing import Pairing
from gradcapture.checks.diff.result import Diff, Difference, place
from gradcapture.checks.diff.sides import Plan
from gradcapture.checks.diff.structure import Edit, edits
from gradcapture.checks.diff.tolerance import Tolerance
from gradcapture.checks.diff.values import Values
from gradcapture.checks.diff.wording import some, where
from gradcapture.errors import GradcaptureError
from gradcapture.ir import Graph, Run
from gradcapture.render.notation import listed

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
            print(difference.message)   # The gradients of all 14 parameters are the reference's times 2.00, ...

    `ranks` and `steps` each choose one from the reference and one from the run. By default all ranks are compared,
    in every step that both have. The result's `notes` say what was compared and what could not be.
    """
    plan = Plan(reference, run, ranks, steps)
    comparison = _Comparison(plan)
    for pair in plan.steps:
        comparison.add_step(pair)
    return comparison.finish()


@dataclass
class _Repeats:
    """A difference, and everywhere that it shows."""

    difference: Difference
    ranks: set[int] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)
    modules: dict[str, None] = field(default_factory=dict)
    effects: str = ""


class _Comparison:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._result = Diff(plan)
        self._found: dict[Hashable, _Repeats] = {}
        self._renamed: dict[int, Renaming] = {}
        self._notes: dict[str, list[int]] = defaultdict(list)
        self._ranks: set[int] = set()
        self._parted: int | None = None
        """The first step whose values differed or could not be compared."""
        self._agreed: int | None = None
        self._saw_values = self._saw_structure = False

    def add_step(self, steps: tuple[int, int]) -> None:
        groups, step = self._plan.groups(steps), steps[1]
        graphs = [graph for group in groups for graph in (*group.reference, *group.run)]
        self._ranks.update(graph.rank for group in groups for graph in group.run)
        tolerance = Tolerance.of(graphs)
        values = [Values(Pairing(group, tolerance, self._renamed)) for group in groups]
        alike, one_job = groups[0].alike, self._plan.within_one_job(groups[0].reference[0], groups[0].run[0])
        alignments = [align(group.reference[0], group.run[0]) if alike else None for group in groups]
        differ = any(each.differ for each in values)
        scaled = differ and all(each.only_scaled for each in values if each.differ)
        other_start = any(each.start.differs or (each.start.may_differ and not scaled) for each in values)
        follows = self._parted is not None and any(each.start.weights or each.start.drift > 1e-6 for each in values)
        said = list(notes.about_capture(values))

        changes = list(self._edits(values, alignments, same_data=not other_start))
        found: list[Difference] = []
        if follows and (differ or other_start):
            said.append(f"it starts from the weights that step {self._parted} left, so its values were not compared")
        elif other_start and (differ or any(each.start.weights for each in values)):
            if one_job:
                said.append(f"only structure was compared, since {notes.unequal_starts(values)}")
            else:
                self._add(notes.incomparable(values, step, self._agreed), "incomparable", step)
                self._parted = step if self._parted is None else self._parted
        else:
            found = self._value_differences(values, alignments)
            said += notes.about_values(values, agree=not found)
            self._saw_values |= any(each.gradients.agreeing or each.markers for each in values)
            if not found:
                self._agreed = step
            elif self._parted is None:
                self._parted = step
        if not alike:  # Parallel code has ops of its own, so these count only if the values do not vouch for them.
            outline = [
                (values[0].pairing.reference[0], graph, edit) for graph, edit in outline_edits(values[0].pairing)
            ]
            if differ and not follows and not scaled and (other_start or not values[0].gradients.agreeing):
                changes += outline
            elif outline and not differ:
                said.append(
                    f"the run {outline[0][2].what}{where(outline[0][2].lead or graphs[0].nodes[0])}, to no effect"
                )
        self._saw_structure |= alike
        for located in changes:
            self._add_edit(*located)
        cause = _cause(values, changes, found) if alike and found else None
        if cause is not None:
            self._fold(cause, found)
        for difference in found if cause is None else ():
            ratio = difference.ratio and f"{difference.ratio:.2g}"
            self._add(difference, (difference.kind, difference.module, ratio), step)
        for note in said:
            self._notes[note].append(step)

    def _edits(self, values: list[Values], alignments: list[Alignment | None], same_data: bool) -> Iterator[Located]:
        for each, alignment in zip(values, alignments, strict=True):
            reference, run = each.pairing.reference[0], each.pairing.run[0]
            stopped = [next(filter(unfinished, side), None) for side in (each.pairing.reference, each.pairing.run)]
            if stopped[1] and not stopped[0]:
                yield reference, stopped[1], Edit("did not finish the step: its last op is", [], stopped[1].nodes[-1:])
            found = edits(alignment, same_data) if alignment else _parameter_edits(each)
            yield from ((reference, run, edit) for edit in found)

    def _value_differences(self, values: list[Values], alignments: list[Alignment | None]) -> list[Difference]:
        places = [(first_place(each, alignment), each) for each, alignment in zip(values, alignments, strict=True)]
        first = min(((found, each) for found, each in places if found), key=_earliness, default=None)
        found = [*([first[0]] if first else []), *gradient_differences(values)]
        return found or list(filter(None, [update_difference(values)]))

    def _add(self, difference: Difference, key: Hashable, step: int) -> _Repeats:
        repeats = self._found.setdefault(key, _Repeats(difference))
        repeats.steps.add(step)
        return repeats

    def _add_edit(self, reference: Graph, run: Graph, edit: Edit) -> None:
        lead = edit.lead
        owner = next(
            (s for g in (run, reference) for name in edit.parameters[:1] if (s := g.parameters.get(name))), None
        )
        phase = f" during {lead.phase}" if lead and lead.phase in ("backward", "optimizer") and not lead.call else ""
        location = f",{phase}{where(lead)}".rstrip(",") if lead else ""
        if edit.what.endswith(" is") and lead:
            location = f" {lead.op}{where(lead)}"
        difference = Difference(
            kind="structure",
            message=f"The run {edit.what}{location.replace('during optimizer', 'during the update')}.",
            step=run.step,
            parameters=list(edit.parameters),
            module=lead.module if lead else owner and owner.module,
            source=lead and lead.source,
        )
        repeats = self._add(difference, edit.key, run.step)
        repeats.ranks.add(run.rank)
        repeats.modules.update({lead.module: None} if lead and lead.module else {})
        repeats.difference.in_reference += place(reference, [*edit.reference, *edit.following[0]])
        repeats.difference.in_run += place(run, [*edit.run, *edit.following[1]])

    def _fold(self, cause: Edit, found: list[Difference]) -> None:
        repeats = self._found[cause.key]
        if not repeats.effects:
            difference, gradients = repeats.difference, [each for each in found if each.kind != "op"] or found
            names = (name for each in (*found, difference) for name in each.parameters)
            difference.parameters = list(dict.fromkeys(names))
            ratios = {each.ratio for each in found if each.kind == "gradient"}
            difference.ratio = ratios.pop() if len(ratios) == 1 else None
            last = next((each for each in gradients if each.kind == "gradient"), gradients[0])
            shown = dict.fromkeys((found[0].message, last.message))
            repeats.effects = " Values part from there on. " + " ".join(shown)

    def finish(self) -> Diff:
        result, several = self._result, len(self._plan.steps) > 1
        for repeats in self._found.values():
            seen = []
            if repeats.ranks and len(self._ranks) > 1:
                seen.append(f"on {some('rank', list(repeats.ranks))}" + " only" * (repeats.ranks != self._ranks))
            if len(repeats.modules) > 1:
                seen.append(f"in {listed(list(repeats.modules))}")
            if len(repeats.steps) > 1:
                seen.append(f"in {some('step', list(repeats.steps))}")
            repeats.difference.message += f" Seen {', '.join(seen)}." * bool(seen) + repeats.effects
            result.append(repeats.difference)
        for note, steps in self._notes.items():
            everywhere = len(steps) == len(self._plan.steps) and several
            result.notes.append(note if everywhere or not several else f"{some('step', steps)}: {note}")
        result.notes += notes.about_steps(self._plan)
        if not result and not self._saw_values and not self._saw_structure:
            reasons = "; ".join(result.notes) or "they have no gradient or marker in common"
            raise GradcaptureError(f"nothing in the run could be compared with the reference: {reasons}")
        return result


def _earliness(candidate: tuple[Difference, Values]) -> tuple[bool, bool, int]:
    """A rank on which the first difference is delivered by a collective only received it."""
    difference, values = candidate
    nodes = [values.pairing.run[0].node(id) for each in difference.in_run for id in each.nodes]
    received = any(node.wait or node.collective for node in nodes)
    return received, not nodes or nodes[0].phase != "forward", nodes[0].id if nodes else 0


def _parameter_edits(values: Values) -> Iterator[Edit]:
    pairing, gradients = values.pairing, values.gradients
    absent = [name for name in pairing.states if name not in pairing.holders] if pairing.group.whole else []
    for names, what in (
        (absent, "has on no rank the reference's parameters {}"),
        (pairing.strangers if pairing.group.whole else [], "trains parameters that the reference lacks: {}"),
        (gradients.missing, "gives no gradient to {}, unlike the reference"),
        (gradients.extra, "gives a gradient to {}, unlike the reference"),
    ):
        if names:
            yield Edit(what.replace("{}", listed(names)), [], [], names)


def _cause(values: list[Values], changes: list[Located], found: list[Difference]) -> Edit | None:
    """The first edit that the first wrong value was computed from."""
    if not changes:
        return None
    sources = set()
    for each in values:
        for graph in (*each.pairing.reference, *each.pairing.run):
            places = found[0].in_run if graph in each.pairing.run else found[0].in_reference
            nodes = [graph.node(id) for at in places if at.rank == graph.rank for id in at.nodes]
            wrong = [] if found[0].kind == "op" else [graph.gradients[n] for n in each.gradients.differing]
            finals = [graph.parameters[name].after for name in each.updates or ()] if found[0].kind == "update" else []
            sources |= {*nodes, *upstream(graph, [*nodes, *wrong, *filter(None, finals)])}
    for _, _, edit in changes:
        nodes = [*edit.reference, *edit.run, *edit.following[0], *edit.following[1]]
        if not sources.isdisjoint(nodes) or (edit.parameters and not edit.lead):
            return edit
    return None
