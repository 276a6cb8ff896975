"""Between the file's weights and ours: fused, stored [in, out], and with a padded vocabulary."""

import torch
import torch.nn.functional as F

FUSED = {
    "wqkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "wo": ["self_attn.o_proj"],
    "w13": ["mlp.gate_proj", "mlp.up_proj"],
    "w2": ["mlp.down_proj"],
    "ln1": ["input_layernorm"],
    "ln2": ["post_attention_layernorm"],
}
OUTER = {"wte": "embed_tokens.weight", "head": "lm_head.weight", "ln_f": "norm.weight"}


def sources(name: str) -> list[str]:
    if name in OUTER:
        return [OUTER[name]]
    block, kind = name.split("_")
    return [f"layers.{block[1:]}.{source}.weight" for source in FUSED[kind]]


def is_norm(name: str) -> bool:
    return "ln" in name


def shard(name, whole, tp):
    """This rank's tensor for the parameter `name`, from a dict of whole tensors."""
    parts = [whole[source].detach() for source in sources(name)]
    if is_norm(name):
        return parts[0].clone()
    if name in OUTER:
        return F.pad(parts[0], (0, 0, 0, -len(parts[0]) % tp.size)).chunk(tp.size)[tp.rank].clone()
    dim = int(name.endswith(("wo", "w2")))
    return torch.cat([part.chunk(tp.size, dim)[tp.rank] for part in parts]).T.contiguous()


def unshard(name, shards, shapes):
    """The inverse of `shard`, from every TP rank's tensor."""
    names = sources(name)
    if is_norm(name) or name in OUTER:
        return {names[0]: torch.cat(shards)[: shapes[names[0]][0]].clone()}
    if name.endswith(("wo", "w2")):
        return {names[0]: torch.cat(shards).T}
    parts = zip(*(x.T.split([shapes[n][0] // len(shards) for n in names]) for x in shards))
    return {n: torch.cat(part) for n, part in zip(names, parts)}
