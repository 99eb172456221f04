import pytest
import torch
from slices import record, select
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode, flop_registry

import gradcapture
from gradcapture.analysis.flops import FORMULAS, flops
from gradcapture.errors import ConfigError
from gradcapture.ir import Node, Storage, Value


class Products(nn.Linear):
    def forward(self, x):
        return torch.baddbmm(x, x @ x.transpose(1, 2), super().forward(x))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Products(5, 5), (2, 3, 5)),
        (lambda: nn.Conv1d(4, 6, 3, stride=2), (2, 4, 9)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2, padding=1), (2, 4, 5, 6)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, groups=2), (2, 4, 5, 6)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16), (5, 2, 8)),
    ],
)
def test_flops_are_those_of_torchs_counter(make, shape):
    model, x = make(), torch.randn(shape, requires_grad=True)
    graph = record(model, lambda: model(x).sum().backward())
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    assert gradcapture.cost(graph).flops == counter.get_total_flops() > 0


def test_every_aten_op_that_torch_counts_has_a_formula():
    counted = [str(op) for op in flop_registry if str(op).startswith("aten.")]
    assert [op for op in counted if FORMULAS.get(op) is None] == []


@pytest.mark.parametrize("direction", ["", "_backward"])
def test_attention_kernels_of_accelerators_are_priced_as_torch_prices_them(direction):
    name = f"_scaled_dot_product_flash_attention{direction}"
    shapes = [(2, 4, 5, 6)] * bool(direction) + [(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 6)]
    args = tuple(Value(0, "float32", 4, shape, (0,) * 4, 0, Storage(0, 4, "cuda:0", True)) for shape in shapes)
    expected = flop_registry[getattr(torch.ops.aten, name)](*(torch.empty(shape) for shape in shapes))
    assert flops(Node(id=0, op=f"aten.{name}.default", args=args)) == expected


def test_the_cpus_fused_attention_costs_what_its_products_do():
    def forward_flops(backend):
        with sdpa_kernel(backend), gradcapture.capture(formats=[]) as cap:
            nn.functional.scaled_dot_product_attention(*torch.ones(3, 2, 4, 5, 8))
        assert any("for_cpu" in node.op for node in cap.graph.nodes) == (backend == SDPBackend.FLASH_ATTENTION)
        return gradcapture.cost(cap.graph).flops

    assert forward_flops(SDPBackend.FLASH_ATTENTION) == forward_flops(SDPBackend.MATH) > 0


def test_saved_activations_are_those_that_autograd_keeps():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2), nn.Tanh()), torch.randn(3, 4)
    weights, kept = {parameter.data_ptr() for parameter in model.parameters()}, {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        model(x)
    expected = sum(tensor.nbytes for address, tensor in kept.items() if address not in weights)
    graph = record(model, lambda: model(x).sum().backward())
    assert gradcapture.cost(graph).saved_activation_bytes == expected

    small = select(graph, "2.weight")
    saving = gradcapture.cost(graph) - gradcapture.cost(small)
    assert saving.saved_activation_bytes == x.nbytes + 3 * 8 * 4  # the first layer's input and output
    assert saving.flops == 2 * 3 * 8 * 2 + 2 * 3 * 4 * 8  # the second layer's input gradient, the first's weight's
    assert saving.ops == len(graph.nodes) - len(small.nodes) > 0


@pytest.mark.parametrize("function", [gradcapture.cost, gradcapture.split, lambda x: gradcapture.select(x, "*")])
def test_a_folder_name_is_not_a_graph(function):
    with pytest.raises(ConfigError, match="not a str"):
        function("out")


def flops_of(op, *args):
    """A tuple stands for a tensor of that shape."""

    def convert(item):
        if isinstance(item, list):
            return list(map(convert, item))
        return (
            Value(0, "float32", 4, item, (0,) * len(item), 0, Storage(0, 0, "cpu", True))
            if type(item) is tuple
            else item
        )

    return flops(Node(0, f"aten.{op}.default", tuple(map(convert, args))))


@pytest.mark.parametrize("op", ["_grouped_mm", "_scaled_grouped_mm"])
@pytest.mark.parametrize(
    ("left", "right", "products"),
    [
        ((5, 4), (2, 4, 3), [(2, 4, 3), (3, 4, 3)]),
        ((2, 5, 4), (4, 7), [(5, 4, 3), (5, 4, 4)]),
        ((5, 9), (9, 3), [(5, 4, 3), (5, 5, 3)]),
        ((2, 5, 4), (2, 4, 3), [(5, 4, 3), (5, 4, 3)]),
    ],
)
def test_a_grouped_product_costs_what_its_groups_do(op, left, right, products):
    with FlopCounterMode(display=False) as counter:
        for rows, inner, columns in products:
            torch.ones(rows, inner) @ torch.ones(inner, columns)
    assert flops_of(op, left, right) == counter.get_total_flops()
    assert flops_of("_scaled_mm_v2", (5, 4), (4, 3)) == flops_of("mm", (5, 4), (4, 3)) > 0


def test_cudnns_rnn_costs_what_its_cells_do():
    model = nn.GRU(3, 5, num_layers=2, bidirectional=True)
    x, state = torch.ones(7, 2, 3, requires_grad=True), torch.zeros(4, 2, 5, requires_grad=True)
    with FlopCounterMode(display=False) as forward:
        output, _ = model(x, state)
    with FlopCounterMode(display=False) as backward:
        output.sum().backward()
    weights = [tuple(weight.shape) for weight in model.parameters()]
    assert flops_of("_cudnn_rnn", (7, 2, 3), weights) == forward.get_total_flops()
    assert flops_of("_cudnn_rnn_backward", (7, 2, 3), weights, [True] * 4) == backward.get_total_flops()
