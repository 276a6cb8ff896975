"""A Llama on one device. Its parameters have the names that transformers gives them."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn


@dataclass(frozen=True)
class Config:
    vocab_size: int = 101
    hidden_size: int = 48
    intermediate_size: int = 72
    num_hidden_layers: int = 5
    num_attention_heads: int = 12
    num_key_value_heads: int = 6
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10_000.0
    tie_word_embeddings: bool = True
    # Training needs none of these, but transformers does.
    max_position_embeddings: int = 2048
    bos_token_id: int = 1
    eos_token_id: int = 2

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE. It turns each pair of a head's features by an angle that grows with the position."""
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """`q` is [batch, heads, tokens, head_dim]. `k` and `v` have fewer heads, which are shared."""
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, kv = config.hidden_size, config.num_key_value_heads * config.head_dim
        self.q_proj = nn.Linear(hidden, hidden, bias=False)
        self.k_proj = nn.Linear(hidden, kv, bias=False)
        self.v_proj = nn.Linear(hidden, kv, bias=False)
        self.o_proj = nn.Linear(hidden, hidden, bias=False)
        self.head_dim, self.core_attention = config.head_dim, causal_attention

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = (
            linear(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        out = self.core_attention(rotate(q, angles), rotate(k, angles), v)
        return self.o_proj(out.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))  # SwiGLU


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), angles)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        # Not a list, so that a layer keeps its number when others are deleted.
        self.layers = nn.ModuleDict(
            {str(i): Layer(config) for i in range(config.num_hidden_layers)}
        )
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        if config.tie_word_embeddings:
            self.embed_tokens.weight = self.lm_head.weight

    def forward(self, tokens: Tensor, positions: Tensor | None = None) -> Tensor:
        """Logits [batch, tokens, vocabulary], from tokens [batch, tokens] at positions [tokens]."""
        if positions is None:
            positions = torch.arange(tokens.size(1), device=tokens.device)
        pairs = torch.arange(0, self.config.head_dim, 2, device=tokens.device)
        frequencies = self.config.rope_theta ** (-pairs / self.config.head_dim)
        angles = (positions[:, None] * frequencies).repeat(1, 2)
        x = self.embed_tokens(tokens)
        for layer in self.layers.values():
            x = layer(x, angles)
        return self.lm_head(self.norm(x))


def load_model(folder: Path | None) -> Llama:
    """The whole model, on the CPU and in its file's dtype. With no folder, a tiny random one.

    The file is only mapped into memory, so a weight that you never touch is never read.
    """
    if folder is None:
        torch.manual_seed(0)
        return Llama(Config())
    if not (folder / "config.json").is_file():
        raise SystemExit(
            f"{folder} has no config.json. prepare.py downloads a model into a folder."
        )
    saved = json.loads((folder / "config.json").read_text())
    saved |= saved.get("rope_parameters") or saved.get("rope_scaling") or {}
    if saved["model_type"] != "llama" or saved.get("rope_type", "default") != "default":
        raise SystemExit(f"{folder} is not a Llama with plain RoPE, such as SmolLM2.")
    config = Config(**{f.name: saved[f.name] for f in fields(Config) if f.name in saved})
    weights = {
        name.removeprefix("model."): nn.Parameter(weight)
        for file in sorted(folder.glob("*.safetensors"))
        for name, weight in load_file(file).items()
    }
    if config.tie_word_embeddings:
        weights["lm_head.weight"] = weights["embed_tokens.weight"]
    with torch.device("meta"):
        model = Llama(config)
    model.load_state_dict(weights, assign=True)
    return model


def save_model(folder: Path, config: Config, weights: dict[str, Tensor]) -> None:
    """Write whole weights, named as in a `Llama`, for `load_model` and for transformers."""
    folder.mkdir(parents=True, exist_ok=True)
    about = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    (folder / "config.json").write_text(json.dumps(about | asdict(config), indent=2))
    tensors = {
        name if name == "lm_head.weight" else f"model.{name}": weight.contiguous()
        for name, weight in weights.items()
        if not (name == "lm_head.weight" and config.tie_word_embeddings)
    }
    save_file(tensors, folder / "model.safetensors")
