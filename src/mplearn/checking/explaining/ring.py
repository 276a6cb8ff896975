"""Attention over a sharded sequence is right in forward, and its hand-written backward is not."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mplearn.checking.explaining.attention_sites import Dependents, Site
from mplearn.checking.explaining.sequence_shards import Cut, declared_cut, possible_cuts
from mplearn.checking.judging.evidence import Evidence
from mplearn.checking.judging.tensor_diff import Comparison
from mplearn.checking.report import Explanation, Finding
from mplearn.checking.running.reference import upstream_gradient
from mplearn.wording import format_list

_KEYS = {  # which keys and values backward uses
    "all": None,
    "own, once": Explanation(
        "ring_backward_skips_blocks",
        "uses only the rank's local keys and values",
        "Backward must visit every block, as forward did: send K and V round the ring again.",
    ),
    "own, every step": Explanation(
        "ring_backward_local_kv",
        "uses the rank's local keys and values at every step of the ring",
        "Each step needs the block that forward used at that step: send K and V round the ring again.",
    ),
}
_FINAL = "Save the final, merged output and log-sum-exp in forward, and use them for every block."
_STATISTICS = {  # which log-sum-exp and which output it uses
    ("final", "final"): None,
    ("block", "block"): "each block's own softmax",
    ("block", "final"): "each block's own log-sum-exp",
    ("final", "block"): "Σ dO·O from each block alone",
    ("final", "terms"): "Σ P·dP over each block alone",
    ("first", "final"): "the first block's log-sum-exp",
    ("first", "first"): "the first block's output and log-sum-exp",
}
_SEND_HOME = (
    "Every rank's queries add a partial sum to the gradient of every block of keys and values. Send "
    "dK and dV round the ring with their block, and add to them on each rank, until they return to "
    "the block's owner."
)
_SAME_MASK = (
    "Backward must give each block the mask that it had in forward, which comes from the positions "
    "of the block's owner."
)
_SAME_ORDER = (
    "The blocks travel in the same direction as in forward, so they arrive in the same order. Do not "
    f"reverse the loop over their owners. {_SAME_MASK}"
)

# From a rank and a block's owner, the rank whose positions mask that block. None is no mask.
MaskOf = Callable[[int, int], int | None]


def ring_backward(evidence: Evidence, lead: Finding) -> Finding | None:
    cut, names = declared_cut(evidence), [evidence.input_name(index) for index in range(3)]
    if not cut or lead.tensor not in names or not (attention := _Attention.of(evidence, cut)):
        return None
    comparisons = [evidence.comparisons[name] for name in names]
    if found := _named(lead, attention, comparisons, attention.scale):
        return found
    which = _which_are_wrong(comparisons)
    if lead.kind != "wrong_gradient":
        return replace(lead, advice=f"{which} {lead.advice}")
    return replace(lead, advice=f"{which} (Inputs 0, 1 and 2 are Q, K and V.) {lead.advice}")


def ring_inside_a_model(evidence: Evidence, lead: Finding) -> Finding | None:
    """There dQ, dK and dV show only in the gradients of the layers that give Q, K and V."""
    if lead.kind == "missing_gradient" or not evidence.calls(kind="send", phase="forward"):
        return None
    cuts = [*possible_cuts(evidence)]
    if not cuts or not (site := Site.before(evidence, lead.tensor)) or not (scale := site.scale()):
        return None
    cuts = [cut for cut in cuts if site.weights.shape[-2:] == (cut.size, cut.size)]
    dependents = site.dependents() if cuts else []
    if not any(c.name == lead.tensor for w in dependents for c, _ in w.masks):
        return None
    if not any(each.wrong for each in dependents):
        return None
    hidden = (site.weights == 0).view(-1, *site.weights.shape[-2:])
    causal = bool((hidden == torch.ones_like(hidden).triu(1)).all())
    for cut in cuts if causal or not hidden.any() else ():
        qkv = site.q, site.k, site.v
        attention = _Attention(qkv, site.upstream, replace(cut, dim=-2), scale, causal)
        if found := _named(lead, attention, dependents, site.q.size(-1) ** -0.5, hops=(1, -1)):
            where = "This gradient is the first to come through the attention over the ring."
            return replace(found, advice=f"{where} {found.advice}")
    if lead.kind != "wrong_gradient":
        return None
    return replace(lead, advice=f"In attention: {_which_are_wrong(dependents)} {lead.advice}")


def _which_are_wrong(gradients: Sequence[Comparison | Dependents]) -> str:
    wrong = [f"d{letter}" for letter, c in zip("QKV", gradients) if c.wrong]
    return f"Forward is right, but {format_list(wrong)} {'are' if wrong[1:] else 'is'} wrong."


def _named(
    lead: Finding,
    attention: _Attention,
    gradients: Sequence[Comparison | Dependents],
    scale: float,
    hops: Sequence[int] = (),
) -> Finding | None:
    """The mistake that gives the ranks' dQ, dK and dV. `hops` are ways to miss a block's owner."""
    (dq, dk, dv), which = gradients, _which_are_wrong(gradients)
    unscaled = zip((dq, dk), attention.backward())
    if not dv.wrong and all(c.matches(true / scale) for c, true in unscaled if c.wrong):
        said = f"scaled: {1 / scale:.4g} times too large, which is √d_h."
        advice = (
            f"{which} Forward divides the scores by the square root of the head dimension, √d_h. So "
            "backward must divide dQ and dK by √d_h too."
        )
        return Explanation("wrong_scale", said, advice, "scaled_gradient").instead_of(lead)
    if dq.wrong:
        for (cause, said, remedy, _), mistaken_dq in _mistakes_in_dq(attention):
            if dq.matches(mistaken_dq):
                advice = f"{which} The same mistake on one device gives your dQ. {remedy}"
                found = Explanation(cause, f"backward {said}.", advice, "wrong_gradient")
                return found.instead_of(lead)
        return None
    strays = [
        (
            "dK and dV have only the partial sums from the rank's own queries.",
            "own, once",
            False,
            0,
        ),
        ("dK and dV stay on the rank that computed them.", "all", True, 0),
        *(("dK and dV end one rank away from their block's owner.", "all", False, h) for h in hops),
    ]
    for said, keys, stay, hop in strays:
        _, k, v = attention.backward(keys, stay=stay, hop=hop)
        if dk.matches(k) and dv.matches(v):
            cause, advice = "ring_kv_gradients_not_returned", f"{which} {_SEND_HOME}"
            return replace(lead, evidence=said, advice=advice, cause=cause)
    return None


def _mistakes_in_dq(attention: _Attention) -> Iterator[tuple[Explanation, Tensor]]:
    """Each mistake that changes dQ, and the dQ that it gives."""
    for (keys, a), (statistics, b) in itertools.product(_KEYS.items(), _STATISTICS.items()):
        if a or b:
            said = f"uses local softmax statistics: {b}"
            local = Explanation("ring_backward_local_softmax", said, _FINAL) if b else None
            causes, mistakes, remedies, _ = zip(*filter(None, (a, local)))
            both = Explanation(causes[0], ", and ".join(mistakes), " ".join(remedies))
            yield both, attention.backward(keys, *statistics)[0]

    unmasked = Explanation("causal_mask_missing", "has no causal mask", _SAME_MASK)
    own = Explanation("positions_restart", "gives every block the same mask", _SAME_MASK)
    said = "masks the blocks as if they arrived in the opposite order"
    opposite = Explanation("ring_direction_reversed", said, _SAME_ORDER)
    masks: list[tuple[Explanation, MaskOf]] = [
        (unmasked, lambda rank, owner: None),
        (own, lambda rank, owner: rank),
        (opposite, lambda rank, owner: 2 * rank - owner),  # r + i in place of r − i
        (opposite, lambda rank, owner: 2 * rank - owner + 1),  # a loop from the last step down
        (opposite, lambda rank, owner: 2 * rank - owner - 1),  # the same, sending to rank r − 1
    ]
    for mistake, mask_of in masks:
        yield mistake, attention.backward(mask_of=mask_of)[0]


class _Attention:
    """Plain attention, block by block, with a backward that can be made to go wrong."""

    def __init__(
        self, qkv: Sequence[Tensor], upstream: Tensor, cut: Cut, scale: float, causal: bool
    ) -> None:
        q, k, v = (x.movedim(cut.dim, -2) for x in qkv)
        self._repeats = q.size(1) // k.size(1) if q.dim() == 4 else 1  # grouped queries
        self._q, self._k, self._v = q, *(x.repeat_interleave(self._repeats, 1) for x in (k, v))
        self._cut, self.scale, self._causal = cut, scale, causal
        self._upstream = upstream.movedim(cut.dim, -2)
        tokens = torch.arange(cut.size)
        self._lse, self.output = self._forward(tokens, tokens, tokens)

    @classmethod
    def of(cls, evidence: Evidence, cut: Cut) -> _Attention | None:
        """None unless the reference is attention of its first three inputs."""
        inputs, output = evidence.reference.inputs, evidence.reference.output
        if [cut.input_dims.get(index) for index in range(3)] != [cut.dim] * 3:
            return None
        if not all(x.is_floating_point() and x.dim() == output.dim() > 1 for x in inputs[:3]):
            return None
        q, k, v = (x.movedim(cut.dim, -2).shape for x in inputs[:3])
        grouped = (q[0], k[1]) if len(q) == 4 and q[1] % k[1] == 0 else q[:-2]
        if not k[:-1] == v[:-1] == (*grouped, q[-2]) or q[-1] != k[-1]:
            return None
        if output.movedim(cut.dim, -2).shape != (*q[:-1], v[-1]):
            return None
        for scale, causal in itertools.product((inputs[0].size(-1) ** -0.5, 1.0), (True, False)):
            attention = cls(inputs[:3], upstream_gradient(output), cut, scale, causal)
            if attention.output.movedim(-2, cut.dim).allclose(output.double(), atol=1e-6):
                return attention
        return None

    def _scores(self, queries: Tensor, keys: Tensor, places: Tensor) -> Tensor:
        """`places` has the positions that the mask assumes for the keys."""
        scores = self.scale * self._q[..., queries, :] @ self._k[..., keys, :].mT
        return scores.masked_fill((places > queries[:, None]) & self._causal, -math.inf)

    def _forward(self, queries: Tensor, keys: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._scores(queries, keys, places)
        output = scores.softmax(-1).nan_to_num() @ self._v[..., keys, :]
        return scores.logsumexp(-1, keepdim=True), output

    def backward(
        self,
        keys: str = "all",
        lse_of: str = "final",
        output_of: str = "final",
        stay: bool = False,
        hop: int = 0,
        mask_of: MaskOf = lambda rank, owner: owner,
    ) -> list[Tensor]:
        """dQ, dK and dV. `stay` leaves each partial sum of dK and dV on the rank that computed it.

        `hop` delivers them so many ranks beyond their block's owner.
        """
        dq, dk, dv = map(torch.zeros_like, (self._q, self._k, self._v))
        shards = self._cut.pieces
        for rank, mine in enumerate(shards):
            q, upstream = self._q[..., mine, :], self._upstream[..., mine, :]
            for owner in [rank] if keys == "own, once" else range(len(shards)):
                block, mask = shards[owner] if keys == "all" else mine, mask_of(rank, owner)
                places = torch.zeros_like(block) if mask is None else shards[mask % len(shards)]
                home = shards[(owner + hop) % len(shards)] if hop else mine if stay else block
                if not len(block) == len(places) == len(home):
                    continue
                statistics = {
                    "final": (self._lse[..., mine, :], self.output[..., mine, :]),
                    "block": self._forward(mine, block, places),
                    "first": self._forward(mine, mine, mine),
                }
                p = (self._scores(mine, block, places) - statistics[lse_of][0]).exp().nan_to_num()
                dp = upstream @ self._v[..., block, :].mT  # [..., queries, keys]
                terms = p * dp if output_of == "terms" else upstream * statistics[output_of][1]
                ds = self.scale * p * (dp - terms.sum(-1, keepdim=True))
                dq[..., mine, :] += ds @ self._k[..., block, :]
                dk[..., home, :] += ds.mT @ q
                dv[..., home, :] += p.mT @ upstream
        shared = (x.unflatten(1, (-1, self._repeats)).sum(2) for x in (dk, dv))
        return [x.movedim(-2, self._cut.dim) for x in (dq, *shared)]
