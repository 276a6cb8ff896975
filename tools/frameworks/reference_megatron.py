"""What train_megatron.py must print on the given number of ranks, from a GPT in plain torch."""

import itertools
import sys

import gpt_checkpoint as gpt
import tiny
import torch
import torch.nn.functional as F
from torch import Tensor

replicas = int(sys.argv[1]) // (gpt.TP * gpt.PP)
weights = {name: weight.requires_grad_() for name, weight in gpt.whole_weights().items()}


def linear(name: str, x: Tensor) -> Tensor:
    return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def norm(name: str, x: Tensor) -> Tensor:
    return F.layer_norm(x, (gpt.WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"])


def loss_of(tokens: Tensor) -> Tensor:
    x = weights[gpt.EMBEDDING][tokens[:, :-1]] + weights[gpt.POSITIONS]
    for layer in (f"layers.{i}" for i in range(gpt.PP)):
        qkv = linear(f"{layer}.self_attention.linear_qkv", norm(f"{layer}.input_layernorm", x))
        q, k, v = qkv.unflatten(-1, (gpt.HEADS, -1)).transpose(1, 2).chunk(3, -1)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + linear(f"{layer}.self_attention.linear_proj", heads.transpose(1, 2).flatten(2))
        hidden = linear(f"{layer}.mlp.linear_fc1", norm(f"{layer}.pre_mlp_layernorm", x))
        x = x + linear(f"{layer}.mlp.linear_fc2", F.gelu(hidden))
    logits = F.linear(norm("final_layernorm", x), weights[gpt.EMBEDDING])
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


# In Megatron's order of global ranks.
places = list(itertools.product(range(gpt.PP), range(replicas), range(gpt.TP)))
optimizer = torch.optim.SGD(weights.values(), lr=tiny.LR, momentum=0.9)
for step, batch in enumerate(tiny.token_data(replicas, tiny.LENGTH + 1).chunk(tiny.STEPS)):
    losses = torch.stack([loss_of(tokens) for tokens in batch.chunk(replicas)])
    losses.mean().backward()
    gradient_norm = torch.nn.utils.clip_grad_norm_(weights.values(), gpt.MAX_NORM)
    optimizer.step()
    optimizer.zero_grad()
    for rank, (stage, replica, _) in enumerate(places):
        tiny.report(f"gradient norm {step}", gradient_norm, rank)
        if stage == gpt.PP - 1:
            tiny.report(f"loss {step}", losses[replica], rank)

for rank, (stage, _, tp_rank) in enumerate(places):
    tiny.report("distinct shards", gpt.TP, rank)
    if stage == 0:
        tiny.report("distinct replicas", 1, rank)
    tiny.report("checksum", tiny.checksum(gpt.shards(weights, tp_rank, stage).values()), rank)
