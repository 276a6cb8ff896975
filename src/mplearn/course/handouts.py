"""Make the exercise notebooks from the solutions, by taking the answers out."""

import copy
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from mplearn.course import notebooks
from mplearn.course.catalogue import PROJECT, check_id
from mplearn.course.notebooks import Notebook
from mplearn.course.project import folder as project
from mplearn.course.project.sources import files_after
from mplearn.course.repairs import BROKEN
from mplearn.errors import UsageError

SOLUTION_ONLY = "solution"  # the tag of a cell that the exercise notebook leaves out

_ANSWER = re.compile(
    r"^( *)### BEGIN SOLUTION *$.*?^ *### END SOLUTION *$", flags=re.MULTILINE | re.DOTALL
)
_KEPT = "kept, since it has been edited (--force backs it up and replaces it)"
_STUB = r"\1# Your code goes here.\n\1raise NotImplementedError"


def without_answers(solution: Notebook) -> Notebook:
    handout = copy.deepcopy(solution)
    cells = handout["cells"]
    cells[:] = [cell for cell in cells if SOLUTION_ONLY not in cell["metadata"].get("tags", ())]
    for cell in cells:
        if exercise_id := notebooks.labels(cell).get("exercise"):
            stub, answers = _ANSWER.subn(_STUB, cell["source"])
            if not answers:
                raise UsageError(f"The answer to {exercise_id} has no ### BEGIN SOLUTION block.")
            cell["source"] = BROKEN.get(check_id(exercise_id), stub)
        if re.search("### (BEGIN|END) SOLUTION", cell["source"]):
            problem = "A solution marker is unpaired or in no answer cell"
            raise UsageError(f"{problem}:\n{cell['source']}")
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
    handout["metadata"]["mplearn"]["fingerprint"] = notebooks.fingerprint(handout)
    return handout


def generate(solutions: Path, exercises: Path, replace_edited: bool = False) -> Iterator[str]:
    """Write a handout for each solution, and say what became of each file.

    A notebook that someone has edited is kept. With `replace_edited` it is moved to `backups/`.
    """
    sources = sorted(solutions.glob("*.ipynb"))
    if not sources:
        raise UsageError(f"There are no notebooks in {solutions}. Run this in the course's folder.")
    handouts = {source.name: without_answers(notebooks.load(source)) for source in sources}
    for name, handout in handouts.items():
        path, outcome = exercises / name, "written"
        if path.exists() and is_edited(path):
            if not replace_edited:
                yield f"{path}: {_KEPT}"
                continue
            outcome = f"written; your version is now {back_up(path)}"
        elif path.exists() and notebooks.load(path) == handout:
            yield f"{path}: up to date"
            continue
        notebooks.write_atomically(path, notebooks.to_bytes(handout))
        yield f"{path}: {outcome}"
    if (solutions / PROJECT).is_dir():
        path, files = exercises / PROJECT, files_after(0, solutions / PROJECT)
        if project.has_only(path, files) or replace_edited:
            backup = project.replace_files(path, files)
            yield f"{path}: written" + f"; your version is now {backup}" * bool(backup)
        else:
            yield f"{path}: {_KEPT}"


def is_edited(path: Path) -> bool:
    try:
        notebook = notebooks.load(path)
    except UsageError:
        return True  # it may hold work that can still be rescued
    return notebooks.labels(notebook).get("fingerprint") != notebooks.fingerprint(notebook)


def back_up(path: Path) -> Path:
    folder = path.parent / "backups"
    folder.mkdir(exist_ok=True)
    return path.rename(backup_name(path, folder))


def backup_name(path: Path, folder: Path) -> Path:
    names = (folder / f"{path.stem}.{number}.ipynb" for number in itertools.count(1))
    return next(name for name in names if not name.exists())
