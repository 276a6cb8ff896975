"""Write a tokenizer, a data set and a first checkpoint for torchtitan, in the working folder."""

import json
import re
from pathlib import Path

import tiny
import torch
import torch.distributed.checkpoint as dcp
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

REPLICAS = 2
HEADS = 16
NAMES = {
    "^model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    r"self_attn.(.)_proj": r"attention.w\1",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
}


def debug_llama() -> LlamaForCausalLM:
    """The same architecture as torchtitan's `debugmodel`."""
    config = LlamaConfig(
        vocab_size=2048,
        hidden_size=256,
        intermediate_size=768,
        num_hidden_layers=6,
        num_attention_heads=HEADS,
        rms_norm_eps=1e-5,
        initializer_range=0.05,
        max_position_embeddings=131072,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    )
    torch.manual_seed(0)
    return LlamaForCausalLM(config)


def titan_weights(model: LlamaForCausalLM) -> dict[str, Tensor]:
    weights = {}
    for name, weight in model.state_dict().items():
        for old, new in NAMES.items():
            name = re.sub(old, new, name)
        if name.endswith(("wq.weight", "wk.weight")):
            # torchtitan's RoPE pairs neighbours, and transformers' pairs the two halves of a head.
            weight = weight.unflatten(0, (HEADS, 2, -1)).transpose(1, 2).flatten(0, 2)
        weights[name] = weight
    return weights


def documents() -> Tensor:
    """Each is one sample long, so torchtitan's packing leaves them as they are."""
    return tiny.token_data(REPLICAS, tiny.LENGTH + 1)


if __name__ == "__main__":
    for folder in ("tokenizer", "data"):
        Path(folder).mkdir(exist_ok=True)
    tokenizer = Tokenizer(WordLevel({f"w{i}": i for i in range(tiny.VOCABULARY)}, unk_token="w0"))
    tokenizer.pre_tokenizer = Whitespace()
    tokenizer.save("tokenizer/tokenizer.json")
    texts = [" ".join(f"w{i}" for i in row) for row in documents().tolist()]
    Path("data/train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    dcp.save(titan_weights(debug_llama()), checkpoint_id="initial", no_dist=True)
