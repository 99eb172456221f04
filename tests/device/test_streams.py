"""The recorder reads a tensor only on a stream that has waited for it. On the stand-in, any other read is wrong."""

import pytest
import torch
from accelerator import DEVICE, on_device, on_standin
from torch import nn

import gradcapture
from gradcapture.ir import StreamWait
from gradcapture.torchapi.fingerprint.device import fingerprint


def tools():
    module = torch.get_device_module(DEVICE)
    x = torch.ones(4, device=DEVICE)
    module.synchronize()
    return module, module.Stream(), x


@pytest.mark.parametrize("settings", [{"stats": "params"}, {"tensors": True}])
@on_device
def test_a_marker_is_measured_once_its_stream_has_waited(settings):
    module, side, x = tools()
    with gradcapture.capture(strict=True, **settings) as cap:
        y = x + 1
        side.wait_stream(module.current_stream())
        with module.stream(side):
            z = gradcapture.log_tensor(y * 2, "on its stream")
            never_waited_for = side.record_event(), y * 3
        gradcapture.log_tensor(z, "early")
        gradcapture.log_tensor(never_waited_for[1], "never")
        module.current_stream().wait_event(never_waited_for[0])
        z.zero_()
    graph = cap.graph
    sums = {name: marker.stats and marker.stats.sum for name, (marker,) in graph.markers.items()}
    assert sums == {"on its stream": 16, "early": 16, "never": None}
    assert [node.stream for node in graph.nodes] == [0, 1, 1, 0]
    assert graph.stream_waits == [StreamWait(1, 1, 0, 1), StreamWait(3, 0, 1, 2)]
    assert graph.complete and ("tensors" not in settings or gradcapture.replay(graph).ok)


@on_device
def test_a_side_stream_must_wait_for_the_main_one_too():
    module, side, x = tools()
    with gradcapture.capture(strict=True) as cap:
        y = x + 1
        with module.stream(side):
            gradcapture.log_tensor(y, "y")
        y.mul_(2)
    assert cap.graph.markers["y"][0].stats.sum == 8


@on_device
def test_an_op_is_on_the_stream_of_its_device_whichever_argument_is_the_hosts():
    module, side, x = tools()
    with gradcapture.capture(strict=True) as cap:
        scale, y = torch.ones(()), x + 1
        side.wait_stream(module.current_stream())
        with module.stream(side):
            made = [scale * y, torch.full_like(scale, 3, device=DEVICE), scale.to(DEVICE)]
        for tensor in made:
            gradcapture.log_tensor(tensor, "made")
        module.current_stream().wait_stream(side)
    assert [node.stream for node in cap.graph.nodes] == [0, 0, 1, 1, 1]
    assert [marker.stats.sum for marker in cap.graph.markers["made"]] == [8, 3, 1]


def train_across_steps(on_side, settings):
    """With "batch" a side stream begins each step. With "update" the next step's first layer waits for one."""
    module, side, _ = tools()
    main = module.current_stream()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(DEVICE)
    model.register_buffer("count", torch.zeros((), device=DEVICE))
    model[0].register_forward_pre_hook(lambda *_: main.wait_stream(side))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradcapture.attach(config={"dir": f"{on_side}{len(settings)}", "formats": [], "strict": True, **settings}):
        for step in range(4):
            with module.stream(side if on_side == "batch" else main):
                x = torch.full((2, 4), step + 1.0).to(DEVICE, non_blocking=True)
            if on_side == "batch":
                main.wait_stream(side)
            model(x).sum().backward()
            if on_side == "update":
                side.wait_stream(main)
            with module.stream(side if on_side == "update" else main):
                optimizer.step()
            model.count += 1
            optimizer.zero_grad()
    return gradcapture.load(f"{on_side}{len(settings)}").graph(0, 2)


@on_device
def test_what_the_step_before_wrote_is_read_where_the_job_has_waited_for_it():
    def hashes(graph):
        states = graph.parameters | graph.buffers
        return {name: (state.stats.hash, state.after.stats.hash) for name, state in states.items()}

    expected = hashes(train_across_steps("nothing", {}))
    for on_side in ("batch", "update"):
        assert hashes(train_across_steps(on_side, {})) == expected
        graph = train_across_steps(on_side, {"tensors": True})
        assert graph.complete and gradcapture.replay(graph).ok
        assert {node.stream for node in graph.nodes if node.module} == {0}


@on_device
def test_a_parameter_that_no_op_uses_is_read_before_the_update():
    model = nn.Linear(4, 1, device=DEVICE)
    model.spare = nn.Parameter(torch.ones(3, device=DEVICE))
    with gradcapture.capture(model, strict=True) as cap:
        model(torch.ones(4, device=DEVICE)).backward()
        with torch._C._DisableTorchDispatch():  # as an extension's kernel
            model.spare.data.mul_(2)
    spare = cap.graph.parameters["spare"]
    assert (spare.stats.sum, spare.after.stats.sum) == (3, 6)


@on_device
def test_a_wait_out_of_sight_shows_in_the_jobs_next_use():
    module, side, x = tools()
    with gradcapture.capture(strict=True) as cap:
        x + 0
        with module.stream(side):
            y = x + 1
        gradcapture.log_tensor(y, "y")
        torch.accelerator.current_stream().wait_stream(side)
        y.mul_(2)
    assert cap.graph.markers["y"][0].stats.sum == 8 and cap.graph.stream_waits == []


@pytest.mark.parametrize("sync", ["event", "stream", "device", "item", "none"])
@on_device
def test_a_non_blocking_copy_to_the_host_is_read_after_a_sync(sync):
    module, _, x = tools()
    with gradcapture.capture(tensors=True, strict=True) as cap:
        copy = gradcapture.log_tensor((x + 1).to("cpu", non_blocking=True), "copy")
        stream = module.current_stream()
        syncs = {"event": stream.record_event().synchronize, "stream": stream.synchronize, "item": x[0].item}
        {**syncs, "device": module.synchronize, "none": copy.dim}[sync]()
    (marker,) = cap.graph.markers["copy"]
    assert (marker.stats and marker.stats.sum) == (None if sync == "none" else 8)
    assert cap.graph.complete and gradcapture.replay(cap.graph).ok


@on_device
def test_a_batch_that_a_side_stream_prefetches():
    module, side, _ = tools()
    model, batch = nn.Linear(4, 1, device=DEVICE), torch.full((2, 4), 3.0)
    with gradcapture.capture(model, strict=True) as cap:
        with module.stream(side):
            fetched = batch.to(DEVICE, non_blocking=True)
        gradcapture.log_tensor(fetched, "fetched")
        module.current_stream().wait_stream(side)
        model(fetched)
    assert cap.graph.markers["fetched"][0].stats.sum == cap.graph.inputs["input"].stats.sum == 24


@on_device
def test_gradients_that_a_side_stream_computes():
    module, side, x = tools()
    model = nn.Linear(4, 2, device=DEVICE)
    with gradcapture.capture(model, strict=True) as cap:
        side.wait_stream(module.current_stream())
        with module.stream(side):
            y = model(x)
        module.current_stream().wait_stream(side)
        y.square().sum().backward()
    assert cap.graph.gradients["weight"].stats.hash == fingerprint(model.weight.grad).hash


@pytest.mark.parametrize("wait_is_seen", [False, True])
@on_device
def test_an_update_that_itself_waits_for_the_gradients(wait_is_seen):
    module, side, x = tools()
    main = module.current_stream() if wait_is_seen else torch.accelerator.current_stream()

    class Waiting(torch.optim.Optimizer):
        def step(self):
            main.wait_stream(side)
            model.weight.data.sub_(model.weight.grad.mul_(10))

    model = nn.Linear(4, 1, bias=False, device=DEVICE)
    with gradcapture.capture(model, strict=True) as cap:
        model(x).backward()
        side.wait_stream(module.current_stream())
        with module.stream(side):
            model.weight.grad.div_(2)
        Waiting(model.parameters(), {}).step()
    assert cap.graph.gradients["weight"].stats.sum == 2


@on_standin
def test_a_model_on_two_devices():
    first, second = nn.Linear(4, 4, device="standin:0"), nn.Linear(4, 1, device="standin:1")
    x = torch.ones(2, 4, device="standin:0")
    with gradcapture.capture(nn.ModuleList([first, second]), tensors=True, strict=True) as cap:
        second(first(x).to("standin:1")).sum().backward()
    assert cap.graph.gradients["0.weight"].stats.hash == fingerprint(first.weight.grad).hash
    assert cap.graph.gradients["1.weight"].stats.hash == fingerprint(second.weight.grad).hash
    assert cap.graph.complete and gradcapture.replay(cap.graph).ok
