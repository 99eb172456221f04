from verdicts import (
    Verdict,
    apply,
    findings_of,
    forward,
    verdicts,
)

from gradcapture.ir import FunctionCall

PRODUCT_LINE = 40


def custom_backward(computes_input_gradient, input_gradient_is_used=False):
    def step(g):
        call = FunctionCall(0, "Linear")
        g.graph.calls.append(call)
        incoming = g.backward(g.loss(forward(g)))
        for_input = None
        if computes_input_gradient:
            product = g.op("aten.mm", incoming, g.tensor(), call=call, line=PRODUCT_LINE)
            for_input = g.op("aten.neg", product, call=call)
        for_weight = g.op("aten.mm", incoming, g.tensor(), call=call)
        call.grad_inputs = (for_input, for_weight)
        if input_gradient_is_used:
            g.graph.input_gradients["x"] = g.snapshot("x", for_input)
        apply(g, for_weight)

    return step


def test_the_waste_is_counted_and_placed_at_its_costliest_op():
    found = findings_of(custom_backward(computes_input_gradient=True))
    assert verdicts(found) == [Verdict("unused-gradient", "advice", [0], [], PRODUCT_LINE)]
    assert "Linear.backward computes a gradient for its input 0" in found[0].message
    assert "2 ops a step, with 128 FLOPs and 128 B of results" in found[0].message


def test_returning_none_is_silent():
    assert findings_of(custom_backward(computes_input_gradient=False)) == []


def test_a_used_gradient_is_silent():
    assert findings_of(custom_backward(computes_input_gradient=True, input_gradient_is_used=True)) == []
