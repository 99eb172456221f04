"""Records the markers and custom Functions of a compiled region, while its graph is run node by node."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from msgspec import structs
from torch import fx

from gradcapture import marker
from gradcapture.aot.compiled_names import Trace
from gradcapture.aot.kept_names import KeptNames
from gradcapture.ir import Value
from gradcapture.record.observers.functions import Functions
from gradcapture.record.observers.markers import Markers
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import CallRecord, Context
from gradcapture.text.notation import encodable, listed
from gradcapture.torchapi.compiler.notes import name_now

if TYPE_CHECKING:
    from gradcapture.aot.observer import Mark
    from gradcapture.aot.provenance import TracedCall

_FORWARD_TENSORS = ("inputs", "outputs", "saved")
_BACKWARD_TENSORS = ("grad_outputs", "grad_inputs")


@dataclass
class SharedNames:
    """What one run of a forward region leaves for its backward region."""

    trace: Trace
    names: dict[Mark, str]
    """As they are in this call, for modules that share their compiled code."""
    calls: dict[TracedCall, CallRecord] = field(default_factory=dict)
    marks: dict[Mark, tuple[str, int, Context]] = field(default_factory=dict)
    """The name, occurrence and context of each marker whose gradient the backward region is to name."""


@dataclass
class _Due:
    """A marker that waits for the kernels, which may return its tensor."""

    name: str
    value: Value
    context: Context
    occurrence: int
    at: int


def warn_of_unseen_markers(tape: Tape) -> None:
    """For a region that was compiled while no capture was on."""
    if marker.compiled_unseen:
        tape.warn(
            "the capture lacks the markers in code that was compiled before it was on. "
            "Attach before the model's first call, or call torch.compiler.reset() just before the capture"
        )


class RegionNames:
    """For one run of a region. `given` has the region's real inputs, by the placeholders of its graph."""

    def __init__(
        self,
        tape: Tape,
        markers: Markers,
        functions: Functions,
        kept: KeptNames,
        forward: SharedNames | None,
        given: dict[fx.Node, Any],
    ) -> None:
        self._tape = tape
        self._markers = markers
        self._functions = functions
        self._kept = kept
        self._given = given
        if forward is None or forward.trace is not kept.trace:
            names = {mark: encodable(name_now(mark.meta) or mark.name) for mark in kept.trace.marks}
            forward = SharedNames(kept.trace, names)
        self.shared = forward
        self._first_virtual = tape.values.storages
        self._outer_call = tape.tracker.thread.scopes[-1].call_id
        self._values: dict[fx.Node, Value] = {}
        self._due: list[_Due] = []

    def call_of(self, node: fx.Node) -> int | None:
        return self._call_id(self._kept.calls.get(node))

    def _call_id(self, call: TracedCall | None) -> int | None:
        if call is None:
            return self._outer_call
        if call not in self.shared.calls:
            parent = self._call_id(call.parent)
            self.shared.calls[call] = self._functions.new_record(call.name, parent)
            self._tape.writer.add(self.shared.calls[call])
        return self.shared.calls[call].id

    def computed(self, node: fx.Node, result: Any, context: Context) -> None:
        if not isinstance(result, torch.Tensor):
            return
        value = self._values[node] = self._tape.values.find(result)
        mark = self._kept.marks.get(node)
        if mark is None:
            return
        if mark.gradient_of is None:
            self._mark_tensor(mark, value, context, self._given.get(self._kept.nodes[mark.node]))
        elif mark.gradient_of in self.shared.marks:
            name, occurrence, there = self.shared.marks[mark.gradient_of]
            there = structs.replace(there, phase="backward", region=context.region)
            self._name(f"{name}.grad", value, there, occurrence)

    def _mark_tensor(self, mark: Mark, value: Value, context: Context, real: Any) -> None:
        name = self.shared.names.get(mark, mark.name)
        occurrence = self._markers.next_occurrence(name)
        self._name(name, value, context, occurrence)
        is_input = mark.node.op == "placeholder" and isinstance(real, torch.Tensor)
        if is_input and mark.wants_total_gradient and real.requires_grad:
            # Code outside the region may add to its gradient.
            self._markers.follow_gradient(real, name, structs.replace(context, region=None), occurrence)
        else:
            self.shared.marks[mark] = name, occurrence, context

    def _name(self, name: str, value: Value, context: Context, occurrence: int) -> None:
        # Real memory is measured at once: the kernels may overwrite an input.
        if context.region is None or value.storage.id < self._first_virtual:
            self._markers.name_marker(name, value, context, occurrence)
        else:
            self._due.append(_Due(name, value, context, occurrence, self._tape.writer.next_node))

    def finish(self, returned: dict[Value, Value]) -> None:
        """`returned` has the real tensor for each inner one that the kernels returned."""
        for due in self._due:
            real = returned.get(due.value)
            self._tape.name(
                "markers", None, due.name, due.value, due.context,
                contents=real is not None, save=True, occurrence=due.occurrence, at=due.at, measured=real,
            )  # fmt: skip
        self._write_calls()
        self._warn_of_lost()

    def _write_calls(self) -> None:
        is_backward = self._kept.is_backward
        for call, record in self.shared.calls.items():
            fields = _BACKWARD_TENSORS if is_backward else _FORWARD_TENSORS
            ids: dict[str, Any] = {name: self._ids(call.tensors.get(name, ())) for name in fields}
            self.shared.calls[call] = structs.replace(record, **ids)
            self._tape.writer.add(self.shared.calls[call])

    def _ids(self, traced: Iterable[fx.Node | None]) -> tuple[int | None, ...]:
        values = [self._values.get(self._kept.nodes.get(node)) for node in traced]  # type: ignore[arg-type]
        return tuple(None if value is None else value.id for value in values)

    def _warn_of_lost(self) -> None:
        kept = self._kept
        names = {mark.name for mark in kept.lost if mark.gradient_of is None or mark.gradient_of in self.shared.marks}
        if not kept.is_backward:
            names |= {note.name for note in kept.trace.noted.waiting}
        if names:
            self._tape.warn(
                f"the capture lacks the markers {listed(sorted(names))}: the compiled graph neither has their "
                "tensors nor can give them. Move them, or run that part under torch.compiler.disable"
            )
