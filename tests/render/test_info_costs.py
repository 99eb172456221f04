"""The costs that `info` gives, against torch's own counters."""

import json

import torch
from launching import cli
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import gradcapture
from gradcapture.analysis.memory import live_bytes


def test_flops_by_phase_and_module_are_flop_counter_modes(tmp_path):
    model, x = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ReLU(), nn.Linear(6, 5)), torch.randn(3, 2, 8)
    with FlopCounterMode(display=False) as forward:
        model(x)
    with FlopCounterMode(display=False) as whole, gradcapture.capture(model, dir="out"):
        model(x).sum().backward()
    cost = json.loads(cli("info", "out", "--json", cwd=tmp_path).stdout)["graphs"][0]["cost"]
    assert (cost["flops"], cost["phases"]["forward"]["flops"]) == (whole.get_total_flops(), forward.get_total_flops())
    assert cost["modules"]["2"]["flops"] == 3 * sum(forward.get_flop_counts()["Sequential.2"].values())
    saved = {module: each["saved_activation_bytes"] for module, each in cost["modules"].items()}
    assert saved == {"0": x.nbytes, "1": 3 * 4 * 6 * 4, "2": 0, "": 0}
    assert "module 2" in cli("info", "out", cwd=tmp_path).stdout


def test_peak_memory_is_what_the_allocator_saw():
    model, x = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 64), nn.Tanh()), torch.randn(256, 64)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        model(x).sum().backward()
    events = sorted(
        (e for e in seen.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    allocated = torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item()
    model.zero_grad()
    with gradcapture.capture(model) as cap:
        model(x).sum().backward()
    before = x.nbytes + sum(param.nbytes for param in model.parameters())
    assert abs(gradcapture.cost(cap.graph).peak_bytes - before - allocated) < 0.02 * allocated


def test_a_storage_that_is_emptied_and_regrown_counts_only_while_it_is_full():
    weight = torch.ones(1000)
    with gradcapture.capture() as cap:
        weight.add_(1)
        weight.untyped_storage().resize_(0)
        torch.ones(1)
        weight.untyped_storage().resize_(4000)
        weight.zero_()
    assert live_bytes(cap.graph) == [4000, 4, 4000]


def test_communication_is_given_for_each_group(matrix, tmp_path):
    run = matrix["fsdp2_tp"].run
    cost = json.loads(cli("info", run.path, "--json", cwd=tmp_path).stdout)["graphs"][0]["cost"]
    groups = {group["axis"]: group for group in cost["groups"]}
    assert (groups["dp"]["ranks"], groups["tp"]["ranks"]) == ([0, 2], [0, 1])
    assert groups["tp"]["communication_bytes"] == 4 * (2 * 4 * 8 * 4)  # two blocks, forward and backward
    assert sum(group["communication_bytes"] for group in groups.values()) == cost["communication_bytes"]
