from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mplearn.course import progress
from mplearn.course.catalogue import MILESTONES, PROJECT
from mplearn.course.project.examiner import examine_project
from mplearn.course.project.folder import project_at
from mplearn.course.results import ExerciseVerdict
from mplearn.course.submission import Submission
from mplearn.course.supervision import Limits
from mplearn.errors import UsageError
from mplearn.launch.backends import choose_backend
from mplearn.tracing.watchdog import Timeouts

_MOST_RANKS = 4  # an exercise's larger cases are simulated


def check(
    notebooks: Annotated[
        list[Path],
        typer.Argument(help="Exercise notebooks, or the project's folder.", show_default=False),
    ],
    backend: Annotated[str, typer.Option(help="sim, gloo, nccl or auto.")] = "sim",
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds for each cell and each exercise.")] = 60,
    share_gpu: Annotated[
        bool, typer.Option("--share-gpu", help="Let NCCL ranks share GPUs (correctness only).")
    ] = False,
    milestone: Annotated[
        list[str] | None,
        typer.Option(help="Of the project, such as 3. May be repeated.", show_default="all"),
    ] = None,
) -> int:
    """Check the answers in exercise notebooks, or the project. Exits with 1 if any is wrong."""
    Timeouts(timeout)
    is_simulated = backend == "sim"
    backend, remark = choose_backend(backend, _MOST_RANKS, share_gpu)
    if remark:
        typer.echo(f"mplearn: {remark}", err=True)
    milestones = _milestones(milestone or [])
    works = [_read(path) for path in notebooks]
    if not any(isinstance(work, Path) for work in works):
        if milestone:
            raise UsageError(f"--milestone is for the project's folder, exercises/{PROJECT}.")
    elif not is_simulated:
        typer.echo("mplearn: the project is always checked in the simulator.", err=True)

    entries = []
    for path, work in zip(notebooks, works):
        verdicts: Iterable[ExerciseVerdict]
        if is_project := isinstance(work, Path):
            place, notes = work, []
            verdicts = examine_project(work, milestones, Limits(timeout))
        else:
            place, notes = path.parent, work.notes()
            verdicts = _examine_notebook(work, backend, timeout, share_gpu)
        if not as_json:
            print(path, flush=True)
        reports = []
        for verdict in verdicts:
            entries.append({**asdict(verdict), "notebook": str(path)})
            progress.record(verdict.id, verdict.status, place)
            if not as_json:
                print(f"  {verdict.status.replace('_', ' '):12} {verdict.id}", flush=True)
            if verdict.status == "failed" or (is_project and milestone):
                reports.append(verdict.message)
        for report in [] if as_json else reports:
            print(f"\n{report}\n")
        for note in notes:
            typer.echo(f"mplearn: {path}: {note}", err=True)
    totals = Counter(entry["status"] for entry in entries)
    summary = (
        f"{totals['passed']} passed, {totals['failed']} failed, {totals['not_started']} not started"
    )
    print(json.dumps({"exercises": entries}) if as_json else summary)
    return 1 if totals["failed"] else 0


def _read(path: Path) -> Submission | Path:
    if path.name in MILESTONES and not path.exists():
        raise UsageError(
            f"To check one milestone: mplearn check exercises/{PROJECT} --milestone {path.name[-1]}"
        )
    is_project = path.is_dir() or path.suffix == ".py" or path.name == PROJECT
    return project_at(path) if is_project else Submission.read(path)


def _milestones(given: list[str]) -> list[str]:
    names = {name if name in MILESTONES else f"{PROJECT}_{name}" for name in given}
    if not names <= MILESTONES.keys():
        raise UsageError(f"--milestone takes a number from 1 to {len(MILESTONES)}.")
    return [name for name in MILESTONES if name in names or not names]


def _examine_notebook(
    submission: Submission, backend: str, timeout: float, share_gpu: bool
) -> list[ExerciseVerdict]:
    from mplearn.checking.comparing import Setting  # only now, since these import torch
    from mplearn.course.examiner import GradingJob, examine

    # A run gives up first, because it can say on which line it was stuck.
    setting = Setting(backend, timeout=timeout / 2, share_gpu=share_gpu)
    return examine(GradingJob(submission, setting, Limits(timeout))).verdicts
