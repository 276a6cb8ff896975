"""A checkpoint's model as the `transformers` library stores a GPT-2 or a Llama."""

import contextlib
import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mplearn.config import HF_KEYS, TransformerConfig
from mplearn.datasets.text import VOCAB
from mplearn.errors import Error, UsageError
from mplearn.models.gpt import parameter_shapes
from mplearn.models.pretrained import is_transposed, stored_name
from mplearn.training.checkpoints.boxes import Box
from mplearn.training.checkpoints.disk import aside_in, cause_of, check_empty, discard, sweep, sync
from mplearn.training.checkpoints.index import WEIGHTS, read_index
from mplearn.training.checkpoints.manifest import Checkpoint, Unusable
from mplearn.training.checkpoints.storage import read_into

# Our names, and those of `transformers`. It keeps apart the matrices that we fuse.
_LLAMA_ENDS = {"embedding.token": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
_LLAMA_LAYER = {
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}


def export(checkpoint: Checkpoint, into: Path) -> None:
    """Write the weights, their configuration and a tokenizer to a new or empty folder."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    check_empty(into := Path(into))
    try:
        weights = _weights(checkpoint)
        into.mkdir(parents=True, exist_ok=True)
        sweep(into)
        (aside := aside_in(into)).mkdir()
    except OSError as error:
        raise UsageError(f"Cannot write to {into} ({cause_of(error)}). Name another.") from None

    documents = {"config.json": _settings(checkpoint)}
    if checkpoint.config.vocab == VOCAB:
        documents = _tokenizer(checkpoint.config) | documents
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(discard, aside)
        try:
            save_file(weights, aside / "model.safetensors", {"format": "pt"})
            for name, content in documents.items():
                (aside / name).write_text(json.dumps(content, indent=2) + "\n", encoding="ascii")
            # safetensors makes its file private.
            shutil.copymode(aside / "config.json", aside / "model.safetensors")
            for path in aside.iterdir():
                sync(path)
            for name in ("model.safetensors", *documents):  # nothing loads until config.json is in
                (aside / name).rename(into / name)
            sync(into)
        except (OSError, SafetensorError) as error:
            raise Error(
                f"Cannot write to {into} ({cause_of(error)}). Make room, or name another folder."
            ) from None


def _weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    config, weights = checkpoint.config, {}
    convert = _as_in_llama if config.family == "llama" else _as_in_gpt2
    try:
        index = read_index(checkpoint)
        for name, shape in parameter_shapes(config).items():
            whole = torch.empty(shape, dtype=checkpoint.stored_dtype, device="cpu")
            read_into([Box(f"{WEIGHTS}.{name}", (0,) * len(shape), whole)], checkpoint, index)
            weights.update(convert(name, whole, config))
    except (Unusable, OSError) as error:
        raise UsageError(
            f"Cannot read {checkpoint.path}: {cause_of(error)}. If a run is replacing it, try again."
        ) from None
    return weights


def _as_in_gpt2(name: str, whole: Tensor, config: TransformerConfig) -> dict[str, Tensor]:
    if config.widths()[0] != config.hidden:
        raise UsageError(
            "GPT-2's format has no head_width of its own, so it cannot hold this model."
        )
    if ".qkv." in name:  # GPT-2 shares no KV heads. A copy for each query head changes no output
        kv_heads = config.key_heads or config.heads
        q, kv = whole[: config.hidden], whole[config.hidden :].unflatten(0, (2 * kv_heads, -1))
        whole = torch.cat([q, kv.repeat_interleave(config.heads // kv_heads, 0).flatten(0, 1)])
    key = ("" if name == "head.weight" else "transformer.") + stored_name(name)
    return {key: whole.T.contiguous() if is_transposed(name) else whole}


def _as_in_llama(name: str, whole: Tensor, config: TransformerConfig) -> dict[str, Tensor]:
    if (module := name.removesuffix(".weight")) in _LLAMA_ENDS:
        return {f"{_LLAMA_ENDS[module]}.weight": whole}
    number, _, module = module.removeprefix("transformer.layers.").partition(".")
    queries, keys, mlp = config.widths()
    rows = {"attention.qkv": [queries, keys, keys], "mlp.up": [mlp, mlp]}.get(module, [len(whole)])
    parts = zip(_LLAMA_LAYER[module], whole.split(rows))
    return {f"model.layers.{number}.{theirs}.weight": part.clone() for theirs, part in parts}


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    settings: dict[str, Any]
    if config.family == "llama":
        settings = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        settings |= {"attention_dropout": config.dropout}
        config = replace(config, mlp_hidden=config.widths()[2])  # their default is another
    else:
        settings = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
        settings |= {"embd_pdrop": config.dropout, "attn_pdrop": config.dropout}
        settings |= {"activation_function": "gelu_pytorch_tanh"}
    return settings | {
        **{theirs: getattr(config, ours) for ours, theirs in HF_KEYS[config.family].items()},
        "bos_token_id": None,
        "eos_token_id": None,
        "dtype": str(checkpoint.stored_dtype).removeprefix("torch."),
    }


def _tokenizer(config: TransformerConfig) -> dict[str, Any]:
    """GPT-2's tokenizer with no merges and no special token, numbered so that a token is its byte."""
    # It spells a byte as that character if it is visible, and the others in order from U+0100.
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = itertools.count(0x100)
    vocab = {chr(byte if byte in visible else next(stand_ins)): byte for byte in range(VOCAB)}
    by_byte = {
        "type": "ByteLevel",
        **dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False),
    }
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            **dict.fromkeys(("truncation", "padding", "normalizer", "post_processor")),
            "pre_tokenizer": by_byte,
            "decoder": by_byte,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": config.positions,
            "clean_up_tokenization_spaces": False,
            **dict.fromkeys(("bos_token", "eos_token", "unk_token")),
        },
    }
