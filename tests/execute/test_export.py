"""`to_exported_program`."""

import pytest
import torch
from test_fx import Call, convnet, record, record_call, same, train
from torch import nn

from gradcapture import to_exported_program, to_fx


def reloaded(program, folder):
    torch.export.save(program, folder / "program.pt2")
    return torch.export.load(folder / "program.pt2").module()


def test_a_whole_step_saves_loads_and_trains(tmp_path):
    def fresh(seed):
        torch.manual_seed(seed)
        model = convnet()
        return model, torch.optim.Adam(model.parameters()), torch.randn(5, 2, 5, 5)

    model, optimizer, x = fresh(0)
    graph = record(model, lambda: train(model, optimizer, x))
    loaded = reloaded(to_exported_program(graph), tmp_path)

    eager, optimizer, x = fresh(1)
    loss, gradients = train(eager, optimizer, x)
    model, _, x = fresh(1)
    got = loaded(x, *model.parameters(), *model.buffers())
    same(got["loss"], loss)
    same({name: got[name] for name in gradients}, gradients)
    same(model.state_dict(), eager.state_dict())


def test_guards_survive_saving(tmp_path):
    def function(x):
        return x[x > 0].view(2, 1) * (2 if x.sum() > 0 else 3)

    loaded = reloaded(to_exported_program(record_call(function, torch.tensor([1.0, -1.0, 2.0]))), tmp_path)
    x = torch.tensor([-1.0, 3.0, 4.0])
    same(loaded(x), function(x))
    for other in (torch.ones(3), torch.tensor([1.0, 1.0, -9.0])):
        with pytest.raises(RuntimeError):
            loaded(other)


def test_core_aten_and_literals(tmp_path):
    def function(x):
        return nn.functional.silu(x * torch.tensor([1.0, 2.0])).t()

    program = to_exported_program(record_call(function, torch.randn(3, 2)), "core_aten")
    assert not {"aten.silu.default", "aten.t.default"} & {str(node.target) for node in program.graph.nodes}
    x = torch.randn(3, 2)
    torch.testing.assert_close(reloaded(program, tmp_path)(x), function(x))


def times_four(x):
    with torch.no_grad():
        return x * 4


def nested_grad_modes(x):
    with torch.no_grad():
        a = x + 1
        with torch.enable_grad():
            b = x * 2
            with torch.no_grad():
                c = b - a
    return c, b + a


def nested_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        a = x @ x
        with torch.autocast("cpu", enabled=False):
            b = x @ a.float()
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                c = b @ x
    return a, b, c


def updates_its_input(x):
    with torch.no_grad():
        x[0].relu_()
        return x * 4


@pytest.mark.parametrize("export", [lambda graph: to_exported_program(graph).module(), to_fx], ids=["export", "fx"])
@pytest.mark.parametrize("function", [times_four, nested_grad_modes, nested_autocast, updates_its_input])
def test_exporting_a_capture_of_an_export_changes_nothing(function, export):
    def tensors(result):
        return list(result) if isinstance(result, tuple) else [result]

    module, rounds = Call(function), []
    for _ in range(4):
        module = export(record_call(module, torch.randn(3, 3, requires_grad=True)))
        rounds.append([str(node.target) for node in module.graph.nodes if node.op == "call_function"])
        assert not [child for child in module.children() if isinstance(child, torch.fx.GraphModule)]

        x = torch.randn(3, 3, requires_grad=True)
        eager_x = x.detach().clone().requires_grad_()
        got, expected = tensors(module(x)), tensors(function(eager_x))
        same([x, *got], [eager_x, *expected])
        assert [tensor.requires_grad for tensor in got] == [tensor.requires_grad for tensor in expected]
        for mine, theirs in zip(got, expected, strict=True):
            if mine.requires_grad:
                gradients = [
                    torch.autograd.grad(y.sum(), t, retain_graph=True) for y, t in ((mine, x), (theirs, eager_x))
                ]
                torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)
    assert rounds[0]
    assert rounds[1:] == rounds[:1] * 3


def test_the_callers_autocast_does_not_reach_the_graph():
    module, x = to_fx(record_call(lambda x: x @ x, torch.randn(3, 3))), torch.randn(3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        got = module(x)
    same(got, x @ x)
