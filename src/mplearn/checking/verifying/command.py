"""`mplearn.verify`: run a script on one rank and on several, and compare every optimizer step."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mplearn.checking.report import Finding
from mplearn.checking.verifying.recording import StepRecording
from mplearn.checking.verifying.runs import FAILURES, RecordedRun, judge_of, record
from mplearn.checking.verifying.verdict import StepFinding, Verification, not_comparable
from mplearn.errors import UsageError
from mplearn.launch.backends import check_world_size
from mplearn.launch.running import DEFAULT_TIMEOUT
from mplearn.wording import count

_RANK_STEPS, _FEWEST_STEPS = 80, 10  # a simulated step costs more with each rank


def verify(
    script: str | os.PathLike[str],
    world_size: int,
    args: Sequence[object] = (),
    *,
    reference: str | Sequence[object] | None = None,
    steps: int | None = None,
    nodes: int = 1,
    module: bool = False,
    stall: float | None = DEFAULT_TIMEOUT,
) -> Verification:
    """Does a torchrun script compute on `world_size` simulated ranks what it computes on one?

    reference: the script's arguments for the run on one rank. By default they are `args`.
    steps: stop each run after so many optimizer steps. The default is 80 over the number
        of ranks, and at least 10.
    The rest are as in `run_script`. What the script prints is not shown.
    """
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise UsageError(f"steps must be a whole number from 1 up, not {steps!r}.")
    if isinstance(reference, str):
        try:
            reference = shlex.split(reference)
        except ValueError as error:
            raise UsageError(
                f"Cannot split the reference's arguments {reference!r}: {error}."
            ) from None
    check_world_size(world_size, simulated=True)
    limit = steps or max(_FEWEST_STEPS, _RANK_STEPS // world_size)
    options: dict[str, Any] = {"module": module, "stall": stall}

    def on_one_rank(recording: StepRecording) -> RecordedRun:
        return record(script, 1, args if reference is None else reference, recording, **options)

    verdict = Verification(str(script), world_size, [])
    try:
        run = record(script, world_size, args, StepRecording(limit), nodes=nodes, **options).records
    except FAILURES as error:
        return replace(verdict, findings=[StepFinding.of(Finding.of_error(error))])
    try:
        judge = judge_of(run, on_one_rank(StepRecording(limit)).records, on_one_rank, limit)
        if isinstance(judge, StepFinding):
            return replace(verdict, findings=[judge])
        findings = judge.findings()
    except FAILURES as error:
        advice = (
            f"It must also run on one rank. Give it arguments for that with --reference.\n{error}"
        )
        failed = not_comparable("reference_failed", "the script fails on one rank.", advice)
        return replace(verdict, findings=[failed])
    notes = [] if findings else judge.notes_on_a_pass()
    if run.was_cut_short and steps is None and not findings:
        notes.append(
            f"The script was stopped after {count(limit, 'step')}. --steps sets that number."
        )
    size = sum(history.start.size for history in judge.pairing.trained)
    return Verification(verdict.script, len(run.steps), findings, judge.right_steps, size, notes)
