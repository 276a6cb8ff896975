"""Lesson 07's exercises."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from mplearn.checking import Budget, Case, Finding, OnRank
from mplearn.checking.comparing import Experiment, Setting
from mplearn.course.advice import Advice, Fix, raised
from mplearn.course.exercise import ELEMENT, GROUPS, Exercise, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.layers_on_devices import balanced_partition
from mplearn.parallel import shard_sizes

_BATCH, _SOURCE, _TARGET, _WIDTH, _LAYERS = 2, 5, 3, 7, 5
_X, _CONTEXT = (_BATCH, _TARGET, _WIDTH), (_BATCH, _SOURCE, _WIDTH)
_BOUNDARY_BYTES = _BATCH * (_TARGET + _SOURCE) * _WIDTH * ELEMENT


class _DecoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.out = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        weights = (self.query(x) @ context.mT / _WIDTH).softmax(-1)  # [batch, target, source]
        return x + self.out(weights @ context).tanh()


class _Translator(nn.Module):
    """An encoder and a decoder, or a stage of them. The whole is first and last at once."""

    def __init__(self, encoder: nn.Module | None, layers: nn.Sequential, is_last: bool) -> None:
        super().__init__()
        self.encoder, self.layers, self.is_last = encoder, layers, is_last

    def forward(self, x: Tensor, context: Tensor | None = None) -> Any:
        if self.encoder is not None and context is None:
            context = self.encoder(x).tanh()
            x = context[:, :_TARGET]
        elif self.encoder is not None or context is None:
            raise TypeError("Call the first stage as stage(source), the rest as stage(x, context).")
        for layer in self.layers:
            x = layer(x, context)
        if self.is_last:
            return (x.square() + x.sin()).mean()
        return x if self.encoder is None else (x, context)


class _RanksStage(nn.Module):
    def __init__(self, whole: _Translator, group: dist.ProcessGroup) -> None:
        super().__init__()
        r, counts = dist.get_rank(group), shard_sizes(_LAYERS, dist.get_world_size(group))
        layers = whole.layers[sum(counts[:r]) : sum(counts[: r + 1])]
        assert isinstance(layers, nn.Sequential)
        self.stage = _Translator(None if r else whole.encoder, layers, r == len(counts) - 1)
        self.group = group


def _decoder_step(answer: Any, setting: Setting) -> Iterator[Case]:
    layers = nn.Sequential(*(_DecoderLayer() for _ in range(_LAYERS)))
    experiment = Experiment(
        _Translator(nn.Linear(4, _WIDTH), layers, is_last=True),
        _RanksStage,
        random_tensor(_BATCH, _SOURCE, 4, setting=setting),
        input=OnRank(0),
        output=OnRank(-1),
        step=lambda rank, source: answer(rank.stage, source, _X, _CONTEXT, rank.group),
        off_limits=off_limits.PIPELINES,
    )
    for members in GROUPS:
        yield _within_budget(experiment.run(members, setting, Budget()))


def _within_budget(case: Case) -> Case:
    """One limit for both phases: a gradient that is sent by hand is sent outside autograd."""
    if not case.checked:
        return case
    sent, limit = case.trace.sent_bytes(), 2 * _BOUNDARY_BYTES
    cost = f"{max(sent):,.0f} B on the busiest rank (budget {limit:,} B)"
    findings = list(case.findings)
    if over := tuple(rank for rank, size in enumerate(sent) if size > limit):
        advice = (
            "A stage needs to send x and context on once, and one gradient for each back. Add up "
            "the terms of a gradient before you send it, and send nothing else, not even the loss."
        )
        findings.append(Finding("too_much_communication", "sent", over, f"{cost}.", advice))
    return replace(case, findings=findings, costs=[("sent", cost)])


def _autograd_error(case: Case, lead: Finding) -> Iterator[Advice]:
    if raised(lead, "a second time"):
        yield Fix(
            "On the first stage x is made from context, so the two share a graph, and the first "
            "`backward` frees it. Start from both at once, with `torch.autograd.backward`.",
            cause="graph_freed_by_first_backward",
        )
    if raised(lead, "NoneType", "of type torch.Tensor"):
        yield Fix(
            "Something is None. `source` is, on every stage but the first. So is a received "
            "tensor's `.grad`, unless it got `requires_grad_()` before forward, and backward has run."
        )
    if raised(lead, "does not require grad"):
        yield Fix(
            "Call `requires_grad_()` on each tensor that you receive in forward, and start backward "
            "from the stage's own outputs, not from the detached ones that you sent.",
            cause="detached_graph",
        )
    if raised(lead, "only for scalar outputs"):
        fix = "Only the last stage has a loss. The others give `backward` the gradient that came."
        yield Fix(fix, cause="wrong_upstream_gradient")
    if raised(lead, "leaf Variable that requires grad"):
        fix = "Receive into the buffer first, and call `requires_grad_()` on it afterwards."
        yield Fix(fix, cause="requires_grad_before_receive")


def _context_gradient(case: Case, lead: Finding) -> Iterator[Advice]:
    """Only the encoder lies behind context, so only it suffers from context's gradient."""
    if not lead.tensor.startswith("encoder.") or not lead.kind.endswith("gradient"):
        return
    if any(finding.tensor.startswith("layers.") for finding in case.findings):
        return
    verdict = "Every decoder layer is right, so x's gradient is. The fault is in context's."
    if not any(event.shape == _CONTEXT and event.kind == "recv" for event in case.trace[0]):
        advice = f"{verdict} The first stage must receive a gradient for each tensor that it sent."
        yield Advice(advice, cause="gradient_not_received")
    yield Advice(
        f"{verdict} Every stage uses context, so its gradient is a sum with a term from each. A "
        "middle stage must send back its own term plus what it received, and the first stage must "
        "give that sum to backward.",
        cause="gradient_not_summed",
    )


def _broken_chain(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.cause == "missing_output":
        yield Advice("The last stage must return its loss.")
    if not lead.tensor.startswith("layers.") or not lead.kind.endswith("gradient"):
        return
    if lead.kind == "missing_gradient":
        yield Advice(
            f"Backward never reaches rank {lead.ranks[0]}'s layers: autograd's graph ends where a "
            "tensor is received. Send the input's `.grad` back, and start backward again from it."
        )
    yield Advice(
        f"Rank {lead.ranks[0]} starts backward from the wrong gradient, or runs it twice. It must "
        "start from the `.grad` of the next stage's input x: not from ones, and not from the "
        "gradient that the next stage itself received.",
        cause="wrong_upstream_gradient",
    )


EXERCISES = [
    Exercise(
        "balanced_partition",
        "balanced_partition",
        balanced_partition.cases,
        [balanced_partition.too_slow],
    ).with_hints(
        "Ask an easier question first. Given a limit on a stage's time, can the blocks be "
        "packed into so many stages, with none over that limit or over the capacity?",
        "To answer it, go along the blocks, and start a new stage only when the next block "
        "would break one of the two limits. If one time limit works, so does every larger one.",
        "Search for the least whole time limit, from 0 to the total, at which that packing "
        "needs no more than `stages`. If even the total fails, return None. If the packing has "
        "too few stages, cut any that has two blocks or more, until there are enough.",
    ),
    Exercise(
        "backward_across_stages",
        "decoder_step",
        _decoder_step,
        [_autograd_error, _context_gradient, _broken_chain],
    ).with_hints(
        "Whatever crosses a boundary in forward has a gradient that must cross it in backward. "
        "Two tensors go on, so two gradients come back, in an order that both sides agree on.",
        "A middle stage uses context twice: in its own layers, and by passing it on. What is "
        "the gradient of a tensor that is used twice?",
        "Receive x and context, and make both require gradients. Run the stage, and send its "
        "output and context on. Receive a gradient for each, and give both pairs to "
        "`torch.autograd.backward`. Send the two inputs' `.grad` back. The first and last "
        "stages skip the halves for which they have no neighbour.",
    ),
]
