"""The recorder's quick way, against the one that records each op at once."""

import itertools
import threading

import pytest
import single_cases
import torch
from both_ways import assert_both_ways_agree, second_step
from launching import JOBS, torchrun
from random_aliasing import Program, inputs
from torch.overrides import TorchFunctionMode

import gradcapture
from gradcapture.record.tape.sources import Sources
from gradcapture.record.tape.values import ValueTable

CASES = ["checkpoint_reentrant", "checkpoint_selective", "autocast", "grad_scaler", "foreach", "closure", "tied"]
CASES += ["several_models", "double_backward", "sparse", "complex_numbers"]


# An LSTM's workspace has bytes that nothing sets, so its fingerprints differ from run to run.
@pytest.mark.parametrize(("name", "stats"), [*itertools.product(CASES, ["none", "ops"]), ("recurrent", "params")])
def test_a_way_to_train_gives_the_same_graph(name, stats):
    assert_both_ways_agree(second_step(single_cases.CASES[name]), stats)


def test_parallel_ways_to_train_give_the_same_graphs(tmp_path):
    cases = "ddp_bucket_views", "zero", "fsdp1_mixed", "fsdp2", "tp", "megatron", "one_f_one_b", "moe"
    assert "moe ops" in torchrun(JOBS / "both_ways.py", *cases, cwd=tmp_path).stderr


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_of_views_and_writes_gives_the_same_graph(seed):
    def train(settings):
        model, given = Program(seed, train=seed % 2 == 1), inputs(seed, train=seed % 2 == 1)
        with gradcapture.capture(model, **settings) as cap:
            result = model(*given)[0]
            if seed % 2:
                result.sum().backward()
        return cap.graph

    assert_both_ways_agree(train, ["params", "ops"][seed // 2 % 2])


@pytest.mark.parametrize("stats", ["none", "ops"])
def test_unusual_arguments_and_results_give_the_same_graph(stats):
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

    assert_both_ways_agree(train, stats)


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


def test_an_op_with_no_python_code_above_it_has_no_line():
    """As on an accelerator's backward thread."""
    assert Sources(None, with_text=False).line(skip=10_000) is None
