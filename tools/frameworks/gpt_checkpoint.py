"""A GPT's whole weights under Megatron's names, and the shards that each rank holds of them."""

import tiny
import torch
from torch import Tensor

TP, PP = 2, 2  # and one layer for each stage
WIDTH, HEADS = 32, 4
MICROBATCHES = 4
MAX_NORM = 1.0
EMBEDDING = "embedding.word_embeddings.weight"  # the LM head is tied to it
POSITIONS = "embedding.position_embeddings.weight"

# Each module's weight shape, and the dimension of the weight that TP shards.
LAYER = {
    "input_layernorm": ((WIDTH,), None),
    "self_attention.linear_qkv": ((3 * WIDTH, WIDTH), 0),
    "self_attention.linear_proj": ((WIDTH, WIDTH), 1),
    "pre_mlp_layernorm": ((WIDTH,), None),
    "mlp.linear_fc1": ((4 * WIDTH, WIDTH), 0),
    "mlp.linear_fc2": ((WIDTH, 4 * WIDTH), 1),
}


def whole_weights() -> dict[str, Tensor]:
    modules = {f"layers.{i}.{name}": shape for i in range(PP) for name, (shape, _) in LAYER.items()}
    modules["final_layernorm"] = (WIDTH,)
    shapes = {EMBEDDING: (tiny.VOCABULARY, WIDTH), POSITIONS: (tiny.LENGTH, WIDTH)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    return {
        name: 0.2 * torch.randn(shape, generator=generator) + name.endswith("layernorm.weight")
        for name, shape in shapes.items()
    }


def shards(weights: dict[str, Tensor], tp_rank: int, stage: int) -> dict[str, Tensor]:
    def shard(name: str, dim: int | None) -> Tensor:
        whole = weights[name]
        return whole if dim is None or dim >= whole.dim() else whole.chunk(TP, dim)[tp_rank]

    held = {
        f"decoder.layers.0.{name}.{kind}": shard(f"layers.{stage}.{name}.{kind}", dim)
        for name, (_, dim) in LAYER.items()
        for kind in ("weight", "bias")
    }
    if stage == 0:
        return held | {EMBEDDING: shard(EMBEDDING, 0), POSITIONS: weights[POSITIONS]}
    norm = {f"decoder.{name}": weights[name] for name in weights if name.startswith("final")}
    return held | norm | {"output_layer.weight": shard(EMBEDDING, 0)}
