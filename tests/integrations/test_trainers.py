"""accelerate and the transformers Trainer. The jobs are the examples of their pages in docs/."""

import pytest
import torch
from doc_examples import REPOSITORY, run_page, shell
from wandb_logs import offline_runs

import gradcapture


@pytest.fixture(scope="module")
def accelerate(tmp_path_factory):
    return run_page("accelerate", tmp_path_factory)[0]


@pytest.fixture(scope="module")
def transformers(tmp_path_factory):
    return run_page("transformers", tmp_path_factory)[0]


def check_is_ddp_with_two_microbatches(run, parameter):
    assert (run.ranks, run.world_size) == ([0, 1], 2)
    for step in run.steps:
        first, second = run.graphs(step)
        assert first.complete and second.complete, first.gaps
        assert list(first.parameters[parameter].attributes["ddp"]) == [0, 1]
        assert {node.microbatch for node in first.nodes if node.phase == "forward"} == {0, 1}
        assert any(node.phase == "optimizer" for node in first.nodes)
        syncs = [match for match in run.collectives(step) if match.nodes[0].collective.kind == "all_reduce"]
        late = {(*match.nodes, match.nodes[0].microbatch) for match in syncs if match.nodes[0].phase == "backward"}
        assert late == {(0, 1, 1)}  # both ranks, and only for the last micro-batch
        assert first.gradients[parameter].stats.hash == second.gradients[parameter].stats.hash
    assert [str(finding) for finding in gradcapture.check(run) if finding.severity in ("error", "warning")] == []


def global_steps(run):
    return [run.graph(1, step).global_step for step in run.steps]


@pytest.mark.parametrize(("name", "expected"), [("first", [0, 2]), ("resumed", [4, 6])])
def test_accelerates_steps_are_its_updates(accelerate, name, expected):
    run = gradcapture.load(accelerate / name)
    check_is_ddp_with_two_microbatches(run, "weight")
    assert (run.steps, global_steps(run)) == ([0, 2], expected)


def test_attach_publishes_through_the_accelerators_tracker(accelerate):
    runs = offline_runs(accelerate)
    assert [(run.run.project, len(run.captures)) for run in runs] == [("example", 0), ("example", 1)]
    assert [(row["rank"], row["global_step"]) for row in runs[1].table()] == [(0, 4), (0, 6), (1, 4), (1, 6)]
    assert runs[1].history() == []


def test_the_accelerate_launcher_runs_the_demos_variant(tmp_path):
    shell(f"'{REPOSITORY}/launch/accelerate.sh' capture.dir=out", tmp_path)
    check_is_ddp_with_two_microbatches(gradcapture.load("out"), "head.weight")


@pytest.mark.parametrize(("name", "steps", "expected"), [("first", [0, 2], [0, 2]), ("resumed", [0, 1, 2], [3, 4, 5])])
def test_the_trainers_steps_are_its_own(transformers, name, steps, expected):
    run = gradcapture.load(transformers / name)
    check_is_ddp_with_two_microbatches(run, "transformer.wte.weight")
    assert (run.steps, global_steps(run)) == (steps, expected)
    for step in steps:  # the evaluation after each step would be a third pass
        assert sum(node.op == "aten.nll_loss_forward.default" for node in run.graph(0, step).nodes) == 2


def test_a_loop_can_give_its_own_count():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    done = 100
    with gradcapture.attach(model, optimizer, {"dir": "out", "formats": []}, global_step=lambda: done):
        while done < 103:
            model(torch.ones(2)).backward()
            optimizer.step()
            done += 1
    assert [gradcapture.load("out").graph(step=step).global_step for step in (0, 2)] == [100, 102]
    with pytest.raises(gradcapture.GradcaptureError, match="must be a function"):
        gradcapture.attach(model, optimizer, global_step=100)
