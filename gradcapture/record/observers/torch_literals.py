"""Lists of numbers that torch's C++ code makes into tensors, as `ctc_loss` does with the targets' lengths.

The mode sees an `empty` tensor, and then an op that reads it. It is recorded as `torch.tensor([...])` would be.
"""

from __future__ import annotations

import torch

from gradcapture.ir import Value
from gradcapture.record.tape.ops import Op
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import ContentsRecord
from gradcapture.store.tensors import inline_key
from gradcapture.torchapi.callee import is_running
from gradcapture.torchapi.private import hidden

_FUNCTIONS = (torch.ctc_loss,)


def will_hold_literal(empty: Op) -> bool:
    return empty.values[-1].device == "cpu" and len(empty.values[-1].shape) == 1 and is_running(_FUNCTIONS)


def record_literal(tape: Tape, target: Value) -> None:
    with hidden():
        contents = tape.values.tensor(target)
        if contents is None:
            return
        copy = contents.clone()
        data = copy.view(torch.uint8).numpy().tobytes()
        literal = tape.values.find(copy)
        fresh = tape.values.find(copy.clone(), made=True)
    tape.writer.add(ContentsRecord(literal.storage.id, 0, inline_key(data)))
    where = None, tape.tracker.now()[1]
    tape.append_plain("aten.lift_fresh_copy.default", [literal], [literal], [fresh], where, None, result=fresh)
    tape.append_plain("aten.copy_.default", [target, fresh], [fresh], [target], where, None, result=target)
