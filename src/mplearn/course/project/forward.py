"""Find the block in which the ranks' forward pass first differs, and try known mistakes on it.

The evidence is what each norm was given in the first step: the residual stream, one row per token.
The rows are found by their values, so the learner's layout does not matter.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mplearn.checking.report import UNKNOWN, Explanation
from mplearn.course.project.gauges import Readings
from mplearn.course.project.milestones import LaunchPlan
from mplearn.course.project.workload import IGNORED, TinyWorkload
from mplearn.wording import format_numbers

Suspect = tuple[Explanation, list[Tensor]]  # each token's row would be in one of these


class ResidualStream:
    def __init__(self, workload: TinyWorkload, launch: LaunchPlan, readings: Readings) -> None:
        self._launch, self._model = launch, workload.model()
        tokens, labels = workload.batch(1)
        self._counts = labels != IGNORED
        self._norms = {n: m for n, m in self._model.named_modules() if isinstance(m, nn.RMSNorm)}
        self._calls: dict[nn.Module, tuple[Any, ...]] = {}
        for module in self._model.modules():
            module.register_forward_pre_hook(self._remember)
        with torch.no_grad():
            self._model(tokens)
        self._seen = {
            name: readings.norm_inputs.get(norm.weight.detach().numpy().tobytes())
            for name, norm in self._norms.items()
        }

    @property
    def is_known(self) -> bool:
        """Not if the learner's norms are no modules."""
        return all(self._seen.values())

    @torch.no_grad()
    def first_difference(self) -> tuple[str, Explanation] | None:
        before = None
        for name, norm in self._norms.items():
            rows, (expected,) = self._rows(name), self._calls[norm]
            if (missing := self._counts & ~_are_among(expected, rows)).any():
                if _are_among(rows, expected).all():
                    said = (
                        f"no rank computes {int(missing.sum())} of the tokens that have a target."
                    )
                    advice = "Every row of the batch, and every position, must go to some rank."
                    return "the data", Explanation(
                        "samples_left_out", said, advice, "different_data"
                    )
                if unsummed := self._unsummed_embedding():
                    return _block_after(None), unsummed
                return _block_after(before), self._explain(before, rows, missing)
            before = name
        return None

    def _rows(self, norm: str) -> Tensor:
        return torch.from_numpy(numpy.concatenate(self._seen[norm] or []))

    def _unsummed_embedding(self) -> Explanation | None:
        """Each right row is then still on some rank, so none is missing."""
        rows = self._rows(next(iter(self._norms)))
        is_zero = ~rows.any(1)
        is_right = _are_among(rows, self._model.embed_tokens.weight)
        if self._launch.tp == 1 or is_zero.double().mean() < 0.3 or not (is_zero | is_right).all():
            return None
        advice = (
            "A token whose row is on another rank gets zeros. The ranks' results are partial sums, and "
            "g must add them up (lesson 06)."
        )
        return Explanation("output_not_summed", "many rows of its output are zeros.", advice)

    def _remember(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._calls.setdefault(module, args)

    def _explain(self, before: str | None, rows: Tensor, missing: Tensor) -> Explanation:
        positions = missing.any(0).nonzero().flatten().tolist()
        where = f" at positions {format_numbers(positions)}" * (len(positions) < self._launch.seq)
        said = f"its output is wrong{where}, in the first step's forward pass."
        if not rows.isfinite().all():
            said = said.replace("wrong", "NaN or infinite")
            if self._launch.cp > 1 and _block_after(before).endswith("self_attn"):
                advice = (
                    "The mask can hide all of a block's keys from a query. Its softmax is then 0/0, "
                    "and its LSE is −inf. Skip such a block, or give it an output of 0 (lesson 11)."
                )
                return Explanation("softmax_of_no_keys", said, advice)
            return Explanation(UNKNOWN, said, "Look for a `torch.empty` that is never filled.")
        if before is None:
            advice = (
                "Each token must be in exactly one rank's shard, whose first id is the sum of the "
                "earlier shards' sizes. And the ranks of one TP group must all read the same tokens."
            )
            return Explanation(UNKNOWN, said, advice if self._launch.tp > 1 else "Check its input.")
        for explanation, versions in self._suspects(before):
            if torch.stack([_are_among(x, rows) for x in versions]).any(0)[self._counts].all():
                return explanation._replace(evidence=said)
        advice = "Everything before it is right. Print its output on one rank and on several."
        return Explanation(UNKNOWN, said, advice)

    def _suspects(self, before: str) -> Iterator[Suspect]:
        block = self._model.get_submodule(_block_after(before))
        (x,), inputs = self._calls[self._norms[before]], self._calls[block]
        if (t := self._launch.tp) > 1:
            yield from _tensor_parallel_suspects(block, x, inputs, t)
        if self._launch.cp > 1 and len(inputs) > 1:
            for explanation, positions, attention in _context_parallel_suspects(self._launch):
                (changed := copy.deepcopy(block)).core_attention = attention
                yield explanation, [x + changed(inputs[0], inputs[1][positions])]


def _block_after(norm: str | None) -> str:
    if norm is None:
        return "embed_tokens"
    return norm.replace("input_layernorm", "self_attn").replace("post_attention_layernorm", "mlp")


def _are_among(wanted: Tensor, rows: Tensor) -> Tensor:
    flat, rows = (
        wanted.flatten(0, -2).double(),
        rows.flatten(0, -2).double().nan_to_num(1e9, 1e9, 1e9),
    )
    distances = torch.cdist(flat, rows).amin(1)
    return (distances <= 1e-4 * flat.norm(dim=1) + 1e-6).view(wanted.shape[:-1])


def _tensor_parallel_suspects(
    block: Any, x: Tensor, inputs: tuple[Any, ...], t: int
) -> Iterator[Suspect]:
    partial_sums = []
    for rank in range(t):
        *_, row_parallel = (shard := copy.deepcopy(block)).children()
        for other, columns in enumerate(row_parallel.weight.tensor_split(t, 1)):
            columns *= other == rank
        partial_sums.append(shard(*inputs))
    advice = (
        "Each rank has only the partial sum from its own shard of the row-parallel linear. g is "
        "missing: an all-reduce, or with SP a reduce-scatter (lesson 04)."
    )
    yield Explanation("output_not_summed", "", advice), [x + each for each in partial_sums]
    advice = (
        f"The residual is added before the all-reduce, and so counts {t} times. Add it afterwards."
    )
    yield Explanation("residual_added_on_every_rank", "", advice), [t * x + block(*inputs)]
    advice = "The ranks' partial sums are averaged. They must be added (lesson 04)."
    yield Explanation("mean_instead_of_sum", "", advice), [x + block(*inputs) / t]
    advice = "The block's output is summed over the ranks twice. It needs g once."
    yield Explanation("sum_instead_of_mean", "", advice), [x + block(*inputs) * t]


def _context_parallel_suspects(launch: LaunchPlan) -> Iterator[tuple[Explanation, Tensor, Any]]:
    """Each with the positions that RoPE gets, and a core attention."""
    true, c = torch.arange(launch.seq), launch.cp
    chunks = true.chunk(2 * c)
    zigzag = torch.cat([torch.cat([chunks[r], chunks[-1 - r]]) for r in range(c)])

    def causal(positions: Tensor) -> Tensor:
        return positions[:, None] >= positions

    def under(*masks: Tensor, scale: float | Tensor = 1.0) -> Any:
        def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            parts = (F.scaled_dot_product_attention(q, k, v, m, enable_gqa=True) for m in masks)
            return sum(part.nan_to_num() for part in parts) * scale  # type: ignore[return-value]

        return attention

    for layout in true, zigzag:
        place = layout.argsort()  # of each token, when the shards are laid end to end
        owner, local = place // (launch.seq // c), place % (launch.seq // c)
        is_own = owner[:, None] == owner
        advice = (
            "Each rank numbers its tokens from 0, for RoPE or for the mask. Both need a token's "
            "position in the whole sequence (lesson 11)."
        )
        for rope, mask in (local, true), (true, local), (local, local):
            yield Explanation("positions_restart", "", advice), rope, under(causal(mask))
        advice = (
            "The shards are zigzag, but RoPE or the mask numbers them as if they were contiguous. Use "
            "the positions by which you sharded the tokens (lesson 11)."
        )
        for rope, mask in (
            ((place, true), (true, place), (place, place)) if layout is zigzag else ()
        ):
            yield Explanation("assumes_contiguous_shards", "", advice), rope, under(causal(mask))
        advice = (
            "A query sees only its own rank's keys. The other ranks' must come too (lesson 11)."
        )
        for rope in true, local:
            yield (
                Explanation("sequence_shards_run_alone", "", advice),
                rope,
                under(causal(true) & is_own),
            )
        advice = (
            "A query sees keys that come after it. Every block needs the causal mask (lesson 11)."
        )
        for mask in causal(true) | ~is_own, causal(true) | True:
            yield Explanation("causal_mask_missing", "", advice), true, under(mask)
        advice = (
            "Each block has a softmax of its own, and the results are added or averaged. Weigh each by "
            "exp(its LSE − the LSE of all blocks) (lesson 11)."
        )
        blocks = [causal(true) & (owner == rank) for rank in range(c)]
        for scale in 1, 1 / c:
            yield Explanation("softmax_not_rescaled", "", advice), true, under(*blocks, scale=scale)
