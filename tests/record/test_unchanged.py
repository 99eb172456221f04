"""Promise 1: training is unchanged. tests/test_matrix.py shows it for every way to train."""

import errno
import gc
import importlib
import random
import shutil
import threading
import warnings
import weakref

import numpy
import pytest
import torch
import torch.distributed as dist
from launching import python
from torch import nn
from torch.nn import functional as F
from torch.optim import optimizer as optimizers
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.flop_counter import FlopCounterMode

import gradcapture
from gradcapture import GradcaptureError, GradcaptureWarning
from gradcapture.record.tape.values import ValueTable
from gradcapture.store.stream import ChunkWriter
from gradcapture.torchapi import effects


def train(config=None, during=lambda index: None):
    torch.manual_seed(0), random.seed(0), numpy.random.seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    hook = config and gradcapture.attach(model, optimizer, {"dir": "out", "formats": [], **config})
    losses = []
    try:
        for index in range(4):
            loss = gradcapture.log_tensor(model(torch.randn(3, 4)), "out").pow(2).mean()
            during(index)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    finally:
        if hook:
            hook.close()
    draws = torch.rand(1).item(), random.random(), numpy.random.rand()
    return losses, [param.tolist() for param in model.parameters()], draws


def process_state():
    owners = nn.Module, torch.Tensor, torch.optim.Optimizer, torch.amp.GradScaler, torch.inference_mode, torch._C.Future
    owners += (
        dist.Work,
        dist.ProcessGroup,
        torch.autograd.Variable,
        torch.cuda.CUDAGraph,
        *torch.autograd.Function.__mro__,
    )
    owners += (torch.autograd.function.BackwardCFunction,)
    hooks = optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks
    callables = [{name: item for name, item in vars(owner).items() if not name.startswith("__s")} for owner in owners]
    return callables, [dict(each) for each in hooks], torch.autograd._make_grads, _get_current_dispatch_mode_stack()


@pytest.mark.parametrize("config", [{"stats": "none"}, {"stats": "ops", "tensors": True, "steps": "all"}])
def test_losses_weights_and_random_streams_are_the_same_and_nothing_is_left_behind(config):
    plain = train()
    before, threads = process_state(), threading.active_count()
    assert train({**config, "strict": True}) == plain
    assert process_state() == before and threading.active_count() == threads


def test_no_tensor_is_kept_alive():
    model = nn.Linear(4, 4)
    gc.disable()
    try:
        with gradcapture.capture(stats="ops", tensors=True, strict=True):
            x = torch.randn(2, 4)
            hidden = gradcapture.log_tensor(model(x), "hidden")
            hidden.sin().sum().backward()
            memory = [weakref.ref(tensor.untyped_storage()) for tensor in (x, hidden, model.weight.grad)]
            del x, hidden
            model.zero_grad()
            assert [each() for each in memory] == [None] * 3
    finally:
        gc.enable()
    assert not model.weight._post_accumulate_grad_hooks


def test_a_finished_capture_does_not_hold_the_model():
    model = nn.Linear(4, 4)
    gc.disable()
    try:
        with gradcapture.capture(model, strict=True) as cap:
            model(torch.ones(4)).sum().backward()
        memory = weakref.ref(model.weight.untyped_storage())
        del model
        assert memory() is None and cap.graph.complete
    finally:
        gc.enable()


def test_a_finished_step_leaves_nothing_for_the_garbage_collector():
    def tables():
        return sum(type(item) is ValueTable for item in gc.get_objects())

    train({"dir": "first"})  # what torch imports during a process's first step can hold on to that step
    gc.collect()
    before = tables()
    gc.disable()
    try:
        train({"steps": [0, 1, 2]})
        assert tables() <= before
    finally:
        gc.enable()


DEEP = """
import threading, weakref, torch, gradcapture

def step():
    x = torch.ones(2, requires_grad=True)
    first = weakref.ref(x)
    with gradcapture.capture(formats=[], strict=True):
        for _ in range(8000):
            x = x * 1.0 + x * 0.0
        x.sum().backward()
    del x
    print(first() is None)

threading.stack_size(1 << 20)
thread = threading.Thread(target=step)
thread.start()
thread.join()
"""


def test_a_deep_graph_is_freed_at_once_and_without_overflowing_the_stack(tmp_path):
    assert python("-c", DEEP, cwd=tmp_path).stdout == "True\n"


def test_torchs_profiler_can_run_at_the_same_time():
    plain = train()
    with torch.profiler.profile() as profile:
        assert train({"strict": True}) == plain
    assert any(event.name == "aten::addmm" for event in profile.events())
    assert gradcapture.load("out").graph(0, 2).complete


def test_other_modes_see_none_of_our_ops_and_need_not_nest_with_ours():
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    model, counts = nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradcapture.attach(model, optimizer, {"dir": "out", "stats": "ops", "steps": [0], "strict": True}):
        for _ in range(2):
            seen = []
            with FlopCounterMode(display=False) as flops, Count():  # ours begins inside these, and outlives them
                gradcapture.log_tensor(model(torch.ones(2, 4)), "out").sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            counts.append((seen, flops.get_total_flops()))
    assert counts[0] == counts[1] and not _get_current_dispatch_mode_stack()
    assert gradcapture.load("out").graph().nodes[-1].phase == "optimizer"


def test_a_capture_inside_another_gives_two_whole_graphs():
    model, before = nn.Linear(2, 2), process_state()
    with gradcapture.capture(model, strict=True) as outer, gradcapture.capture(model, strict=True) as inner:
        gradcapture.log_tensor(model(torch.ones(2)), "y").sum().backward()
    first, second = ([(n.op, n.phase, n.source) for n in cap.graph.nodes if n.writes] for cap in (outer, inner))
    assert first == second and set(outer.graph.markers) == set(inner.graph.markers) == {"y", "y.grad"}
    assert process_state() == before


def full_disk(monkeypatch):
    def write(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(ChunkWriter, "_append", write)


def recorder_bug(monkeypatch):
    monkeypatch.setattr(ValueTable, "resolve", lambda *args: 1 / 0)


def vanished_folder(monkeypatch):
    shutil.rmtree("out")


@pytest.mark.parametrize("when", [0, 1])
@pytest.mark.parametrize("fault", [full_disk, recorder_bug, vanished_folder])
def test_our_own_failure_stops_the_capture_with_one_warning_and_not_the_job(fault, when, monkeypatch):
    plain = train()
    before = process_state()
    with pytest.warns(GradcaptureWarning) as caught:
        assert train({"steps": [0, 2, 3]}, lambda index: index == when and fault(monkeypatch)) == plain
    assert len(caught) == 1 and "capture was stopped" in str(caught[0].message)
    assert process_state() == before


def test_a_stopped_capture_says_so_even_when_warnings_are_errors(monkeypatch, capsys):
    with warnings.catch_warnings(action="error", category=GradcaptureWarning):
        train({"steps": [0]}, lambda index: recorder_bug(monkeypatch))
    assert "ZeroDivisionError" in capsys.readouterr().err
    (gap,) = gradcapture.load("out").graph().gaps
    assert "ZeroDivisionError" in gap.message


def test_strict_raises_instead(monkeypatch):
    with pytest.raises(GradcaptureError, match="No space left"):
        train({"strict": True}, lambda index: full_disk(monkeypatch))
    assert not _get_current_dispatch_mode_stack()


SENSITIVE = {
    "prod": lambda x: x[0].prod(),
    "cumprod": lambda x: x.cumprod(0),
    "masked_fill": lambda x: x.masked_fill(x > 0, x[0, 0]),
    "norm": lambda x: [torch.linalg.matrix_norm][0](x.detach(), "nuc") * x,  # a callee that cannot be looked up
    "batch of one": lambda x: x[:, None] @ x.detach()[None],
    "wider dtype": lambda x: F.binary_cross_entropy_with_logits(x.bfloat16(), (x > 0).bfloat16(), x[0].detach()),
}
UNAFFECTED = [
    lambda x: x.masked_fill(x > 0, torch.tensor(2.0)),
    lambda x: torch.linalg.svdvals(x),
    lambda x: x.detach()[:, None] @ x[None],
    lambda x: x.detach()[None] @ x.detach().view(4, 40, 10) * x[0, 0],
    lambda x: x.detach()[None].squeeze(0) @ x,
    lambda x: F.binary_cross_entropy_with_logits(x, (x > 0).float(), x[0].detach(), pos_weight=x[1].detach()),
    lambda x: torch.linalg.svd(x.detach()).S * x.norm(),
    lambda x: torch.linalg.eigh(x.detach()).eigenvalues * x,
    lambda x: x.max() + x.median() + torch.linalg.slogdet(x)[1],
]


def value_and_gradient(op):
    x = torch.randn(40, 40, generator=torch.Generator().manual_seed(0)).requires_grad_()
    y = op(x)
    y.square().sum().backward()
    return y.tolist(), x.grad.tolist()


@pytest.mark.parametrize("name", SENSITIVE)
def test_an_op_whose_bits_a_mode_can_change_warns_and_is_a_gap(name):
    with pytest.warns(GradcaptureWarning, match=name), gradcapture.capture() as cap:
        value_and_gradient(SENSITIVE[name])
    assert [gap.kind for gap in cap.graph.gaps] == ["changed_result"]


@pytest.mark.parametrize("op", UNAFFECTED)
def test_their_neighbours_are_bit_equal_and_raise_no_alarm(op):
    with gradcapture.capture() as cap:
        captured = value_and_gradient(op)
    assert captured == value_and_gradient(op) and cap.graph.complete


@pytest.mark.parametrize("given", [False, True])
def test_ddp_that_we_let_go_of_last_does_not_take_its_process_group_with_it(given):
    """A reducer that frees a gloo group can deadlock. This job avoids that, by dropping its model first."""

    class Witness:
        def __del__(self):
            group_outlived_reducer.append(group() is not None)

    importlib.import_module("torch._dynamo")  # DDP would, and that holds on to the default group if there is one
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    group, group_outlived_reducer = weakref.ref(dist.group.WORLD), []
    gc.disable()
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with gradcapture.attach(model if given else None, optimizer, {"steps": "all", "formats": [], "strict": True}):
            model(torch.ones(2)).backward()
            optimizer.step()
            model.witness = Witness()  # attributes are freed in order, so this one after the reducer
            del model
            dist.destroy_process_group()
        assert group_outlived_reducer == [True] and group() is None
    finally:
        gc.enable()
        if dist.is_initialized():
            dist.destroy_process_group()


def test_a_hook_does_not_hold_the_accelerator(tmp_path):
    job = """
import weakref, accelerate, gc, torch, gradcapture
accelerator = accelerate.Accelerator(cpu=True)
model = torch.nn.Linear(2, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
hook = gradcapture.attach(accelerator, config={"steps": [0], "formats": []})
accelerator.backward(model(torch.ones(2)))
optimizer.step()
memory = weakref.ref(model.weight.untyped_storage())
del accelerator, model, optimizer
gc.collect()
print(memory() is None)
"""
    assert python("-c", job, cwd=tmp_path).stdout == "True\n"


def test_a_fault_on_first_meeting_an_operator_stops_only_the_capture(monkeypatch):
    def fail(func):
        raise KeyError("no schema")

    plain = train()
    monkeypatch.setattr(effects, "_known", {})
    monkeypatch.setattr(effects, "_work_out", fail)
    with pytest.warns(GradcaptureWarning, match="no schema") as seen:
        assert train({"steps": [0, 1]}) == plain
    assert len(seen) == 1
