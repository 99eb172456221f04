"""The few results that torch computes another way under any dispatch mode. We cannot prevent it, so we say so."""

from __future__ import annotations

import functools

from gradcapture.record.tape.ops import Op, Ops
from gradcapture.record.tape.tape import Tape
from gradcapture.torchapi.frames import caller_frame

_BACKWARD = {"ProdBackward0": "prod", "ProdBackward1": "prod", "CumprodBackward0": "cumprod"}
_MASKED_FILL = "MaskedFillBackward1"
_VALUES_ONLY = {
    "_linalg_svd": ("svdvals", {"svd", "pinv", "pinverse"}),
    "_linalg_eigh": ("eigvalsh", {"eigh", "pinv"}),
}
"""Under a mode these ops compute vectors too, even for a call that wants only values: that call, and the others."""
_NORMS = {"norm", "matrix_norm", "nuclear_norm", "cond"}


def watch_formulas(tape: Tape, ops: Ops) -> None:
    tape.interest.autograd.update(_BACKWARD, [_MASKED_FILL])
    tape.interest.names.update(_VALUES_ONLY)
    ops.observers.append(functools.partial(_warn_of_other_formula, tape))


def _warn_of_other_formula(tape: Tape, op: Op) -> None:
    what = _changed(op)
    if what is not None:
        message = f"torch computes {what} another way while recording; its last bits may differ"
        if tape.gap("changed_result", message, tape.writer.next_node):
            tape.warn(message)


def _changed(op: Op) -> str | None:
    autograd = op.where[1].autograd
    name = op.effects.name
    if autograd in _BACKWARD:
        return f"the gradient of {_BACKWARD[autograd]}"
    if autograd == _MASKED_FILL and name == "where":
        return "the gradient of masked_fill's value"
    if name in _VALUES_ONLY and not op.differentiable:
        # The op looks the same whoever called it, so the names that the calling function uses have to tell.
        frame = caller_frame()
        values_only, with_vectors = _VALUES_ONLY[name]
        names = set(frame.f_code.co_names) if frame else set()
        if values_only in names or (names & _NORMS and not names & with_vectors):
            return f"{values_only}, or a matrix norm based on it,"
    return None
