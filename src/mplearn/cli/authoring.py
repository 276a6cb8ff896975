from pathlib import Path
from typing import Annotated

import typer

from mplearn.errors import UsageError


def exercises(
    solutions: Annotated[Path, typer.Option(help="The folder to read.")] = Path("solutions"),
    into: Annotated[Path, typer.Option(help="The folder to write.")] = Path("exercises"),
    force: Annotated[
        bool, typer.Option("--force", help="Also replace edited notebooks, after a backup.")
    ] = False,
) -> None:
    """Make the exercise notebooks from the solutions. Edited ones are kept."""
    from mplearn.course.handouts import generate

    if into.resolve() == solutions.resolve():
        raise UsageError("--into must be another folder than --solutions.")
    for line in generate(solutions, into, replace_edited=force):
        print(line)


def outputs(
    lessons: Annotated[
        list[Path] | None,
        typer.Argument(help="The default is all of notebooks/.", show_default=False),
    ] = None,
) -> None:
    """Run lessons and store their outputs."""
    from mplearn.course.outputs import refresh

    lessons = lessons or sorted(Path("notebooks").glob("*.ipynb"))
    if not lessons:
        raise UsageError("There are no lessons in notebooks/. Run this in the course's folder.")
    for lesson in lessons:
        refresh(lesson)
        print(f"{lesson}: refreshed", flush=True)
