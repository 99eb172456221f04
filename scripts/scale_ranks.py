"""Makes the capture of a large job out of that of a small one, by rewriting the records of its ranks.

The job has REPLICAS copies of a model, each split over SHARDS ranks. A new rank has the records of the real rank with
its shard, of each real replica in turn. It gets its own groups and peers, and a value of its own for every fingerprint
on which the real replicas disagree: batches, activations, losses and local gradients.
"""

import json
import random
from pathlib import Path
from typing import Any

import msgspec
from msgspec import structs

from gradcapture.store import records
from gradcapture.store.stream import ChunkWriter, read_chunks

REPLICAS, SHARDS = 4, 2
_GRAPH = Path("step0", "graph.gcap")
_decode = msgspec.msgpack.Decoder(list[records.AnyRecord]).decode


def enlarge(real: Path, folder: Path, world_size: int) -> None:
    files = [list(map(_decode, read_chunks(real / f"rank{rank}" / _GRAPH))) for rank in range(REPLICAS * SHARDS)]
    stats = [{r.slot: r.data for chunk in file for r in chunk if type(r) is records.StatsRecord} for file in files]
    for source, chunks in enumerate(files):
        other = stats[(source + SHARDS) % len(files)]
        own_slots = {slot for slot, data in stats[source].items() if other.get(slot) != data}
        manifest = json.loads((real / f"rank{source}" / "manifest.json").read_text())
        _write_ranks(chunks, own_slots, manifest, folder, range(source, world_size, len(files)))


def _write_ranks(
    chunks: list[list[Any]], own_slots: set[int], manifest: dict[str, Any], folder: Path, ranks: range
) -> None:
    varying = [(chunk, index, each) for chunk in chunks for index, each in enumerate(chunk) if _varies(each, own_slots)]
    for rank in ranks:
        rewriter, path = _Rewriter(rank, ranks.start, ranks.stop), folder / f"rank{rank}" / _GRAPH
        for chunk, index, record in varying:
            chunk[index] = rewriter.record(record)
        path.parent.mkdir(parents=True)
        (path.parents[1] / "manifest.json").write_text(json.dumps({**manifest, "rank": rank, "world_size": ranks.stop}))
        writer = ChunkWriter(path)
        for chunk in chunks:
            writer.write(chunk)
        writer.close()


def _varies(record: Any, own_slots: set[int]) -> bool:
    if type(record) is records.StatsRecord:
        return record.slot in own_slots
    if type(record) is records.NodeRecord:
        return bool(record.detail and record.detail.collective)
    return type(record) in (records.Header, records.ShardingRecord)


class _Rewriter:
    """Groups are encoded once for a rank. Otherwise writing a thousand ranks would take longer than checking them."""

    def __init__(self, rank: int, source: int, world_size: int) -> None:
        self.rank, self.shift, self.world_size = rank, rank - source, world_size
        self.random = random.Random(rank)
        first = source - source % SHARDS
        groups = {
            tuple(range(first, first + SHARDS)): range(first + self.shift, first + self.shift + SHARDS),
            tuple(range(source % SHARDS, REPLICAS * SHARDS, SHARDS)): range(rank % SHARDS, world_size, SHARDS),
        }
        self.groups: dict[Any, Any] = {old: msgspec.Raw(msgspec.msgpack.encode([*new])) for old, new in groups.items()}

    def record(self, record: Any) -> Any:
        if type(record) is records.ShardingRecord:
            groups = [self.groups[group] for group in record.sharding.groups]
            return structs.replace(record, sharding=structs.replace(record.sharding, groups=groups))
        if type(record) is records.NodeRecord:
            assert record.detail and record.detail.collective
            old = record.detail.collective
            peer = None if old.peer is None else old.peer + self.shift
            new = structs.replace(old, ranks=self.groups[old.ranks], peer=peer)
            return structs.replace(record, detail=structs.replace(record.detail, collective=new))
        if type(record) is records.StatsRecord:
            stats, factor = records.unpack_stats(record.data), self.random.uniform(0.9, 1.1)
            scaled = {name: getattr(stats, name) * factor for name in ("norm", "sum", "min", "max")}
            sketches = tuple(sketch * factor for sketch in stats.sketches)
            stats = structs.replace(stats, hash=self.random.getrandbits(64), sketches=sketches, **scaled)
            return records.StatsRecord(record.slot, records.pack_stats(stats))
        return structs.replace(record, rank=self.rank, world_size=self.world_size)
