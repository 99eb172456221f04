"""A pipeline stage that starts on gloo with every supported torch. The method that it mends is private."""

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage


class Stage(PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[dist.P2POp]:
        """torch 2.9 greets each neighbour with an int64 and receives it in a float32, at which gloo aborts the job."""
        ops = super()._get_init_p2p_neighbors_ops()
        for op in ops:
            op.tensor = op.tensor.to(torch.float32)
        return ops
