"""Check one milestone of a learner's project."""

from __future__ import annotations

import contextlib
import re
import tempfile
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from mplearn.checking.comparing import until_failure
from mplearn.checking.report import Case, Explanation, Report
from mplearn.course.project.milestones import (
    MILESTONE_PLANS,
    RESUMED_STEPS,
    STEPS,
    MilestonePlan,
)
from mplearn.course.project.resuming import wrong_export
from mplearn.course.project.sources import NATIVE_SCRIPT, SCRIPT
from mplearn.course.project.trials import ScriptTrial
from mplearn.course.project.workload import TinyWorkload
from mplearn.course.results import Result
from mplearn.launch.survey import Survey

_UNKNOWN_FLAG = re.compile(r"(?i)(?:unrecognized arguments|no such option)\W+?(--[\w-]+)")


def check_milestone(
    exercise_id: str, folder: Path, seed: int, stall: float | None, elsewhere: Collection[int] = ()
) -> Result:
    """elsewhere: the numbers of the runs that another process checks. They count as right here."""
    milestone = MILESTONE_PLANS[exercise_id]
    script = folder.resolve() / (NATIVE_SCRIPT if milestone.is_native else SCRIPT)
    if not script.is_file():
        return Result(exercise_id, "not_started", reason=f"There is no {script.name} yet.")
    survey = Survey.of_script(str(script), False, [str(script.parent)])
    if survey.mentions("mplearn"):
        advice = "The trainer must run without it. Copy what you need from your own answers."
        borrows = Explanation("calls_finished_code", "imports mplearn.", advice, "off_limits")
        report = Report(exercise_id, [Case("reading the script", [borrows.at(script.name)])])
        return Result(exercise_id, "failed", report)
    if survey.is_readable and not (survey.mentions("distributed") or survey.reason):
        said = f"{script.name} does not use torch.distributed yet."
        return Result(exercise_id, "not_started", reason=said)
    with tempfile.TemporaryDirectory(prefix="mplearn-") as scratch, contextlib.chdir(script.parent):
        report = until_failure(
            exercise_id, _cases(milestone, script, Path(scratch), seed, stall, elsewhere)
        )
    if report.passed:
        return Result(exercise_id, "passed", report)
    if not (reason := _not_written(report, script)):
        return Result(exercise_id, "failed", report)
    if len(report.cases) == 1:
        return Result(exercise_id, "not_started", reason=reason)
    finding = Explanation("milestone_unfinished", "stopped.", reason, "interface").at("run")
    report.cases[-1] = Case(report.cases[-1].label, [finding])
    return Result(exercise_id, "failed", report)


def _not_written(report: Report, script: Path) -> str | None:
    error = str(report.findings[0].error)
    if flag := _UNKNOWN_FLAG.search(error):
        return f"{script.name} does not take {flag[1]} yet."
    # torch raises NotImplementedError too, but always with a message.
    if re.search(r"(?m)^NotImplementedError$", error):
        return f"{script.name} raises NotImplementedError."
    return None


def _cases(
    milestone: MilestonePlan,
    script: Path,
    scratch: Path,
    seed: int,
    stall: float | None,
    elsewhere: Collection[int],
) -> Iterator[Case]:
    for number, relay in enumerate(milestone.runs):
        if number in elsewhere:
            yield from (Case(launch.label, []) for launch in relay)
            continue
        workload = TinyWorkload(relay[0], seed, scratch / str(number))
        trials = [ScriptTrial(script, workload, each, milestone.is_native, stall) for each in relay]
        yield from _relay_cases(trials) if len(trials) > 1 else [trials[0].verified()]


def _relay_cases(trials: list[ScriptTrial]) -> Iterator[Case]:
    workload, exports = trials[0].workload, not trials[0].is_native
    checkpoint = workload.folder / "checkpoint"
    for number, trial in enumerate(trials):
        last, export = STEPS + number * RESUMED_STEPS, workload.folder / f"export{number}"
        flags = ["--save", checkpoint] * (trial is not trials[-1]) + ["--export", export] * exports
        if number == 0:
            case = trial.verified(*flags)
        else:
            case = trial.resumed(last - RESUMED_STEPS, "--resume", checkpoint, *flags)
            premise = f"It resumes from what {trials[number - 1].launch.label} saved."
            premise += " That run had resumed from the same folder." * (number > 1)
            premise += " The embeddings are untied." * (not workload.launch.is_tied)
            case = replace(case, premise=premise)
        if exports and not case.findings:
            case.findings.extend(filter(None, [wrong_export(workload, last, export)]))
        yield case
