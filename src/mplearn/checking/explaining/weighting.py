"""The loss of each microbatch or rank enters the whole with the wrong weight."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import Shard

from mplearn.checking.judging.error_patterns import common_factor
from mplearn.checking.judging.evidence import Evidence
from mplearn.checking.judging.ownership import CHUNK, chunks
from mplearn.checking.judging.tensor_diff import Comparison, largest
from mplearn.checking.layouts import Indexed, piece
from mplearn.checking.report import Explanation, Finding
from mplearn.checking.running.optimizer_steps import joined
from mplearn.checking.running.reference import Reference, copies
from mplearn.parallel.shards import IGNORE_INDEX

_MOST_GUESSED, _MOST_PIECES, _SHOWN_WEIGHTS = 8, 64, 8
_BY_TOKENS = (
    "Sum the tokens' losses in each part of the batch, and divide by the number of tokens that "
    "count in the whole batch."
)


def scaled_loss(evidence: Evidence, lead: Finding) -> Finding | None:
    """The loss, or every gradient alike, is off by a count that the run shows."""
    if evidence.reference.output.dim() or (factor := _factor(evidence, lead)) is None:
        return None
    count = round(max(factor, 1 / factor))
    if count < 2 or not math.isclose(max(factor, 1 / factor), count, rel_tol=1e-5):
        return None
    shown, batch = _microbatches(evidence), evidence.reference.batch_size
    said = f"scaled: {count} times too {'large' if factor > 1 else 'small'}, and {count}"
    advice = (
        "The microbatches' mean losses are added up, and never divided by their number."
        if factor > 1
        else "The loss is divided by the number of microbatches once too often."
    )
    cause = "sum_of_microbatch_means" if factor > 1 else "divided_twice"
    integers = [x for x in evidence.reference.inputs if _is_integers(x)]
    is_ranks = count == len(evidence.seen)
    if count in shown:
        said += f" is the number of microbatches ({shown[count]})."
    elif is_ranks:
        return None
    elif any(count == int((labels != IGNORE_INDEX).sum()) for labels in integers) or count == batch:
        said += f" is the number of {'rows' if count == batch else 'tokens'} in the batch."
        cause = "sum_instead_of_mean" if factor > 1 else "mean_instead_of_sum"
        advice = "One side takes the sum over the batch, and the other its mean."
    elif evidence.has_step and not shown and batch % count == 0:
        said += f" would be the number of microbatches, with {batch} rows in all."
        advice = f"If so: {advice[0].lower()}{advice[1:]}"
        cause = "wrong_scale"
    else:
        return None
    if is_ranks:
        advice += f" But {count} is also the number of ranks: run with another count to be sure."
    if lead.tensor == "output" and not any(c.wrong for c in _gradients(evidence)):
        advice += " The gradients are right, so only the loss that is returned is wrong."
    return replace(lead, evidence=said, advice=advice, cause=cause)


def _factor(evidence: Evidence, lead: Finding) -> float | None:
    if lead.tensor == "output":
        output = evidence.comparisons["output"]
        factors = [float(claim.values / output.flat) for claim in output.claims]
    elif lead.kind == "scaled_gradient":
        telling = [c for c in _gradients(evidence) if largest(c.flat) >= c.scale > 0]
        factors = [(c.wrong and common_factor(c)) or 1.0 for c in telling if len(c.flat) > 1]
    else:
        return None
    alike = all(0 < f < math.inf and math.isclose(f, factors[0], rel_tol=1e-5) for f in factors)
    return factors[0] if factors and alike else None


def _gradients(evidence: Evidence) -> list[Comparison]:
    return [c for name, c in evidence.comparisons.items() if name != "output" and c.claims]


def _is_integers(x: Any) -> bool:
    return isinstance(x, Tensor) and not x.is_floating_point()


def _transfers(evidence: Evidence) -> Iterator[tuple[int, int | None, list[int]]]:
    """For each sender and receiver, the leading sizes of the like tensors that pass between them."""
    rows: dict[Any, list[int]] = defaultdict(list)
    for event in evidence.calls(kind="send"):
        if len(event.shape) > 1:
            rows[event.rank, event.peer, event.shape[1:]].append(event.shape[0])
    for (rank, peer, _), sizes in rows.items():
        yield rank, peer, sizes


def _microbatches(evidence: Evidence) -> dict[int, str]:
    """The counts of microbatches that the run shows, each with what shows it."""
    counts: dict[int, str] = {}
    batch = evidence.reference.batch_size
    for rank, peer, sizes in _transfers(evidence):
        if sum(sizes) % batch == 0 and len(sizes) * batch % sum(sizes) == 0:
            m = len(sizes) * batch // sum(sizes)  # with several chunks, the batch passes many times
            counts.setdefault(m, f"rank {rank} sends the batch to rank {peer} in {m} messages")
    for seen in evidence.seen:
        if seen.forward_calls:
            calls = seen.forward_calls
            counts.setdefault(calls, f"rank {seen.rank} runs its module {calls} times")
    return counts


def reweighted_loss(evidence: Evidence, lead: Finding) -> Finding | None:
    """Find the weights that make the true gradient from the parts' own, and the ranks' too."""
    reference = evidence.reference
    if reference.output.dim() or not reference.gradients:
        return None
    if lead.kind not in ("wrong_output", "wrong_gradient"):
        return None
    # Every `stride`-th element is enough to find a few weights.
    stride = sum(g.numel() for g in reference.gradients.values()) // CHUNK | 1
    sample = {name: g.flatten()[::stride] for name, g in reference.gradients.items()}
    whole, starts = (
        joined(sample, sample),
        itertools.accumulate(map(len, sample.values()), initial=0),
    )
    held = [
        (start + c.where[taken] // stride, c.values[taken])
        for start, name in zip(starts, sample)
        for c in chunks(evidence.ownership.claims[name])
        for taken in [c.where % stride == 0]
    ]
    where, values = map(torch.cat, zip(*held))
    for noun, pieces, is_shown in _ways_to_cut(evidence):
        if not 1 < len(pieces) <= min(_MOST_PIECES, len(whole) // 2):
            continue
        if not (results := _run_each(reference, pieces, sample, stride)):
            continue
        losses, gradients = results
        due, used = _weights(gradients, whole), _weights(gradients[:, where], values)
        if due is None:
            continue
        what, n = "Each", len(pieces)
        plain = [torch.full_like(due, 1 / n), torch.ones_like(due)]
        if used is None or used.allclose(due):
            fitting = (
                w for w in plain if lead.tensor == "output" and evidence.reproduces(w @ losses)
            )
            used, what = next(fitting, None), "In the loss that is returned, each"
        if used is None or (used / used.sum()).allclose(due / due.sum()):
            continue
        weights = f"{_listed(used)}, where one device has {_listed(due)}"
        if any(used.allclose(w) for w in plain):
            undivided = ", and never divided by their number" if used.allclose(plain[1]) else ""
            if undivided:
                cause = "sum_of_rank_means" if noun == "rank" else "sum_of_microbatch_means"
            else:
                cause = "mean_of_rank_means" if noun == "rank" else "mean_of_microbatch_means"
            said = f"reweighted: the loss is averaged per {noun}, over unequal counts{undivided}."
            advice = (
                f"{what} {noun}'s own mean has the weight {weights}: their shares of the tokens. A "
                f"mean of means is the whole mean only if the counts are equal. {_BY_TOKENS}"
            )
        elif is_shown:
            said = f"reweighted: not every {noun} counts as it should."
            cause, advice = "wrong_loss_weights", f"Their losses have the weights {weights}."
            if (used.abs() < 1e-6).any():
                cause = "accumulated_gradient_lost"
                advice += (
                    " A weight of 0 is a backward that is skipped, or a gradient that is cleared."
                )
        else:
            continue
        return Explanation(cause, said, advice, "reweighted_loss").instead_of(lead)
    return None


def _ways_to_cut(evidence: Evidence) -> Iterator[tuple[str, list[list[Any]], bool]]:
    """What the parts are called, each part's inputs, and whether the run shows that cut."""
    n, inputs = len(evidence.seen), evidence.reference.inputs
    split = [isinstance(layout, Shard | Indexed) for layout in evidence.input_layouts]
    batches = [inputs]
    if any(split):
        triples = list(zip(inputs, evidence.input_layouts, split))
        batches = [[piece(x, how, r, n) if cut else x for x, how, cut in triples] for r in range(n)]
        yield "rank", batches, True
    shown, batch = _microbatches(evidence), evidence.reference.batch_size
    for sizes in {tuple(sizes) for *_, sizes in _transfers(evidence) if sum(sizes) == batch}:
        yield "microbatch", _cut_rows(inputs, lambda rows, s=sizes: rows.split(s)), True
    guesses = range(2, min(batch, _MOST_GUESSED) + 1) if evidence.has_step else ()
    for m in dict.fromkeys([*shown, *guesses]):
        for cut in (Tensor.tensor_split, Tensor.chunk)[: 2 if batch % m else 1]:
            pieces = [_cut_rows(part, lambda rows, m=m, cut=cut: cut(rows, m)) for part in batches]
            yield "microbatch", [piece for part in pieces for piece in part], m in shown


def _cut_rows(inputs: Sequence[Any], cut: Any) -> list[list[Any]]:
    """Labels may be flattened, with a run of entries for each row."""
    batch = next((len(x) for x in inputs if isinstance(x, Tensor) and x.dim()), 0)

    def take(x: Any, rows: Tensor) -> Any:
        has_rows = isinstance(x, Tensor) and x.dim() and batch and len(x) % batch == 0
        return x.unflatten(0, (batch, -1))[rows].flatten(0, 1) if has_rows else x

    return [[take(x, rows) for x in inputs] for rows in cut(torch.arange(batch))]


def _run_each(
    reference: Reference, pieces: list[list[Any]], sample: dict[str, Tensor], stride: int
) -> tuple[Tensor, Tensor] | None:
    """Each part's loss [parts] and gradient [parts, elements]."""
    model, losses, gradients = reference.twin(), [], []
    for inputs in pieces:
        try:
            with reference.running():
                (loss := model(*copies(inputs))).backward()
        except Exception:  # the reference cannot be cut like that
            return None
        losses.append(loss.detach().double())
        found = {
            name: p.grad.to_dense().flatten()[::stride]
            for name, p in model.named_parameters()
            if p.grad is not None
        }
        gradients.append(joined(found, sample))
        found.clear()
        model.zero_grad()
    stacked = torch.stack(gradients)
    return (torch.stack(losses), stacked) if stacked.isfinite().all() else None


def _weights(terms: Tensor, total: Tensor) -> Tensor | None:
    weights = total.nan_to_num() @ terms.pinverse()
    return weights if (weights @ terms - total).abs().max() <= 1e-6 * total.abs().max() else None


def _listed(weights: Tensor) -> str:
    shown = [f"{weight:.3g}" for weight in (weights.round(decimals=6) + 0.0).tolist()]
    return shown[0] if len(set(shown)) == 1 else ", ".join(shown[:_SHOWN_WEIGHTS])
