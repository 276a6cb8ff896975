"""Attention over a split sequence is right in forward, and its hand-written backward is not."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import torch
from torch import Tensor

from mplearn.checking.explaining.sequence_shards import Cut, declared_cut
from mplearn.checking.judging.evidence import Evidence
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
        "Each step needs the block that forward saw there: send K and V round the ring again.",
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
    ("first", "first"): "those of the first block",
}
_SEND_HOME = (
    "Every rank's queries add a term to the gradient of every key and value block. Let dK and dV "
    "travel round the ring with their block, adding up, until they are home."
)


def ring_backward(evidence: Evidence, lead: Finding) -> Finding | None:
    cut, names = declared_cut(evidence), [evidence.input_name(index) for index in range(3)]
    if not cut or lead.tensor not in names or not (attention := _Attention.of(evidence, cut)):
        return None
    dq, dk, dv = comparisons = [evidence.comparisons[name] for name in names]
    wrong = [f"d{letter}" for letter, c in zip("QKV", comparisons) if c.wrong]
    which = f"Forward is right, but {format_list(wrong)} {'are' if wrong[1:] else 'is'} wrong."
    if dq.wrong:
        for (keys, a), (statistics, b) in itertools.product(_KEYS.items(), _STATISTICS.items()):
            if (a or b) and dq.matches(attention.backward(keys, *statistics)[0]):
                said = f"uses local softmax statistics: {b}"
                local = Explanation("ring_backward_local_softmax", said, _FINAL) if b else None
                causes, mistakes, remedies, _ = zip(*filter(None, (a, local)))
                advice = f"{which} Doing that on one device gives your dQ. {' '.join(remedies)}"
                said = f"backward {', and '.join(mistakes)}."
                return Explanation(causes[0], said, advice, "wrong_gradient").instead_of(lead)
    else:
        strays = {
            "dK and dV have only the terms from the rank's own queries.": ("own, once", False),
            "dK and dV stay on the rank that computed them.": ("all", True),
        }
        for said, (keys, stay) in strays.items():
            _, k, v = attention.backward(keys, "final", "final", stay)
            if dk.matches(k) and dv.matches(v):
                cause, advice = "ring_kv_gradients_not_returned", f"{which} {_SEND_HOME}"
                return replace(lead, evidence=said, advice=advice, cause=cause)
    if lead.kind != "wrong_gradient":
        return replace(lead, advice=f"{which} {lead.advice}")
    return replace(lead, advice=f"{which} (Inputs 0, 1 and 2 are Q, K and V.) {lead.advice}")


class _Attention:
    """Plain attention, block by block, with a backward that can be made to go wrong."""

    def __init__(self, evidence: Evidence, cut: Cut, scale: float, causal: bool) -> None:
        q, k, v = (x.movedim(cut.dim, -2) for x in evidence.reference.inputs[:3])
        self._repeats = q.size(1) // k.size(1) if q.dim() == 4 else 1  # grouped queries
        self._q, self._k, self._v = q, *(x.repeat_interleave(self._repeats, 1) for x in (k, v))
        self._cut, self._scale, self._causal = cut, scale, causal
        self._upstream = upstream_gradient(evidence.reference.output).movedim(cut.dim, -2)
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
        for scale, causal in itertools.product((inputs[0].size(-1) ** -0.5, 1.0), (True, False)):
            try:
                attention = cls(evidence, cut, scale, causal)
                if attention.output.movedim(-2, cut.dim).allclose(output, atol=1e-6):
                    return attention
            except RuntimeError:  # their shapes are not attention's
                return None
        return None

    def _scores(self, queries: Tensor, keys: Tensor, places: Tensor) -> Tensor:
        """`places` is where the mask takes the keys to be."""
        scores = self._scale * self._q[..., queries, :] @ self._k[..., keys, :].mT
        return scores.masked_fill((places > queries[:, None]) & self._causal, -math.inf)

    def _forward(self, queries: Tensor, keys: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._scores(queries, keys, places)
        output = scores.softmax(-1).nan_to_num() @ self._v[..., keys, :]
        return scores.logsumexp(-1, keepdim=True), output

    def backward(self, keys: str, lse_of: str, output_of: str, stay: bool = False) -> list[Tensor]:
        """dQ, dK and dV. `stay` leaves each term of dK and dV on the rank that computed it."""
        dq, dk, dv = map(torch.zeros_like, (self._q, self._k, self._v))
        for mine in self._cut.pieces:
            q, upstream = self._q[..., mine, :], self._upstream[..., mine, :]
            for places in [mine] if keys == "own, once" else self._cut.pieces:
                block = places if keys == "all" else mine
                home = mine if stay else block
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
                ds = self._scale * p * (dp - terms.sum(-1, keepdim=True))
                dq[..., mine, :] += ds @ self._k[..., block, :]
                dk[..., home, :] += ds.mT @ q
                dv[..., home, :] += p.mT @ upstream
        shared = (x.unflatten(1, (-1, self._repeats)).sum(2) for x in (dk, dv))
        return [x.movedim(-2, self._cut.dim) for x in (dq, *shared)]
