"""The recorder's quick way, against the one that records each op at once."""

import itertools
import threading
from collections import Counter

import pytest
import torch
from launching import JOBS
from msgspec import Struct, structs
from random_aliasing import Program, inputs
from torch.overrides import TorchFunctionMode

import gradcapture
from gradcapture.ir import Storage
from gradcapture.record.backlog import Backlog
from gradcapture.record.ops import Ops
from gradcapture.record.values import ValueTable

CASES = ["checkpoint_reentrant", "checkpoint_selective", "autocast", "grad_scaler", "foreach", "closure", "tied"]
CASES += ["several_models", "double_backward", "sparse", "complex_numbers"]


def plain(item):
    """All that a part of a graph holds, in a form that compares by content."""
    if isinstance(item, Storage):
        return item.id, item.nbytes, item.device, item.external, item.freed
    if isinstance(item, Struct):
        return plain(structs.astuple(item))
    if isinstance(item, list | tuple):
        return [plain(each) for each in item]
    return {key: plain(each) for key, each in item.items()} if isinstance(item, dict) else repr(item)


def assert_both_ways_agree(train, monkeypatch, stats):
    """`train(settings)` returns a graph."""
    graphs, at_once, after = [], Counter(), Ops.after
    for quick in (True, False):
        with monkeypatch.context() as patch:
            patch.setattr(Ops, "after", lambda *args, quick=quick: at_once.update([quick]) or after(*args))
            if not quick:
                patch.setattr(Backlog, "takes", lambda *args: False)
                patch.setattr(Backlog, "later", lambda *args: False)
            torch.manual_seed(0)
            graphs.append(train({"formats": [], "strict": True, "stats": stats}))
    quick, slow = ([*graph.nodes, *graph.snapshots(), *graph.calls, *graph.gaps] for graph in graphs)
    assert at_once[True] < at_once[False]
    for ours, expected in zip(quick, slow, strict=True):
        assert plain(ours) == plain(expected), expected


# An LSTM's workspace has bytes that nothing sets, so its fingerprints differ from run to run.
@pytest.mark.parametrize(("name", "stats"), [*itertools.product(CASES, ["none", "ops"]), ("recurrent", "params")])
def test_a_way_to_train_gives_the_same_graph(name, stats, monkeypatch):
    monkeypatch.syspath_prepend(JOBS)
    from single_cases import CASES

    def train(settings):
        step, _ = CASES[name]()
        step(0)
        with gradcapture.capture(**settings) as cap:
            step(1)
        return cap.graph

    assert_both_ways_agree(train, monkeypatch, stats)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_of_views_and_writes_gives_the_same_graph(seed, monkeypatch):
    def train(settings):
        model, given = Program(seed, train=seed % 2 == 1), inputs(seed, train=seed % 2 == 1)
        with gradcapture.capture(model, **settings) as cap:
            result = model(*given)[0]
            if seed % 2:
                result.sum().backward()
        return cap.graph

    assert_both_ways_agree(train, monkeypatch, ["params", "ops"][seed // 2 % 2])


@pytest.mark.parametrize("stats", ["none", "ops"])
def test_unusual_arguments_and_results_give_the_same_graph(stats, monkeypatch):
    def train(settings):
        with gradcapture.capture(**settings) as cap:
            x = torch.ones(3, 4)
            for number in (1, 1.0, True, 0.0, -0.0, 1j):
                x * number
            torch.add(x, 1, out=torch.zeros(0)).t_().mul_(2)
            torch._neg_view(x).clone(), (x * 1j).conj().imag.clone(), x.to_sparse().to_dense(), x.to("meta") + 1
            torch.zeros(300, 300).add_(1), x.sum().item(), x.sort(), x[[0, 2]], x.to(torch.float8_e5m2)
            torch.nested.as_nested_tensor([x, x[:2]]).relu().unbind()
            with torch.inference_mode():
                x.contiguous(), x.t().reshape(-1), x.to(torch.float64)
            x.data = x.t()
            with pytest.raises(RuntimeError):
                x @ x
            x + 1
        return cap.graph

    assert_both_ways_agree(train, monkeypatch, stats)


def test_a_torch_function_mode_does_not_see_the_recorder_look():
    class Listing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    seen = []
    with gradcapture.capture(formats=[], strict=True) as cap:
        x = torch.ones(2, requires_grad=True)
        backward, one = x.sum().grad_fn, torch.ones(())
        with Listing():
            backward(one)  # its op comes from C++, so the mode is still on beneath it
    assert cap.graph.nodes[-1].op == "aten.expand.default" and not {"untyped_storage", "stride"} & set(seen)


def test_an_interrupt_between_an_op_and_its_note_ends_the_graph_there(monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    with gradcapture.capture(formats=[], strict=True) as cap:
        x = torch.ones(2).relu()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(ValueTable, "_meet", interrupted)
            x.tanh()
        x.sin()
    assert [node.op for node in cap.graph.nodes] == ["aten.ones.default", "aten.relu.default"]
    assert [gap.kind for gap in cap.graph.gaps] == ["unfinished"]


def test_callbacks_on_several_threads_at_once_keep_their_dataflow():
    def chain(future):
        x = torch.full((2,), float(future.value()))
        for _ in range(300):
            x = x + future.value()

    with gradcapture.capture(formats=[], strict=True) as cap:
        futures = [torch.futures.Future() for _ in range(4)]
        for future in futures:
            future.add_done_callback(chain)
        threads = [threading.Thread(target=future.set_result, args=(n,)) for n, future in enumerate(futures)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
    adds = [node for node in cap.graph.nodes if node.op == "aten.add.Tensor"]
    assert len(adds) == 1200 and cap.graph.complete
    assert all([each.args[1] for each in cap.graph.producers(node)] == [node.args[1]] for node in adds)
