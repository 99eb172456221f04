import re
from pathlib import Path
from typing import get_args

import pytest
import torch
from launching import torchrun

from gradcapture.config.checking import keys_of
from gradcapture.config.schema import LaunchConfig
from gradcapture.demo import choices
from gradcapture.demo.model import SquaredReLU
from gradcapture.demo.train import train

PLANS = {2: ["ddp", "fsdp", "tp", "pp", "moe", "accelerate"], 4: ["ddp", "fsdp", "tp", "moe", "fsdp_tp"]}


@pytest.fixture(scope="module")
def gradients(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gradients")
    for nproc, plans in PLANS.items():
        torchrun(Path(__file__).parents[1] / "scripts" / "demo_gradients.py", *plans, nproc=nproc, cwd=folder)
    return lambda plan, nproc: [torch.load(folder / f"{plan}-{nproc}-{rank}.pt") for rank in range(nproc)]


@pytest.mark.parametrize(("plan", "nproc"), [(plan, nproc) for nproc, plans in PLANS.items() for plan in plans])
def test_each_plan_gives_the_gradients_of_one_process(gradients, plan, nproc):
    reference = train("moe" if plan == "moe" else "transformer", "none", torch.device("cpu"), steps=1)
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    assert all(gradient.abs().max() > 1e-5 for gradient in expected.values())
    ranks = gradients(plan, nproc)
    assert set().union(*ranks) == set(expected)
    for found in ranks:
        assert (len(found) < len(expected)) == (plan in ("pp", "moe"))
        torch.testing.assert_close(found, {name: expected[name] for name in found}, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("model", choices.MODELS)
def test_the_demo_learns(model, capsys):
    train(model, "none", torch.device("cpu"), choices.STEPS)
    first, *_, last = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert last < 0.7 * first


def test_the_custom_backward_is_right():
    x = torch.linspace(-1, 1, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(SquaredReLU.apply, x)


def test_launch_offers_what_the_demo_has():
    offered = {key: set(get_args(get_args(keys_of(LaunchConfig)[key])[0])) for key in ("model", "parallel")}
    assert offered == {"model": set(choices.MODELS), "parallel": set(choices.PLANS)}
