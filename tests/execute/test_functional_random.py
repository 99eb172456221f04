"""On new inputs, every runnable form of a random program does what eager does."""

import pytest
import torch
from random_aliasing import Program, inputs

import gradcapture
from gradcapture.passes.validate import validate
from gradcapture.torchapi.operators import find_operator


def run(model, x, y, train):
    everything, last = model(x, y)
    if train:
        everything.square().sum().backward()
    return everything, last


def forms(graph):
    functional, copies = gradcapture.functionalize(graph), gradcapture.functionalize(graph, remove_views=True)
    validate(functional)
    validate(copies)
    assert not [node for node in functional.nodes if find_operator(node.op)._schema.is_mutable]
    assert not [node for node in functional.nodes if set(node.writes) & set(node.inputs)]
    assert not [node for node in copies.nodes if find_operator(node.op).is_view]
    return {"recorded": graph, "functional": functional, "no views": copies}


@pytest.mark.filterwarnings("ignore::gradcapture.GradcaptureWarning")
@pytest.mark.slow
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_graphs_agree_with_eager_on_new_inputs(seed, train):
    torch.manual_seed(seed)
    model = Program(seed, train)
    made_in_step = seed % 15 in (0, 5)
    given = inputs(seed, train)
    with gradcapture.capture(model, formats=[], stats="none") as cap:
        run(model, *(inputs(seed, train) if made_in_step else given), train)

    def fresh():
        torch.manual_seed(1000 + seed)
        return Program(seed, train), *inputs(seed, train)

    eager, eager_x, eager_y = fresh()
    expected = run(eager, eager_x, eager_y, train)
    draws = any(node.op.startswith(("aten.uniform_", "aten.bernoulli_")) for node in cap.graph.nodes)
    for form, graph in forms(cap.graph).items():
        if form == "no views" and draws:
            continue  # Numbers are drawn in memory order, which copies do not keep.
        module = gradcapture.to_fx(graph)
        model, x, y = fresh()
        got = module(x, y, **model.state_dict())
        tolerance = {"rtol": 1e-9, "atol": 1e-9} if form == "no views" else {"rtol": 0, "atol": 0}
        actual = {"x": x, "y": y, "state": model.state, "weight": model.weight.detach()}
        wanted = {"x": eager_x, "y": eager_y, "state": eager.state, "weight": eager.weight.detach()}
        actual["outputs"] = (got["output.0"], got["output.1"]) if train else got
        wanted["outputs"] = expected
        if train:
            actual["gradient"], wanted["gradient"] = got["weight.grad"], eager.weight.grad
        torch.testing.assert_close(actual, wanted, **tolerance, msg=lambda text, form=form: f"{form}: {text}")
