import json
import subprocess
import sys
from dataclasses import replace

import pytest

from mplearn import UsageError
from mplearn.config import PRESETS
from mplearn.planning import ModelShape, estimate
from mplearn.planning.configs import LLAMAS, find_config

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 14336,
    "max_position_embeddings": 8192,
    "vocab_size": 128256,
}
GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_embd": 768, "n_head": 12, "n_inner": None}
GPT2 |= {"n_positions": 1024, "vocab_size": 50257}


def written(folder, config, encoding="utf-8"):
    (folder / "config.json").write_text(json.dumps(config), encoding)
    return folder / "config.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_its_folder_and_the_preset_agree(tmp_path, encoding):
    for config, name, parameters in (
        (GPT2, "GPT-2", 124_439_808),
        (LLAMA, "Llama-3-8B", 8_030_261_248),
    ):
        sources = written(tmp_path, config, encoding), str(tmp_path), name
        assert [find_config(source).parameters for source in sources] == [parameters] * 3


def test_a_shape_spells_a_config():
    sizes = {"layers": 8, "hidden": 64, "heads": 16, "vocab": 256}
    shape = ModelShape(**sizes, seq=32, family="llama", key_heads=8, mlp_hidden=176)
    assert shape.config == PRESETS["tiny-llama"]
    assert estimate(shape, tp=2) == estimate(shape.config, tp=2) == estimate("tiny-llama", tp=2)
    assert (shape.tied, shape.is_tied, shape.widths(tp=2)) == (None, False, (32, 16, 88))
    gpt = replace(shape, family="gpt", seq=64).config
    assert (gpt.tied, gpt.has_dropout, gpt.positions) == (True, True, 64)
    with pytest.raises(UsageError, match="layers must be a whole number from 1 to 1,024"):
        estimate(replace(gpt, layers=10**6))


def test_planning_needs_no_torch():
    code = (
        "import sys; from mplearn.planning import plan; plan('tiny-llama', 8, pp=2).as_dict();"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_presets_are_as_large_as_their_names_say():
    for name, shape in PRESETS.items():
        if name.endswith("b"):
            assert shape.parameters == pytest.approx(float(name.split("-")[1][:-1]) * 1e9, rel=0.04)


@pytest.mark.full
@pytest.mark.parametrize("kind", LLAMAS)
def test_parameters_are_those_of_transformers(tmp_path, kind):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = LLAMA | {"model_type": kind, "num_hidden_layers": 2, "tie_word_embeddings": True}
    config = AutoConfig.for_model(**sizes | ({"head_dim": 64} if kind == "qwen3" else {}))
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(config).num_parameters()
    assert find_config(tmp_path).parameters == pytest.approx(
        theirs, rel=2e-5
    )  # Qwen's extra vectors


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            LLAMA | {"model_type": "mixtral", "num_local_experts": 8},
            "mixtral is a mixture of experts",
        ),
        ({"model_type": "llama4", "text_config": {"num_local_experts": 16}}, "mixture of experts"),
        (LLAMA | {"model_type": "t5"}, "not 't5'. For another dense model"),
        (LLAMA | {"hidden_size": None}, "hidden_size is missing"),
        (LLAMA | {"vocab_size": "128,256"}, "vocab_size must be a whole number"),
        (LLAMA | {"num_hidden_layers": True}, "num_hidden_layers must be a whole number"),
        (LLAMA | {"tie_word_embeddings": "false"}, "must be true or false"),
        (LLAMA | {"num_key_value_heads": 5}, "32 heads cannot share 5 KV heads"),
        ([LLAMA], "expected an object"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(tmp_path, config, message):
    with pytest.raises(UsageError, match=f"config.json: .*{message}"):
        find_config(written(tmp_path, config))


def test_a_missing_or_broken_file_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"Cannot read .*config\.json"):
        find_config(tmp_path)
    with pytest.raises(UsageError, match=r"There is no model .* llama3-70b"):
        find_config("nowhere/config.json")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(UsageError, match="not valid JSON"):
        find_config(tmp_path)
