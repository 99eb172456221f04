"""Rules read what the recorder saw, and never the text of a line."""

from pathlib import Path

import pytest
from launching import torchrun

import gradcapture
from gradcapture.ir import Collective, Node, Role, Source

ALWAYS_NONE = property(lambda self: None, lambda self, value: None)
"""In place of a field, it hides what a capture holds, however the capture is read."""


@pytest.fixture(scope="module")
def spelled(faults, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spellings")
    torchrun(Path(__file__).with_name("fault_job.py"), folder, "spellings", cwd=folder)
    return type(faults)(folder)


def verdicts(findings):
    return [
        (each.rule, each.severity, str(each.source), each.module, each.node, each.ranks, verdicts(each.consequences))
        for each in findings
    ]


def test_every_fault_case_has_the_same_verdicts_without_source_text(faults, monkeypatch):
    folders = sorted([*faults.folder.glob("*-bad"), *faults.folder.glob("*-good")])
    expected = {}
    for folder in folders:
        name, _, twin = folder.name.rpartition("-")
        expected[folder] = verdicts(faults.findings(name, bad=twin == "bad"))
    assert faults.findings("weight_to_local")[0].source.text
    monkeypatch.setattr(Source, "text", ALWAYS_NONE)  # all that `capture.source_text=false` changes in a capture
    assert faults.findings("weight_to_local")[0].source.text is None
    for folder in folders:
        assert verdicts(gradcapture.check(gradcapture.load(folder))) == expected[folder], folder.name


@pytest.mark.parametrize(
    ("name", "mark"),
    [("bare_call", "bare_call"), ("call_on_several_lines", "several_lines"), ("helper_result_ignored", "in_helper")],
)
def test_a_dropped_handle_is_a_warning_however_it_is_spelled(spelled, name, mark):
    (finding,) = spelled.findings(name)
    assert (finding.rule, finding.severity, finding.ranks) == ("missing-wait", "warning", [0, 1])
    assert str(finding.source).endswith(spelled.line(mark))
    assert finding.source.text is None
    assert "throws its handle away" in finding.message
    assert not spelled.findings(name, bad=False)


@pytest.mark.parametrize("name", ["joined", "joined_and_divided_by_the_count"])
def test_a_handle_that_torch_drops_is_not_held_against_the_user(spelled, name):
    assert spelled.findings(name, bad=False) == []


def test_a_kept_handle_is_only_a_note(spelled):
    (finding,) = spelled.findings("kept_for_the_next_step", bad=False)
    assert (finding.rule, finding.severity) == ("missing-wait", "note")
    assert "cannot tell" not in finding.message


@pytest.mark.parametrize("name", ["waited_through_a_future", "polled"])
def test_a_handle_that_is_let_go_after_another_kind_of_wait_is_no_fault(spelled, name):
    assert not spelled.findings(name, bad=False)


@pytest.mark.parametrize(
    ("name", "mark", "work"),
    [("to_local_by_another_name", "another_name", "to_local"), ("full_tensor", "full_tensor", "full_tensor")],
)
def test_the_conversion_without_grad_placements_is_blamed(spelled, name, mark, work):
    finding = spelled.findings(name)[0]
    assert (finding.rule, finding.severity) == ("dropped-partial", "error")
    assert str(finding.source).endswith(spelled.line(mark))
    graph = gradcapture.load(spelled.path(name)).graph(finding.rank, finding.step)
    assert [node.role for node in graph.nodes if node.role and node.phase == "forward"] == [
        Role("dtensor", "from_local", by_user=True),
        Role("dtensor", "to_local", by_user=True, grad_placements=True),
        Role("dtensor", work, by_user=True),
    ]
    assert not [each for each in spelled.findings(name, bad=False) if each.severity in ("error", "warning")]


def test_where_a_capture_lacks_the_facts_the_rules_say_so(spelled, monkeypatch):
    monkeypatch.setattr(Node, "role", ALWAYS_NONE)
    monkeypatch.setattr(Collective, "handle_dropped", ALWAYS_NONE)
    for name, rule, severity in [("bare_call", "missing-wait", "note"), ("full_tensor", "dropped-partial", "error")]:
        finding = gradcapture.check(gradcapture.load(spelled.path(name)))[0]
        assert (finding.rule, finding.severity) == (rule, severity)
        assert "cannot tell" in finding.message
