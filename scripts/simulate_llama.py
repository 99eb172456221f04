"""An ordinary FSDP2 script for a Llama of 70.6 billion parameters. scripts/benchmark.py runs it as a simulation."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

dist.init_process_group("gloo")
config = LlamaConfig(
    vocab_size=128_256,
    hidden_size=8192,
    intermediate_size=28_672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    use_cache=False,
)
model = LlamaForCausalLM(config)
print(f"{sum(param.numel() for param in model.parameters()) / 1e9:.1f} billion parameters")
for unit in (*model.model.layers, model):
    fully_shard(unit, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

for _ in range(10):
    tokens = torch.randint(config.vocab_size, (1, 2048))
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
