"""The step's parameters, buffers and optimizer state: their names, and their contents before and after."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Struct, structs
from torch import nn

from gradcapture.frameworks.modules import join, let_go, parameters, walk
from gradcapture.frameworks.sharded import Fsdp1Parameter, Fsdp2Parameter, sharded_parameters, tied_to_flat, unwrap
from gradcapture.ir import Sharding, Storage, Value
from gradcapture.record.models import Models, variable_names
from gradcapture.record.tape.ops import Op
from gradcapture.record.tape.tape import Tape
from gradcapture.store.records import Context, ModelRecord, Table, TraitsRecord
from gradcapture.torchapi.private import own_state

_MEGATRON_FLAGS = ("tensor_model_parallel", "partition_dim", "sequence_parallel", "allreduce")


class Plain:
    """A tensor that no FSDP manages. It is looked up each time, because a module may replace its buffer."""

    window = None

    def __init__(self, table: dict[Any, Any], key: Any) -> None:
        self._table, self._key = table, key

    @property
    def holder(self) -> Any:
        return self._table.get(self._key)

    def shard(self) -> tuple[torch.Tensor, Sharding | None] | None:
        holder = self._table.get(self._key)
        return None if holder is None else unwrap(holder)

    def gradient(self) -> tuple[torch.Tensor, Sharding | None] | None:
        holder = self.holder
        grad = getattr(holder, "main_grad", None)
        grad = holder.grad if grad is None and holder is not None and holder.is_leaf else grad
        return None if grad is None else unwrap(grad)

    def leaf(self) -> torch.Tensor | None:
        holder = self.holder
        return holder if holder is not None and holder.is_leaf else None

    def gathered(self) -> None:
        return None


class TableEntry(Struct, eq=False):
    traits: TraitsRecord
    context: Context
    source: Plain | Fsdp1Parameter | Fsdp2Parameter
    after: tuple[Value, int | None] | None = None
    """Its value and that value's last writer, when it was last named as finished."""
    gathered: tuple[Value, ...] = ()


class ParameterTable:
    def __init__(self, tape: Tape, models: Models) -> None:
        self._tape, self._models = tape, models
        self.paths: dict[int, tuple[int, str]] = {}
        """The model and path of each module, by its id."""
        self.known_paths: dict[int | None, set[str]] = {}
        self._modules: list[nn.Module] = []
        self._entries: dict[tuple[Table, int | None, str], TableEntry] = {}
        self._by_holder: dict[int, list[TableEntry]] = {}
        self._optimizers: dict[int, str] = {}
        self._considered: set[Storage] = set()
        self.held: set[int] = set()
        """The ids of the tensors that the job's optimizers hold."""
        self.parameters: list[TableEntry] = []
        self.parameter_storages: set[Storage] = set()

    def update(self) -> None:
        """Name whatever the models hold that has no name yet."""
        for number, root, prefix in self._models.alive():
            self._tape.writer.add(ModelRecord(number, prefix))
            modules = list(walk(root))
            self.known_paths[number] = {path for path, _ in modules}
            for path, module in modules:
                if self.paths.setdefault(id(module), (number, path)) == (number, path):
                    self._modules.append(module)  # so that its id stays its own
            self._name_model(number, modules)
        for name in self._models.tensors:
            self._add("parameters", None, "", name, Plain(self._models.tensors, name))

    def _name_model(self, number: int, modules: list[tuple[str, nn.Module]]) -> None:
        sharded = {(id(p.module), p.name): p for _, module in modules for p in sharded_parameters(module)}
        tied = {
            (id(m), n): sharded[id(first), as_] for _, module in modules for m, n, first, as_ in tied_to_flat(module)
        }
        managed: dict[int, dict[str, Any]] = {}
        for (module_id, name), source in {**tied, **sharded}.items():
            managed.setdefault(module_id, {})[name] = source
        for path, module in modules:
            params, buffers, _ = own_state(module)
            if params or managed:
                own = {name: Plain(params, name) for name in params if name != "_flat_param"}
                for name, source in {**own, **managed.get(id(module), {})}.items():
                    self._add("parameters", number, path, name, source)
            for name in buffers:
                self._add("buffers", number, path, name, Plain(buffers, name))
        for _, module in modules:
            self.note_replicas(module)

    def _add(self, table: Table, model: int | None, module: str, name: str, source: Any, before: bool = True) -> None:
        """Without `before` it is newer than the step, as an optimizer's state is in its first."""
        holder, name = source.holder, join(module, name)
        if (table, model, name) in self._entries or holder is None or nn.parameter.is_lazy(holder):
            return
        twins = self._by_holder.setdefault(id(holder), [])
        for twin in twins:
            if twin.source.holder is holder and twin.source.window == source.window:
                self._entries[table, model, name] = twin
                return self._change(twin, aliases=(*twin.traits.aliases, (model, name)))
        traits = TraitsRecord(table, model, name)
        if table == "parameters":
            traits.trainable = holder.requires_grad
            for flag in _MEGATRON_FLAGS:
                if isinstance(getattr(holder, flag, None), int):
                    traits.attributes[flag] = getattr(holder, flag)
        entry = TableEntry(traits, Context(model=model, module=module), source)
        self._entries[table, model, name] = entry
        twins.append(entry)
        value = self.value(source.shard())
        assert value is not None
        self._tape.name(table, model, name, value, entry.context, contents=before, stats=table != "optimizer_state")
        if table == "parameters":
            self._tape.writer.add(traits)
            self.parameters.append(entry)
            self.parameter_storages.add(value.storage)
            self.note_gathered(entry)

    def value(self, shard: tuple[torch.Tensor, Sharding | None] | None) -> Value | None:
        if shard is None:
            return None
        value = self._tape.value_of(shard[0])
        if shard[1] is not None:
            self._tape.values.shard(value, shard[1])
        return value

    def part(self, entry: TableEntry, whole: Value) -> Value:
        """This parameter's share of its unsharded copy or local gradient, which under FSDP1 are flat."""
        window = entry.source.window
        return whole if window is None else self._tape.values.window(whole, *window)

    def _change(self, entry: TableEntry, **changes: Any) -> None:
        traits = structs.replace(entry.traits, **changes)
        if traits != entry.traits:
            entry.traits = traits
            self._tape.writer.add(traits)

    def note_gathered(self, entry: TableEntry) -> None:
        whole = entry.source.gathered()
        if whole is not None and (value := self._tape.value_of(whole)) not in entry.gathered:
            entry.gathered += (value,)
            self._tape.note_named(value.storage)
            self._change(entry, gathered=(*entry.traits.gathered, self.part(entry, value).id))

    def note_replicas(self, module: nn.Module) -> None:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            ranks = dist.get_process_group_ranks(module.process_group)
            for name, param in module.module.named_parameters():
                for entry in self.entries_of(param) if name not in module.parameters_to_ignore else ():
                    self._change(entry, attributes={**entry.traits.attributes, "ddp": ranks})

    def entries_of(self, tensor: torch.Tensor) -> list[TableEntry]:
        return [entry for entry in self._by_holder.get(id(tensor), ()) if entry.source.holder is tensor]

    def is_new(self, module: nn.Module) -> bool:
        return id(module) not in self.paths and any(not self.entries_of(param) for param in parameters(module))

    def before_op(self, op: Op) -> None:
        """A trainable tensor that the forward pass uses is a parameter, even if it belongs to no module."""
        if op.where[1].phase != "forward":
            return
        loose = [
            tensor
            for tensor, value in zip(op.tensors, op.values, strict=False)
            if value.storage.external and value.storage not in self._tape.named
            if value.storage not in self._considered and tensor.requires_grad and tensor.is_leaf
        ]
        self.add_loose(loose)

    def add_loose(self, tensors: list[torch.Tensor]) -> None:
        """Name tensors after the user's variables."""
        names = variable_names() if tensors else {}
        for tensor in tensors:
            self._considered.add(self._tape.value_of(tensor).storage)
            name = names.get(id(tensor))
            if not self.entries_of(tensor) and (name is not None or id(tensor) in self.held):
                if name is None or ("parameters", None, name) in self._entries:
                    name = f"param{len(self.parameters)}"
                self._add("parameters", None, "", name, Plain({0: tensor}, 0))

    def note_optimizer(self, optimizer: torch.optim.Optimizer, before: bool) -> list[TableEntry]:
        """Name an optimizer's state. Returns the entries of its parameters."""
        name = type(optimizer).__name__
        twins = sum(other.partition("#")[0] == name for other in self._optimizers.values())
        name = self._optimizers.setdefault(id(optimizer), f"{name}#{twins + 1}" if twins else name)
        held = []
        states = getattr(optimizer, "optim", optimizer).state  # ZeRO has an inner optimizer
        for param in optimizer_parameters(optimizer):
            entries = self.entries_of(param)
            held += entries
            for entry in entries:
                if name not in entry.traits.optimizers:
                    self._change(entry, optimizers=(*entry.traits.optimizers, name))
            state = states.get(param) if entries else None
            if state:
                model, owner = entries[0].traits.model, _owner(entries)
                for key, item in state.items():
                    named = "optimizer_state", model, f"{owner}.{key}"
                    if named not in self._entries and isinstance(item, torch.Tensor):
                        self._add("optimizer_state", model, "", named[2], Plain(state, key), before)
        return held

    def close(self) -> None:
        """The step's parts refer to each other, and so would hold the model until the next garbage collection."""
        for entry in self._entries.values():
            entry.source = Plain({}, None)
        let_go(self._modules)

    def values(self) -> Iterator[Value]:
        return (value for entry in self._entries.values() if (value := self.value(entry.source.shard())))

    def finish(self) -> None:
        """Name what everything holds at the end. A second call renames only what has changed since."""
        tape = self._tape
        for entry in dict.fromkeys(self._entries.values()):
            value, traits = self.value(entry.source.shard()), entry.traits
            if value is not None and entry.after != (now := (value, tape.written.get(value.storage))):
                entry.after = now
                stats = traits.table != "optimizer_state"
                tape.name(traits.table, traits.model, traits.name, value, entry.context, stats=stats, after=True)


def _owner(entries: list[TableEntry]) -> str:
    """What to call the tensor that an optimizer holds. Under FSDP1 it is all of a unit's parameters."""
    if len(entries) == 1:
        return entries[0].traits.name
    levels = zip(*(entry.context.module.split(".") for entry in entries), strict=False)
    unit = (level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))
    return join(".".join(unit), "_flat_param")


def optimizer_parameters(optimizer: Any) -> Iterator[torch.Tensor]:
    return (param for group in getattr(optimizer, "param_groups", ()) for param in group["params"])
