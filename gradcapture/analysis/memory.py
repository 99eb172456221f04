"""An estimate of how much tensor memory is live as a step goes on."""

from __future__ import annotations

import bisect
import itertools

from gradcapture.ir import Graph, Storage


def live_bytes(graph: Graph) -> list[int]:
    """For each node, the bytes of all storages that exist once it has run.

    It leaves out kernels' workspaces, the allocator's cache, and tensors that the step never touches. A job on an
    accelerator counts only that device's memory.
    """
    first: dict[Storage, int] = {}
    last: dict[Storage, int] = {}
    for position, node in enumerate(graph.nodes):
        for value in (*node.inputs, *node.outputs, *node.writes):
            for part in value.parts or (value,):
                first.setdefault(part.storage, position)
                last[part.storage] = position
    ids = [node.id for node in graph.nodes]
    end = len(graph.nodes)
    for snapshot in graph.snapshots():
        for part in snapshot.value.parts or (snapshot.value,):
            first.setdefault(part.storage, 0)
            last[part.storage] = max(last.get(part.storage, 0), bisect.bisect_left(ids, snapshot.at))
    devices = {storage.device for storage in first} - {"meta"}
    if len(devices) > 1:
        devices.discard("cpu")
    changes = [0] * (end + 1)
    for storage, position in first.items():
        if storage.device not in devices:
            continue
        start = 0 if storage.external else position
        stop = end if storage.freed is None else bisect.bisect_left(ids, storage.freed)
        if graph.selection and not storage.external:  # what kept it alive in the job may have been cut away
            stop = min(stop, last[storage] + 1)
        sizes = [(max(start, bisect.bisect_left(ids, at)), nbytes) for at, nbytes in storage.sizes]
        size = 0
        for moment, nbytes in [*(sizes or [(start, storage.nbytes)]), (stop, 0)]:
            changes[min(moment, stop)] += nbytes - size
            size = nbytes
    return list(itertools.accumulate(changes[:end]))
