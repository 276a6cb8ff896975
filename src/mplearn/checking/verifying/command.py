"""`mplearn.verify`: run a script on one rank and on several, and compare every optimizer step."""

from __future__ import annotations

import contextlib
import os
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mplearn.checking.report import Finding
from mplearn.checking.verifying.circumstances import LOWER_LOSS_SCALE
from mplearn.checking.verifying.judge import RunJudge
from mplearn.checking.verifying.pairing import Pairing
from mplearn.checking.verifying.recording import Jitter, StepRecording
from mplearn.checking.verifying.records import Enough, RunRecords, StepTaken
from mplearn.checking.verifying.rounding import Rounding
from mplearn.checking.verifying.verdict import StepFinding, Verification, not_comparable
from mplearn.errors import DeadlockError, MismatchError, RankError, UsageError
from mplearn.launch.backends import check_world_size
from mplearn.launch.running import DEFAULT_TIMEOUT, run_script
from mplearn.wording import count

_RANK_STEPS, _FEWEST_STEPS = 80, 10  # a simulated step costs more with each rank
_FAILURES = (DeadlockError, MismatchError, RankError)
_SHOWN_LINES = 6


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
    options = {"module": module, "stall": stall}

    def on_one_rank(recording: StepRecording) -> RunRecords:
        return _record(script, 1, args if reference is None else reference, recording, **options)

    def disturbed(jitter: Jitter) -> RunRecords:
        return on_one_rank(StepRecording(limit, jitter))

    def probed(steps: int) -> list[StepTaken]:
        with contextlib.suppress(*_FAILURES):  # it only looks for an excuse
            return on_one_rank(StepRecording(steps, probes=True)).at(steps)
        return []

    verdict = Verification(str(script), world_size, [])
    try:
        run = _record(script, world_size, args, StepRecording(limit), nodes=nodes, **options)
    except _FAILURES as error:
        return replace(verdict, findings=[StepFinding.of(Finding.of_error(error))])
    try:
        expected = on_one_rank(StepRecording(limit))
        if obstacle := _obstacle(expected, run):
            return replace(verdict, findings=[obstacle])
        rounding = Rounding(expected, max(expected.epsilon, run.epsilon), disturbed)
        pairing = Pairing(expected, run, rounding.tolerance)
        judge = RunJudge(pairing, rounding, probed)
        findings = judge.findings()
    except _FAILURES as error:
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
    size = sum(history.start.size for history in pairing.trained)
    return Verification(verdict.script, len(run.steps), findings, judge.right_steps, size, notes)


def _record(
    script: str | os.PathLike[str],
    ranks: int,
    args: Sequence[object],
    recording: StepRecording,
    **options: Any,
) -> RunRecords:
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                run_script(script, ranks, args, watch=recording, **options)
        except Enough:
            pass
        except RankError as error:  # a parser prints its complaint, and exits
            output.seek(0)
            if last := output.read().splitlines()[-_SHOWN_LINES:]:
                error.args = ("\n  ".join([f"{error}\nThe script's last output:", *last]),)
            raise
    return next((world for world in recording.worlds if world.length), recording.worlds[-1])


def _obstacle(reference: RunRecords, run: RunRecords) -> StepFinding | None:
    if len(reference.steps) > 1:
        said = (
            f"the script starts {len(reference.steps)} ranks of its own, even when it is given one."
        )
        advice = "Start `torch.cuda.device_count()` of them, or ask for one with --reference."
        return not_comparable("reference_not_one_rank", said, advice)
    if any(each.skipped and not each.length for each in (reference, run)):
        said = "`GradScaler` finds an overflow in every step, and skips them all."
        return not_comparable("loss_scale_overflow", said, LOWER_LOSS_SCALE)
    if not reference.length or not run.length:
        where = "on one rank" if run.length else "here" if reference.length else "in either run"
        advice = (
            "verify compares the steps of a `torch.optim.Optimizer`. For a forward pass, or for "
            "weights that are updated by hand, use `mplearn.compare`."
        )
        return not_comparable("no_optimizer", f"no optimizer takes a step {where}.", advice)
    trained = [history for history in reference.histories if history.is_optimized]
    if not any(history.gradient(number).any() for history in trained for number in history.steps):
        said = "even on one rank, the optimizer never gets a gradient, so nothing is trained."
        advice = (
            "Make the optimizer after the model is sharded, wrapped or moved, and call `zero_grad` "
            "before backward and not after it."
        )
        return not_comparable("nothing_trains", said, advice)
    return None
