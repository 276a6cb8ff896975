"""The two tasks of checking a notebook, each for a disposable process.

One runs the cells and packs the answers. The other unpacks and checks them, and has run no cell, so
nothing that a cell did to torch or to mplearn is there.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import random
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from mplearn.checking.comparing import Setting
from mplearn.course.checks import failed, grade
from mplearn.course.exercises import find
from mplearn.course.results import ExerciseVerdict
from mplearn.course.submission import Cell, Submission
from mplearn.course.supervision import Supervisor
from mplearn.errors import CannotCopyError
from mplearn.launch.serialization import PickledCall
from mplearn.tracing import watchdog

_LONGEST_ERROR = 500  # characters


@dataclass(frozen=True)
class CellProblem:
    number: int
    problem: str


@dataclass(frozen=True)
class PackedAnswer:
    id: str
    packed: bytes
    # What the answer needs around it: where it imports from, and its lines for diagnoses.
    folder: str
    import_path: list[str]
    compiled: list[tuple[str, int]]


def run_cells(submission: Submission, commands: bool, supervisor: Supervisor) -> None:
    """Reports each `CellProblem`, then a `PackedAnswer` or a verdict for each name that is defined."""
    os.chdir(submission.folder)
    sys.path.insert(0, os.getcwd())
    shell, compiled, process = _start_shell(), [], os.getpid()
    if not commands:  # `!` and `%pip` both end here
        shell.system = lambda command: None
    cache = shell.compile.cache

    def remember(code: str, number: int = 0, raw_code: str | None = None) -> str:
        compiled.append((code, number))
        return cache(code, number)

    shell.compile.cache = remember
    for cell in submission.cells:
        supervisor.begin(cell.number)
        problem = _run(shell, cell, supervisor)
        if os.getpid() != process:  # the cell forked
            os._exit(0)
        if problem:
            supervisor.report(CellProblem(cell.number, problem))
    folder = str(submission.folder)
    with contextlib.suppress(FileNotFoundError):  # a cell went into a temporary folder
        folder = os.getcwd()
    for exercise in map(find, submission.exercises):
        if exercise.answer_name in shell.user_ns:
            supervisor.begin(exercise.id)
            try:
                packed = PickledCall(shell.user_ns[exercise.answer_name], ()).data
                supervisor.report(PackedAnswer(exercise.id, packed, folder, sys.path, compiled))
            except CannotCopyError as error:
                result = failed(exercise, "cannot be sent to the ranks.", str(error))
                supervisor.report(ExerciseVerdict.of(result))


def check_answers(
    answers: Sequence[PackedAnswer], setting: Setting, supervisor: Supervisor
) -> None:
    """Reports an `ExerciseVerdict` for each."""
    shell = _start_shell()
    if setting.backend == "sim":  # a run's own timeout must not count queueing for a core either
        watchdog.time = supervisor.clock  # type: ignore[assignment]
    for answer in answers:
        supervisor.begin(answer.id)
        os.chdir(answer.folder)
        sys.path[:] = answer.import_path
        for code, number in answer.compiled:
            shell.compile.cache(code, number)
        definition, _ = pickle.loads(answer.packed)
        supervisor.report(ExerciseVerdict.of(grade(find(answer.id), definition, setting)))


def _start_shell() -> Any:
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.enable_gui = lambda gui=None: None  # type: ignore[method-assign]  # for %matplotlib
    shell.showtraceback = lambda *_, **__: None  # type: ignore[method-assign]  # slow, and unread
    for seed in (random.seed, numpy.random.seed, torch.default_generator.manual_seed):
        seed(0)  # so that the same notebook gets the same verdicts again
    return shell


def _run(shell: Any, cell: Cell, supervisor: Supervisor) -> str | None:
    shell.execution_count = cell.number  # "In[3]" is the third code cell, whichever were skipped
    started = supervisor.clock.monotonic()
    try:
        with supervisor.interruptible():
            outcome = shell.run_cell(cell.source, store_history=True)
        error = outcome.error_before_exec or outcome.error_in_exec
    except KeyboardInterrupt as interrupt:
        error = interrupt
    if error is None:
        return None
    if supervisor.clock.monotonic() - started >= supervisor.limits.seconds:
        return supervisor.limits.too_slow
    if isinstance(error, EOFError) and "input(" in cell.source:
        return "called input(), and nobody is there to answer"
    if isinstance(error, MemoryError) and supervisor.limits.memory:
        return supervisor.limits.too_large
    text = re.sub(r"<ipython-input-[\w-]+>, ", "", str(error))
    return f"raised {type(error).__name__}: {text}"[:_LONGEST_ERROR].removesuffix(": ")
