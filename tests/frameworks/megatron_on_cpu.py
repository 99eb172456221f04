"""Importing this lets megatron-core, which asks for CUDA by name, train on the CPU with gloo and without dropout."""

import contextlib
import functools
import os
import types
import warnings

import torch

warnings.filterwarnings("ignore", module="megatron|torch")
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # its fused activations would each take Inductor many seconds


def _with_cpu_for_cuda(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _type_as_on_cuda(tensor, *args, **kwargs):
    """The optimizers sort parameters by names such as "torch.cuda.FloatTensor"."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


_new_group = torch.distributed.new_group
_destroy = torch.distributed.destroy_process_group
_groups = {}


def _shared_group(ranks, group_desc=None, **options):
    """Groups of the same ranks are one, because each has a thread that polls and Megatron makes dozens."""
    key = tuple(ranks)
    if key not in _groups:
        _groups[key] = _new_group(ranks, group_desc=group_desc)
    return _groups[key]


torch.distributed.new_group = _shared_group
torch.distributed.destroy_process_group = lambda group=None: _destroy() if group is None else None
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda: None
torch.cuda.FloatTensor = torch.FloatTensor
torch.Tensor.cuda = lambda tensor: tensor
torch.Tensor.type = _type_as_on_cuda
for _name in ("empty", "full", "ones", "tensor", "zeros"):
    setattr(torch, _name, _with_cpu_for_cuda(getattr(torch, _name)))

from megatron.core.tensor_parallel import layers, random  # noqa: E402
from megatron.core.transformer.torch_norm import WrappedTorchNorm  # noqa: E402


def _layer_norm(cls, config, hidden_size, eps=1e-5, **options):
    """Megatron's fallback refuses sequence parallelism. With this mark, the gradients are all-reduced as apex's are."""
    norm = torch.nn.LayerNorm(hidden_size, eps)
    norm.weight.sequence_parallel = config.sequence_parallel
    norm.bias.sequence_parallel = config.sequence_parallel
    return norm


def _add_weight_gradient(inputs, grad, main_grad):
    """In place of apex's kernel, which no dispatch mode sees either."""
    with torch._C._DisableTorchDispatch():
        main_grad.data.add_(grad.t() @ inputs)


layers._grad_accum_fusion_available = True
layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(wgrad_gemm_accum_fp32=_add_weight_gradient)
WrappedTorchNorm.__new__ = _layer_norm
random.CudaRNGStatesTracker.fork = lambda *args: contextlib.nullcontext()
random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
random._set_cuda_rng_state = lambda *args, **kwargs: None
