"""How long `mplearn grade` takes for a class, beside running each notebook in a Jupyter kernel.

python benchmarks/grading.py [--students 30] [--rounds 3]

Of every ten students, seven are right, one has a wrong answer, one a syntax error, and one has not
started. `--loops N` gives N of them an endless loop too, which costs its whole time limit.
"""

from __future__ import annotations

import argparse
import csv
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from timing import describe_machine, interleaved_medians

from mplearn.course import handouts, notebooks
from mplearn.launch.capacity import cores

SOLUTION = Path(__file__).parent.parent / "solutions" / "04_column_and_row.ipynb"


def write_class(folder: Path, students: int, loops: int) -> list[int]:
    """Returns the totals that the students deserve."""
    totals = []
    for number in range(students):
        notebook, total = notebooks.read(SOLUTION), 4
        first = next(cell for cell in notebook.cells if notebooks.labels(cell))
        if number % 10 == 1:
            first.source, total = first.source.replace("copy_to_group(x, self.group)", "x"), 3
        elif number % 10 == 2:
            first.source, total = first.source.replace("):", ")", 1), 3
        elif number % 10 == 3:
            notebook, total = handouts.without_answers(notebook), 0
        for cell in notebook.cells:
            cell.source = cell.source.replace(" SOLUTION", " ANSWER")
        if number < loops:
            notebook.cells.append(nbformat.v4.new_code_cell("while True: pass"))
        (folder / f"student{number:05}").mkdir(parents=True)
        nbformat.write(notebook, folder / f"student{number:05}" / SOLUTION.name)
        totals.append(total)
    return totals


def grade(folder: Path, totals: list[int]) -> None:
    with tempfile.TemporaryDirectory() as results:
        table = Path(results, "marks.csv")
        command = [sys.executable, "-m", "mplearn", "grade", str(folder), "--csv", str(table)]
        subprocess.run(command, check=True, capture_output=True)
        with table.open(newline="") as file:
            assert [int(row["total"]) for row in csv.DictReader(file)] == totals


def run_in_a_kernel() -> None:
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebooks.read(SOLUTION), resources={"metadata": {"path": folder}}).execute()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--students", type=int, default=30)
    parser.add_argument("--loops", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if min(flags.students, flags.rounds) < 1:
        parser.error("--students and --rounds must be at least 1")
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        totals = write_class(Path(folder), flags.students, flags.loops)
        contenders = {
            f"mplearn grade, {flags.students} students": lambda: grade(Path(folder), totals),
            "one notebook in a fresh kernel": run_in_a_kernel,
        }
        ours, kernel = interleaved_medians(contenders, flags.rounds).values()
    peer = kernel * max(1, flags.students / min(cores(), 8))
    print(
        f"ratio to a kernel for each student, shared perfectly among the cores: {ours / peer:.3g}"
    )


if __name__ == "__main__":
    main()
