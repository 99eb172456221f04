"""A mixture of experts, whose tokens travel by all-to-all to the rank that holds their expert."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradcapture.demo.choices import EXPERTS, WIDTH
from gradcapture.demo.model import MLP


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to each rank r, and gets `received[r]` from it. Gradients go back the way they came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        ctx.sent, ctx.received = sent, received
        return _exchange(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _exchange(grad, ctx.received, ctx.sent), None, None


def _exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent)
    return arrived


class MixtureOfExperts(nn.Module):
    """Each token goes to the one expert that the router likes best."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleDict({str(index): MLP() for index in range(EXPERTS)})
        self.ranks: int | None = None

    def spread(self, rank: int, ranks: int) -> None:
        """Keep only this rank's share of the experts."""
        self.ranks = ranks
        for index in range(EXPERTS):
            if index * ranks // EXPERTS != rank:
                del self.experts[str(index)]

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weight, choice = self.router(tokens).softmax(-1).max(-1)
        order = choice.argsort(stable=True)
        counts = choice.bincount(minlength=EXPERTS)
        if self.ranks is None:
            results = self._apply_experts(tokens[order], counts.view(1, -1))
        else:
            results = self._apply_remote_experts(tokens[order], counts.view(self.ranks, -1))
        return (results[order.argsort()] * weight.unsqueeze(1)).view_as(x)

    def _apply_remote_experts(self, tokens: Tensor, outgoing: Tensor) -> Tensor:
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing)
        sent, received = outgoing.sum(1).tolist(), incoming.sum(1).tolist()
        results = self._apply_experts(AllToAll.apply(tokens, sent, received), incoming)
        return AllToAll.apply(results, received, sent)

    def _apply_experts(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """`counts[r, e]` tokens came from rank r for expert e, and `tokens` has them in that order."""
        experts = list(self.experts.values()) * len(counts)
        groups = tokens.split(counts.flatten().tolist())
        return torch.cat([expert(group) for expert, group in zip(experts, groups, strict=True)])
