"""Op names, and which ops are random, against torch's tags, schemas and generator."""

import pytest
import torch

import gradcapture
from gradcapture.ir import Node, ops
from gradcapture.ir.randomness import is_random, may_draw, switches


@pytest.mark.parametrize(
    ("op", "stem", "out_of_place"),
    [
        ("aten._to_copy.default", "_to_copy", "_to_copy"),
        ("aten.add_.Tensor", "add_", "add"),
        ("aten.__and__.Tensor", "__and__", "__and__"),
        ("gradcapture.wait", "wait", "wait"),
        ("nameless", "nameless", "nameless"),
    ],
)
def test_a_stem_is_spelled_as_torch_spells_it(op, stem, out_of_place):
    assert (ops.stem(op), ops.out_of_place_stem(op)) == (stem, out_of_place)


def test_an_overload_stays_when_the_stem_changes():
    assert ops.overload("aten.slice.Tensor") == "Tensor"
    assert ops.overload("gradcapture.wait") == ""
    assert ops.with_stem("aten.slice.Tensor", "slice_copy") == "aten.slice_copy.Tensor"


def aten_overloads():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def test_the_tables_answer_for_every_op_that_torch_tags_as_seeded():
    tagged = [str(op) for op in aten_overloads() if torch.Tag.nondeterministic_seeded in op.tags]
    assert len(tagged) > 100
    assert [op for op in tagged if may_draw(op, seeded=True) != may_draw(op, seeded=False)] == []


def test_each_switch_is_where_the_schema_has_it():
    checked = 0
    for op in aten_overloads():
        for switch in switches(str(op)) or ():
            parameter = op._schema.arguments[switch.position]
            assert parameter.name == switch.name, op
            assert not parameter.has_default_value() or parameter.default_value == switch.default, op
            checked += 1
    assert checked > 40


@torch.library.custom_op("test_ops::noisy", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def noisy(x: torch.Tensor, amount: float) -> torch.Tensor:
    return x + amount * torch.randn_like(x) if amount else x.clone()


functional = torch.nn.functional
CALLS = {
    "cauchy_": lambda x: x.clone().cauchy_(),
    "binomial": lambda x: torch.binomial(x * 9, x / 2),
    "rrelu": lambda x: functional.rrelu(-x, training=True),
    "rrelu in eval": lambda x: functional.rrelu(-x),
    "dropout": lambda x: torch.native_dropout(x, 0.5, None),
    "dropout in eval": lambda x: torch.native_dropout(x, 0.5, False),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x, scale=0.5),
    "attention with dropout": lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "another library's": lambda x: noisy(x, 0.5),
    "another library's, turned off": lambda x: noisy(x, 0.0),
    "cummax": lambda x: x.cummax(0),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_random_exactly_if_it_moves_the_generator(name):
    x = torch.ones(1, 2, 4, 8)
    before = torch.get_rng_state()
    with gradcapture.capture(formats=[]) as cap:
        CALLS[name](x)
    assert any(map(is_random, cap.graph.nodes)) == (not torch.equal(before, torch.get_rng_state()))


def test_an_op_of_another_library_is_random_if_its_generator_state_was_kept():
    assert is_random(Node(0, "mine.noise.default", rng="=00"))
    assert not is_random(Node(0, "mine.normal.default"))
