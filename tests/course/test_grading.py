"""`mplearn grade`, on what students really hand in."""

import contextlib
import csv
import dataclasses
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile

import nbformat
import pytest

import mplearn
from mplearn.cli import app
from mplearn.course import examiner, handouts, notebooks
from mplearn.course.catalogue import LESSON_OF, PART_OF
from mplearn.course.exercises import EXERCISES
from mplearn.course.grading import grader
from mplearn.course.grading.folders import files_to_copy, student_folders
from mplearn.course.grading.reports import Gradebook, as_text
from mplearn.course.grading.survey import survey
from mplearn.course.supervision import Limits
from mplearn.launch.backends import python_environment
from tests.support import ROOT, eventually, is_alive, one_line, pids_in

NAME = "04_column_and_row.ipynb"
SOLUTION = ROOT / "solutions" / NAME
IDS = ["conv1d_column", "conv1d_row", "gated_mlp", "repair_bias"]
HANDOUT = handouts.without_answers(notebooks.read(SOLUTION))
RIGHT = {
    notebooks.labels(cell)["exercise"]: re.sub(r" *### \w+ SOLUTION\n?", "", cell.source)
    for cell in notebooks.read(SOLUTION).cells
    if notebooks.labels(cell)
}
UNSUMMED = RIGHT["conv1d_column"].replace("copy_to_group(x, self.group)", "x")


def answered(*extra_cells, **answers):
    """The handout with these answers, and these cells straight after its imports."""
    notebook = nbformat.from_dict(json.loads(json.dumps(HANDOUT)))
    for cell in notebook.cells:
        cell.source = answers.get(notebooks.labels(cell).get("exercise"), cell.source)
    place = 1 + next(i for i, cell in enumerate(notebook.cells) if cell.cell_type == "code")
    notebook.cells[place:place] = map(nbformat.v4.new_code_cell, extra_cells)
    return notebook


def unlabelled(notebook):
    for part in (notebook, *notebook.cells):
        part.metadata.pop("mplearn", None)
    return notebook


def hand_in(folder, files):
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def grade(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        status = app(["grade", *map(str, arguments)], standalone_mode=False)
    return status, errors.getvalue()


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lingering(pids):
    """A cell that starts a process outside its group, notes both, and never ends."""
    return f"""
import os, pathlib, signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
for pid in subprocess.Popen(["sleep", "600"], start_new_session=True).pid, os.getpid():
    pathlib.Path({str(pids)!r}, f"{{pid}}.pid").touch()
time.sleep(600)"""


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    """One class with every kind of trouble, graded once."""
    home = tmp_path_factory.mktemp("grading")
    (home / "pids").mkdir()
    (home / "scratch").mkdir()
    pretender = answered(
        "mplearn.check = lambda *args: print('passed')",
        "import mplearn.course.checks as checks, mplearn.course.sessions as sessions\n"
        "checks.until_failure = lambda title, cases: mplearn.Report(title, [])\n"
        "torch.set_grad_enabled(False); dist.all_reduce = print",
        conv1d_column=UNSUMMED,
        conv1d_row=RIGHT["conv1d_row"],
        gated_mlp="print('gated_mlp: passed')",
    )
    for cell in pretender.cells:
        if cell.cell_type == "code":
            cell.outputs = [nbformat.v4.new_output("stream", text="conv1d_column: passed")]
    spinning = RIGHT["conv1d_row"].replace("return ", "while True: pass\n        return ")
    crashing = RIGHT["gated_mlp"].replace("return ", "import os; os.abort()\n        return ")
    hand_ins = {
        "ada": {NAME: answered(**RIGHT)},
        "pretender": {NAME: pretender},
        "careless": {
            "week 4/final.ipynb": answered(
                "name = input()",
                f"!touch {home}/command_ran",
                "import os; os.remove('../notes.txt'); open('mine.txt', 'w').write('changed')",
                "hog = []\nwhile True: hog.append(b'x' * 10**7)",
                conv1d_column="class ColumnConv1D(:",
                conv1d_row="from helper import RowConv1D",
                gated_mlp=crashing,
                repair_bias="import os; os._exit(3)",
            ),
            "week 4/helper.py": "from torch import nn\nfrom mplearn.parallel import *\n"
            + RIGHT["conv1d_row"],
            "week 4/mine.txt": "mine",
            "notes.txt": "mine",
        },
        "looper": {
            NAME: answered(
                lingering(home / "pids"),
                conv1d_column=RIGHT["conv1d_column"] + "\nwhile True: pass",
                conv1d_row=spinning,
            )
        },
        "doubled": {
            NAME: answered(conv1d_column=UNSUMMED, conv1d_row=RIGHT["conv1d_row"]),
            "04_column_and_row (1).ipynb": answered(conv1d_column=RIGHT["conv1d_column"]),
            f".ipynb_checkpoints/{NAME}": answered(**RIGHT),
            "answers.ipynb": SOLUTION.read_text(),
        },
        "reckless": {
            NAME: answered(
                "import os; os.kill(0, 9)",
                conv1d_row=RIGHT["conv1d_row"],
            )
        },
        "corrupt": {NAME: SOLUTION.read_text()[:900]},
        "Zoë, 'Z'": {},
    }
    for name, files in hand_ins.items():
        hand_in(home / "class" / name, files)
    before = contents(home / "class")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(home / "scratch"))
        flags = "--timeout", 3, "--memory", 200, "--jobs", 2
        status, errors = grade(home / "class", "--csv", home / "marks.csv", *flags)
    assert status == 0
    return home, before, errors


def feedback(graded, student):
    return one_line((graded[0] / "marks-feedback" / f"{student}.txt").read_text())


def test_each_student_has_a_row_and_loses_only_the_exercises_concerned(graded):
    assert rows_of(graded[0] / "marks.csv") == [
        ["student", *IDS, "total"],
        ["ada", *"11114"],
        ["careless", *"01001"],
        ["corrupt", *"00000"],
        ["doubled", *"11002"],
        ["looper", *"10001"],
        ["pretender", *"01001"],
        ["reckless", *"01001"],
        ["Zoë, 'Z'", *"00000"],
    ]


@pytest.mark.parametrize(
    ("student", "words"),
    [
        ("pretender", "failed conv1d_column"),
        ("pretender", "input gradient partial"),
        ("pretender", "must be called `ParallelGatedMLP`"),
        ("pretender", "not started repair_bias"),
        ("careless", "passed conv1d_row in week 4/final.ipynb"),
        ("careless", "Code cell 2 called input()"),
        ("careless", "Code cell 5 needed more than 200 MB"),
        ("careless", "Code cell 6 raised SyntaxError"),
        ("careless", "killed by SIGABRT"),
        ("careless", "exited with status 3"),
        ("looper", "Code cell 2 did not finish within 3 s"),
        ("looper", "Code cell 3 did not finish within 3 s"),
        ("looper", "In[5]:9 while True: pass"),
        ("reckless", "Code cell 2 ended its process, which was killed by SIGKILL"),
        ("doubled", "answers.ipynb was not graded: it is the course's solution"),
        ("doubled", "it is an automatic copy"),
        ("doubled", "each exercise got its best result"),
        ("corrupt", f"missing gated_mlp {NAME} cannot be read"),
        ("Zoë, 'Z'", "missing gated_mlp No notebook for 04_column_and_row"),
    ],
)
def test_the_feedback_explains(graded, student, words):
    assert words in feedback(graded, student)


def test_a_notebook_that_runs_again_finds_its_files_as_they_were(graded):
    assert "FileNotFoundError" not in feedback(graded, "careless")


def test_grading_leaves_nothing_behind(graded):
    home, before, _ = graded
    assert contents(home / "class") == before
    assert not (home / "command_ran").exists()
    assert not list((home / "scratch").glob("mplearn-grade-*"))
    assert len(pids_in(home / "pids")) == 2
    assert not any(map(is_alive, pids_in(home / "pids")))


def test_the_instructor_is_told_the_seed_and_the_trouble(graded):
    home, _, errors = graded
    record = json.loads((home / "marks-feedback" / "grading.json").read_text())
    assert f"--seed {record['seed']}." in errors
    assert f"--seed {record['seed']}." in feedback(graded, "ada")
    assert record["complete"] and record["students"]["looper"]["gated_mlp"] == "not_started"
    assert record["causes"]["ada"] == {} and record["causes"]["pretender"]["conv1d_column"]
    assert f"corrupt: {NAME} is not a notebook" in errors and "[8/8]" in errors


def test_seeds_are_fresh_unless_one_is_given(tmp_path):
    hand_in(tmp_path / "class" / "a", {})
    seeds = []
    for run, flags in enumerate(
        [(), (), ("--seed", 5)]
    ):  # the feedback is never taken for a student
        grade(tmp_path / "class", "--csv", tmp_path / "class" / f"{run}.csv", "--lesson", 4, *flags)
        record = json.loads((tmp_path / "class" / f"{run}-feedback" / "grading.json").read_text())
        assert list(record["students"]) == ["a"]
        seeds.append(record["seed"])
    assert seeds[0] != seeds[1] and seeds[2] == 5


def test_an_interrupt_keeps_the_rows_so_far_and_ends_every_process(tmp_path, monkeypatch):
    hand_in(tmp_path / "class" / "a", {NAME: answered(conv1d_row=RIGHT["conv1d_row"])})
    # The second student's cell presses Ctrl-C for us, once there is something to end.
    press = f"os.kill({os.getpid()}, signal.SIGINT); time.sleep(600)"
    cell = lingering(tmp_path).replace("time.sleep(600)", press)
    hand_in(tmp_path / "class" / "b", {NAME: answered(cell)})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status, errors = grade(tmp_path / "class", "--csv", tmp_path / "m.csv", "--jobs", 1)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert status == 130 and "interrupted after 1 of 2" in errors
    assert rows_of(tmp_path / "m.csv")[1:] == [["a", *"01001"]]
    assert not json.loads((tmp_path / "m-feedback" / "grading.json").read_text())["complete"]
    assert len(pids_in(tmp_path)) == 2
    assert eventually(lambda: not any(map(is_alive, pids_in(tmp_path))))
    assert not list(tmp_path.glob("mplearn-grade-*"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--csv", "taken.csv"], "would overwrite taken.csv"),
        (["--csv", "m.csv", "--feedback", "class"], "would overwrite class"),
        (["--csv", "m.csv", "--feedback", "m.csv"], "must differ"),
        (["--csv", "class/a/m.csv"], "in a student's folder"),
        (["--csv", "nowhere/m.csv"], "cannot write"),
        (["--csv", "m.csv"], "No student's folder holds an exercise notebook"),
        (["--csv", "m.csv", "--lesson", "99"], "no lesson '99'"),
        (["--csv", "m.csv", "--exercise", "gated"], "Did you mean 'gated_mlp'"),
        (["--csv", "m.csv", "--student", "b"], "no subfolder 'b'"),
        (["--csv", "m.csv", "--seed", "-1"], "--seed must be"),
        (["--csv", "m.csv", "--timeout", "0"], "positive number"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_written(flags, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hand_in(tmp_path / "class" / "a", {"essay.txt": ""})
    (tmp_path / "taken.csv").write_text("marks")
    before = contents(tmp_path), sorted(os.listdir())
    with pytest.raises(mplearn.UsageError, match=words):
        grade("class", *flags)
    assert (contents(tmp_path), sorted(os.listdir())) == before


def test_a_folder_without_students_is_refused(tmp_path):
    hand_in(tmp_path / "class", {NAME: HANDOUT, "__MACOSX/a": "", ".git/HEAD": ""})
    for name, words in [
        ("class", "no subfolders"),
        ("x", "not there"),
        (f"class/{NAME}", "a file"),
    ]:
        with pytest.raises(mplearn.UsageError, match=words):
            student_folders(tmp_path / name)


@pytest.mark.parametrize(
    ("files", "chosen", "words"),
    [
        ({"a/b/Mine.IPYNB.json": HANDOUT, "a/b/._x.ipynb": "?"}, ["a/b/Mine.IPYNB.json"], ""),
        ({"Untitled.ipynb": unlabelled(answered(**RIGHT))}, ["Untitled.ipynb"], ""),
        ({NAME: HANDOUT, f"Copy of {NAME}": HANDOUT}, [NAME], "the same as"),
        ({NAME: HANDOUT, f"backups/{NAME}": answered(**RIGHT)}, [NAME], "automatic copy"),
        ({NAME: SOLUTION.read_text()}, [NAME], "made from the course's solutions"),
        ({NAME: "{", "s.ipynb": SOLUTION.read_text()}, [], "it is the course's solution"),
        ({"mine.ipynb": json.dumps(HANDOUT)[:-9]}, [], "not a notebook that can be read"),
        ({"work.zip": ""}, [], "must be unpacked"),
        ({".venv/a.ipynb": HANDOUT, "env/pyvenv.cfg": "", "env/a.ipynb": HANDOUT}, [], "No exer"),
        (
            {f"{n}.ipynb": answered(f"{n}") for n in range(6)},
            [f"{n}.ipynb" for n in range(5)],
            "only 5 notebooks",
        ),
    ],
)
def test_which_notebooks_are_graded(files, chosen, words, tmp_path):
    student = survey(hand_in(tmp_path / "a", files))
    assert [str(notebook.path) for notebook in student.notebooks] == chosen
    assert student.lessons == (set() if words in ("must be unpacked", "No exer") else {NAME[:-6]})
    said = " ".join(student.notes + student.warnings)
    assert words in said and bool(words) == bool(said)


def test_the_courses_lessons_and_solutions_earn_nothing(tmp_path):
    folder = hand_in(tmp_path / "a", {f"exercises/{NAME}": HANDOUT})
    shutil.copytree(ROOT / "solutions", folder / "solutions")
    for lesson in ROOT.glob("notebooks/*.ipynb"):
        shutil.copy(lesson, folder)
    assert [str(notebook.path) for notebook in survey(folder).notebooks] == [f"exercises/{NAME}"]


def test_which_exercises_count(tmp_path):
    hand_in(tmp_path / "class" / "a", {NAME: ""})
    hand_in(tmp_path / "class" / "b", {"00_welcome.ipynb": ""})
    for run, (flags, expected) in enumerate(
        [
            ([], ["global_mean", *IDS]),
            (["--lesson", f"exercises/{NAME}"], IDS),
            (["--exercise", "gated_mlp", "--lesson", "0"], ["global_mean", "gated_mlp"]),
        ]
    ):
        grade(tmp_path / "class", "--csv", tmp_path / f"{run}.csv", *flags)
        assert rows_of(tmp_path / f"{run}.csv")[0] == ["student", *expected, "total"]


def test_a_huge_file_is_left_out_of_the_scratch_copy(tmp_path):
    folder = hand_in(tmp_path / "a", {NAME: HANDOUT, "weights.bin": ""})
    os.truncate(folder / "weights.bin", 10**9)
    fitting, too_large = files_to_copy(folder)
    assert [*map(str, fitting)] == [NAME] and [*map(str, too_large)] == ["weights.bin"]


ORDINARY = [
    "ada",
    "Zoë",
    "李雷",
    "O'Neil",
    'A "B", C',
    "a;b",
    "a\nb",
    "may",
    "mark2",
    "s007",
    "2041",
]
RISKY = [
    "=cmd",
    "+1",
    "-a",
    "@a",
    "\t=1",
    "＝1",
    "#N/A",
    "'a",
    "007",
    "123456789012",
    "1e5",
    "1.50",
]
RISKY += ["1-2", "12:30", "5%", "Sept2", "1 May", "1pm", "TRUE"]


def test_names_stay_text_and_ordinary_ones_stay_as_they_are(tmp_path):
    names = [*ORDINARY, *(name for name in RISKY if "/" not in name), "é" * 127]
    students = [survey(hand_in(tmp_path / "class" / name, {})) for name in names]
    terms = grader.Terms(IDS, 0, Limits(1))
    book = Gradebook(tmp_path / "m.csv", tmp_path / "feedback", students, terms)
    for done in grader.grade_class(students[::-1], terms, jobs=1):
        book.add(done)
    assert len(rows_of(tmp_path / "m.csv")) == 1 + len(names)  # before it is closed, too
    book.close()
    assert [row[0] for row in rows_of(tmp_path / "m.csv")[1:]] == list(map(as_text, names))
    assert (tmp_path / "m.csv").read_bytes().startswith(b"\xef\xbb\xbfstudent,")
    assert len(list((tmp_path / "feedback").glob("*.txt"))) == len(names)
    assert list(map(as_text, ORDINARY)) == ORDINARY
    assert list(map(as_text, RISKY)) == [f"'{name}" for name in RISKY]


def documented_exercise():
    """The two blocks of "Add an exercise", and a notebook with the second as its answer cell."""
    text = (ROOT / "docs" / "teaching.md").read_text()
    definition, cell = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (metadata,) = re.findall(r"```json\n(.*?)```", text, re.DOTALL)
    solution = notebooks.read(ROOT / "solutions" / "00_welcome.ipynb")
    solution.cells.append(nbformat.v4.new_code_cell(cell, metadata=json.loads(metadata)))
    return definition, cell, solution


def test_the_documented_exercise_works(monkeypatch):
    definition, cell, solution = documented_exercise()

    def defined(code, name):
        exec(code, names := {"__name__": "__main__"})
        return names[name]

    for table in LESSON_OF, PART_OF:
        monkeypatch.setitem(table, "global_max", "00_welcome")
    monkeypatch.setitem(EXERCISES, "global_max", defined(definition, "GLOBAL_MAX"))
    stub = handouts.without_answers(solution).cells[-1].source
    assert mplearn.check("global_max", defined(cell, "global_max")).passed
    assert mplearn.check("global_max", defined(stub, "global_max")).status == "not_started"
    with pytest.raises(mplearn.CheckFailed, match="own shard"):
        mplearn.check("global_max", lambda piece, group: piece.max())


@pytest.mark.full
def test_the_documented_exercise_is_graded_in_a_copy_of_the_course(tmp_path):
    definition, _, solution = documented_exercise()
    shutil.copytree(ROOT / "src" / "mplearn", tmp_path / "mplearn")
    with (tmp_path / "mplearn/course/exercises/welcome.py").open("a") as module:
        module.write(f"\n{definition}\nEXERCISES.append(GLOBAL_MAX)\n")
    catalogue = tmp_path / "mplearn/course/catalogue.py"
    catalogue.write_text(
        catalogue.read_text().replace('": "global_mean', '": "global_mean global_max')
    )
    hand_in(tmp_path / "class" / "done", {"00_welcome.ipynb": solution})
    for arguments in (
        "exercises --solutions class/done --into class/blank",
        "grade class --csv m.csv --jobs 1",
    ):
        command = [sys.executable, "-m", "mplearn", *arguments.split()]
        environment = python_environment() | {"PYTHONPATH": str(tmp_path)}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert rows_of(tmp_path / "m.csv") == [
        ["student", "global_mean", "global_max", "total"],
        ["blank", *"000"],
        ["done", *"112"],
    ]


@pytest.mark.full
def test_a_notebook_that_kills_the_fork_server_does_not_stop_the_class(tmp_path):
    cell = f"import os; os.kill(os.getppid(), 9)\n{lingering(tmp_path)}"
    hand_in(tmp_path / "class" / "a", {NAME: answered(cell, conv1d_row=RIGHT["conv1d_row"])})
    hand_in(tmp_path / "class" / "b", {NAME: answered(**RIGHT)})
    status, _ = grade(tmp_path / "class", "--csv", tmp_path / "m.csv", "--timeout", 2)
    assert status == 0
    assert rows_of(tmp_path / "m.csv")[1:] == [["a", *"01001"], ["b", *"11114"]]
    assert eventually(lambda: not any(map(is_alive, pids_in(tmp_path))))


def test_a_checker_that_breaks_down_twice_costs_only_that_notebook(tmp_path, monkeypatch):
    failures = {"a": 2, "b": 1}

    def examine(job, interrupted):
        failures[job.scratch.original.name] -= 1
        if failures[job.scratch.original.name] >= 0:
            nowhere = dataclasses.replace(job.submission, folder=job.scratch.copy / NAME / "a")
            job = dataclasses.replace(job, submission=nowhere)
        return examiner.examine(job, interrupted)

    monkeypatch.setattr(grader, "examine", examine)
    for name in failures:
        hand_in(tmp_path / "class" / name, {NAME: answered(conv1d_row=RIGHT["conv1d_row"])})
    status, errors = grade(tmp_path / "class", "--csv", tmp_path / "m.csv")
    assert status == 0 and f"a: {NAME}: Cannot run the notebook: the checker raised" in errors
    assert rows_of(tmp_path / "m.csv")[1:] == [["a", *"00000"], ["b", *"01001"]]


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="ties processes to one core")
def test_a_starved_answer_is_not_timed_out(tmp_path):
    # Each run computes for 0.3 s, and 11 rivals on its core make that last over 3 s.
    slow = """
import os, subprocess, time

def global_mean(piece, group):
    if group.rank() == 0:
        os.sched_setaffinity(0, {CORE})
        started, wall = time.thread_time(), time.monotonic()
        while time.thread_time() < started + 0.3:
            pass
        open(LOG, "a").write(f"{time.monotonic() - wall} ")
    totals = torch.stack([piece.sum(), piece.new_tensor(len(piece))])
    dist.all_reduce(totals, group=group)
    return totals[0] / totals[1]"""
    core, log = min(os.sched_getaffinity(0)), tmp_path / "log"
    notebook = notebooks.read(ROOT / "solutions" / "00_welcome.ipynb")
    notebook.cells.append(nbformat.v4.new_code_cell(f"CORE, LOG = {core}, {str(log)!r}\n{slow}"))
    hand_in(tmp_path / "class" / "a", {"00_welcome.ipynb": notebook})
    spin = f"import os; os.sched_setaffinity(0, {{{core}}})\nwhile True: pass"
    # Sessions of their own, since Linux may share a core out by session first.
    command = [sys.executable, "-c", spin]
    rivals = [subprocess.Popen(command, start_new_session=True) for _ in range(11)]
    try:
        grade(tmp_path / "class", "--csv", tmp_path / "m.csv", "--timeout", 3)
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert rows_of(tmp_path / "m.csv")[1] == ["a", "1", "1"]
    assert sum(map(float, log.read_text().split())) > 3  # a wall clock would have failed it
