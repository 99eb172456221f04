"""torch's data parallelism without sharded weights: DistributedDataParallel, DataParallel, ZeroRedundancyOptimizer."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradcapture.frameworks.adapter import Adapter, Replication, StepEvents
from gradcapture.torchapi.patches import Patches
from gradcapture.torchapi.private import COMM_HOOKS, JOIN_COUNT


class DdpAdapter(Adapter):
    name = "ddp"
    wrapped_children = ("module",)
    labels: ClassVar[Mapping[str, str]] = {"DistributedDataParallel.forward": "model_call"}

    def is_wrapper(self, module: nn.Module) -> bool:
        return isinstance(module, DistributedDataParallel)

    def replication(self, module: nn.Module) -> Replication | None:
        if not isinstance(module, DistributedDataParallel):
            return None
        local_ranks = _local_sgd_ranks(module)
        return Replication(
            self.name,
            local_ranks or dist.get_process_group_ranks(module.process_group),
            _reduced_parameters(module),
            waits_in_backward=True,
            has_local_steps=local_ranks is not None,
        )

    def only_reduces_gradients(self, module: nn.Module) -> bool:
        return self.is_wrapper(module)

    def work_outside_compiled_code(self, module: nn.Module) -> str | None:
        return "DDP averages the gradients" if self.is_wrapper(module) else None

    def watch(self, patches: Patches, step: StepEvents) -> None:
        if not dist.is_available():
            return

        def watch_bucket(original: Any) -> Any:
            """A comm hook runs inside the hook of whichever gradient came last, and first asks for its tensors."""

            def contents(bucket: Any) -> Any:
                if len(bucket.parameters()) > 1:
                    step.begin_bucket()
                return original(bucket)

            return contents

        def watch_count(original: Any) -> Any:
            """Under `join`, the reducer waits for the count of the ranks that are left only if it divides by it."""

            def hand_over(reducer: Any, work: Any, divide_by_initial_world_size: bool) -> Any:
                if not divide_by_initial_world_size:
                    step.waits_out_of_sight(work)
                return original(reducer, work, divide_by_initial_world_size)

            return hand_over

        for name in ("buffer", "gradients"):
            patches.wrap(dist.GradBucket, name, watch_bucket)
        patches.wrap(dist.Reducer, JOIN_COUNT, watch_count)

    def process_groups(self, module: nn.Module) -> Iterable[Any]:
        """The reducer would free the group with the GIL held, and wait for gloo's threads, which may need the GIL.

        The group's own Python object releases the GIL first.
        """
        return [vars(module).get("process_group")] if self.is_wrapper(module) else ()


def _local_sgd_ranks(wrapper: DistributedDataParallel) -> list[int] | None:
    """The ranks that still share their gradients, once torch's post-local SGD hook has ended its warm-up."""
    hook_module = sys.modules.get("torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook")
    if hook_module is None:
        return None
    for _, state in getattr(wrapper, COMM_HOOKS, ()):
        if isinstance(state, hook_module.PostLocalSGDState) and state.iter >= state.start_localSGD_iter:
            if state.post_local_gradient_allreduce and state.subgroup is not None:
                return dist.get_process_group_ranks(state.subgroup)
            return [dist.get_rank()]
    return None


def _reduced_parameters(wrapper: DistributedDataParallel) -> Iterator[torch.Tensor]:
    for name, parameter in wrapper.module.named_parameters():
        if name not in wrapper.parameters_to_ignore:
            yield parameter


class DataParallelAdapter(Adapter):
    name = "data_parallel"
    wrapped_children = ("module",)
    labels: ClassVar[Mapping[str, str]] = {"DataParallel.forward": "model_call"}

    def is_wrapper(self, module: nn.Module) -> bool:
        return isinstance(module, nn.DataParallel)

    def is_thread_copy(self, module: nn.Module) -> bool:
        return bool(getattr(module, "_is_replica", False))


class ZeroOptimizerAdapter(Adapter):
    name = "zero"

    def inner_optimizer(self, optimizer: Any) -> Any | None:
        """By attribute and not by class, because PostLocalSGDOptimizer and copies of ZeRO keep theirs there too."""
        return getattr(optimizer, "optim", None)
