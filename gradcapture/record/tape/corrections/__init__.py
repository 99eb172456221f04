"""Undoes what the mere presence of a dispatch mode changes in torch. `observers/formulas.py` reports what is left."""

from __future__ import annotations

from typing import Any

from gradcapture.record.tape.corrections.call import Call, Run
from gradcapture.record.tape.corrections.formulas import FORMULAS, Formula
from gradcapture.record.tape.corrections.layers import calls_other_ops, run_with_layers
from gradcapture.torchapi import private
from gradcapture.torchapi.frames import is_beneath_other_dispatch, is_in_transform


class Corrections:
    def __init__(self, mode: Any) -> None:
        self._mode = mode
        formulas = [kind() for kind in FORMULAS]
        self.formulas: dict[int, Formula] = {id(op): formula for formula in formulas for op in formula.ops}
        """By the op's id. A call must come to `run` if its formula `applies`, or if the op `calls_other_ops`."""
        self._given_to_dtensor: Any = None

    def note_subclass_op(self, call: Call, types: Any) -> None:
        """DTensor runs the op again on its local tensors, from C++, so no frame shows who called it."""
        if private.loaded("torch.distributed.tensor", "DTensor") in types:
            self._given_to_dtensor = call.func if self._concern(call) else None

    def run(self, call: Call, run: Run) -> Any:
        if not self._concern(call) or not self._is_the_jobs(call):
            return run(call)
        formula = self.formulas.get(id(call.func))
        if formula is None:
            return run_with_layers(call, run, self._mode)
        if is_in_transform():  # where torch takes the same formulas as under a mode
            return run(call)
        with private.no_torch_function():
            return formula.run(call, run)

    def _concern(self, call: Call) -> bool:
        formula = self.formulas.get(id(call.func))
        if formula is None:
            return calls_other_ops(call.func)
        with private.no_torch_function():
            return formula.applies(call.args)

    def _is_the_jobs(self, call: Call) -> bool:
        """Beneath a subclass or another mode, an uncaptured run is in the state that we are in."""
        if call.func is self._given_to_dtensor:
            self._given_to_dtensor = None
            return False
        return not private.is_tracing() and not is_beneath_other_dispatch()
