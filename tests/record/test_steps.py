"""Where `attach` and `run` put the boundaries of steps, and what they say when there are none."""

import copy
import textwrap
import types

import pytest
import torch
from launching import cli, python
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

import gradcapture

MM = "aten.addmm.default"


def attach(model=None, optimizer=None, **settings):
    return gradcapture.attach(model, optimizer, {"dir": "out", "strict": True, "formats": [], **settings})


def setup():
    model = nn.Linear(2, 2)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def train(model, optimizer, rows):
    model(torch.ones(rows, 2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def batches():
    """For each captured step, the rows of each forward pass in it."""
    run = gradcapture.load("out")
    graphs = {step: run.graph(0, step) for step in run.steps}
    assert all(graph.complete for graph in graphs.values())
    return {step: [node.result.shape[0] for node in graph.nodes if node.op == MM] for step, graph in graphs.items()}


def test_no_mode_is_on_away_from_the_chosen_steps_and_the_hook_takes_itself_off():
    model, optimizer = setup()
    call, inside, between = nn.Module.__call__, [], []
    model.register_forward_hook(lambda *_: inside.append(_get_current_dispatch_mode() is not None))
    hook = attach(model, optimizer, steps=[0, 4])
    for index in range(7):
        between.append(_get_current_dispatch_mode() is not None)
        train(model, optimizer, index + 1)
    assert inside == [True, False, False, False, True, False, False]
    assert between == [True, True, False, False, True, True, False]
    assert nn.Module.__call__ is call and batches() == {0: [1], 4: [5]}
    hook.close()


def test_every_and_keep():
    model, optimizer = setup()
    with attach(model, optimizer, steps="all", every=2, keep=2):
        for index in range(8):
            train(model, optimizer, index + 1)
    assert batches() == {4: [5], 6: [7]}


def test_nothing_falls_between_two_captured_steps_and_each_is_whole_at_its_update():
    model, optimizer = setup()
    with attach(model, optimizer, steps="all"):
        for index in range(2):
            train(model, optimizer, index + 1)
            assert gradcapture.load("out").graph(0, index).complete
            torch.eye(3)
    assert gradcapture.load("out").graph(0, 0).nodes[-1].op == "aten.eye.default"


@pytest.mark.parametrize("no_gradients", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("steps", ["all", [0, 2]])
def test_building_the_model_and_evaluating_it_are_no_steps(no_gradients, steps):
    with attach(steps=steps):
        model = nn.Linear(2, 2)
        with no_gradients():
            model(torch.ones(50, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for index in range(3):
            nn.Identity()(torch.ones(1))  # a data transform
            train(model, optimizer, index + 1)
            with no_gradients():
                model(torch.ones(50, 2))
                model(torch.ones(50, 2))
            assert torch.ones(1).sum() == 1
    assert batches() == ({0: [1], 1: [2], 2: [3]} if steps == "all" else {0: [1], 2: [3]})


def test_a_teacher_that_runs_first_is_part_of_the_step():
    model, optimizer = setup()
    teacher = copy.deepcopy(model)
    with attach(model, optimizer):
        for index in range(3):
            with torch.no_grad():
                teacher(torch.ones(9, 2))
            train(model, optimizer, index + 1)
    assert batches() == {0: [9, 1], 2: [9, 3]}
    assert set(gradcapture.load("out").graph().parameters) == {"weight", "bias", "teacher.weight", "teacher.bias"}


def test_an_optimizer_that_calls_its_parent_steps_once():
    class Twice(torch.optim.SGD):
        def step(self):
            super().step()
            with torch.no_grad():
                self.param_groups[0]["params"][0].mul_(0.5)

    model, _ = setup()
    optimizer = Twice(model.parameters(), lr=0.1)
    with attach(model, optimizer):
        for index in range(3):
            train(model, optimizer, index + 1)
    assert batches() == {0: [1], 2: [3]}
    last = gradcapture.load("out").graph(0, 2).nodes[-1]
    assert (last.op, last.phase) == ("aten.mul_.Tensor", "optimizer")


def test_an_optimizer_inside_a_wrapper_ends_the_steps():
    model, optimizer = setup()
    wrapped = types.SimpleNamespace(optimizer=optimizer)  # as Megatron and accelerate keep theirs
    with attach(model, {"main": wrapped}):
        for index in range(3):
            train(model, optimizer, index + 1)
    assert batches() == {0: [1], 2: [3]} and not gradcapture.load("out").info[0].notes


def test_hook_step_marks_the_steps_of_an_unusual_loop():
    model, optimizer = setup()
    with attach(model, optimizer, steps=[1, 2]) as hook:
        hook.step()
        for index in range(2):
            train(model, optimizer, 10 * index + 1)
            train(model, optimizer, 10 * index + 2)
            hook.step()
    assert batches() == {1: [11, 12]}


def test_without_an_optimizer_each_backward_pass_is_a_step():
    model = nn.Linear(2, 2)
    with gradcapture.attach(model, [], {"dir": "out", "strict": True}):
        for index in range(3):
            model(torch.ones(index + 1, 2)).sum().backward()
            for param in model.parameters():
                param.data -= 0.1 * param.grad
            model.zero_grad()
    run = gradcapture.load("out")
    assert batches() == {0: [1], 2: [3]} and "no optimizer" in run.info[0].notes[0]
    assert run.graph(0, 2).gradients["bias"].stats.sum == 6
    assert [node.op for node in run.graph(0, 2).nodes if node.phase == "optimizer"] == ["aten.sub_.Tensor"] * 2


def test_an_earlier_run_is_never_overwritten(tmp_path):
    model, optimizer = setup()
    with attach(model, optimizer):
        train(model, optimizer, 1)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(gradcapture.GradcaptureError, match="already holds another run"):
        attach(model, optimizer)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == files


def test_attach_refuses_what_is_no_optimizer():
    with pytest.raises(gradcapture.GradcaptureError, match="expected a torch optimizer"):
        gradcapture.attach(nn.Linear(1, 1), {"dir": "out"})


PRELUDE = "import sys, torch\nfrom torch import nn\nmodel = nn.Linear(2, 2)\n"
LOOP = """
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for index in range({steps}):
        {top}
        loss = model(torch.ones(index + 1, 2)).sum()
        {middle}
        loss.backward()
        optimizer.step()
"""


def run(tmp_path, body, *settings, prelude=PRELUDE, **options):
    (tmp_path / "train.py").write_text(prelude + textwrap.dedent(body))
    return cli("run", "capture.dir=out", *settings, "train.py", cwd=tmp_path, **options)


def test_a_script_that_ends_before_the_chosen_step_says_so(tmp_path):
    done = run(tmp_path, LOOP.format(steps=2, top="", middle=""))
    assert batches() == {0: [1]} and "ended after 2 steps, before capture.steps [2]" in done.stderr


def test_a_script_that_updates_without_backward_is_told_to_mark_its_steps(tmp_path):
    body = """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            with torch.no_grad():
                model.weight.grad = model(torch.ones(1, 2)).sum() * torch.randn_like(model.weight)
            optimizer.step()
    """
    assert "the optimizer stepped with no backward pass" in run(tmp_path, body).stderr


def test_a_script_that_only_predicts_gets_its_first_forward_pass(tmp_path):
    done = run(tmp_path, "with torch.no_grad():\n  for rows in (1, 2, 3): model(torch.ones(rows, 2))")
    assert batches() == {0: [1]} and "no backward pass and no optimizer" in done.stderr
    assert (tmp_path / "out/rank0/step0/forward.py").exists()


def test_a_script_with_no_module_is_captured_by_its_optimizer(tmp_path):
    body = """
        import torch
        W = torch.ones(2, 2, requires_grad=True)
        optimizer = torch.optim.SGD([W], lr=0.1)
        for index in range(4):
            torch.addmm(torch.ones(2), torch.ones(index + 1, 2), W).sum().backward()
            optimizer.step()
    """
    run(tmp_path, body, prelude="")
    assert batches() == {0: [1], 2: [3]} and list(gradcapture.load("out").graph(0, 2).gradients) == ["W"]


def test_a_job_that_dies_in_another_step_is_told_the_setting_and_keeps_its_traceback(tmp_path):
    middle = "if index == 4: model(torch.ones(3))"
    done = run(tmp_path, LOOP.format(steps=9, top="", middle=middle), check=False, fresh=True)
    plain = python("train.py", cwd=tmp_path, check=False, fresh=True)
    assert done.returncode == plain.returncode == 1 and plain.stderr in done.stderr
    assert "failed in step 4" in done.stderr and "capture.steps=[4]" in done.stderr
    info = gradcapture.load("out").info[0]
    assert (info.outcome, info.last_step, info.steps) == ("failed", 4, [0, 2])


def test_a_job_that_exits_between_steps_keeps_its_status(tmp_path):
    done = run(tmp_path, LOOP.format(steps=9, top="if index == 4: sys.exit(7)", middle=""), check=False)
    assert done.returncode == 7 and "capture.steps=[3,4]" in done.stderr and batches() == {0: [1], 2: [3]}


def test_attach_finishes_at_exit_and_forked_workers_write_nothing(tmp_path):
    body = """
        import gradcapture
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        gradcapture.attach(model, optimizer, ["capture.dir=out", "capture.steps=all", "capture.strict=true"])
        for epoch in range(2):
            for x in torch.utils.data.DataLoader(torch.ones(3, 2), batch_size=2, num_workers=1):
                model(x).sum().backward()
                optimizer.step()
        raise ValueError("late")
    """
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(body))
    python("train.py", cwd=tmp_path, check=False)
    info = gradcapture.load("out").info[0]
    assert batches() == {0: [2], 1: [1], 2: [2], 3: [1]}
    assert (info.outcome, info.error, info.sealed) == ("failed", "ValueError: late", True)
    assert (tmp_path / "out/rank0/step3/joint.py").exists()
