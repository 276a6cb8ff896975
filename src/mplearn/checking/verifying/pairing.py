"""The two runs side by side: what the ranks have of the reference's tensors and data."""

import itertools

import torch
from torch import Tensor

from mplearn.checking.judging.ownership import Claim
from mplearn.checking.verifying.batches import GlobalBatch
from mplearn.checking.verifying.locating import Atlas
from mplearn.checking.verifying.placing import Holding, Placements
from mplearn.checking.verifying.recording import Course
from mplearn.checking.verifying.records import RunRecords, TensorHistory


class Pairing:
    def __init__(self, reference: RunRecords, run: RunRecords, tolerance: float) -> None:
        self.reference, self.run, self.size = reference, run, len(run.steps)
        self.length = min(reference.length, run.length)
        wholes, held = reference.histories, run.histories
        # In the order of backward, in which a wrong gradient spoils only those that follow it.
        self.trained = sorted((h for h in wholes if h.is_optimized), key=lambda h: -h.order)
        self.used = [history for history in wholes if history.is_used]
        fit = self.length, max(10 * tolerance, 0.01)
        self.optimized = Placements(self.trained, [h for h in held if h.is_optimized], *fit)
        self.copies = Placements(self.used, [h for h in held if not h.is_optimized], *fit)
        self.holdings = {whole: self._learning(whole) for whole in self.trained}

    def idle_copies(self, whole: TensorHistory) -> list[Holding]:
        """Those that forward may use, though no optimizer gives them a gradient."""
        held, active = self.optimized.holdings[whole], self._active(whole)
        unmoved = [each for each in held if each.history.is_used and each.history not in active]
        return [*self.copies.holdings[whole], *unmoved]

    def batches(self, step: int) -> GlobalBatch | None:
        """What a later pipeline stage gets is no data. It has a smaller model, with another start."""
        if len(self.run.at(step)) < self.size:
            return None  # a rank tells of its data only when it takes a step
        first = min(self.used or self.trained, key=lambda whole: whole.order)
        holdings = [*self.optimized.holdings[first], *self.copies.holdings[first]]
        expected, at_start = self.reference.at(step)[0], {h.history.rank for h in holdings}
        is_one_layer = expected.model_size <= 2 < len(self.used)
        if is_one_layer and any(len(each.where) < first.start.size for each in holdings):
            return None  # a sharded embedding gets token ids that were shifted or masked for it
        readers = [
            taken
            for taken in self.run.at(step)
            if taken.rank in at_start or taken.model_size == expected.model_size
        ]
        return GlobalBatch.of(expected, readers)

    def course(self) -> Course:
        """The ranks' weights after each step, put together as the reference has them."""
        course = {}
        for whole, step in itertools.product(self.trained, range(1, self.length)):
            if step in whole.steps and not whole.steps[step].is_completed_later:
                weights = whole.weights(step).clone()
                for history, mine, where in self.holdings[whole]:
                    weights[where] = history.weights(step)[mine]
                course[step, whole.position] = weights.view(whole.start.shape).numpy()
        return course

    def name(self, whole: TensorHistory, wrong: Claim, expected: Tensor) -> str:
        """On one rank too the optimizer may have a flat buffer. Name the parameter that is in it."""
        if whole.names:
            return whole.name
        worst = wrong.where[(wrong.values - expected[wrong.where]).abs().nan_to_num(1e30).argmax()]
        places = Atlas([history.values for history in self.used]).elements(whole.values)
        if not places:
            return whole.name
        return self.used[min(places, key=lambda place: (place.mine - worst).abs().min()).owner].name

    def _active(self, whole: TensorHistory) -> set[TensorHistory]:
        held = {each.history for each in self.optimized.holdings[whole] if each.history.learns}
        return {history for history in held if not history.gets_only_zeros} or held

    def _learning(self, whole: TensorHistory) -> list[Holding]:
        """A rank may keep a part that it never uses, such as another stage's layers.

        So one that gets no gradient counts only where no other does.
        """
        held = self.optimized.holdings[whole]
        learning = self._active(whole)
        active = [holding for holding in held if holding.history in learning]
        idle = [holding for holding in held if holding.history not in learning]
        if not any(history.learns for history in self.optimized.unplaced):
            idle += self.copies.holdings[whole]
        covered = torch.zeros(whole.start.size, dtype=torch.bool)
        for holding in active:
            covered[holding.where] = True
        return active + [holding for holding in idle if not covered[holding.where].any()]
