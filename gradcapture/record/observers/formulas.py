"""The few results that torch computes another way under any dispatch mode, and `tape/corrections` cannot put right."""

from __future__ import annotations

from gradcapture.ir import Storage
from gradcapture.record.tape.ops import Op, Ops
from gradcapture.record.tape.tape import Tape
from gradcapture.torchapi.callee import is_in_matmul, running_function
from gradcapture.torchapi.frames import caller_frame

_BACKWARD = {"ProdBackward0": "prod", "ProdBackward1": "prod", "CumprodBackward0": "cumprod"}
_MASKED_FILL = "MaskedFillBackward1"
_WEIGHTED_BCE = "BinaryCrossEntropyWithLogitsBackward0"
_VALUES_ONLY = {
    "_linalg_svd": ("svdvals", {"svd", "pinv", "pinverse"}),
    "_linalg_eigh": ("eigvalsh", {"eigh", "pinv"}),
}
"""Under a mode these ops compute vectors too, even for a call that wants only values: that call, and the others."""
_NORMS = {"norm", "matrix_norm", "nuclear_norm", "cond"}


def watch_formulas(tape: Tape, ops: Ops) -> None:
    ops.observers.append(_Formulas(tape).before_op)


class _Formulas:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._squeezed: set[Storage] = set()
        """The batch of one that a running `matmul` has squeezed only because of the mode."""
        tape.interest.autograd.update(_BACKWARD, [_MASKED_FILL, _WEIGHTED_BCE])
        tape.interest.names.update(_VALUES_ONLY, ["squeeze"])
        tape.interest.reasons.append(self._squeezed)

    def before_op(self, op: Op) -> None:
        what = _changed_gradient(op) or _changed_values(op) or self._changed_product(op)
        if what is not None:
            tape = self._tape
            message = f"torch computes {what} another way while recording; its last bits may differ"
            if tape.gap("changed_result", message, tape.writer.next_node):
                tape.warn(message)

    def _changed_product(self, op: Op) -> str | None:
        """It may then go on with one `mm`, where it would have used `bmm`."""
        name = op.effects.name
        if op.effects.op == "aten.squeeze.dim" and op.tensors[0].dim() == 3:
            if not op.tensors[0].requires_grad and is_in_matmul():
                self._squeezed.add(op.values[0].storage)
                self._tape.interest.storages.add(op.values[0].storage)
        elif self._squeezed and name in ("mm", "bmm"):
            while self._squeezed:
                self._tape.interest.review(self._squeezed.pop())
            if name == "mm" and is_in_matmul():
                return "the product of a batch of matrices with a batch of one"
        return None


def _changed_gradient(op: Op) -> str | None:
    autograd = op.where[1].autograd
    name = op.effects.name
    if autograd in _BACKWARD:
        return f"the gradient of {_BACKWARD[autograd]}"
    if autograd == _MASKED_FILL and name == "where":
        return "the gradient of masked_fill's value"
    if autograd == _WEIGHTED_BCE and name == "mul" and op.values[0].itemsize < op.values[-1].itemsize:
        return "the gradient of binary_cross_entropy_with_logits with a weight of a wider dtype"
    return None


def _changed_values(op: Op) -> str | None:
    """Where the corrections cannot tell which function is running, the names that the calling code uses have to."""
    name = op.effects.name
    if name not in _VALUES_ONLY or op.differentiable or op.signature.args[2:] == [False]:
        return None
    frame = caller_frame()
    if frame is None or running_function() is not None:
        return None
    values_only, with_vectors = _VALUES_ONLY[name]
    names = set(frame.f_code.co_names)
    if values_only in names or (names & _NORMS and not names & with_vectors):
        return f"{values_only}, or a matrix norm based on it,"
    return None
