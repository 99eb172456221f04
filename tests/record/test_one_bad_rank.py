"""A fault in one rank's capture costs that capture, and not the job."""

import json
import re
import resource
import sys

import pytest
import torch
from launching import JOBS, torchrun
from one_bad_rank import FAULTS

import gradcapture

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and /proc")
CAUSES = {
    "full_disk": "No space left",
    "quota": "File too large",
    "vanished": "No such file",
    "unwritable": "Not a directory|it is a file",
    "bug": "ZeroDivisionError",
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one_bad_rank")
    assert "Traceback" not in torchrun(JOBS / "one_bad_rank.py", cwd=folder).stderr
    return folder, [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("name", FAULTS)
def test_training_ends_with_the_same_weights_and_one_warning(job, name):
    folder, (spared, struck) = job
    assert spared[name] == {"result": spared["plain"], "said": []} and struck[name]["result"] == struck["plain"]
    (warning,) = struck[name]["said"]
    assert "rank 1" in warning and re.search(CAUSES[name.split()[0]], warning)
    run = gradcapture.load(folder / name / "node0")
    assert run.steps == [0, 2] and run.graph(0, 0).complete and run.graph(0, 2).complete


@pytest.mark.parametrize("name", ["full_disk at backward 2", "bug at backward 2"])
def test_what_the_struck_rank_wrote_opens_and_says_where_it_ends(job, name):
    run = gradcapture.load(job[0] / name / "node1")
    assert run.graph(1, 0).complete and not run.graph(1, 2).complete
    assert {node.phase for node in run.graph(1, 2).nodes} >= {"forward"}


def test_a_block_runs_on_a_full_disk_and_then_says_why_it_has_no_graph():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.warns(gradcapture.GradcaptureWarning, match="File too large") as caught:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
            with gradcapture.capture() as cap:
                x = torch.ones(2) + 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(caught) == 1 and x.tolist() == [2, 2]
    with pytest.raises(gradcapture.GradcaptureError, match="File too large"):
        _ = cap.graph
