"""The formulas of lesson 15's first two exercises, for a Llama, with the slips that learners make."""

from types import SimpleNamespace as Sizes

# The advice for each slip, by entry of the result. Its cause is its name after "formula_".
MEMORY_SLIPS = {
    "state": {
        "two_mlp_matrices": "A gated MLP has three matrices, not two.",
        "ignores_kv_heads": "The matrices for keys and values have `key_heads` heads, not `heads`.",
        "omits_embedding": "The first stage also holds the token embedding.",
        "whole_embedding": "The tensor ranks share out the embedding too, by its vocabulary.",
        "counts_lm_head": "The head is on the last stage, and this is the first.",
        "replicas_omit_cp": "Context ranks have the same weights too, so ZeRO shares over dp × cp.",
        "ignores_zero": "ZeRO shares out 12 of the 16 bytes at stage 1, 14 at stage 2 and all at "
        "stage 3.",
        "assumes_zero3": "Only stage 3 shares all 16 bytes. Stage 1 leaves 4 whole, and stage 2 two.",
    },
    "activations": {
        "one_in_flight": "Under 1F1B the first stage holds several microbatches at once: up to pp.",
        "all_in_flight": "That is what GPipe holds. Under 1F1B no more than pp are in flight.",
        "pp_in_flight": "With fewer microbatches than pp, the stage can only hold as many as "
        "there are.",
        "ignores_cp": "A context rank has only seq / cp tokens of each sequence.",
        "gpt_activations": "34 bytes is a GPT's figure. List what this layer saves: its widths differ.",
        "ignores_kv_heads": "k and v have `key_heads` heads, not `heads`.",
        "two_mlp_matrices": "The gated MLP saves three wide tensors: gate, up and their product.",
        "ignores_sp": "With sequence parallelism the tensors at the norms are split over tp as well.",
    },
}
TRAFFIC_SLIPS = {
    "tensor": {
        "omits_all_gathers": "Backward also gathers the input of both column layers again.",
        "ignores_recomputation": "Full recomputation repeats forward, and forward's four calls "
        "with it.",
        "omits_ring_factor": "A rank sends (tp − 1)/tp of the tensor in an all-gather or a "
        "reduce-scatter.",
        "ignores_cp": "A tensor group works on seq / cp tokens of each sequence.",
    },
    "context": {
        "ignores_kv_heads": "Only keys and values go round, and they have `key_heads` heads, not "
        "`heads`.",
        "whole_kv_heads": "The tensor ranks share out the key heads, so a block is 1/tp as wide.",
        "bf16_kv_gradients": "In backward the blocks go round again, and so do their float32 "
        "gradients.",
        "ignores_recomputation": "Full recomputation repeats forward, and forward's trip round "
        "the ring.",
    },
    "pipeline": {
        "omits_backward_sends": "A middle stage sends activations on, and gradients back.",
        "ignores_chunks": "Each of the rank's chunks has its own boundaries.",
        "ignores_sp": "With sequence parallelism a rank sends only its own tokens: divide by tp.",
    },
    "data": {
        "replicas_omit_cp": "Context ranks have the same weights too, so the group has dp × cp ranks.",
        "reduces_once_per_step": "From stage 2 no whole gradient is kept, so calls come with "
        "each microbatch.",
        "reduces_per_microbatch": "Up to stage 1 the gradients add up locally, and are summed "
        "once a step.",
        "two_mlp_matrices": "A gated MLP has three matrices, not two.",
        "ignores_kv_heads": "The matrices for keys and values have `key_heads` heads, not `heads`.",
    },
}
UNIT_SLIPS = {
    "in_gigabytes": "Give bytes, not GB.",
    "halved": "That is half. Does each number take 2 bytes, and is each call counted?",
}


def _key_width(model: Sizes, slip: str) -> float:
    return model.hidden * (1 if slip == "ignores_kv_heads" else model.key_heads / model.heads)


def _wide(model: Sizes, slip: str) -> int:
    return model.mlp_hidden * (2 if slip == "two_mlp_matrices" else 3)


def _tokens(model: Sizes, layout: Sizes, slip: str) -> float:
    return layout.microbatch * model.seq / (1 if slip == "ignores_cp" else layout.cp)


def _replicas(layout: Sizes, slip: str) -> int:
    return layout.dp * (1 if slip == "replicas_omit_cp" else layout.cp)


def _layer_parameters(model: Sizes, layout: Sizes, slip: str) -> float:
    """Of all a rank's layers."""
    columns = 2 * model.hidden + 2 * _key_width(model, slip) + _wide(model, slip)
    return model.layers / layout.pp * model.hidden * columns / layout.tp


def memory(model: Sizes, layout: Sizes, slip: str = "") -> dict[str, float]:
    tables = {
        "omits_embedding": 0,
        "whole_embedding": layout.tp,
        "counts_lm_head": 2,
    }.get(slip, 1)
    parameters = _layer_parameters(model, layout, slip)
    parameters += tables * model.vocab * model.hidden / layout.tp
    shared = {"ignores_zero": 0, "assumes_zero3": 16}.get(slip, (0, 12, 14, 16)[layout.zero])
    state = parameters * (16 - shared + shared / _replicas(layout, slip))

    at_norms = 4 * model.hidden * (layout.tp if slip == "ignores_sp" else 1)
    widths = at_norms + 2 * model.hidden + 2 * _key_width(model, slip) + _wide(model, slip)
    layer = _tokens(model, layout, slip) * (
        34 * model.hidden if slip == "gpt_activations" else 2 * widths
    )
    p, m = layout.pp, layout.microbatches
    held = {"one_in_flight": 1, "all_in_flight": m, "pp_in_flight": p}.get(slip, min(p, m))
    return {"state": state, "activations": held * model.layers / p * layer / layout.tp}


def traffic(model: Sizes, layout: Sizes, slip: str = "") -> dict[str, float]:
    t, m, n = layout.tp, layout.microbatches, _replicas(layout, slip)
    passes, tokens = m * model.layers / layout.pp, _tokens(model, layout, slip)
    again = layout.recompute == "full" and slip != "ignores_recomputation"
    size, block = 2 * tokens * model.hidden, 2 * 2 * tokens * _key_width(model, slip) / t
    block *= t if slip == "whole_kv_heads" else 1
    calls = (8 if slip == "omits_all_gathers" else 10) + 4 * again
    blocks = (3 if slip == "bf16_kv_gradients" else 4) + again
    sends = (1 if slip == "omits_backward_sends" else 2) * (
        1 if slip == "ignores_chunks" else layout.chunks
    )
    halves = {
        "reduces_once_per_step": (2, 2, 2, 3),
        "reduces_per_microbatch": (2 * m, 2 * m, m + 1, 3 * m),
    }
    data_calls = halves.get(slip, (2, 2, m + 1, 3 * m))[layout.zero]
    return {
        "tensor": passes * calls * size * (1 if slip == "omits_ring_factor" else (t - 1) / t),
        "context": passes * blocks * block * (layout.cp - 1),
        "pipeline": m * sends * size / (1 if slip == "ignores_sp" else t),
        "data": data_calls * 2 * _layer_parameters(model, layout, slip) * (n - 1) / n,
    }
