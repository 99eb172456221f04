"""A parameter has a gradient, but no optimizer holds it and nothing else changes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from gradcapture.analysis.flow import Flow, is_in_separate_model
from gradcapture.checks.advice import never_stepped
from gradcapture.checks.rule import HERE, NAMES, Draft, Rule
from gradcapture.checks.step import StepSummary
from gradcapture.ir import Run

_FIX = "Add it to an optimizer, built after the model has its final parameters; or freeze it."


class _Circumstances(NamedTuple):
    """The key of this rule's drafts."""

    step_has_update: bool
    in_separate_model: bool


class NotOptimized(Rule):
    name = "not-optimized"

    def __init__(self) -> None:
        self._moving: set[str] = set()
        """Parameters that some rank's optimizer held, or that changed, at any time."""
        self._first_seen: dict[str, tuple[int, int]] = {}
        """For each parameter, the first rank with a fingerprint of it, and the hash that it began with there."""
        self._steps_seen: dict[str, set[int]] = defaultdict(set)
        """The steps in which that rank has fingerprints of it."""

    def structure(self, flow: Flow) -> Iterable[Draft]:
        graph = flow.graph
        if not graph.ended:
            return
        stepped = sorted({optimizer for state in graph.parameters.values() for optimizer in state.optimizers})
        why = f"no optimizer that stepped ({', '.join(stepped)}) holds it" if stepped else "nothing applies it"
        text = f"a gradient is computed for {NAMES}, used {HERE}, but {why}, and it never changes."
        for name in graph.gradients:
            state = graph.parameters.get(name)
            if state is None or not state.trainable or state.optimizers or name in flow.updates:
                continue
            key = _Circumstances(
                step_has_update=bool(stepped or flow.updates),
                in_separate_model=is_in_separate_model(graph, name),
            )
            yield Draft(severity="error", text=text, fix=_FIX, key=key, place=flow.use_of(name), parameters=(name,))

    def across(self, step: StepSummary, drafts: Sequence[Draft]) -> Iterable[Draft]:
        for structure, ranks in step.structures():
            self._moving.update(name for name, info in structure.parameters.items() if info.optimized or info.written)
            self._compare_hashes(step, ranks[0])
        return drafts

    def _compare_hashes(self, step: StepSummary, rank: int) -> None:
        """Fingerprints show a change that no captured op made."""
        for name, parameter in step.summaries[rank].parameters.items():
            if not parameter.before or not parameter.after:
                continue
            first_rank, first_hash = self._first_seen.setdefault(name, (rank, parameter.before.hash))
            if rank != first_rank:
                continue
            self._steps_seen[name].add(step.number)
            if parameter.before.hash != first_hash or parameter.after.hash != first_hash:
                self._moving.add(name)

    def finish(self, run: Run, drafts: Sequence[Draft]) -> Iterable[Draft]:
        has_no_optimizer = any(map(never_stepped, run.info.values()))
        for draft in drafts:
            assert isinstance(draft.key, _Circumstances)
            name = draft.parameters[0]
            if name in self._moving:
                continue
            unchanged_over_steps = len(self._steps_seen[name]) > 1
            if not draft.key.step_has_update and (has_no_optimizer or not unchanged_over_steps):
                continue  # the update may lie outside the capture
            if draft.key.in_separate_model and not unchanged_over_steps:
                fix = f"It is a model of its own, whose optimizer may step in a step that was not captured. {_FIX}"
                draft = structs.replace(draft, severity="warning", fix=fix)
            yield draft
