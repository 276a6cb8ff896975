"""Judge optimizer steps: the clipped gradients, the weights, and the replicas against each other.

Everything here is one vector over all the reference's parameters, of which each rank has some places.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from mplearn.checking.judging.clipping import explain_clipping
from mplearn.checking.judging.evidence import Evidence
from mplearn.checking.judging.guard import guarded
from mplearn.checking.judging.ownership import Claim, WrongShape, output_claims
from mplearn.checking.judging.tensor_diff import TOLERANCE, Comparison, largest
from mplearn.checking.report import UNKNOWN, Explanation, Finding
from mplearn.checking.running.optimizer_steps import StepRecord, TrainingLoop, joined
from mplearn.wording import count, format_ranks

CLIPPED, WEIGHTS, REPLICAS = "clipped gradients", "weights", "replicas"
_LOOSER = 10  # rounding grows from step to step
_NEVER_BIT = (
    "On one device, clipping changed no gradient in any step, so this check says little about it. "
    "Lower the limit below the gradients' norm, which starts at {norm:.4g}."
)


class StepJudge:
    def __init__(
        self, evidence: Evidence, loop: TrainingLoop, expected: Sequence[StepRecord], clips: bool
    ) -> None:
        self._evidence, self._loop, self._expected = evidence, loop, expected
        self._ranks_clip, self._tolerance = clips, evidence.tolerance
        self._loosened = max(_LOOSER * TOLERANCE, 2 * evidence.tolerance)
        self._parameters = evidence.reference.parameters
        self._sizes = torch.tensor([p.numel() for p in self._parameters.values()])
        self._weights = [evidence.reference.all_elements]  # then after each step
        self._weights += [joined(step.weights, self._parameters) for step in expected]
        self.checked: list[str] = []

    def notes(self) -> list[str]:
        before = [self._whole("gradients", k) for k in range(len(self._expected))]
        bit = any(not self._whole("clipped", k).equal(g) for k, g in enumerate(before))
        idle = self._loop.before_step and not bit
        return [_NEVER_BIT.format(norm=before[0].norm())] if idle else []

    def findings(self, first_pass: list[Finding]) -> list[Finding]:
        """The first pass's findings, then those of the first step that goes wrong."""
        if self._evidence.ownership.findings:
            return first_pass
        unsynchronised = [
            f
            for f in first_pass
            if f.kind in ("partial_gradient", "missing_gradient") and f.tensor.endswith(".grad")
        ]
        if unsynchronised and self._step_completes_gradients():
            first_pass = [finding for finding in first_pass if finding not in unsynchronised]
        for k in range(len(self._expected)):
            found = [*self._later_output(k)]
            if not first_pass and not unsynchronised and not found:
                found += self._gradients(k)
            found += self._updates(k)
            if first_pass or found:
                break
        self.checked = [name for name in (CLIPPED, WEIGHTS, REPLICAS) if name in self.checked]
        return [*first_pass, *found]

    def _whole(self, field: str, k: int) -> Tensor:
        return joined(getattr(self._expected[k], field), self._parameters)

    def _held(self, field: str, k: int) -> list[Claim]:
        claims = []
        for seen, places in zip(self._evidence.seen, self._evidence.ownership.places):
            where = torch.cat([torch.empty(0).long(), *places.values()])
            values = joined(getattr(seen.steps[k], field), places)
            claims.append(Claim(seen.rank, where[where >= 0], values[where >= 0]))
        return claims

    def _scales(self, whole: Tensor) -> Tensor:
        """For each element, the size of its tensor, or of all of them if that is only rounding."""
        own = whole.new_tensor([largest(part) for part in whole.split(self._sizes.tolist())])
        return own.where(own > TOLERANCE * own.max(), own.max()).repeat_interleave(self._sizes)

    def _slack(self, k: int, claims: Sequence[Claim]) -> Tensor:
        """How far each weight may be off after step k.

        Adam divides a gradient by its own size, so an update is only as sure as that gradient's
        leading digits, and one from a truly zero gradient, such as a key bias's, is all rounding.
        """
        doubt = torch.full_like(self._weights[0], self._loosened)
        for earlier, step in enumerate(self._expected[: k + 1]):
            gradients = self._whole("gradients", earlier)
            learns = torch.tensor([g is not None for g in step.gradients.values()])
            unsure = (self._tolerance * self._scales(gradients) / gradients.abs()).nan_to_num(1)
            doubt += unsure.clamp(max=1) * learns.repeat_interleave(self._sizes)
        moved = torch.stack(
            [self._scales(b - a) for a, b in zip(self._weights, self._weights[1 : k + 2])]
        ).sum(0)
        slack = torch.where(doubt < 1, doubt * moved, _LOOSER * moved.max())
        in_float32 = all(claim.values.float().double().equal(claim.values) for claim in claims)
        return slack + (1e-6 if in_float32 else 1e-14) * self._weights[k + 1].abs()

    def _step_completes_gradients(self) -> bool:
        """A sharded optimizer sums the gradients itself, so `.grad` need not be whole before it."""
        claims = self._held("weights", 0)
        slack = self._slack(0, claims)
        if not wrong_parts(claims, self._weights[1], slack):
            return True
        communicates = any(self._evidence.trace.select(phase="step"))
        return communicates and bool(
            self._stale(0, claims, slack) or self._scaled(0, claims, slack)
        )

    def _later_output(self, k: int) -> Iterator[Finding]:
        expected, before = self._expected[k].output, self._expected[k - 1].output
        if k == 0 or expected is None or before is None:
            return
        seen = [replace(s, output=s.steps[k].output) for s in self._evidence.seen]
        name, ranks = f"output, step {k + 1}", tuple(s.rank for s in seen)
        try:
            claims = output_claims(expected, self._evidence.output_layout, seen)
        except WrongShape as problem:
            yield problem.finding(name)
            return
        comparison = Comparison(name, expected, claims, len(ranks), tolerance=self._loosened)
        if not comparison.wrong:
            return
        said, kind = f"wrong on {comparison.who}, though all was right until then.", "wrong_output"
        if comparison.matches(before):
            said, kind = f"stale: it is step {k}'s again.", "stale_parameter"
        advice = (
            "The parameters are right, so forward uses something else: look for a gathered, cast "
            "or cached copy that is not refreshed after the optimizer's step."
        )
        yield comparison.finding(Explanation("stale_weights_in_forward", said, advice, kind))

    def _gradients(self, k: int) -> Iterator[Finding]:
        whole, claims = self._whole("gradients", k), self._held("gradients", k)
        slack = self._loosened * self._scales(whole)
        if k and (wrong := wrong_parts(claims, whole, slack)):
            cause = UNKNOWN
            advice = "Look for state that outlives a step: a buffer, a bucket, a hook or a flag."
            if not wrong_parts(claims, whole + self._whole("clipped", k - 1), 2 * slack):
                cause = "gradients_not_cleared"
                advice = f"Step {k}'s gradients are still in them. `zero_grad` must clear them all."
            evidence = f"wrong in {self._names(wrong)}, though step {k} was right."
            name = f"gradients, step {k + 1}"
            yield Finding("wrong_gradient", name, _ranks(wrong), evidence, advice, cause=cause)
        elif self._ranks_clip:
            self.checked.append(CLIPPED)
            whole, clipped = self._whole("clipped", k), self._held("clipped", k)
            if wrong := wrong_parts(clipped, whole, self._loosened * self._scales(whole)):
                explanation = guarded(
                    explain_clipping, self._evidence, self._loop, self._expected[k], claims, clipped
                ) or Explanation(UNKNOWN, "they differ from one device's.", "", "wrong_gradient")
                yield explanation.at(CLIPPED, _ranks(wrong), f"in step {k + 1}, ")

    def _updates(self, k: int) -> Iterator[Finding]:
        claims = self._held("weights", k)
        slack, after = self._slack(k, claims), f"after {count(k + 1, 'step')}"
        self.checked.append(WEIGHTS)
        if wrong := wrong_parts(claims, self._weights[k + 1], slack):
            tests = (self._stale, self._scaled, self._forgotten)
            advice = "Compare the optimizers' settings, state and gradients."
            unknown = Explanation(UNKNOWN, "wrong", advice, "wrong_update")
            found = next(filter(None, (guarded(t, k, claims, slack) for t in tests)), unknown)
            evidence = f"{found.evidence} {after}, in {self._names(wrong)}."
            yield found._replace(evidence=evidence).at(WEIGHTS, _ranks(wrong))
        where = torch.cat([claim.where for claim in claims])
        if len(where.unique()) == len(where):
            return
        self.checked.append(REPLICAS)
        first = torch.zeros_like(slack)
        for claim in reversed(claims):
            first[claim.where] = claim.values
        if apart := wrong_parts(claims, first, 2 * slack):
            gap = max(largest(claim.values - first[claim.where]) for claim in apart)
            yield Finding(
                "replicas_differ",
                REPLICAS,
                tuple(c.rank for c in claims if torch.isin(c.where, apart[0].where).any()),
                f"drift apart: {after}, by up to {gap:.2g} in {self._names(apart)}.",
                "Every copy of a parameter must take the same step, or they are different models.",
            )

    def _stale(self, k: int, claims: Sequence[Claim], slack: Tensor) -> Explanation | None:
        return stale_weights(self._weights[k], self._weights[k + 1], claims, slack)

    def _scaled(self, k: int, claims: Sequence[Claim], slack: Tensor) -> Explanation | None:
        return scaled_update(self._weights[k], self._weights[k + 1], claims, slack)

    def _forgotten(self, k: int, claims: Sequence[Claim], slack: Tensor) -> Explanation | None:
        if k == 0:
            return None
        if not wrong_parts(
            claims, self._weights[k + 1] - self._weights[k] + self._weights[0], slack
        ):
            advice = "The update is right, but it starts from the first weights. Refresh that copy."
            said = "stale: the earlier steps are lost"
            return Explanation("stale_master_weights", said, advice, "stale_parameter")
        forgetful = self._loop.train(self._evidence.reference, forgetful=True)
        if wrong_parts(claims, joined(forgetful[k].weights, self._parameters), slack):
            return None
        advice = (
            "They are what a new optimizer in every step would give. Its state, such as momentum, "
            "must last from one step to the next."
        )
        said = "right at first, then wrong"
        return Explanation("optimizer_state_reset", said, advice, "wrong_update")

    def _names(self, wrong: Sequence[Claim]) -> str:
        return self._evidence.ownership.names_at(torch.cat([claim.where for claim in wrong]))


def stale_weights(
    before: Tensor, after: Tensor, claims: Sequence[Claim], slack: Tensor
) -> Explanation | None:
    wrong = wrong_parts(claims, after, slack)
    if wrong_parts(wrong, before, slack):
        return None
    where = torch.cat([claim.where for claim in wrong])
    holders = torch.cat([claim.where for claim in claims]).bincount()
    if (where.bincount()[where] < holders[where]).all():
        cause = "update_not_gathered"
        advice = (
            "Each of those weights was updated on another rank, and never arrived here. After "
            "the step, all-gather the updated shards into every rank's parameters."
        )
    else:
        cause = "update_not_applied"
        advice = (
            "No rank updated them. Either the optimizer does not have them, or it updates a "
            "copy that is not written back to the parameters."
        )
    said = f"stale: unchanged on {format_ranks(_ranks(wrong))}"
    return Explanation(cause, said, advice, "stale_parameter")


def scaled_update(
    before: Tensor, after: Tensor, claims: Sequence[Claim], slack: Tensor
) -> Explanation | None:
    move = after - before
    expected = torch.cat([move[claim.where] for claim in claims])
    moved = torch.cat([claim.values - before[claim.where] for claim in claims])
    factor = float(moved @ expected / (expected @ expected))
    if wrong_parts(claims, before + factor * move, slack * max(1, abs(factor))):
        return None
    advice = "Look for a sum in place of a mean, a clip, or another learning rate."
    said = f"moved {factor:.4g} times as far as one device's"
    return Explanation("wrong_scale", said, advice, "wrong_update")


def wrong_parts(claims: Sequence[Claim], expected: Tensor, slack: Tensor) -> list[Claim]:
    """The part of each claim that is further than `slack` from what is expected."""
    errors = [~((c.values - expected[c.where]).abs() <= slack[c.where]) for c in claims]
    return [Claim(c.rank, c.where[e], c.values[e]) for c, e in zip(claims, errors) if e.any()]


def _ranks(claims: Sequence[Claim]) -> tuple[int, ...]:
    return tuple(claim.rank for claim in claims)
