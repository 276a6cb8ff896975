"""What a rank sends to other pipeline ranks, and to the replicas of its weights."""

from typing import NamedTuple

from mplearn.planning.jobs import BYTES, PipelinePlace, RunSetup
from mplearn.planning.work import Work


class Exchange(NamedTuple):
    seconds: float = 0.0  # only what no kernel hides
    sent_bytes: float = 0.0


def boundary(setup: RunSetup) -> Exchange:
    """One microbatch's activations, or their gradient, from one pipeline rank to the next."""
    layout, machine, model = setup.layout, setup.job.machine, setup.job.model
    if layout.pp == 1:
        return Exchange()
    size, stride = BYTES * setup.slice.own_tokens(model) * model.hidden, layout.ranks // layout.pp
    seconds = machine.send(size, layout.pp, stride)
    if not layout.sequence_parallel:
        # The TP ranks all have the same, so each may send a shard, and gather the rest from its
        # neighbours (Narayanan et al. 2021). The bytes are as many, but most take the faster link.
        shard = machine.send(size / layout.tp, layout.pp, stride)
        seconds = min(seconds, shard + machine.collective("all_gather", size, layout.tp, 1))
    return Exchange(seconds, size)


def tied_embedding(setup: RunSetup, place: PipelinePlace) -> Exchange:
    """Once a step, the two ends of a pipeline add up the gradients of the matrix that they share."""
    layout, model = setup.layout, setup.job.model
    if not model.tied or place.first == place.last:
        return Exchange()
    size = BYTES * model.table_parameters(layout.tp)
    return Exchange(setup.job.machine.send(size, layout.pp, layout.ranks // layout.pp), size)


class Replicas:
    """The collectives of DP and ZeRO, by whether they come with each microbatch or each step."""

    def __init__(self, setup: RunSetup, work: Work) -> None:
        self.setup, self.machine, self.zero = setup, setup.job.machine, setup.layout.zero
        self.layer = setup.job.model.layer_parameters(setup.layout.tp)
        self._ends_go_early = self.zero == 2 and not setup.job.model.tied
        forward, *backward = (cost.seconds * setup.job.overlap for cost in work.layer)
        self.beside_forward, self.beside_backward = forward, sum(backward)
        # From stage 2 there is no room to add up whole gradients, and stage 3 gathers both ways.
        one = self._call("all_gather", self.layer)  # a reduce-scatter costs the same
        self.layer_forward = self._hidden(one, self.zero == 3, self.beside_forward)
        self.layer_backward = self._hidden(one, max(0, self.zero - 1), self.beside_backward)

    def each_microbatch(self, place: PipelinePlace) -> Exchange:
        """Besides the layers' collectives: those for the embedding or the head, under stage 2."""
        ends = self._ends(place) if self._ends_go_early else 0
        return self._hidden(self._call("reduce_scatter", ends), 1, self.beside_backward)

    def each_step(self, place: PipelinePlace) -> Exchange:
        """Gradients can leave during the last microbatch, and parameters arrive during the first."""
        layers, ends = sum(place.chunks), self._ends(place)
        summed = {2: 0 if self._ends_go_early else ends, 3: ends}.get(self.zero)
        kind = "reduce_scatter" if self.zero else "all_reduce"
        summing = self._call(kind, place.parameters if summed is None else summed)
        gathered = {0: 0, 3: ends}.get(self.zero, place.parameters)
        gathering = self._call("all_gather", gathered)
        # With several chunks, a whole round of microbatches goes through each before the next.
        layout = self.setup.layout
        turn = min(layout.pp, self.setup.microbatches)
        window = (layers - 1) + (layers - place.chunks[0]) * (turn - 1)
        seconds = self.machine.exposed(summing.seconds, window * self.beside_backward)
        seconds += self.machine.exposed(gathering.seconds, window * self.beside_forward)
        return Exchange(seconds, summing.sent_bytes + gathering.sent_bytes)

    def _ends(self, place: PipelinePlace) -> int:
        return place.parameters - sum(place.chunks) * self.layer

    def _call(self, kind: str, parameters: int) -> Exchange:
        n, size = self.setup.layout.replicas, BYTES * parameters
        seconds = self.machine.collective(kind, size, n, stride=self.setup.layout.tp)
        return Exchange(seconds, size * (n - 1) / n * (2 if kind == "all_reduce" else 1))

    def _hidden(self, call: Exchange, count: int, beside: float) -> Exchange:
        return Exchange(self.machine.exposed(count * call.seconds, beside), count * call.sent_bytes)
