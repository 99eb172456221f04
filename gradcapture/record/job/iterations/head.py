"""The part of a step before its first training pass, and whether that part's passes without gradients belong to it."""

from __future__ import annotations

import weakref
from pathlib import Path
from typing import Any

from torch import nn

from gradcapture.frameworks.modules import parameters
from gradcapture.record.job.iterations.positions import Position, Stretch
from gradcapture.record.tape.tape import Tape
from gradcapture.store.reader import read_graph
from gradcapture.torchapi.tensors import tensors_in


class Head:
    """It is recorded on trial: the job may leave `loop` without training, and then it was no step."""

    def __init__(self, loop: Stretch | None) -> None:
        self.loop = loop
        self.is_preview = False
        """It began with a pass without gradients before any training, which is kept only if no training follows."""
        self.has_communicated = False
        """Outside the models. Other ranks have then recorded those collectives, whether or not they evaluate."""
        self.generates = False
        """A pass has been given what an earlier one computed."""
        self.pass_positions: set[Position] = set()
        self._called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def note_pass(self, module: nn.Module | None, position: Position) -> None:
        self.pass_positions.add(position)
        if module is not None:
            self._called[id(module)] = module

    def has_called(self, module: nn.Module | None) -> bool:
        """That model, a wrapper of it or a part of it. A compiled function, which is None, may call any."""
        if module is None:
            return bool(self.pass_positions)
        known = {id(param) for called in self._called.values() for param in parameters(called)}
        return any(id(param) in known for param in parameters(module))


def comes_from_weights(inputs: Any, tape: Tape, graph_file: Path) -> bool:
    """Whether the step has computed any of these tensors from a parameter, as generation does its next token."""
    writers = {tape.written.get(tape.value_of(tensor).storage) for tensor in tensors_in(inputs)} - {None}
    if not writers:
        return False
    tape.flush()
    graph = read_graph(graph_file)
    weights = {value.storage for each in graph.parameters.values() for value in (each.value, *each.gathered)}
    last = [node for node in graph.nodes if node.id in writers]
    return any(value.storage in weights for node in (*last, *graph.ancestors(last)) for value in node.reads)
