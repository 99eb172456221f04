"""Sync and clipping within the phase "other", in real steps on a group of one rank."""

import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

import gradcapture
from gradcapture.cli import main


@pytest.fixture(autouse=True)
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sync_each(grads):
    for grad in grads:
        dist.all_reduce(grad)
        grad.div_(2)


def sync_flat(grads):
    flat = torch.cat([grad.flatten() for grad in grads]) / 2
    dist.all_reduce(flat)
    for grad, part in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
        grad.copy_(part.view_as(grad))


def log(grads):
    norm = sum(grad.norm() for grad in grads)
    dist.all_reduce(norm)
    (grads[0] / norm).clamp(0, 1).sum()


def halve(grads):
    torch._foreach_mul_(grads, 0.5)


def clip_norm(grads):
    nn.utils.clip_grad_norm_([with_gradient(grad) for grad in grads], 0.01)


def clip_norm_foreach(grads):
    nn.utils.clip_grad_norm_([with_gradient(grad) for grad in grads], 0.01, foreach=True)


def clip_value(grads):
    nn.utils.clip_grad_value_([with_gradient(grad) for grad in grads], 0.01)


def clip_through_python(grads):
    squares = sum(grad.pow(2).sum() for grad in grads)
    dist.all_reduce(squares)
    torch._foreach_mul_(grads, 0.01 / squares.item() ** 0.5)


def with_gradient(grad):
    holder = torch.empty_like(grad)
    holder.grad = grad
    return holder


PURPOSES = {"sync": "sync", "clip": "clip", "log": None, "halve": None}
"""By the first word of the function that runs an op."""


def record(*actions):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradcapture.capture(model, dir="out", strict=True, formats=[]) as cap:
        model(torch.ones(2, 4)).sum().backward()
        for action in actions:
            with torch.profiler.record_function(action.__name__):
                action([param.grad for param in model.parameters()])
        optimizer.step()
    return cap.graph


@pytest.mark.parametrize(
    "actions",
    [
        (sync_each, clip_norm),
        (sync_flat, log, clip_norm_foreach, log),
        (sync_each, clip_through_python),
        (halve, clip_value),
        (halve, log),
    ],
    ids=lambda actions: "-".join(action.__name__ for action in actions),
)
def test_each_op_has_the_purpose_of_the_code_that_ran_it(actions):
    graph = record(*actions)
    working = [node for node in graph.nodes if node.phase == "other" and node.writes]
    assert {node.scope for node in working} == {action.__name__ for action in actions}
    for node in working:
        assert graph.purposes.get(node.id) == PURPOSES[node.scope.partition("_")[0]], node
    assert all(graph.node(id).phase == "other" for id in graph.purposes)


def test_info_and_the_formats_show_the_purposes(capsys):
    record(sync_each, clip_value)
    main(["info", "out"])
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert ["of", "which", "sync"] in rows and ["of", "which", "clip"] in rows
    main(["show", "out", "--format", "json"])
    purposes = {node["op"]: node["purpose"] for node in json.loads(capsys.readouterr().out)["nodes"]}
    assert (purposes["c10d.allreduce_.default"], purposes["aten.addmm.default"]) == ("sync", None)


def collective_modules(model, call):
    with gradcapture.capture(model, dir="out", strict=True, formats=[]) as cap:
        call(torch.ones(2, 4)).sum().backward()
    return [node.module for node in cap.graph.nodes if node.phase == "backward" and (node.collective or node.wait)]


def test_a_buckets_all_reduce_belongs_to_the_whole_model():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    assert collective_modules(model, nn.parallel.DistributedDataParallel(model)) == ["", ""]


@pytest.mark.parametrize("stats", ["none", "ops"])
def test_a_comm_hooks_ops_belong_to_the_whole_model(stats):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    with gradcapture.capture(model, dir="out", strict=True, formats=[], stats=stats) as cap:
        for _ in range(2):
            wrapped(torch.ones(2, 4)).sum().backward()
    on_halves = [
        node for node in cap.graph.nodes if any(value.dtype == "float16" for value in node.reads + node.writes)
    ]
    assert {"aten._to_copy.default", "aten.copy_.default"} <= {node.op for node in on_halves}
    assert {node.module for node in on_halves} == {""}
    assert [node.module for node in cap.graph.nodes if node.op == "aten.add_.Tensor"] == ["1", "1", "0", "0"]


def test_the_all_reduce_of_one_gradient_belongs_to_its_module():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 1, bias=False))
    for param in model.parameters():
        param.register_post_accumulate_grad_hook(lambda param: dist.all_reduce(param.grad))
    assert collective_modules(model, model) == ["1", "1", "0", "0"]
