"""Decide whether a parameter on two ranks is meant to be one.

Equal values at the start are not enough. Zeros and ones are equal by chance. And if every rank uses
one seed, so are different shards, experts and pipeline stages.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable

from mplearn.watching.steps.history import History, Weight
from mplearn.watching.steps.links import Links
from mplearn.watching.steps.samples import are_proportional, looks_random

_STARTED_EQUAL = "It started with the same values on these ranks"


class RankPair:
    def __init__(self, a: History, b: History, links: Links) -> None:
        self._a, self._b, self._links = a, b, links
        self._ranks = a.rank, b.rank
        self.relation = links.relation(*self._ranks)
        self._cooperate = links.training.join(*self._ranks)

    def why_replicas(self, a: Weight, b: Weight) -> str | None:
        """The evidence, as a sentence."""
        if a.is_local or b.is_local:
            return None
        if a.replicas == b.replicas and b.rank in a.replicas:
            return (
                "It is in a DDP module" if a.declared_by == "DDP" else "Its placement is Replicate"
            )
        if not (a.is_trained and b.is_trained):
            return None
        if a.start != b.start:
            # Test programs often leave a whole model unseeded. A part of one is an oversight.
            is_a_part = self.relation == "data" and any(x.start == y.start for x, y in self._random)
            shared = is_a_part and self._cooperate and _share_gradients(a, b, all)
            return "These ranks give it the same gradient in every step" if shared else None
        if self._cooperate and _share_gradients(a, b, any):
            return f"{_STARTED_EQUAL}, and got the same gradient"
        if self._cooperate and self._is_only_scaled(a, b):
            return f"{_STARTED_EQUAL}, and its gradients differ only by a factor"
        if self.relation == "pipeline":
            return f"{_STARTED_EQUAL}, as a tied weight does" if self._is_tied(a, b) else None
        if "expert" in a.name.lower() and self.relation != "data":
            return None
        if self._was_broadcast(a):
            return "It was broadcast to these ranks"
        if self._is_one_model(a, b):
            return f"{_STARTED_EQUAL}, which train one model on different data"
        if looks_random(a.start):
            is_apart = self.relation in ("tensor", "all_to_all") and self._has_shards
            is_apart = is_apart and self._is_whole(a) and not self._is_like_a_shard(a)
            return f"{_STARTED_EQUAL}, and their shards did not" if is_apart else None
        if self._is_a_number_beside_ddp(a):
            return f"{_STARTED_EQUAL}, which train one DDP model, but it is outside that model"
        if self._is_as_wide_as_the_model(a):
            return f"{_STARTED_EQUAL}, and is as wide as the activations that they sum"
        return (
            f"{_STARTED_EQUAL}, and its layer is replicated" if self._is_in_a_replica(a) else None
        )

    @functools.cached_property
    def _both(self) -> list[tuple[Weight, Weight]]:
        theirs = {weight.key: weight for weight in self._b.weights}
        return [(a, theirs[a.key]) for a in self._a.weights if a.key in theirs]

    @functools.cached_property
    def _random(self) -> list[tuple[Weight, Weight]]:
        return [(a, b) for a, b in self._both if looks_random(a.start)]

    @functools.cached_property
    def _has_shards(self) -> bool:
        """So the program gives each rank its own values, and what is equal is so on purpose."""
        shards = ({weight.key.shard for weight in h.weights} for h in (self._a, self._b))
        return operator.ne(*shards) or any(a.start != b.start for a, b in self._random)

    @staticmethod
    def _is_whole(a: Weight) -> bool:
        """ZeRO's and FSDP1's flat shards can be equal if a model's layers are copies of one."""
        return len(a.shape) > 1 or (bool(a.name) and not a.name.endswith("_flat_param"))

    def _is_like_a_shard(self, a: Weight) -> bool:
        """A program may give only some of its shards their own values."""
        shards = [sorted(x.shape) for x, y in self._random if x.start != y.start]
        return len(a.shape) > 1 and sorted(a.shape) in shards

    def _is_a_number_beside_ddp(self, a: Weight) -> bool:
        """Such as a learned temperature. It is too small to be a shard."""
        in_ddp = (w.declared_by == "DDP" and self._b.rank in w.replicas for w in self._a.weights)
        return a.shape in ((), (1,)) and any(in_ddp)

    def _is_only_scaled(self, a: Weight, b: Weight) -> bool:
        """As after clipping by two norms."""
        x, y = next(iter(a.looks.values())), next(iter(b.looks.values()))
        may_be = self.relation == "data" or (self._has_shards and len(a.shape) == 1)
        return may_be and are_proportional(x.grad or b"", y.grad or b"")

    def _is_tied(self, a: Weight, b: Weight) -> bool:
        """With one seed, two stages can also have equal layers, but not two embeddings."""
        if len(a.shape) != 2 or not looks_random(a.start):
            return False
        if "Embedding" in a.layer + b.layer:
            return True
        mine, theirs = ([w for w in h.weights if looks_random(w.start)] for h in (self._a, self._b))
        in_common = {w.start for w in mine} & {w.start for w in theirs}
        is_first_and_last = a is mine[0] and b is theirs[-1] and len(mine) > 1 < len(theirs)
        return is_first_and_last and len(in_common) == 1

    def _was_broadcast(self, a: Weight) -> bool:
        alike = sum(weight.shape == a.shape for weight in self._a.weights)
        is_sent = self._links.broadcasts(*self._ranks, a.shape) >= alike
        return is_sent and self.relation != "all_to_all" and self._are_set_up_alike

    @functools.cached_property
    def _are_set_up_alike(self) -> bool:
        """Ranks that never exchange gradients may be trying different settings, as in a sweep."""
        if self._cooperate:
            return True
        mine, theirs = (
            (
                history.architecture,
                [next(iter(w.looks.values())).settings for w in history.weights if w.looks],
                [batch.shape for batch in history.batches[:1]],
            )
            for history in (self._a, self._b)
        )
        return mine == theirs

    def _is_one_model(self, a: Weight, b: Weight) -> bool:
        if self.relation not in ("data", "ring") or a.steps.communicates or not self._is_whole(a):
            return False
        if batches := list(zip(self._a.batches, self._b.batches)):
            # In a ring, each rank may take its own tokens inside the model.
            reads_apart = self.relation == "ring" or any(x.first != y.first for x, y in batches)
        else:
            reads_apart = self._cooperate and self.relation == "data"
        starts_equal = [x.start == y.start for x, y in self._random]
        is_replica = looks_random(a.start) or bool(a.name and starts_equal and all(starts_equal))
        return is_replica and reads_apart and self._are_set_up_alike

    def _is_as_wide_as_the_model(self, a: Weight) -> bool:
        """Under TP and SP, a norm's weight or a row-parallel bias."""
        if self.relation != "tensor" or len(a.shape) != 1 or not a.name:
            return False
        width = a.shape[0]
        if width not in self._links.widths(*self._ranks):
            return False
        # A square shard's own bias is as wide as that too.
        return _is_a_norm(a) or not any(w.shape == (width, width) for w in self._a.weights)

    def _is_in_a_replica(self, a: Weight) -> bool:
        """A bias goes with its layer's weight, and a norm with the layers beside it."""
        levels = 2 if _is_a_norm(a) else 1 if a.name.endswith("bias") else 0
        path = a.name.split(".")[:-levels]
        beside = [
            (x, y)
            for x, y in (self._both if levels and self._cooperate else ())
            if x.name.split(".")[: len(path)] == path and "expert" not in x.name.lower()
            if len(x.shape) > 1
        ]
        if not beside or (levels == 2 and self.relation == "tensor" and self._has_shards):
            return False
        return all(_share_gradients(x, y, all) for x, y in beside)


def common_steps(a: Weight, b: Weight) -> list[int]:
    return [step for step in a.looks if step in b.looks]


def _share_gradients(a: Weight, b: Weight, how_often: Callable[[Iterable[bool]], bool]) -> bool:
    pairs = [(a.looks[step].grad, b.looks[step].grad) for step in common_steps(a, b)]
    telling = [x == y for x, y in pairs if x and looks_random(x)]
    return bool(telling) and how_often(telling)


def _is_a_norm(weight: Weight) -> bool:
    return any(name in weight.layer for name in ("LayerNorm", "RMSNorm"))
