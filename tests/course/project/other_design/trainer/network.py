"""One stage of the Llama, as functions of a flat dict of shards."""

import torch
import torch.nn.functional as F
from torch import nn

from model import rotate

from .functions import ColumnLinear, RingAttention, SumPartials, VocabParallelCrossEntropy
from .layout import FUSED, shard


class Stage(nn.Module):
    def __init__(self, config, whole, topo) -> None:
        super().__init__()
        self.config, self.topo = config, topo
        self.shapes = {name: weight.shape for name, weight in whole.items()}
        layers, stage, stages = config.num_hidden_layers, topo.pp.rank, topo.pp.size
        self.blocks = range(layers * stage // stages, layers * (stage + 1) // stages)
        self.head = "wte" if config.tie_word_embeddings else "head"
        names = [f"b{i}_{kind}" for i in self.blocks for kind in FUSED]
        names += ["wte"] * topo.first + ["ln_f", self.head] * topo.last
        self.w = nn.ParameterDict(
            {name: shard(name, whole, topo.tp).to(topo.device, torch.float32) for name in names}
        )

    def norm(self, x, name):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps)
        return self.w[name] * (x * scale)

    def embed(self, tokens):
        table = self.w["wte"]
        local = tokens - self.topo.tp.rank * len(table)
        mine = (local >= 0) & (local < len(table))
        return SumPartials.apply(F.embedding(local * mine, table) * mine[..., None], self.topo)

    def attend(self, qkv):
        config, tp, cp, dim = self.config, self.topo.tp, self.topo.cp, self.config.head_dim
        heads = qkv.unflatten(-1, (-1, dim)).permute(1, 2, 0, 3)
        kv_heads = config.num_key_value_heads // tp.size
        q, k, v = heads.split([config.num_attention_heads // tp.size, kv_heads, kv_heads], 1)
        positions = torch.arange(len(qkv), device=qkv.device) + cp.rank * len(qkv)
        frequencies = config.rope_theta ** (-torch.arange(0, dim, 2, device=qkv.device) / dim)
        angles = torch.outer(positions, frequencies).repeat(1, 2)
        q, k = rotate(q, angles), rotate(k, angles)
        if cp.size == 1:
            out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            kv = torch.stack([k, v]).unsqueeze(3).contiguous()
            out = RingAttention.apply(q.unflatten(1, (kv_heads, -1)), kv, cp).flatten(1, 2)
        return out.permute(2, 0, 1, 3).flatten(2)

    def block(self, x, b):
        qkv = ColumnLinear.apply(self.norm(x, f"{b}_ln1"), self.w[f"{b}_wqkv"], self.topo)
        x = x + SumPartials.apply(self.attend(qkv) @ self.w[f"{b}_wo"], self.topo)
        hidden = ColumnLinear.apply(self.norm(x, f"{b}_ln2"), self.w[f"{b}_w13"], self.topo)
        gate, up = hidden.chunk(2, -1)
        return x + SumPartials.apply((F.silu(gate) * up) @ self.w[f"{b}_w2"], self.topo)

    def forward(self, x, labels):
        """The hidden states or, on the last stage, the microbatch's mean loss."""
        x = self.embed(x) if self.topo.first else x
        for i in self.blocks:
            x = self.block(x, f"b{i}")
        if not self.topo.last:
            return x
        logits = ColumnLinear.apply(self.norm(x, "ln_f"), self.w[self.head].T, self.topo)
        vocab = self.config.vocab_size
        losses = VocabParallelCrossEntropy.apply(logits, labels, vocab, self.topo.tp)
        return losses.sum() / (labels >= 0).sum().clamp(min=1)
