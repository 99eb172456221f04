"""Makes records of the bare facts that `Backlog` has queued, many at a time."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from gradcapture.ir import Storage, Value
from gradcapture.record.tape.context import ContextTracker, RawContext, Scope, ThreadState
from gradcapture.record.tape.evidence import Evidence
from gradcapture.record.tape.forms import CallForms, completed
from gradcapture.record.tape.measurements import Measurements
from gradcapture.record.tape.values import LiveStorage, RawTensor, ValueTable
from gradcapture.store.records import TENSOR, Context, Detail, NodeRecord
from gradcapture.store.writer import GraphWriter


class QueuedAction(Struct, gc=False):
    """See `Backlog.later`."""

    action: Callable[[Value, Context], None]
    raw: RawTensor
    thread: ThreadState
    scope: Scope
    raw_context: RawContext


class BacklogWriter:
    def __init__(
        self,
        writer: GraphWriter,
        values: ValueTable,
        tracker: ContextTracker,
        forms: CallForms,
        measurements: Measurements,
        written: dict[Storage, int],
        evidence: Evidence,
    ) -> None:
        self._writer = writer
        self._values = values
        self._tracker = tracker
        self._forms = forms
        self._measurements = measurements
        self._written = written
        self._results = evidence.results

    def write(self) -> None:
        """Empty the queue. This is the recorder's hot loop, so it keeps what it needs in locals and calls little."""
        table, writer, forms, written = self._values, self._writer, self._forms, self._written
        queue, resolve = table.queue, table.resolve
        last_scope = last_raw_context = None
        while queue:
            entry = queue.popleft()
            if type(entry) is LiveStorage:
                table.died(entry)
                continue
            if type(entry) is QueuedAction:
                last_scope = None
                where = self._tracker.resolve(entry.thread, entry.scope, entry.raw_context)
                entry.action(resolve(entry.raw, False), where[1])
                continue
            effects, arguments, kwargs, raws, returned, made, copies, (thread, scope, raw_context, number) = entry
            form = forms.find(effects, arguments, kwargs)
            ids, values = [], []
            for raw in raws:
                value = resolve(raw, False)
                ids.append(value.id)
                values.append(value)

            if scope is not last_scope or raw_context != last_raw_context:
                last_scope, last_raw_context = scope, raw_context
                forward, context = self._tracker.resolve(thread, scope, raw_context)
                context_number = writer.context(context)
            if number != thread.sequence_nr:
                wanted = raw_context[3] and effects.name != "detach"
                thread.claim_nodes(number, effects.func, wanted and any(raw[1][3] for raw in raws))

            if made is None:
                new = [False]
                ids.append(ids[0])
            else:
                first_new, new = table.storages, []
                for raw in made:
                    for position, given in enumerate(raws):
                        if given[1][2] == raw[1][2]:  # it returned this argument
                            value = values[position]
                            break
                    else:
                        value = resolve(raw, True)
                    ids.append(value.id)
                    values.append(value)
                    new.append(raw[0].storage.id >= first_new)
            outcome = new[0] if returned is TENSOR else forms.key((returned, new))
            whole = form.completed.get(outcome)
            if whole is None:
                signature = completed(form.signature, effects, len(raws), returned, new)
                whole = form.completed[outcome] = writer.signature(signature), signature.writes

            if table.freed:
                table.write_freed()
            node = writer.next_node
            detail = None
            if copies and whole[1]:
                slots = []
                for position in whole[1]:
                    slots.append(self._measurements.take_copy(copies[position]))
                    self._results[values[position].storage] = values[position], slots[-1], node + 1
                detail = Detail(stats=tuple(slots))
            writer.add(NodeRecord(whole[0], context_number, tuple(ids), forward, detail))
            writer.next_node = node + 1
            for position in whole[1]:
                written[values[position].storage] = node
            thread.recorded(effects.func, node, context)
