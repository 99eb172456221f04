"""The report as a file and as a command; no browser is needed."""

import random
import zipfile
from pathlib import Path

import pytest
from launching import python
from matrix_runs import CASES
from report_models import HOSTILE, captured

import gradcapture
from gradcapture.cli import main
from gradcapture.ir import Node
from gradcapture.render.excerpt import Excerpt
from gradcapture.report.assembly import Page
from gradcapture.report.items import Items

ROOT = Path(gradcapture.__file__).parents[1]


@pytest.mark.parametrize("case", CASES)
def test_edges_are_the_graphs_and_point_forward(matrix, case):
    graph = matrix[case].run.graph()
    items = Items(Excerpt(graph)).items
    assert [item.subject for item in items if item.kind == "op"] == graph.nodes
    for position, item in enumerate(items):
        assert all(edge.source < position for edge in item.edges)
        if item.kind != "tensor":
            sources = {items[edge.source].subject for edge in item.edges}
            assert {source for source in sources if isinstance(source, Node)} == set(graph.producers(item.subject))


def test_the_command_writes_beside_the_capture_without_torch(tmp_path):
    captured(tmp_path / "out", name=HOSTILE)
    code = "import sys; from gradcapture.cli import main; print(main(['report', 'out']), 'torch' in sys.modules)"
    assert python("-c", code, cwd=tmp_path).stdout.split() == ["out/report.html", "0", "False"]
    text = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "onerror" not in text
    assert main(["report", "out", "-o", "new/again.html"]) == 0
    assert (tmp_path / "new" / "again.html").read_text(encoding="utf-8") == text


def test_what_cannot_be_done_is_said_in_a_line(tmp_path, capsys):
    assert main(["report", "nowhere"]) == 2
    assert "nowhere does not exist" in capsys.readouterr().err
    captured(tmp_path / "out")
    assert main(["report", "out", "-o", "out"]) == 2
    assert "Is a directory" in capsys.readouterr().err


def test_equal_data_is_stored_once():
    page, data = Page(), [random.Random(0).random()]
    assert [page.add(each) for each in (data, [1], list(data))] == [0, 1, 0]


def test_the_wheel_carries_the_page(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assets = {path.relative_to(ROOT).as_posix() for path in (ROOT / "gradcapture/report/page").rglob("*.*")}
    assert len(assets) > 3 and assets <= set(zipfile.ZipFile(wheel).namelist())
