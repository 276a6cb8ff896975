import shutil

import nbformat
import pytest

import mplearn
from mplearn.course import handouts, notebooks
from mplearn.course.catalogue import LESSON_OF
from mplearn.course.exercises import EXERCISES
from tests.support import ROOT

SOLUTIONS = sorted(ROOT.glob("solutions/*.ipynb"))
STALE = "run ./course exercises"
NAME = "00_welcome.ipynb"


@pytest.fixture
def course(tmp_path):
    (tmp_path / "solutions").mkdir()
    shutil.copy(ROOT / "solutions" / NAME, tmp_path / "solutions")
    generate(tmp_path)
    return tmp_path


def generate(folder, **options):
    return "\n".join(handouts.generate(folder / "solutions", folder / "exercises", **options))


def edit(path, change):
    notebook = nbformat.read(path, 4)
    change(notebook)
    nbformat.write(notebook, path)


def add_a_cell(notebook):
    notebook.cells.append(nbformat.v4.new_code_cell("my_work = 1"))


def test_every_exercise_has_one_answer_cell_in_its_lessons_notebook():
    found = [
        (notebooks.labels(cell)["exercise"], path.stem)
        for path in SOLUTIONS
        for cell in notebooks.read(path).cells
        if notebooks.labels(cell)
    ]
    assert found == [(exercise.id, exercise.lesson) for exercise in EXERCISES.values()]
    assert found == list(LESSON_OF.items())


@pytest.mark.parametrize("path", SOLUTIONS, ids=lambda path: path.stem)
def test_the_committed_handout_comes_from_todays_solution(path):
    solution = notebooks.read(path)
    fresh = handouts.without_answers(solution)
    handed_out = ROOT / "exercises" / path.name
    if not handouts.is_edited(handed_out):  # a learner's work there must not fail the tests
        assert notebooks.labels(notebooks.read(handed_out)) == fresh.metadata["mplearn"], STALE
    assert not any(cell.get("outputs") for cell in solution.cells)
    assert not any(
        "SOLUTION" in cell.source or "Why it works" in cell.source for cell in fresh.cells
    )


@pytest.mark.parametrize("path", SOLUTIONS, ids=lambda path: path.stem)
def test_a_handout_has_the_bytes_that_nbformat_would_write(path):
    """A learner's installed.json holds their digests."""
    expected = nbformat.writes(handouts.without_answers(nbformat.read(path, 4))) + "\n"
    assert notebooks.to_bytes(handouts.without_answers(notebooks.load(path))) == expected.encode()


def test_a_notebook_in_an_old_format_is_read(tmp_path):
    old = nbformat.convert(nbformat.read(SOLUTIONS[0], 4), 3)
    nbformat.write(old, tmp_path / NAME, version=3)
    sources = [cell["source"] for cell in notebooks.load(tmp_path / NAME)["cells"]]
    assert notebooks.read(SOLUTIONS[0]).cells[-1].source in sources


def test_an_untouched_handout_follows_its_solution_even_after_being_run(course):
    assert "up to date" in generate(course)
    edit(course / "exercises" / NAME, lambda notebook: notebook.cells[1].update(execution_count=1))
    edit(course / "solutions" / NAME, add_a_cell)
    assert "written" in generate(course)
    assert "my_work" in (course / "exercises" / NAME).read_text()


@pytest.mark.parametrize("spoil", [lambda p: edit(p, add_a_cell), lambda p: p.write_text("{half")])
def test_a_learners_work_is_kept_or_backed_up(course, spoil):
    path = course / "exercises" / NAME
    for number in (1, 2):
        spoil(path)
        work = path.read_bytes()
        assert "kept" in generate(course) and path.read_bytes() == work
        assert "your version is now" in generate(course, replace_edited=True)
        assert (path.parent / "backups" / f"00_welcome.{number}.ipynb").read_bytes() == work
        assert path.read_bytes() != work


def test_an_answer_is_never_handed_out_by_mistake(course):
    def unpair(notebook):
        for cell in notebook.cells:
            cell.source = cell.source.replace("### END SOLUTION", "")

    edit(course / "solutions" / NAME, unpair)
    with pytest.raises(mplearn.UsageError, match="SOLUTION"):
        generate(course)
