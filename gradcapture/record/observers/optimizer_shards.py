"""Names the gradients, master weights and state of an optimizer that does not hold the model's own parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from gradcapture.frameworks import registry
from gradcapture.frameworks.adapter import OptimizerShard
from gradcapture.frameworks.plain import PlainSource, SliceSource
from gradcapture.record.observers.gradients import GradientObserver
from gradcapture.record.observers.parameters import ParameterTable, TableEntry
from gradcapture.torchapi.private import hidden

MASTER = "master"
"""The key under which a master weight is listed among its parameter's optimizer state."""


class _Held(NamedTuple):
    entry: TableEntry
    shard: OptimizerShard
    """Without its gradient, which the framework is about to free."""


class OptimizerShards:
    def __init__(self, table: ParameterTable, gradients: GradientObserver) -> None:
        self._table = table
        self._gradients = gradients
        self._held: list[_Held] = []

    def before_update(self, find_shards: Callable[[], Iterable[OptimizerShard]]) -> list[TableEntry]:
        """Returns the entries of the parameters that the update is for."""
        with hidden():
            shards = list(find_shards())
        self._gradients.update_began = True
        entries = []
        for shard in shards:
            for entry in self._table.entries_of(shard.parameter):
                entries.append(entry)
                self._table.note_holder(entry, shard.optimizer)
                if shard.gradient is not None:
                    self._gradients.apply_part(entry, (shard.gradient, shard.sharding), shard.loss_scale)
                held = _Held(entry, shard._replace(gradient=None))
                self._held.append(held)
                self._name_master(held)
                self._name_state(held, before=True)
        return entries

    def after_update(self) -> None:
        for held in self._held:
            self._name_state(held, before=False)

    def close(self) -> None:
        self._held.clear()

    def _name_master(self, held: _Held) -> None:
        """One that is only a view of the parameter needs no name of its own."""
        entry, shard = held
        weight = entry.source.shard()
        if shard.master is None or not shard.numel or weight is None:
            return
        if shard.master.untyped_storage() is not weight[0].untyped_storage():
            self._table.add_state(entry, MASTER, _part_of({MASTER: shard.master}, MASTER, shard), before=True)

    def _name_state(self, held: _Held, before: bool) -> None:
        entry, shard = held
        if shard.master is None or not shard.numel:
            return
        state = registry.optimizer_state(shard.optimizer).get(shard.master) or {}
        for key, item in state.items():
            if not isinstance(item, torch.Tensor):
                continue
            if item.shape == shard.master.shape:
                self._table.add_state(entry, key, _part_of(state, key, shard), before)
            else:  # such as the count of steps, which all the parameters in one master have in common
                self._table.add_state(entry, key, PlainSource(state, key), before)


def _part_of(table: dict[Any, Any], key: Any, shard: OptimizerShard) -> SliceSource:
    return SliceSource(table, key, shard.start, shard.shape, shard.sharding)
