"""`simulate.tensors=fake`: parameters take no memory, and nor does anything computed from them.

Under one FakeTensorMode for the whole script, samplers and data sets would break. So only parameters start out fake,
and each op is fake only if it has to be. Data, masks and the optimizer's step counts stay real, and the model takes
the same branches on them as in the real job. Fake tensors are private to torch, and this is where they are used.
"""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from gradcapture.errors import GradcaptureError
from gradcapture.record.simulation.fake_parameters import MovableParameters
from gradcapture.record.simulation.world import finished_work
from gradcapture.torchapi.collectives import WAITS
from gradcapture.torchapi.compiler.inductor import fake_like
from gradcapture.torchapi.effects import WRITE, effects_of
from gradcapture.torchapi.frames import caller_file, is_in_package
from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import (
    BENEATH_RECORDER,
    has_own_dispatch,
    hidden,
    is_tracing,
    loaded,
    schema,
    set_mode,
)
from gradcapture.torchapi.tensors import tensors_in

_SMALL = 4096
"""Up to this many elements, arithmetic on invented numbers is really done."""
_LARGE = 1 << 20
"""From this many elements, a new tensor inside the step is fake."""
_MOVES_PARAMETERS = "deepspeed.runtime.zero"
"""ZeRO 3 gives parameters other memory while autograd holds them. They cannot turn real then, so all of it is fake."""
_TRUE_WHEN_HEALTHY = {"all", "equal", "allclose", "_is_all_true"}


def _invented(dtype: torch.dtype, op: str) -> float:
    """A value with which a job goes on: a loss or norm of 1, no NaN found, all checks passed."""
    if dtype is torch.bool:
        return op in _TRUE_WHEN_HEALTHY
    return 1 if dtype.is_floating_point else 0


class FakeTensors(TorchDispatchMode):
    gradcapture_layer = BENEATH_RECORDER

    def __init__(self, in_step: Callable[[], bool], on_invented: Callable[[], None]) -> None:
        super().__init__()
        self._in_step = in_step
        self._on_invented = on_invented
        self._mode = FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._meaningless: weakref.WeakSet[Any] = weakref.WeakSet()
        """The storages of real tensors whose contents depend on fake ones."""
        self._parameter_elements = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def install(self, patches: Patches) -> None:
        create = nn.Parameter.__new__

        def new(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
            plain = cls is nn.Parameter and type(data) in (torch.Tensor, nn.Parameter)
            self._parameter_elements += data.numel() if plain else 0
            return create(cls, self._stand_in(data) if plain else data, requires_grad)

        patches.set(nn.Parameter, "__new__", staticmethod(new))
        MovableParameters(self._mode, self._stand_in).install(patches)
        patches.wrap(nn.parallel.DistributedDataParallel, "__init__", _refuse_ddp)

        def chunk_lazily(module: Any) -> None:
            patches.wrap(module, "_chunk_with_empty", lambda original: _lazy_chunks)

        patches.when_imported("torch.distributed.fsdp._fully_shard._fsdp_param", chunk_lazily)
        logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)  # it logs what it also raises
        set_mode(self, on=True)
        patches.on_restore(lambda: set_mode(self, on=False))

    def _stand_in(self, real: torch.Tensor) -> torch.Tensor:
        if isinstance(real, FakeTensor):
            return real
        with hidden():
            return fake_like(real, self._mode, torch.UntypedStorage(real.untyped_storage().nbytes(), device="meta"))

    def _is_meaningless(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, FakeTensor):
            return True
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._meaningless

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_tracing() or func.namespace == "prim":
            return func(*args, **kwargs)
        if any(map(has_own_dispatch, types)):
            return NotImplemented
        effects = effects_of(func)
        tensors = tensors_in((args, kwargs))
        if not any(map(self._is_meaningless, tensors)):
            if not tensors and self._starts_fake(effects.name, args, kwargs):
                with self._mode:
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        if effects.name in ("_local_scalar_dense", "equal", "allclose"):
            self._on_invented()
        fake = any(isinstance(tensor, FakeTensor) for tensor in tensors)
        if fake or not (effects.view or all(tensor.numel() <= _SMALL for tensor in tensors)):
            result = self._run_fake(func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        named = {**dict(zip(effects.arguments, args, strict=False)), **kwargs}
        written = [named.get(name) for name, access in effects.access_for(args).items() if access & WRITE]
        for tensor in tensors_in((result, written)):
            if not isinstance(tensor, FakeTensor) and tensor.layout is torch.strided:
                self._meaningless.add(tensor.untyped_storage())
        return result

    def _starts_fake(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Asked of an op that makes a tensor out of nothing."""
        is_large = any(isinstance(size, list) and math.prod(size) >= _LARGE for size in args)
        if is_large and self._in_step():
            return True
        dtype = kwargs.get("dtype") or torch.get_default_dtype()
        if op not in ("zeros", "empty") or len(args[0]) != 1 or not dtype.is_floating_point:
            return False
        # It may be a framework's room for the parameters so far, or for their gradients, with padding.
        if is_large and args[0][0] <= 2 * self._parameter_elements:
            return True
        return is_in_package(caller_file(), _MOVES_PARAMETERS)

    def _run_fake(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        effects = effects_of(func)
        if effects.name == "_local_scalar_dense":
            return torch.tensor(_invented(args[0].dtype, ""), dtype=args[0].dtype).item()
        if effects.name in ("equal", "allclose"):
            return True
        # Their fake kernels make new tensors, which would cut a functional collective off from its users.
        if effects.name == "_wrap_tensor_autograd":
            return loaded("torch.distributed._functional_collectives", "AsyncCollectiveTensor")(args[0])
        if effects.name in WAITS:
            return args[0]
        if func.namespace == "c10d":  # older torch has no fake kernels for these, and all work in place
            results = len(schema(func).returns)
            if results == 0:
                return None
            work = finished_work([])
            return (args[0], work) if results == 2 else work
        originals: dict[torch.UntypedStorage, torch.Tensor] = {}

        def to_fake(tensor: torch.Tensor) -> torch.Tensor:
            fake = self._stand_in(tensor)
            if fake is not tensor:
                originals[fake.untyped_storage()] = tensor
            return fake

        def to_result(fake: torch.Tensor) -> torch.Tensor:
            if fake.layout is torch.strided and (real := originals.get(fake.untyped_storage())) is not None:
                geometry = fake.shape, fake.stride(), fake.storage_offset()
                return (
                    real
                    if geometry == (real.shape, real.stride(), real.storage_offset())
                    else real.as_strided(*geometry)
                )
            if fake.dim() or effects.view or effects.mutates or fake.device.type != "cpu":
                return fake
            # A loss or a norm becomes a real number, so that the job can print it, test it or hand it to numpy.
            return torch.full((), _invented(fake.dtype, effects.name), dtype=fake.dtype)

        args, kwargs = tree_map_only(torch.Tensor, to_fake, (args, kwargs))
        with self._mode:
            result = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, to_result, result)


class _LazyChunks:
    """FSDP2 cuts each parameter into a piece for every rank and uses two. Making them all would take minutes."""

    def __init__(self, tensor: torch.Tensor, num_chunks: int, dim: int) -> None:
        self._tensor = tensor
        self._count = num_chunks
        self._dim = dim

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> torch.Tensor:
        length = self._tensor.size(self._dim)
        width = -(-length // self._count)  # rounded up
        start = range(self._count)[index] * width  # a range checks the index, and takes a negative one
        if start >= length:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(width, length - start))


def _lazy_chunks(*args: Any, **kwargs: Any) -> _LazyChunks:
    return _LazyChunks(*args, **kwargs)


def _refuse_ddp(original: Any) -> Any:
    def __init__(*args: Any, **kwargs: Any) -> None:
        raise GradcaptureError("DistributedDataParallel's reducer needs real tensors")

    return __init__
