"""Sharing work between ranks never shows one rank the data of another."""

import copy
import dataclasses
import json

import pytest
from graphs import build_run
from msgspec import structs
from stored_runs import assert_shared_graphs_are_plain_ones, every_field, stored, without_sharing

import gradcapture
from gradcapture.analysis.flow import Flow
from gradcapture.errors import FormatError
from gradcapture.ir import Sharding
from gradcapture.ir.memory import overlap, span
from gradcapture.store import records
from gradcapture.store.stream import Chunk, ChunkWriter, read_chunks

RANKS = 8


def everything_differs(g):
    """One program, in which every field of the rank's own part depends on the rank."""
    pair = (g.rank // 2 * 2, g.rank // 2 * 2 + 1)
    g.graph.global_step = 10 + g.step
    g.graph.environment = {"random_state": str(g.rank)}
    sharding = Sharding((32, 4), ("Shard(0)",), ("tp",), (pair,), offset=(4 * g.rank, 0))
    weight = g.parameter("weight", holds=g.rank + 1.0, sharding=sharding)
    g.graph.parameters["weight"].attributes = {"ddp": [rank for rank in g.world if rank % 2 == g.rank % 2]}
    buffer = g.tensor((4 * RANKS - 2,))  # the last rank's slice shows that it has grown
    buffer.storage.saved = ((0, f"=0{g.rank}"),)
    own = g.view("aten.slice.Tensor", buffer, (4,), offset=4 * g.rank)
    g.overwrite("aten.fill_.Scalar", own, g.rank + 0.5)
    g.op("aten.relu", g.view("aten.slice.Tensor", buffer, (4,), offset=20))
    noise = g.op("aten.rand", rng=f"=0{g.rank}")
    noise.storage.freed = None if g.rank == 6 else 5 + g.rank % 2
    g.collective("broadcast", weight, weight, ranks=pair, peer=pair[0])
    g.all_reduce(noise)


@pytest.fixture
def run(tmp_path):
    return stored(build_run(everything_differs, ranks=RANKS, steps=(0, 1), stats="ops"), tmp_path)


def all_graphs(run):
    read = run.sharing_reader()
    return [read(rank, step) for step in run.steps for rank in run.ranks]


def group(graph):
    return graph.nodes[5].collective.ranks


def own_slice(graph):
    return graph.nodes[0].result


def is_third_group(members):
    match members:
        case (4, 5):
            return True
    return False


READS = {
    "rank": lambda graph: graph.rank,
    "step": lambda graph: (graph.step == 1, f"{graph.global_step}"),
    "environment": lambda graph: graph.environment["random_state"],
    "offset": lambda graph: own_slice(graph).offset,
    "offset as an index": lambda graph: range(100)[own_slice(graph).offset],
    "span": lambda graph: span(own_slice(graph)),
    "distance": lambda graph: 100 - own_slice(graph).offset > 85,
    "overlap": lambda graph: overlap(own_slice(graph), graph.nodes[2].result),
    "writers": lambda graph: [node.id for node in Flow(graph).writers(graph.nodes[3])],
    "storage size": lambda graph: own_slice(graph).storage.nbytes,
    "argument": lambda graph: [each for each in graph.nodes[1].args if type(each) is float],
    "argument by position": lambda graph: structs.astuple(graph.nodes[1])[2][1],
    "freed": lambda graph: graph.nodes[4].result.storage.freed is None,
    "contents": lambda graph: own_slice(graph).storage.saved,
    "rng": lambda graph: graph.nodes[4].rng.endswith("3"),
    "peer": lambda graph: graph.nodes[5].collective.peer == 4,
    "collective": lambda graph: graph.nodes[5].collective,
    "members": lambda graph: 5 in group(graph),
    "members as a key": lambda graph: group(graph) in {(6, 7)},
    "members in a pattern": lambda graph: is_third_group(group(graph)),
    "members in C code": lambda graph: json.dumps(group(graph)),
    "offset copied": lambda graph: copy.copy(own_slice(graph).offset),
    "replicas": lambda graph: graph.parameters["weight"].attributes["ddp"][0],
    "shard": lambda graph: graph.parameters["weight"].sharding.offset[0],
    "mesh": lambda graph: graph.parameters["weight"].sharding.mesh_axes,
    "statistics": lambda graph: graph.parameters["weight"].stats.norm,
    "statistics of an op": lambda graph: graph.nodes[7].sent or graph.nodes[6].stats,
}


@pytest.mark.parametrize("name", READS)
def test_what_is_derived_from_a_graph_is_that_of_its_own_rank(run, name):
    plain = without_sharing(run)
    expected = [READS[name](plain.graph(rank, step)) for step in run.steps for rank in run.ranks]
    assert len(set(map(repr, expected))) > 1
    found = [graph.derive(READS[name]) for graph in all_graphs(run)]
    assert found == expected and list(map(type, found)) == list(map(type, expected))


def test_a_result_that_reads_the_graph_later_is_refused(run):
    later = [graph.derive(lambda graph: lambda: group(graph)[0]) for graph in all_graphs(run)]
    with pytest.raises(RuntimeError, match="another rank's"):
        later[-1]()


@pytest.mark.parametrize(("field", "entry"), [("freed", {9999: 1}), ("stats", {0: b"short"})])
def test_damage_that_nobody_looks_at_is_refused_with_sharing_too(run, field, entry):
    path = run.path / "rank3/step0/graph.gcap"
    chunks = list(read_chunks(path))
    getattr(chunks[-1].part, field).update(entry)
    writer = ChunkWriter(path)
    for chunk in chunks:
        writer.write_chunk(chunk)
    writer.close()
    with pytest.raises(FormatError, match="rank3"):
        all_graphs(run)


def test_every_field_of_a_ranks_own_part_is_covered_here(run):
    """A new field needs watching in watched_graph.py, and a read in READS."""
    parts = [next(read_chunks(run.path / f"rank{rank}/step0/graph.gcap")).part for rank in (2, 5)]
    for field in records.RankPart.__struct_fields__:
        assert getattr(parts[0], field) != getattr(parts[1], field), field


def test_shared_graphs_equal_plain_ones_field_by_field(run):
    assert_shared_graphs_are_plain_ones(run)


def test_work_is_shared_between_ranks_whose_offsets_arguments_and_groups_differ(run):
    examined = []

    def examine(graph):
        examined.append(graph)
        writers = [len(Flow(graph).writers(node)) for node in graph.nodes]
        inputs = [len(node.inputs) for node in graph.nodes]
        return writers, inputs, len(group(graph)), group(graph) == graph.nodes[7].collective.ranks

    results = [graph.derive(examine) for graph in all_graphs(run)]
    assert len(examined) <= 7 < len(results)
    assert results == [examine(graph) for graph in all_graphs(without_sharing(run))]


def test_a_graph_stays_as_it_was_and_has_nothing_in_common_that_can_change(run):
    read = run.sharing_reader()
    first, second, third = (read(rank, 0) for rank in range(3))
    before = every_field(first), every_field(second)
    own_slice(third).offset = 99
    own_slice(third).storage.nbytes = 1
    third.nodes[0].module = "changed"
    third.parameters["weight"].attributes["ddp"].clear()
    later = read(3, 0)
    assert (every_field(first), every_field(second)) == before
    assert every_field(later) == every_field(without_sharing(run).graph(3, 0))


def test_a_shared_graph_acts_as_any_other(run):
    graph = all_graphs(run)[-1]
    assert graph.node(3) is graph.nodes[3]
    with pytest.raises(KeyError):
        graph.node(99)
    shorter = dataclasses.replace(graph, nodes=graph.nodes[:2])
    assert shorter.derive(lambda each: len(each.nodes)) == 2 and shorter.node(1) is graph.node(1)


@pytest.mark.parametrize("late_rank", [0, 1, 5, 7])
def test_bytes_that_overlap_on_one_rank_alone_are_a_fault_of_that_rank(late_rank, tmp_path):
    """The ops and shapes are the same everywhere. Only an offset tells the faulty rank from the others."""

    def step(g):
        bucket = g.tensor((8,))
        launch = g.launch("all_reduce", *[g.view("aten.slice.Tensor", bucket, (4,))] * 2)
        g.op("aten.relu", g.view("aten.slice.Tensor", bucket, (4,), offset=2 if g.rank == late_rank else 4))
        g.wait(launch)

    found = gradcapture.check(stored(build_run(step, ranks=RANKS), tmp_path))
    assert [(each.rule, each.ranks) for each in found] == [("missing-wait", [late_rank])]


def test_a_number_that_differs_on_one_rank_alone_is_a_fault_of_that_rank(tmp_path):
    def step(g):
        x = g.input("x")
        g.op("aten.mul.Tensor", x, 0.5, line=5)
        g.phase = "backward"
        again = g.op("aten.mul.Tensor", x, 0.25 if g.rank == 5 else 0.5, line=5, recompute=True)
        g.op("aten.mm", again, forward=0)

    (found,) = gradcapture.check(stored(build_run(step, ranks=RANKS), tmp_path))
    assert (found.rule, found.ranks) == ("recompute-differs", [5]) and "given 0.25" in found.message


def test_a_weight_that_changed_unseen_on_one_rank_is_a_gap_there_alone(tmp_path):
    built = build_run(lambda g: g.op("aten.relu", g.parameter("weight")), ranks=RANKS)
    after = built.graph(5).parameters["weight"].after
    after.stats = structs.replace(after.stats, hash=1)
    graphs = all_graphs(stored(built, tmp_path))
    assert [graph.rank for graph in graphs if graph.gaps] == [5]
    assert [graph.derive(_gap_count) for graph in graphs] == [0, 0, 0, 0, 0, 1, 0, 0]


def _gap_count(graph):
    return len(graph.gaps)


def test_a_file_that_is_cut_short_is_not_taken_for_the_others(run):
    path = run.path / "rank5/step0/graph.gcap"
    path.write_bytes(path.read_bytes() + b"\x01")
    assert [graph.rank for graph in all_graphs(run) if not graph.ended] == [5]


@pytest.mark.parametrize(
    "damage",
    [
        {"groups": []},
        {"signatures": []},
        {"shards": []},
        {"offsets": {1: -1}},
        {"offsets": {99: 1}},
        {"stats": dict.fromkeys(range(99), b"x")},
    ],
)
def test_a_later_ranks_own_part_that_makes_no_sense_is_refused(run, damage):
    path = run.path / "rank5/step0/graph.gcap"
    (chunk,) = read_chunks(path)
    writer = ChunkWriter(path)
    writer.write_chunk(Chunk(structs.replace(chunk.part, **damage), chunk.program))
    writer.close()
    for each in (run, without_sharing(run)):
        with pytest.raises(FormatError, match=r"rank5.*do not fit together"):
            gradcapture.check(each)
