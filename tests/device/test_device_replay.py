"""A capture replays on the device that it ran on, or else on another of its kind, or else on the CPU."""

import torch
from accelerator import DEVICE, on_standin, run
from launching import cli
from torch import nn

import gradcapture


def captured(**settings):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).to(DEVICE)
    with gradcapture.capture(model, tensors=True, strict=True, **settings) as cap:
        (model(torch.ones(3, 4).to(DEVICE)) * torch.ones(3, 1, device=DEVICE)).sum().backward()
    return cap.graph


@on_standin
def test_a_device_without_a_number_is_the_one_that_was_current():
    torch.accelerator.set_device_index(1)
    graph = captured()
    torch.accelerator.set_device_index(0)
    result = gradcapture.replay(graph)
    assert result.ok and result.gradients["0.weight"].device == torch.device("standin:1")


@on_standin
def test_a_device_that_this_machine_lacks_is_replaced_by_one_of_its_kind():
    torch.accelerator.set_device_index(1)
    graph = captured()
    torch.accelerator.set_device_index(0)
    torch.accelerator.device_count = lambda: 1
    result = gradcapture.replay(graph)
    assert result.ok and not result.not_recomputed
    assert result.gradients["0.weight"].device == torch.device("standin:0")


def capture_into_out():
    captured(dir="out")


def test_without_an_accelerator_it_replays_on_the_cpu(tmp_path):
    run(capture_into_out)
    assert "within 0.01" in cli("replay", "out", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}).stdout


@on_standin
def test_attention_without_dropout_is_not_random_and_its_results_are_not_saved():
    def kernel(query, key, value, dropout_p=0.0, *args, **kwargs):
        unused = [query.new_empty(0) for _ in range(3)]
        return (query @ key.mT).softmax(-1) @ value, query.sum(-1), None, None, 4, 4, *unused

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", kernel, "PrivateUse1")
    x = torch.randn(1, 2, 4, 8).to(DEVICE)
    with gradcapture.capture(tensors=True, strict=True) as cap:
        for dropout in (0.0, 0.5):
            torch.ops.aten._scaled_dot_product_flash_attention(x, x, x, dropout)
    plain, dropping = cap.graph.nodes
    assert (plain.rng, plain.saved) == (None, ()) and dropping.rng and dropping.saved
