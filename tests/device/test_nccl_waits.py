"""NCCL's ways to wait, on two ranks. Where `check` is silent, the job's sums are also right on the stand-in."""

import itertools
import time

import pytest
import torch
import torch.distributed as dist
from accelerator import DEVICE, on_standin, run
from torch import nn

import gradcapture


def launch_all(grads):
    return [dist.all_reduce(grad, async_op=True) for grad in grads]


def blocking(grads):
    for grad in grads:
        dist.all_reduce(grad)


def last_handle(grads):
    launch_all(grads)[-1].wait()


def last_handle_on_stream(grads):
    launch_all(grads)[-1].synchronize()


def last_is_blocking(grads):
    launch_all(grads[:-1])
    dist.all_reduce(grads[-1])


def device_sync(grads):
    launch_all(grads)
    torch.get_device_module(DEVICE).synchronize()


def coalescing(grads, async_ops=True):
    with dist._coalescing_manager(device=grads[0].device, async_ops=async_ops) as manager:
        blocking(grads)
    manager.wait()


def blocking_coalescing(grads):
    coalescing(grads, async_ops=False)


def side_stream(grads):
    module = torch.get_device_module(DEVICE)
    side = module.Stream()
    side.wait_stream(module.current_stream())
    with module.stream(side):
        blocking(grads)
    module.current_stream().wait_stream(side)


def batched(grads, waits=True):
    peer = 1 - dist.get_rank()
    for grad in grads:
        sent, other = grad.clone(), torch.zeros_like(grad)
        works = dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, other, peer)])
        if waits:
            works[-1].wait()
        grad += other


def first_handle(grads):
    launch_all(grads)[0].wait()


def stream_sync(grads):
    launch_all(grads)
    torch.get_device_module(DEVICE).current_stream().synchronize()


def other_group(grads):
    launch_all(grads)
    dist.all_reduce(torch.ones(1, device=DEVICE), group=dist.new_group())


def barrier_on_the_host(grads):
    """A group with a backend for each gives its barrier to gloo."""
    group = dist.new_group(backend=f"cpu:gloo,{DEVICE}:{dist.Backend.default_device_backend_map[DEVICE]}")
    for grad in grads:
        dist.all_reduce(grad, group=group, async_op=True)
    dist.barrier(group)


def barrier(grads):
    launch_all(grads)
    dist.barrier()


def batched_without_wait(grads):
    batched(grads, waits=False)


HEALTHY = [blocking, last_handle, last_handle_on_stream, last_is_blocking, device_sync, coalescing]
HEALTHY += [blocking_coalescing, side_stream, batched, barrier]
FAULTY = [first_handle, stream_sync, other_group, barrier_on_the_host, batched_without_wait]


def training(sync, steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.full((3, 4), 1.0 + dist.get_rank(), device=DEVICE)
    for step in range(steps):
        loss = model(x).square().sum()
        loss.backward()
        sync([param.grad for param in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        yield step, loss.detach()


def weights_arrive_in_the_next_step(device):
    """Rank 0 updates for both, and is late. Each layer waits for its new weight just before it runs."""
    group = dist.new_group(backend="gloo" if device == "cpu" else None)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 2, bias=False)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    works = []

    def wait(*_):
        if works:
            works.pop(0).wait()

    for layer in model:
        layer.register_forward_pre_hook(wait)
    for _ in range(3):
        model(torch.full((3, 4), 1.0 + dist.get_rank(), device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0 if dist.get_rank() else 0.2)
        works += [dist.broadcast(param.data, 0, group=group, async_op=True) for param in model.parameters()]
    for work in works:
        work.wait()


def run_every_way():
    for place, device in {"host": "cpu", "device": DEVICE}.items():
        with gradcapture.attach(config={"dir": place, "formats": [], "strict": True, "tensors": True}):
            weights_arrive_in_the_next_step(device)
    for sync in HEALTHY + FAULTY:
        with gradcapture.attach(config={"dir": sync.__name__, "formats": [], "strict": True}):
            list(training(sync, 3))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waits")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run(run_every_way, ranks=2)
    return lambda sync: gradcapture.load(folder / getattr(sync, "__name__", sync))


@pytest.mark.parametrize("sync", HEALTHY)
def test_a_right_wait_is_no_fault_and_the_gradients_are_read_after_it(runs, sync):
    assert gradcapture.check(runs(sync)) == []
    expected = runs(blocking).graph(0, 2).gradients
    for graph in runs(sync).graphs(2):
        assert graph.complete
        assert {name: each.stats.hash for name, each in graph.gradients.items()} == {
            name: each.stats.hash for name, each in expected.items()
        }


@pytest.mark.parametrize("sync", FAULTY)
def test_a_missing_wait_is_the_first_finding(runs, sync):
    first = gradcapture.check(runs(sync))[0]
    assert (first.rule, first.severity) == ("missing-wait", "error")


@pytest.mark.parametrize("place", ["host", "device"])
def test_weights_that_the_step_before_is_still_sending_are_read_after_the_wait(runs, place):
    graphs = runs(place).graphs(2)
    sender, receiver = ({name: each.stats.hash for name, each in graph.parameters.items()} for graph in graphs)
    assert sender == receiver and all(gradcapture.replay(graph).ok for graph in graphs)
    assert {(each.rule, each.severity) for each in gradcapture.check(runs(place))} == {("missing-wait", "note")}


def test_the_backend_of_a_bare_init_is_the_one_that_serves_the_tensor(runs):
    assert {node.collective.backend for node in runs(blocking).graph(0, 0).nodes if node.collective} == {"nccl"}


def hang_in_step_3(settings, sync_every):
    """The ranks' all-reduces differ in size, and none finishes from there on. The host goes on until its next sync."""
    steps = itertools.count()

    def sync(grads):
        blocking(grads)
        if next(steps) == 3:
            torch.standin.stall_collectives()
            dist.all_reduce(torch.ones(1 + dist.get_rank(), device=DEVICE))

    with gradcapture.attach(config={"dir": "out", "steps": "all", "keep": 2, "formats": [], **settings}):
        for step, loss in training(sync, 20):
            if step == 2 or (step + 1) % sync_every == 0:
                loss.item()


@pytest.mark.parametrize(
    ("settings", "last_step"), [({"stats": "none"}, 9), ({"stats": "params"}, 3), ({"tensors": True}, 3)]
)
def test_the_step_that_hangs_stays_on_disk(settings, last_step):
    done = run(hang_in_step_3, settings, 10, ranks=2, device="standin", check=False)
    assert done.returncode != 0 and "Traceback" not in done.stderr
    captured = gradcapture.load("out")
    assert set(range(3, last_step + 1)) <= set(captured.steps) and max(captured.steps) == last_step
    first = gradcapture.check(captured)[0]
    assert (first.rule, first.step) == ("collective-mismatch", 3)


@on_standin
def test_steps_that_the_device_has_finished_are_dropped():
    model = nn.Linear(4, 2, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradcapture.attach(model, optimizer, {"dir": "out", "steps": "all", "keep": 2, "stats": "none"}):
        for _ in range(8):
            loss = model(torch.ones(4, device=DEVICE)).sum()
            loss.backward()
            loss.item()
            optimizer.step()
    assert list(gradcapture.load("out").steps) == [5, 6, 7]  # the last update is still on the device


@on_standin(ranks=2)
def test_a_receive_that_is_posted_for_the_next_step_holds_up_nothing():
    """Each rank sends only in its next step, so a sync of the whole device would never return."""
    peer = 1 - dist.get_rank()
    groups = dist.new_group(), dist.new_group()
    model = nn.Linear(4, 2, device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = torch.zeros(4, device=DEVICE)
    posted = dist.irecv(x, peer, group=groups[peer])
    with gradcapture.attach(model, optimizer, {"dir": "out", "steps": "all", "strict": True, "formats": []}):
        for step in range(3):
            dist.isend(torch.full_like(x, step), peer, group=groups[1 - peer]).wait()
            posted.wait()
            model(x).sum().backward()
            posted = dist.irecv(x, peer, group=groups[peer]) if step < 2 else None
            optimizer.step()
    captured = gradcapture.load(f"out/rank{dist.get_rank()}")
    assert [captured.graph(dist.get_rank(), step).inputs["input"].stats.sum for step in range(3)] == [0, 4, 8]
