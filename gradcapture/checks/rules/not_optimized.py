"""A parameter has a gradient, but no optimizer holds it and nothing else changes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import structs

from gradcapture.analysis.flow import Flow
from gradcapture.checks.rule import HERE, NAMES, Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Run

_FIX = "Add it to an optimizer, built after the model has its final parameters; or freeze it."


class NotOptimized(Rule):
    name = "not-optimized"

    def __init__(self) -> None:
        self._moving: set[str] = set()
        """Parameters that some rank's optimizer held, or that changed, at any time."""
        self._first: dict[str, tuple[int, int]] = {}
        self._still: dict[str, set[int]] = defaultdict(set)

    def structure(self, flow: Flow) -> Iterable[Draft]:
        graph = flow.graph
        stepped = sorted({name for state in graph.parameters.values() for name in state.optimizers})
        for name in graph.gradients if graph.ended else ():
            state = graph.parameters.get(name)
            if state and state.trainable and not state.optimizers and name not in flow.updates:
                held = f"no optimizer that stepped ({', '.join(stepped)}) holds it" if stepped else "nothing applies it"
                text = f"a gradient is computed for {NAMES}, used {HERE}, but {held}, and it never changes."
                apart = any(each.startswith(name.partition(".")[0] + ".") for each in graph.outputs)
                key = bool(stepped or flow.updates), apart
                yield Draft(severity="error", text=text, fix=_FIX, key=key, place=flow.use_of(name), parameters=(name,))

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        for structure, ranks in step.structures():
            self._moving.update(name for name, trait in structure.traits.items() if trait.optimized or trait.written)
            for name, holding in step.summaries[ranks[0]].holdings.items():
                if holding.before and holding.after:
                    rank, first = self._first.setdefault(name, (ranks[0], holding.before.hash))
                    if rank == ranks[0]:
                        self._still[name].add(step.number)
                        if {holding.before.hash, holding.after.hash} != {first}:
                            self._moving.add(name)
        return drafts

    def finish(self, run: Run, drafts: Sequence[Draft]) -> Iterable[Draft]:
        no_optimizer = any("no optimizer stepped" in note for info in run.info.values() for note in info.notes)
        for draft in drafts:
            name = draft.parameters[0]
            assert isinstance(draft.key, tuple)
            (updated, apart), confirmed = draft.key, len(self._still[name]) > 1
            if name in self._moving or not (updated or (confirmed and not no_optimizer)):
                continue
            if apart and not confirmed:
                fix = f"It is a model of its own, whose optimizer may step in a step that was not captured. {_FIX}"
                draft = structs.replace(draft, severity="warning", fix=fix)
            yield draft
