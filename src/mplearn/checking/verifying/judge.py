"""Go through two runs step by step, and stop at the first step in which they differ."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from mplearn.checking.judging.ownership import Claim
from mplearn.checking.judging.tensor_diff import Comparison, largest
from mplearn.checking.judging.updates import wrong_parts
from mplearn.checking.report import UNKNOWN, Explanation, Finding
from mplearn.checking.verifying import starts
from mplearn.checking.verifying.batches import Batches
from mplearn.checking.verifying.gradients import explain_gradients
from mplearn.checking.verifying.locating import Atlas
from mplearn.checking.verifying.placing import Holding, Placements
from mplearn.checking.verifying.records import History, RunRecords
from mplearn.checking.verifying.rounding import Rounding
from mplearn.checking.verifying.verdict import StepFinding, not_comparable
from mplearn.checking.verifying.weights import WeightStep, other_settings
from mplearn.wording import count, format_list, format_ranks


class RunJudge:
    def __init__(self, reference: RunRecords, run: RunRecords, rounding: Rounding) -> None:
        self._reference, self._run, self._rounding = reference, run, rounding
        self._length = min(reference.length, run.length)
        wholes, held = reference.histories, run.histories
        # In the order of backward, in which a wrong gradient spoils only those that follow it.
        self.trained = sorted((h for h in wholes if h.is_optimized), key=lambda h: -h.order)
        self._used = [history for history in wholes if history.is_used]
        fit = self._length, max(10 * rounding.tolerance, 0.01)
        self._optimized = Placements(self.trained, [h for h in held if h.is_optimized], *fit)
        self._copies = Placements(self._used, [h for h in held if not h.is_optimized], *fit)
        self.right_steps = 0
        self.notes: list[str] = []

    def findings(self) -> list[StepFinding]:
        foreign = [history for history in self._optimized.foreign if history.learns]
        found = [*starts.different_starts(foreign, self._run.histories, self._reference.histories)]
        found = found or [
            *starts.unowned(self.trained, [self._optimized, self._copies], self._size)
        ]
        if found:
            return found
        for step in range(1, self._length + 1):
            if not all(whole.gradient(step).isfinite().all() for whole in self.trained):
                return self._give_up(
                    step, "not_finite", "a gradient is NaN or infinite on one rank too."
                )
            gradients = self._gradients(step)
            if gradients and (reason := self._reason(step, gradients[0][1])):
                return reason
            found = [*self._beyond_rounding(step, gradients)] or [*self._weights(step)]
            if found:
                return self._stale_copies(step - 1) or found
            if gradients and self._rounding.drowns(self.trained, lambda h, n=step: h.gradient(n)):  # type: ignore[misc]
                said = "on one rank, rounding alone changes the gradients by over a sixth of their size."
                return self._give_up(step, "too_much_rounding", said)
            self.right_steps = step
        return self._step_counts()

    def notes_on_a_pass(self) -> list[str]:
        notes = [*self.notes]
        if self._rounding.is_coarse:
            notes.append(
                "The script computes or communicates in 16 bits, where a mistake of a few percent "
                "looks like rounding. Run it in float32 too."
            )
        if unplaced := {h.name: 0 for h in self._optimized.unplaced if h.learns}:
            names = format_list([*unplaced][:3] + ["others"] * (len(unplaced) > 3))
            notes.append(
                f"Some elements of {names} start with values that repeat, and could not be found in "
                "the reference. A mistake in them would show only in the next step's gradients."
            )
        batches = self._batches(1)
        holdings = [self._optimized.holdings[whole] for whole in self.trained]
        are_replicas = all(
            len(some) == self._size and len(some[0].where) == whole.start.size
            for whole, some in zip(self.trained, holdings)
        )
        if self._size > 1 and are_replicas and batches and len(batches.shards) == 1:
            notes.append(
                "Every rank has the whole model and the whole batch, so they all do the same work."
            )
        return notes

    @property
    def _size(self) -> int:
        return len(self._run.steps)

    def _give_up(self, step: int, cause: str, said: str) -> list[StepFinding]:
        advice = "Use float32, a lower learning rate or fewer steps."
        if step == 1 or cause == "not_finite":
            return [not_comparable(cause, said, advice, step)]
        self.notes.append(f"From step {step} on, nothing was compared: {said} {advice}")
        return []

    def _holdings(self, whole: History) -> list[Holding]:
        """Those that learn. A rank may keep a part that it never uses, such as another stage's."""
        everyone = self._optimized.holdings[whole]
        active = [holding for holding in everyone if holding.history.learns]
        covered = torch.zeros(whole.start.size, dtype=torch.bool)
        for holding in active:
            covered[holding.where] = True
        is_unsure = any(history.learns for history in self._optimized.unplaced)
        idle = [h for h in everyone if not h.history.learns] + self._copies.holdings[whole] * (
            not is_unsure
        )
        return active + [holding for holding in idle if not covered[holding.where].any()]

    def _batches(self, step: int) -> Batches | None:
        """What a later pipeline stage gets is no data. It has a smaller model, with another start."""
        first = min(self._used or self.trained, key=lambda whole: whole.order)
        holdings = [*self._optimized.holdings[first], *self._copies.holdings[first]]
        expected, at_start = self._reference.at(step)[0], {h.history.rank for h in holdings}
        readers = [
            taken
            for taken in self._run.at(step)
            if taken.rank in at_start or taken.model_size == expected.model_size
        ]
        return Batches.of(expected, readers)

    def _gradients(self, step: int) -> list[tuple[History, Finding, Comparison]]:
        wholes = [whole for whole in self.trained if step in whole.steps]
        nearby = max(largest(whole.gradient(step)) for whole in wholes) if wholes else 0.0
        compared = {}
        for whole in wholes:
            claims = [
                Claim(history.rank, where, history.gradient(step)[mine])
                for history, mine, where in self._holdings(whole)
                if history.is_optimized
                and step in history.steps
                and not history.steps[step].is_completed_later
                and not whole.steps[step].communicates
            ]
            if claims:
                compared[whole] = Comparison(
                    f"{whole.name}.grad",
                    whole.gradient(step).view(whole.start.shape),
                    claims,
                    self._size,
                    nearby_scale=nearby,
                    tolerance=self._rounding.tolerance,
                )
        if not any(comparison.wrong for comparison in compared.values()):
            return []
        batches = self._batches(step)
        explained = explain_gradients([*compared.values()], len(batches.shards) if batches else 1)
        found = [(w, f, c) for (w, c), f in zip(compared.items(), explained) if f]
        # A larger gradient with a smaller learning rate may be the same step.
        return [
            (whole, finding, comparison)
            for whole, finding, comparison in found
            if finding.kind != "scaled_gradient"
            or not other_settings(whole, self._holdings(whole), step)
            or self._weight_step(whole, step, self._holdings(whole)).wrong
        ]

    def _reason(self, step: int, lead: Finding) -> list[StepFinding]:
        """What made the gradients differ before any of them was computed."""
        batches = self._batches(step)
        if batches and (difference := batches.difference()):
            return [StepFinding.of(difference.at("the data", batches.ranks), step)]
        if lead.cause != UNKNOWN:
            return []
        taken = [*self._reference.at(step), *self._run.at(step)]
        if module := next((each.random_module for each in taken if each.random_module), None):
            said = f"{module} draws random numbers, as dropout does, and the gradients differ."
            advice = (
                "One rank and several draw different numbers, so this is no sign of a mistake. Set "
                "dropout to 0 for this check. `mplearn.compare(..., dropout=True)` checks the masks."
            )
            return [not_comparable("dropout", said, advice, step)]
        return []

    def _beyond_rounding(
        self, step: int, gradients: Sequence[tuple[History, Finding, Comparison]]
    ) -> Iterator[StepFinding]:
        def read(history: History) -> Tensor:
            return history.gradient(step)

        real = [
            each for each in gradients if not self._rounding.explains(each[0], read, each[2].wrong)
        ]
        if real and step == 1 and real[0][1].cause == UNKNOWN:
            frozen = [h for h in (*self._optimized.foreign, *self._copies.foreign) if h.is_used]
            names = {whole.name for whole in self._used if not whole.learns}
            frozen = [history for history in frozen if history.name in names]
            if found := [*starts.different_starts(frozen, self._run.histories, self._used)]:
                yield from found
                return
        # Within a layer, a gradient that has an explanation says more than one without.
        layers = list(dict.fromkeys(whole.name.rpartition(".")[0] for whole, _, _ in real))
        real.sort(key=lambda e: (layers.index(e[0].name.rpartition(".")[0]), e[1].cause == UNKNOWN))
        for whole, finding, comparison in real:
            if explanation := self._in_context(step, whole, finding, comparison):
                finding = explanation.instead_of(finding)
            name = self._name(whole, comparison.wrong[0], comparison.flat)
            yield StepFinding.of(replace(finding, tensor=f"{name}.grad"), step, name)

    def _in_context(
        self, step: int, whole: History, finding: Finding, c: Comparison
    ) -> Explanation | None:
        """What the run as a whole adds to what the numbers show."""
        if finding.cause == "detached_graph" and self._copies.holdings[whole]:
            advice = (
                "Forward uses another copy of this parameter, which no optimizer has. Make the "
                "optimizer after the model is sharded, wrapped or moved."
            )
            return Explanation("update_not_applied", finding.evidence, advice, finding.kind)
        if finding.cause == "gradient_not_summed" and len(whole.names) > 1:
            advice = (
                f"It is tied ({format_list(whole.names)}), and each copy has the gradient of its own "
                "use only. All-reduce it between the ranks that have a copy (lesson 08)."
            )
            if (
                len({h.history.name for h in self._holdings(whole)}) > 1
                or len(c.claims) < self._size
            ):
                return Explanation(
                    "tied_gradient_not_summed", finding.evidence, advice, finding.kind
                )
        if finding.cause != UNKNOWN:
            return None
        if step > 1 and c.matches(whole.gradient(step) + whole.gradient(step - 1)):
            said = f"step {step - 1}'s gradient is still in it, on {c.who}."
            advice = "`zero_grad` must clear every gradient, buffer and bucket."
            return Explanation("gradients_not_cleared", said, advice, finding.kind)
        norm = next((each.batch_norm for each in self._run.at(step) if each.batch_norm), None)
        if norm and (batches := self._batches(step)) and len(batches.shards) > 1:
            advice = (
                f"{norm} normalises by the statistics of each rank's own batch, so the ranks cannot "
                "compute what one device does. That is often accepted. For this check, use "
                "`SyncBatchNorm`, or put the norm in eval mode."
            )
            return Explanation("local_batch_statistics", finding.evidence, advice, finding.kind)
        return None

    def _weight_step(self, whole: History, step: int, holdings: Sequence[Holding]) -> WeightStep:
        is_last = any(taken.is_last for taken in (*self._run.at(step), *self._reference.at(step)))
        return WeightStep(whole, holdings, step, self._rounding.tolerance, self._nearby, is_last)

    @cached_property
    def _nearby(self) -> list[float]:
        """Each step's largest gradient."""
        steps = range(1, self._length + 1)
        return [max(largest(whole.gradient(step)) for whole in self.trained) for step in steps]

    def _weights(self, step: int) -> Iterator[StepFinding]:
        for whole in reversed(self.trained):
            weights = self._weight_step(whole, step, self._holdings(whole))
            if step not in whole.steps or not weights.wrong:
                continue
            finding = weights.explain().at(whole.name, sorted({c.rank for c in weights.wrong}))
            if reason := self._reason(step, finding):
                yield from reason
                return
            if finding.cause != UNKNOWN or not self._rounding.explains(
                whole, lambda history: history.weights(step), weights.wrong
            ):
                name = self._name(whole, weights.wrong[0], whole.weights(step))
                yield StepFinding.of(replace(finding, tensor=name), step, name)

    def _stale_copies(self, step: int) -> list[StepFinding]:
        """A copy that no optimizer updates matters only if the next step is wrong, as it now is."""
        found = []
        for whole in self._used if step else ():
            idle = [
                h
                for h in self._optimized.holdings[whole]
                if h.history.is_used and not h.history.learns
            ]
            copies = [*self._copies.holdings[whole], *idle]
            weights = self._weight_step(whole, step, copies)
            if wrong := wrong_parts(weights.wrong, whole.weights(step), weights.slack):
                ranks = sorted({claim.rank for claim in wrong})
                finding = weights.explain_copy().at(whole.name, ranks)
                found.append(StepFinding.of(finding, step, whole.name))
        self.right_steps -= bool(found)
        return found

    def _step_counts(self) -> list[StepFinding]:
        expected = self._reference.length
        counts = {rank: len(steps) for rank, steps in enumerate(self._run.steps) if steps}
        if not (ranks := [rank for rank, number in counts.items() if number != expected]):
            return []
        taken = count(counts[ranks[0]], "step")
        said = f"one rank takes {expected}, and here {format_ranks(ranks)} stop after {taken}."
        if counts[ranks[0]] > expected:
            said = f"one rank takes {expected}, and here {format_ranks(ranks)} go on after that."
        advice = (
            "Look at how the last batch of an epoch is dropped or padded, and for a skipped step."
        )
        finding = Explanation("other_step_count", said, advice, "different_data").at(
            "the steps", ranks
        )
        return [StepFinding.of(finding, min(expected, counts[ranks[0]]) + 1)]

    def _name(self, whole: History, wrong: Claim, expected: Tensor) -> str:
        """On one rank too the optimizer may have a flat buffer. Name the parameter that is in it."""
        if whole.names:
            return whole.name
        worst = wrong.where[(wrong.values - expected[wrong.where]).abs().nan_to_num(1e30).argmax()]
        places = Atlas([history.values for history in self._used]).elements(whole.values)
        if not places:
            return whole.name
        return self._used[
            min(places, key=lambda place: (place.mine - worst).abs().min()).owner
        ].name
