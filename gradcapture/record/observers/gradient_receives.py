"""Moves a pipeline's receive of a gradient into the backward pass of its micro-batch.

A schedule posts the receive whenever it likes, often during another micro-batch's forward pass. What it was for shows
only when backward starts from its result, so its nodes are written again then.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from msgspec import structs

from gradcapture.ir import Storage
from gradcapture.ir.memory import overlap
from gradcapture.ir.node import WAIT
from gradcapture.record.tape.context import Origin
from gradcapture.record.tape.in_flight import PendingCollective
from gradcapture.record.tape.tape import Tape


class GradientReceives:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._receives: dict[Storage, list[PendingCollective]] = {}

    def launched(self, pending: PendingCollective) -> None:
        collective = pending.detail.collective
        if collective is None or collective.kind != "recv" or len(pending.receives) != 1:
            return
        value = pending.receives[0]
        earlier = self._receives.get(value.storage, [])
        self._receives[value.storage] = [each for each in earlier if not overlap(each.receives[0], value)] + [pending]

    def given_to_backward(self, roots: Sequence[Any], gradients: Sequence[Any]) -> None:
        if not self._receives:
            return
        for root, gradient in zip(roots, gradients, strict=False):
            node = root.grad_fn if isinstance(root, torch.Tensor) else getattr(root, "node", None)
            origin = None if node is None else self._tape.tracker.origin_of(node)
            if origin is None or not isinstance(gradient, torch.Tensor):
                continue
            value = self._tape.value_of(gradient)
            for pending in self._receives.get(value.storage, ()):
                if overlap(pending.receives[0], value):
                    self._move(pending, origin[1].microbatch)

    def _move(self, pending: PendingCollective, microbatch: int) -> None:
        def moved(where: Origin) -> Origin:
            return where[0], structs.replace(where[1], phase="backward", microbatch=microbatch)

        tape = self._tape
        pending.where = moved(pending.where)
        forward, context = pending.where
        tape.writer.node(pending.signature, context, pending.values, forward, pending.detail, pending.node)
        if pending.wait is not None:
            id, where, detail = pending.wait
            storage = pending.receives[0].storage
            last_writer = tape.written[storage]
            tape.append_plain(WAIT, [pending.receives], pending.receives, pending.receives, moved(where), detail, id=id)
            tape.written[storage] = last_writer
