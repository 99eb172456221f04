"""Which calls the recorder takes for random."""

import torch
import torch.nn.functional as F
from torch import nn

import gradcapture
from gradcapture.ir.ops import stem


class AttentionThenNoise(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        for _ in range(5):
            x = F.scaled_dot_product_attention(x, x, x)
        return F.rrelu(x, training=False) + torch.rand_like(x)


def test_ops_whose_randomness_is_off_keep_no_generator_state_and_use_up_no_fingerprint():
    model = AttentionThenNoise(8, 8)
    x = torch.ones(1, 1, 4, 8)
    with gradcapture.capture(model, formats=[], strict=True) as cap:
        model(x).sum().backward()
    assert "_scaled_dot_product_flash_attention_for_cpu" in {stem(node.op) for node in cap.graph.nodes}
    assert [stem(node.op) for node in cap.graph.nodes if node.rng] == ["rand_like"]
    assert [stem(node.op) for node in cap.graph.nodes if node.stats] == ["rand_like"]
