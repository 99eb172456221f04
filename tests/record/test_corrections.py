"""What torch does otherwise under any dispatch mode, and the recorder undoes. The truth is the uncaptured run."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from slices import ops, replay
from torch import nn
from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
from torch.nn.functional import linear as affine
from torch.utils._python_dispatch import TorchDispatchMode

import gradcapture

GRAD_MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def random(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def described(results):
    results = results if isinstance(results, tuple) else (results,)
    return [(each.dtype, each.stride(), each.requires_grad, repr(each.tolist())) for each in results]


def unchanged(step, model=None):
    """The graph of `step()`, once it has returned the same on both of the recorder's paths, and replayed."""
    plain = described(step())
    for tensors in (False, True):
        with gradcapture.capture(model, dir=f"tensors_{tensors}", tensors=tensors, formats=[], strict=True) as capture:
            captured = step()
        assert described(captured) == plain
        assert capture.graph.complete
    replay(capture.graph)
    return capture.graph


class Passive(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("layer", [nn.TransformerDecoderLayer, nn.TransformerEncoderLayer])
def test_a_teacher_under_inference_mode_gives_the_student_the_same_gradient(layer, frozen):
    torch.manual_seed(0)
    teacher = layer(128, 4, 256, batch_first=True).eval().requires_grad_(not frozen)
    student = nn.Linear(128, 128)
    x = random(7, 5, 128).transpose(0, 1)

    def step():
        student.zero_grad()
        with torch.inference_mode():
            target = teacher(x, x * 2) if layer is nn.TransformerDecoderLayer else teacher(x)
        (student(x) - target.clone()).square().mean().backward()
        return target, student.weight.grad

    unchanged(step)


def test_inference_mode_records_the_ops_that_no_grad_does():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Flatten()), random(3, 2, 4).transpose(0, 1)
    found = []
    for mode in (torch.no_grad, torch.inference_mode):
        with gradcapture.capture(model, dir=mode.__name__, formats=[], strict=True) as capture, mode():
            model(x)
        found.append(ops(capture.graph))
    assert found[0] == found[1] and "mm" in found[1]


@torch.library.custom_op("corrections::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight.t()


def _fast_encoder_layer(x, weight):
    torch.manual_seed(0)
    with torch.inference_mode(False):
        layer = nn.TransformerEncoderLayer(128, 2, 8, batch_first=True).eval()
    return layer(x)


CALL_OTHER_OPS = {
    "einsum": lambda x, weight: torch.einsum("abi,ji->abj", x, weight),
    "tensordot": lambda x, weight: torch.tensordot(x, weight, 1),
    "cdist": lambda x, weight: torch.cdist(x[0], weight),
    "bilinear": lambda x, weight: F.bilinear(x, x, weight[None]),
    "pinv": lambda x, weight: torch.linalg.pinv(weight[:4]),
    "pinverse": lambda x, weight: weight[:4].pinverse(),
    "unsafe_chunk": lambda x, weight: x @ weight.unsafe_chunk(2, 1)[0],
    "custom_op": project,
    "fast_encoder_layer": _fast_encoder_layer,
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("name", CALL_OTHER_OPS)
def test_the_ops_inside_an_op_are_cast_and_see_requires_grad_as_usual(name, mode, autocast):
    x, weight = random(7, 5, 128).transpose(0, 1), random(128, 128).requires_grad_()

    def step():
        with mode(), torch.autocast("cpu", enabled=autocast):
            return CALL_OTHER_OPS[name](x, weight)

    unchanged(step)


@pytest.mark.parametrize("name", ["einsum", "custom_op"])
def test_beneath_the_jobs_own_mode_torch_is_left_as_it_is_there(name):
    x, weight = random(7, 5, 128).transpose(0, 1), random(128, 128).requires_grad_()

    def step():
        with torch.inference_mode(), torch.autocast("cpu"), Passive():
            return CALL_OTHER_OPS[name](x, weight)

    assert step().dtype == torch.float32
    unchanged(step)


class _Holder:
    function = staticmethod(F.linear)


WIDER_BIAS = {
    "attribute": lambda x, weight, bias: F.linear(x, weight, bias),
    "alias": lambda x, weight, bias: affine(x, weight, bias=bias),
    "argument": lambda *tensors, function=F.linear: function(*tensors),
    "object": lambda *tensors, holder=_Holder(): holder.function(*tensors),  # noqa: B008
    # These do widen, also without a capture.
    "operator": lambda x, weight, bias: F.linear(x, weight) + bias,
    "method": lambda x, weight, bias: F.linear(x, weight).add(bias),
    "function": lambda x, weight, bias: torch.add(F.linear(x, weight), bias),
}


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("spelling", WIDER_BIAS)
def test_a_wider_bias_widens_the_result_only_where_it_does_without_a_capture(spelling, mode):
    x = random(2, 3, 8, dtype=torch.bfloat16).transpose(0, 1)
    weight, bias = random(8, 8, dtype=torch.bfloat16).requires_grad_(), random(8).requires_grad_()

    def step():
        with mode():
            y = WIDER_BIAS[spelling](x, weight, bias)
        return (y, *torch.autograd.grad(y.sin().sum(), (weight, bias))) if y.requires_grad else y

    unchanged(step)


@pytest.mark.parametrize("around", [Passive, lambda: torch.device("cpu"), contextlib.nullcontext])
def test_a_linear_module_with_a_wider_bias_under_the_jobs_own_modes(around):
    model = nn.Linear(8, 8)
    model.weight.data = model.weight.data.bfloat16()
    x = random(2, 3, 8, dtype=torch.bfloat16).transpose(0, 1)

    def step():
        with around():
            return model(x)

    unchanged(step, model)


def test_a_wider_bias_under_vmap_still_widens():
    x, weight = random(2, 3, 8, dtype=torch.bfloat16).transpose(0, 1), random(8, 8, dtype=torch.bfloat16)
    unchanged(lambda: torch.vmap(lambda bias: F.linear(x, weight, bias))(random(2, 8)))


@pytest.mark.xfail(torch.__version__ < "2.10", reason="a limit on torch 2.9: see docs/support.md")
def test_the_local_ops_of_a_dtensor_are_left_as_they_are_and_the_next_plain_op_is_not():
    plain = random(3, 2, 8, dtype=torch.bfloat16), random(8, 8, dtype=torch.bfloat16), random(8)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1,))
        spread = [distribute_tensor(tensor, mesh, [Replicate()]) for tensor in plain]

        def linear(x, weight, bias):
            return F.linear(x.transpose(0, 1), weight, bias)

        unchanged(lambda: (linear(*spread).to_local(), linear(*plain)))
    finally:
        dist.destroy_process_group()


def test_attention_in_reduced_precision_takes_a_float32_mask():
    query, mask = random(2, 4, 8, dtype=torch.bfloat16), random(4, 4)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        unchanged(lambda: F.scaled_dot_product_attention(query, query, query, mask))
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)


ONLY_VALUES = {
    "svdvals": lambda x: torch.linalg.svdvals(x),
    "eigvalsh": lambda x: torch.linalg.eigvalsh(x, "U"),
    "matrix_norm": lambda x: torch.linalg.matrix_norm(x, 2),
    "nuclear_norm": lambda x: x.norm("nuc"),
    "cond": lambda x: torch.linalg.cond(x),
    "and_vectors": lambda x: (torch.linalg.svdvals(x), *torch.linalg.svd(x), *torch.linalg.eigh(x), x.pinverse()),
}


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("name", ONLY_VALUES)
def test_no_vectors_are_computed_for_a_call_that_wants_only_values(name, mode):
    x = random(40, 40)
    unchanged(mode()(lambda: ONLY_VALUES[name](x)))


@pytest.mark.parametrize("upstream", [-1.0, torch.inf])
@pytest.mark.parametrize("extreme", [torch.max, torch.min, torch.median, torch.nanmedian, lambda x: x.aminmax().max])
def test_the_gradient_of_an_extreme_is_a_plain_zero_elsewhere(extreme, upstream):
    x = random(3, 4).t().requires_grad_()
    if extreme(x).grad_fn.name().endswith("NotImplemented"):
        pytest.skip("this torch has no derivative for it")
    unchanged(lambda: torch.autograd.grad(extreme(x), x, torch.tensor(upstream)))


@pytest.mark.parametrize("mode", GRAD_MODES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_smoothed_cross_entropy_adds_up_its_class_weights_in_the_usual_order(reduction, mode):
    logits, weights = random(360, 40).requires_grad_(), random(8, 40).abs()
    targets = torch.arange(360).square() % 40
    targets[::7] = -100

    def step():
        with mode():
            losses = [
                F.cross_entropy(logits, targets, each, reduction=reduction, label_smoothing=1.0) for each in weights
            ]
        return (*losses, *torch.autograd.grad(sum(losses).sum(), logits)) if losses[0].requires_grad else tuple(losses)

    unchanged(step)


def test_inference_mode_multiplies_by_a_batch_of_one_as_usual():
    rows, matrix = random(40, 1, 320), random(1, 320, 33)
    unchanged(torch.inference_mode()(lambda: rows @ matrix))
