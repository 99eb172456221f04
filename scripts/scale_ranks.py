"""Makes the capture of a large job out of that of a small one, by rewriting the records of its ranks.

The job has REPLICAS copies of a model, each split over SHARDS ranks. A new rank has the records of the real rank with
its shard, of each real replica in turn. It gets its own groups and peers, and a value of its own for every fingerprint
on which the real replicas disagree: batches, activations, losses and local gradients.
"""

import json
import random
from pathlib import Path

from msgspec import structs

from gradcapture.store import records
from gradcapture.store.stream import Chunk, ChunkWriter, read_chunks

REPLICAS = 4
SHARDS = 2
_REAL_RANKS = REPLICAS * SHARDS
_GRAPH = Path("step0", "graph.gcap")


def enlarge(real: Path, folder: Path, world_size: int) -> None:
    files = [list(read_chunks(real / f"rank{rank}" / _GRAPH)) for rank in range(_REAL_RANKS)]
    for source, chunks in enumerate(files):
        in_next_replica = _stats(files[(source + SHARDS) % _REAL_RANKS])
        own_slots = {slot for slot, data in _stats(chunks).items() if in_next_replica.get(slot) != data}
        manifest = json.loads((real / f"rank{source}" / "manifest.json").read_text())
        for rank in range(source, world_size, _REAL_RANKS):
            home = folder / f"rank{rank}"
            (home / _GRAPH).parent.mkdir(parents=True)
            (home / "manifest.json").write_text(json.dumps({**manifest, "rank": rank, "world_size": world_size}))
            rewriter = _Rewriter(rank, source, world_size, own_slots)
            writer = ChunkWriter(home / _GRAPH)
            for chunk in chunks:
                writer.write_chunk(Chunk(rewriter.part(chunk.part), chunk.program))
            writer.close()


def _stats(chunks: list[Chunk]) -> dict[int, bytes]:
    return {slot: data for chunk in chunks for slot, data in chunk.part.stats.items()}


class _Rewriter:
    """Turns the parts of the real rank `source` into those of `rank`."""

    def __init__(self, rank: int, source: int, world_size: int, own_slots: set[int]) -> None:
        self._rank = rank
        self._shift = rank - source
        self._world_size = world_size
        self._own_slots = own_slots
        self._random = random.Random(rank)
        first = source - source % SHARDS
        shard_group = range(first, first + SHARDS)
        replica_group = range(source % SHARDS, _REAL_RANKS, SHARDS)
        self._groups = {
            tuple(shard_group): tuple(member + self._shift for member in shard_group),
            tuple(replica_group): tuple(range(rank % SHARDS, world_size, SHARDS)),
        }

    def part(self, part: records.RankPart) -> records.RankPart:
        return structs.replace(
            part,
            header=part.header and structs.replace(part.header, rank=self._rank, world_size=self._world_size),
            groups=[self._groups[members] for members in part.groups],
            peers={node: peer + self._shift for node, peer in part.peers.items()},
            stats={slot: self._stats(slot, data) for slot, data in part.stats.items()},
        )

    def _stats(self, slot: int, data: bytes) -> bytes:
        if slot not in self._own_slots:
            return data
        stats = records.unpack_stats(data)
        factor = self._random.uniform(0.9, 1.1)
        scaled = {name: getattr(stats, name) * factor for name in ("norm", "sum", "min", "max")}
        sketches = tuple(sketch * factor for sketch in stats.sketches)
        changed = structs.replace(stats, hash=self._random.getrandbits(64), sketches=sketches, **scaled)
        return records.pack_stats(changed)
