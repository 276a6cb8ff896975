"""The commands with which a learner gets the course, opens it and keeps track."""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Annotated

import typer

# Flags that `lab` does not know are Jupyter's.
LAB_SETTINGS = {"ignore_unknown_options": True}

_MARKS = {"passed": "✓", "failed": "✗", "not_started": "·"}


def init(
    folder: Annotated[Path, typer.Argument(help="Where to put it.", show_default=False)],
    no_solutions: Annotated[
        bool, typer.Option("--no-solutions", help="Make a hand-out, without the answers.")
    ] = False,
) -> None:
    """Copy the course into a folder, or update one. A file that you have edited is kept."""
    from mplearn.course.installing import BACKUPS, install
    from mplearn.wording import count

    done = install(folder, solutions=not no_solutions)
    for name in done.kept:
        print(f"kept your {folder / name}")
    if done.backed_up:
        print(
            f"Updated {count(len(done.backed_up), 'notebook')} that you had opened or run, but not "
            f"edited. Your copies, with their outputs, are in {folder / BACKUPS}."
        )
        print("If one is open in JupyterLab, choose File > Reload Notebook from Disk.")
    print(
        f"{count(len(done.written), 'file')} written, {len(done.current)} up to date, "
        f"{len(done.kept)} kept."
    )
    _note_newer_exercises(folder)
    print(f"Next: cd {shlex.quote(str(folder))} && mplearn lab")


def lab(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(help="The course's folder, if not here; then flags for Jupyter."),
    ] = None,
) -> None:
    """Open JupyterLab on the course."""
    from mplearn.course.folders import find_course

    arguments = list(arguments or [])
    place = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "."
    os.chdir(find_course(Path(place)))
    options = ["--LabApp.default_url=/lab/tree/notebooks/00_welcome.ipynb"]
    if os.geteuid() == 0:  # as in most containers
        options.append("--ServerApp.allow_root=True")
    # So that the kernel and the terminal find this installation, even if it is not activated.
    path = [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)]
    user_scripts = sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))
    if shutil.which("mplearn", path=user_scripts):  # as after `pip install --user`
        path.append(user_scripts)
    os.environ["PATH"] = os.pathsep.join(path)
    if not (sys.stdout.isatty() or any("terminado_settings" in flag for flag in arguments)):
        # Without a tty, Jupyter would start a login shell, and /etc/profile may replace the PATH.
        terminal = {"shell_command": [os.environ.get("SHELL") or shutil.which("bash") or "sh"]}
        options.append(f"--ServerApp.terminado_settings={terminal!r}")
    os.execv(sys.executable, [sys.executable, "-m", "jupyterlab", *options, *arguments])


def hint(
    exercise: Annotated[
        str, typer.Argument(help="An exercise's id, such as project_2.", show_default=False)
    ],
    number: Annotated[int, typer.Argument(min=1, max=3, help="How many to show.")] = 1,
) -> None:
    """Show the first of an exercise's three hints, or the first few."""
    from mplearn.course.hints import show_hints

    show_hints(exercise, number)
    if number < 3:
        print(f"For one more: mplearn hint {exercise} {number + 1}")


def progress(
    folder: Annotated[Path, typer.Argument(help="The course's folder.")] = Path("."),
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> None:
    """Show which exercises you have passed, and which is next."""
    from mplearn.course.catalogue import LESSON_OF, LESSONS, MILESTONES, PART_OF, PROJECT
    from mplearn.course.folders import find_course
    from mplearn.course.progress import read

    course = find_course(folder)
    known = read(course)
    rows = [
        {"id": exercise_id, "lesson": lesson, "status": known.get(exercise_id, "not_started")}
        for exercise_id, lesson in PART_OF.items()
    ]
    upcoming = next((row for row in rows if row["status"] != "passed"), None)
    if as_json:
        print(json.dumps({"exercises": rows, "next": upcoming and upcoming["id"]}))
        return
    for lesson, group in itertools.groupby(rows, lambda row: row["lesson"]):
        statuses = [row["status"] for row in group]
        marks = " ".join(_MARKS[status] for status in statuses)
        print(f"{lesson:28} {statuses.count('passed')} of {len(statuses)}   {marks}")
    passed = sum(row["status"] == "passed" for row in rows)
    print(f"\n{passed} of {len(rows)} passed.   ✓ passed   ✗ not yet   · not started")
    if upcoming and upcoming["id"] in LESSON_OF:
        print(f"Next: {upcoming['id']}, in exercises/{upcoming['lesson']}.ipynb")
    milestone = next((name for name in MILESTONES if known.get(name) != "passed"), None)
    if milestone and all(known.get(name) == "passed" for name in LESSONS[MILESTONES[milestone]]):
        print(f"You are ready for {milestone}, in exercises/{PROJECT}/README.md")
        if not (course / "exercises" / PROJECT).exists():
            print(f"To get that folder: mplearn reset {PROJECT}")
    _note_newer_exercises(course)


def _note_newer_exercises(course: Path) -> None:
    from mplearn.course.catalogue import ADDED_LATER, LESSON_OF
    from mplearn.course.submission import Submission
    from mplearn.errors import UsageError

    for lesson in sorted({LESSON_OF[name] for name in ADDED_LATER}):
        with contextlib.suppress(UsageError):  # the learner may have moved the notebook
            for note in Submission.read(course / "exercises" / f"{lesson}.ipynb").notes():
                print(f"exercises/{lesson}.ipynb: {note}")


def reset(
    lesson: Annotated[
        str,
        typer.Argument(
            help="A lesson's number or name, or its notebook. Or project, or project_3 to start "
            "that milestone from the solution of the one before.",
            show_default=False,
        ),
    ],
) -> None:
    """Restore one exercise notebook, or the project. Your version goes to exercises/backups/."""
    from mplearn.course import installing
    from mplearn.course.catalogue import MILESTONES
    from mplearn.course.folders import find_course

    named = Path(lesson)
    path, backup = installing.reset(
        find_course(named.parent if named.exists() else Path(".")), lesson
    )
    shown = "The project" if path.is_dir() else os.path.relpath(path)
    if named.name in list(MILESTONES)[1:]:
        print(f"{shown} has the solution of the milestones before {named.name}.")
    else:
        print(f"{shown} is restored, and its exercises count as not started.")
    if backup:
        print(f"Your version is now {os.path.relpath(backup)}.")
        if path.is_dir():
            print("If a file is open in an editor, close it without saving, and open it again.")
        else:
            print("If the notebook is open in JupyterLab, choose File > Reload Notebook from Disk.")
