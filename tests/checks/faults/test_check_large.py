"""The short cuts that `check` takes on large jobs give what the long way gives."""

import random
import shutil

import pytest
from launching import JOBS, python
from matrix_runs import CASES
from stored_runs import assert_shared_graphs_are_plain_ones, assert_sharing_changes_no_finding

import gradcapture
from gradcapture.analysis.flow import Index
from gradcapture.checks.runner import Checker
from gradcapture.ir import Graph, Storage, Value
from gradcapture.ir.memory import overlap


@pytest.fixture
def job(matrix, tmp_path):
    """Four ranks on a mesh, so that no two have the same groups."""
    return shutil.copytree(matrix["fsdp2_tp"].run.path, tmp_path / "job")


def count_examinations(folder):
    """On how many graphs `check` runs the rules' `structure`."""
    examined = []

    class Counting(Checker):
        def _examine_structure(self, graph):
            examined.append(graph)
            return super()._examine_structure(graph)

    Counting(folder).findings()
    return len(examined)


@pytest.mark.parametrize("name", CASES)
def test_sharing_changes_no_graph_and_no_finding_of_the_support_matrix(matrix, name):
    assert_shared_graphs_are_plain_ones(matrix[name].run)
    assert_sharing_changes_no_finding(matrix[name].run)


def test_fsdp_ranks_share_work_although_their_offsets_and_arguments_differ(tmp_path):
    (tmp_path / "job").mkdir()
    python(JOBS / "fsdp_ranks.py", tmp_path, cwd=tmp_path)
    run = gradcapture.load(tmp_path / "job")
    gathers = [next(node for node in graph.nodes if node.collective) for graph in run.graphs(0)]
    assert len({node.reads[0].offset for node in gathers}) == 8
    del gathers
    assert_shared_graphs_are_plain_ones(run)
    assert_sharing_changes_no_finding(run)
    assert count_examinations(run.path) <= 4


def count_read_in_full(folder):
    run = gradcapture.load(folder)
    read = run.sharing_reader()
    return sum(type(read(rank, run.steps[-1])) is Graph for rank in run.ranks)


def test_ranks_with_other_groups_share_a_program_even_in_a_folder_for_each_node(job):
    together = count_read_in_full(job)
    assert together < 4
    for rank in range(4):
        (job / f"node{rank // 2}").mkdir(exist_ok=True)
        (job / f"rank{rank}").rename(job / f"node{rank // 2}" / f"rank{rank}")
    assert count_read_in_full(job) == together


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
