import pytest
from graphs import build_graph

from gradcapture.analysis.flow import Flow
from gradcapture.analysis.hints import find_hints


def hints_of(program):
    return find_hints(Flow(build_graph(program)))["layer.weight"]


@pytest.mark.parametrize(
    "op, is_norm",
    [
        ("aten.native_layer_norm", True),
        ("aten._fused_rms_norm", True),
        ("apex.fused_layer_norm_affine_fwd", True),
        ("aten.linalg_vector_norm", False),
        ("aten.mul.Tensor", False),
    ],
)
def test_a_norm_is_known_by_its_op(op, is_norm):
    assert hints_of(lambda g: g.op(op, g.input("x"), g.parameter("layer.weight", (4,)))).norm is is_norm


@pytest.mark.parametrize("dim, is_split", [(-1, True), (1, True), (0, False)])
def test_results_that_are_joined_along_features_come_from_a_shard(dim, is_split):
    def step(g):
        gathered = g.tensor()
        g.collective("all_gather", g.op("aten.mm", g.input("x"), g.parameter("layer.weight")), gathered)
        g.op("aten.cat", [gathered], dim)

    assert hints_of(step).split is is_split
