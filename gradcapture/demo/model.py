"""A small character-level transformer, with a custom Function and a few markers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gradcapture import log_tensor
from gradcapture.demo.choices import BLOCKS, CONTEXT, HEADS, VOCABULARY, WIDTH


class SquaredReLU(torch.autograd.Function):
    """relu(x) ** 2, with a backward of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = log_tensor(x, "pre_activation").clamp(min=0)
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (positive,) = ctx.saved_tensors
        return 2 * positive * grad


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, WIDTH, bias=False)
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        heads = (-1, WIDTH // HEADS)  # under tensor parallelism a rank has only some of them
        query = self.query(x).unflatten(2, heads).transpose(1, 2)
        key = self.key(x).unflatten(2, heads).transpose(1, 2)
        value = self.value(x).unflatten(2, heads).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(SquaredReLU.apply(self.up(x)))


class Block(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.attn_norm = nn.LayerNorm(WIDTH)
        self.attn = Attention()
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        x = x + log_tensor(self.attn(self.attn_norm(x)), "attn_out")
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    """Predicts each next character. A pipeline stage is this model with the other stages' parts taken out."""

    def __init__(self, mlp: type[nn.Module] = MLP) -> None:
        super().__init__()
        self.embed: nn.Module | None = nn.Embedding(VOCABULARY, WIDTH)
        self.position: nn.Module | None = nn.Embedding(CONTEXT, WIDTH)
        # A dict, so that a block keeps its number when others are taken out.
        self.blocks = nn.ModuleDict({str(index): Block(mlp()) for index in range(BLOCKS)})
        self.norm: nn.Module | None = nn.LayerNorm(WIDTH)
        # With a bias its result would be a view, which FSDP warns about.
        self.head: nn.Module | None = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.embed is not None and self.position is not None:
            x = self.embed(x) + self.position(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks.values():
            x = block(x)
        if self.norm is not None and self.head is not None:
            x = log_tensor(self.head(self.norm(x)), "logits")
        return x


def next_character_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())
