"""Lesson 09's exercises."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

from mplearn.checking import Case, Finding
from mplearn.checking.comparing import Setting
from mplearn.checking.report import UNKNOWN, Explanation, InterfaceError
from mplearn.course.advice import Advice
from mplearn.course.exercise import Exercise, attempt
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.shrinking_the_bubble.split_stage import split_stage_cases
from mplearn.parallel.pipeline import Schedule, Timing, time_schedule
from mplearn.training.schedule_trial import train_with

_STEP_TIME = 3  # F + B + W, each of which takes 1
_SLACK = 1e-9
_CAUSE_OF = {  # by a problem's kind
    "missing": "action_missing",
    "misplaced": "wrong_stage_placement",
    "doubled": "action_repeated",
    "order": "action_too_early",
    "cycle": "schedule_cycle",
}


@dataclass(frozen=True, kw_only=True)
class _ScheduleCase:
    """Grades a schedule's form, its order, its idle time and its memory, then trains with it."""

    label: str
    write: Callable[[], Schedule]  # calls the answer
    placement: tuple[int, ...]
    microbatches: int
    may_split: bool
    most_idle: float  # within the longest span
    most_held: float
    advise_on_idling: Callable[[Timing], Advice]
    memory_advice: str
    order_advice: str = ""
    off_limits: Collection[str] = ()

    def run(self, setting: Setting) -> Case:
        tried = attempt(lambda _: self.write(), setting.simulated(), off_limits=self.off_limits)
        if not tried.results:
            return Case(self.label, tried.findings)
        timing = time_schedule(tried.results[0], partial=True)
        faults = [fault.at("order") for fault in self._wrong_form(timing.schedule)]
        faults += self._problems(timing)
        findings = [*tried.findings, *tried.overspent, *faults[:1]]
        if findings:
            return Case(self.label, findings)

        verdict = train_with(timing.schedule, 1, setting.backend, setting.seed, setting.share_gpu)
        if not verdict.passed:
            evidence = f"off by {verdict.gradient_error:.1e}, with {len(verdict.hazards)} hazards."
            advice = "The schedule is valid, so this is a fault of mplearn's. Please report it."
            findings.append(Finding("wrong_gradient", "gradients", (), evidence, advice))
        idle, peaks = _idle_time(timing), verdict.peak_microbatches
        rank = peaks.index(max(peaks))
        bubble = f"{timing.bubble:.1%}, an idle time of {idle:.3g} (budget {self.most_idle:.3g})"
        held = f"{peaks[rank]:.3g} microbatches on rank {rank} (budget {self.most_held:.3g})"
        if peaks[rank] > self.most_held + _SLACK:
            found = Explanation(
                "too_many_in_flight", f"{held}.", self.memory_advice, "too_much_memory"
            )
            findings.append(found.at("peak held", (rank,)))
        if idle > self.most_idle + _SLACK:
            finding = Finding("too_much_idling", "bubble", (), f"{bubble}.", "")
            findings.append(self.advise_on_idling(timing).on(finding))
        costs = [("bubble", bubble), ("peak held", held)]
        return Case(self.label, findings, ["order", "gradients"], costs)

    def _wrong_form(self, schedule: Schedule) -> Iterator[Explanation]:
        if schedule.ranks != (ranks := max(self.placement) + 1):
            said = f"has {schedule.ranks} ranks."
            yield Explanation("wrong_stage_count", said, f"It must have {ranks}.", "wrong_order")
        for rank, row in enumerate(schedule.steps):
            found = sorted({step.stage for step in row})
            wanted = [stage for stage, home in enumerate(self.placement) if home == rank]
            if found != wanted:
                advice = (
                    "A step is `Step(kind, stage, microbatch)`, with the stage's number in the whole "
                    "model, and not the chunk's number on its rank."
                )
                if len(wanted) == 1:
                    advice = "Here each rank has one stage, the one with its own number."
                said = f"gives rank {rank} the stages {found}, not {wanted}."
                yield Explanation("wrong_stage_placement", said, advice, "wrong_order")
        if schedule.microbatches != self.microbatches:
            said = f"ends at microbatch {schedule.microbatches - 1}."
            advice = f"They must be numbered from 0 to {self.microbatches - 1}, in every stage."
            yield Explanation("wrong_microbatch_count", said, advice, "wrong_order")
        if not self.may_split and any(s.kind in ("B", "W") for row in schedule.steps for s in row):
            said, advice = "has B or W steps.", 'Keep backward whole here: its kind is "BW".'
            yield Explanation("split_backward_not_allowed", said, advice, "wrong_order")

    def _problems(self, timing: Timing) -> Iterator[Finding]:
        for problem in timing.problems:
            ranks = tuple(rank for rank in problem.ranks if rank is not None)
            kind = "deadlock" if problem.kind == "cycle" else "wrong_order"
            advice = f"{problem}\n{self.order_advice * (problem.kind in ('cycle', 'order'))}"
            cause = _CAUSE_OF.get(problem.kind, UNKNOWN)
            yield Finding(kind, "order", ranks, "cannot run.", advice.strip(), cause=cause)


def _idle_time(timing: Timing) -> float:
    idle = max(timing.stage_spans) - _STEP_TIME * timing.schedule.microbatches
    return round(idle, 9) + 0.0  # which turns −0 into 0


def _advise_on_interleaving(_timing: Timing) -> Advice:
    return Advice(
        "A round must have p microbatches, to keep a rank busy until the first is back for its next "
        "chunk. And each rank needs a longer warm-up than the next, as in 1F1B. Draw your schedule "
        "with `draw_schedule`, beside the lesson's picture."
    )


def _first_wait(timing: Timing) -> str:
    """The first gap between two steps, on the rank with the longest span."""
    rank = timing.stage_spans.index(max(timing.stage_spans))
    steps, starts, ends = timing.schedule.steps[rank], timing.starts[rank], timing.ends[rank]
    waits = (
        f"Rank {rank} first waits from time {free:.3g} to {start:.3g}, before "
        f"{timing.schedule.label(step, rank)}."
        for step, start, free in zip(steps[1:], starts[1:], ends)
        if start > free + _SLACK
    )
    return next(waits)


def _interleaved_order(answer: Any, setting: Setting) -> Iterator[Case]:
    # In the last case, the warm-up is longer than there are forwards.
    for p, m, v in [(3, 6, 2), (4, 8, 3), (2, 6, 2), (3, 3, 2)]:

        def write(p: int = p, m: int = m, v: int = v) -> Schedule:
            rows = [answer(rank, p, m, v) for rank in range(p)]
            try:
                return Schedule([list(row) for row in rows])
            except (TypeError, ValueError) as error:
                raise InterfaceError(f"Return one rank's list of steps. {error}") from None

        yield _ScheduleCase(
            label=f"[p={p} m={m} v={v}]",
            write=write,
            placement=tuple(stage % p for stage in range(p * v)),
            microbatches=m,
            may_split=False,
            most_idle=(p - 1) * _STEP_TIME / v,
            most_held=p + (p - 1) / v,
            advise_on_idling=_advise_on_interleaving,
            memory_advice="Too many forwards come before the backwards that free them. After the "
            "warm-up, take one forward and one backward in turn.",
            order_advice="Check two things. Backward meets a rank's chunks last first. And the "
            "warm-up must bring microbatch 0 to that last chunk, on every rank.",
            off_limits=off_limits.SCHEDULES,
        ).run(setting)


def _advise_on_filling(timing: Timing) -> Advice:
    if any(step.kind == "BW" for row in timing.schedule.steps for step in row):
        fix = "A BW passes its gradient on later than a B would. Split them."
        return Advice(f"{_first_wait(timing)} {fix}", cause="backward_not_split")
    return Advice(
        f"{_first_wait(timing)} Either that rank takes something else in the gap, or the step that "
        "it waits for comes sooner. Which of the steps before that one does nobody wait for?"
    )


def _beat_the_bubble(answer: Any, setting: Setting) -> Iterator[Case]:
    p, m = 3, 6

    def write() -> Schedule:
        if not isinstance(schedule := answer(), Schedule):
            said = f"Return a Schedule, such as `Schedule.parse(text)`, not {schedule!r:.40}."
            raise InterfaceError(said)
        return schedule

    case = _ScheduleCase(
        label=f"{p} ranks and {m} microbatches",
        write=write,
        placement=tuple(range(p)),
        microbatches=m,
        may_split=True,
        most_idle=0,
        most_held=2 * p - 1,  # as ZB-H2 of Qi et al. holds
        advise_on_idling=_advise_on_filling,
        memory_advice="A microbatch is held from its F until its W, not until its B. Put a W before "
        "the F that goes over the cap.",
    )
    if _reads_an_editor(answer):
        advice = (
            "The editor forgets your work when the kernel stops, so this could not be graded later. "
            "Paste the editor's text into `Schedule.parse`."
        )
        found = Explanation("answer_reads_editor", "reads the editor.", advice, "interface")
        yield Case(case.label, [found.at("answer")])
    else:
        yield case.run(setting)


def _reads_an_editor(answer: Any) -> bool:
    if not inspect.isfunction(answer):
        return False
    used = inspect.getclosurevars(answer)
    values = [*used.nonlocals.values(), *used.globals.values()]
    # By name, so that grading needs no widgets.
    return any(type(value).__name__ == "ScheduleEditor" for value in values)


EXERCISES = [
    Exercise("interleaved_order", "interleaved_order", _interleaved_order).with_hints(
        "It is 1F1B over two longer lists: the rank's m × v forwards, and its m × v backwards. "
        "Write out rank 0's two lists from the lesson's picture before you merge them.",
        "Both lists go round by round, p microbatches a round, and within a round chunk by "
        "chunk. Backward meets the chunks in the opposite order. How many forwards does the "
        "last rank take before it can take microbatch 0 through its last chunk?",
        "Loop over rounds, then the stages rank, rank + p, ..., then the round's microbatches; "
        "reverse the stages for the backwards. The last rank warms up with (v - 1)p forwards, "
        "and each rank before it with one or two more than the next, or all that there are. "
        "Then alternate, and end with the backwards that are left.",
    ),
    Exercise("split_backward", "SplitStage", split_stage_cases).with_hints(
        "A linear layer's weight gradient needs two tensors: the layer's input, and the "
        "gradient of its output. List them for gate, up and down. Which does B come across?",
        "`torch.autograd.grad(y, tensors, grad_y)` takes tensors from the middle of the graph "
        "too, touches no `.grad`, and skips the products that only the weights need.",
        "F keeps x, the outputs of gate and up, their gated product, and y, in a dict under i. "
        "B pops them, asks autograd for the gradients of the first three in one call, and keeps "
        "three detached pairs of input and gradient. W pops those, and adds one product and one "
        "sum for each layer.",
    ),
    Exercise("beat_the_bubble", "no_bubble", _beat_the_bubble).with_hints(
        "Load zb-h1, and look at rank 0. When can B0 reach it at the earliest, and what is the "
        "only kind of step that it can take until then?",
        "Rank 0 must open with five forwards, and rank 1 with three. From then on, a B should "
        "reach rank 0 in time for each of its turns, so the later ranks must put their W steps "
        "off for as long as the cap lets them.",
        "Write all ranks side by side, one unit of time after another. In each, take a B if one "
        "is ready; otherwise an F, if one is ready and the rank holds fewer than five; and only "
        "otherwise a W.",
    ),
]
