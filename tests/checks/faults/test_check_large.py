"""The short cuts that `check` takes on large jobs give what the long way gives."""

import random
import shutil

import pytest
from msgspec import structs

import gradcapture
from gradcapture.analysis.flow import Index
from gradcapture.checks.twins import Twins
from gradcapture.ir import Storage, Value
from gradcapture.ir.memory import overlap
from gradcapture.store import records
from gradcapture.store.stream import ChunkWriter, read_records


@pytest.fixture
def job(matrix, tmp_path):
    """Four ranks on a mesh, so that no two have the same groups."""
    return shutil.copytree(matrix["fsdp2_tp"].run.path, tmp_path / "job")


def own_parts(graph):
    collectives = [node.collective for node in graph.nodes if node.collective]
    return graph.rank, collectives, [(each.name, each.sharding, each.stats) for each in graph.snapshots()]


def graphs_built(folder):
    """How many it takes to stand for all ranks, each of which must get its own groups, shards and statistics."""
    run = gradcapture.load(folder)
    twins, built = Twins(run), set()
    for rank in [*run.ranks, 0]:
        graph = twins.graph(rank, run.steps[-1])
        assert own_parts(graph) == own_parts(gradcapture.load(folder).graph(rank, run.steps[-1]))
        built.add(graph)
    return len(built)


def test_ranks_with_other_groups_share_a_graph(job):
    assert graphs_built(job) < 4


def test_ranks_in_a_folder_for_each_node_share_graphs_too(job):
    together = graphs_built(job)
    for rank in range(4):
        (job / f"node{rank // 2}").mkdir(exist_ok=True)
        (job / f"rank{rank}").rename(job / f"node{rank // 2}" / f"rank{rank}")
    assert graphs_built(job) == together


@pytest.mark.parametrize("text", ["¥ranks", "¦groups", "¥ranks¥bytes"])
def test_source_text_that_is_encoded_like_a_group_is_not_taken_for_one(job, text):
    for path in job.glob("rank*/step*/graph.gcap"):
        found = [structs.replace(r, text=text) if type(r) is records.SourceRecord else r for r in read_records(path)]
        writer = ChunkWriter(path)
        writer.write(found)
        writer.close()
    graphs_built(job)


def test_a_later_rank_cannot_lead_outside_the_capture(job, tmp_path):
    step = next(job.glob("rank3/step*"))
    step.symlink_to(step.rename(tmp_path / "elsewhere"))
    with pytest.raises(gradcapture.GradcaptureError, match="leads outside"):
        gradcapture.check(job)


def test_names_are_found_among_many_on_one_storage():
    chance, storage = random.Random(0), Storage(0, 1024, "cpu", True)

    def view():
        return Value(0, "float32", 4, (chance.randrange(6),), (chance.randint(1, 3),), chance.randrange(100), storage)

    named = [(f"weight{number}", view()) for number in range(40)]
    index = Index(named)
    for value in (view() for _ in range(200)):
        assert index.names([value]) == [name for name, other in named if overlap(value, other)]
