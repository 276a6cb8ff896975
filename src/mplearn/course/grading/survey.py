"""Find out what each student handed in, and which of it is to be graded."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from mplearn.course import notebooks
from mplearn.course.catalogue import LESSON_OF, LESSONS, PROJECT
from mplearn.course.examiner import defines
from mplearn.course.exercises import EXERCISES
from mplearn.course.grading.folders import MOST_BYTES, OLD_COPIES, files_in
from mplearn.course.grading.projects import Project, projects_in
from mplearn.course.submission import Cell, code_cells, exercises_in, labelled_lessons
from mplearn.errors import UsageError
from mplearn.wording import format_list

_MOST_COPIES = 5  # of one lesson's notebook, or of the project
_NOTEBOOK = re.compile(r"\.ipynb(\.json|\.txt)?$", re.IGNORECASE)  # browsers add these endings
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


@dataclass(frozen=True)
class Notebook:
    path: Path  # within the student's folder
    lessons: set[str]
    cells: list[Cell]
    is_solution: bool = False

    @property
    def exercises(self) -> list[str]:
        return exercises_in(self.lessons, self.cells)


@dataclass
class Student:
    folder: Path
    notebooks: list[Notebook] = field(default_factory=list)  # those to be graded
    projects: list[Project] = field(default_factory=list)  # likewise
    unreadable: dict[str, Path] = field(default_factory=dict)  # by lesson
    notes: list[str] = field(default_factory=list)  # for the feedback
    warnings: list[str] = field(default_factory=list)  # for the feedback and for the instructor

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def lessons(self) -> set[str]:
        """The project counts as one."""
        lessons = set(self.unreadable).union(*(notebook.lessons for notebook in self.notebooks))
        return lessons | {PROJECT} if self.projects else lessons

    @property
    def works(self) -> list[Notebook | Project]:
        return [*self.notebooks, *self.projects]

    def has_only_older_notebooks(self, exercise: str) -> bool:
        own = [notebook for notebook in self.notebooks if LESSON_OF[exercise] in notebook.lessons]
        return bool(own) and not any(exercise in notebook.exercises for notebook in own)


def survey(folder: Path) -> Student:
    student, found = Student(folder), []
    files = list(files_in(folder, student.warnings))
    for path in files:
        if path.suffix.lower() in _ARCHIVES:
            student.warnings.append(f"{path} was not graded: archives must be unpacked first.")
        elif not _NOTEBOOK.search(path.name):
            continue
        elif set(path.parts) & set(OLD_COPIES):
            student.notes.append(f"{path} was not graded: it is an automatic copy.")
        elif notebook := _read(student, path):
            found.append(notebook)
    own = [notebook for notebook in found if not notebook.is_solution]
    own_lessons = set(student.unreadable).union(*(notebook.lessons for notebook in own))
    # The nearest and most plainly named first: they win ties, and the limit on copies spares them.
    for notebook in sorted(found, key=lambda n: (len(n.path.parts), len(n.path.name), n.path)):
        if reason := _reason_to_skip(notebook, student, own_lessons):
            student.notes.append(f"{notebook.path} was not graded: {reason}.")
            continue
        if notebook.is_solution:
            student.warnings.append(
                f"{notebook.path} was graded, but it was made from the course's solutions."
            )
        student.notebooks.append(notebook)
    _choose_projects(student, projects_in(folder, set(files)), bool(own_lessons))
    if not student.lessons:
        student.warnings.append("No exercise notebook was found.")
    return student


def _choose_projects(student: Student, found: list[Project], has_own_work: bool) -> None:
    own = [project for project in found if "solutions" not in project.path.parts]
    for project in found:
        if set(project.path.parts) & set(OLD_COPIES):
            student.notes.append(f"{project.path} was not graded: it is an automatic copy.")
        elif project not in own and (own or has_own_work):
            student.notes.append(f"{project.path} was not graded: it is the course's solution.")
        elif len(student.projects) >= _MOST_COPIES:
            student.notes.append(
                f"{project.path} was not graded: only {_MOST_COPIES} projects are."
            )
        else:
            student.projects.append(project)
            if project.borrowed:
                student.warnings.append(
                    f"The project in {project.path} was graded, but has files of the course's "
                    f"solution: {format_list(project.borrowed)}."
                )


def _read(student: Student, path: Path) -> Notebook | None:
    whole = student.folder / path
    try:
        if whole.stat().st_size > MOST_BYTES:
            raise UsageError(f"{whole} is over {MOST_BYTES // 10**6} MB. Clear its outputs.")
        notebook = notebooks.load(whole)
        cells, lessons = code_cells(notebook), labelled_lessons(notebook)
    except Exception as error:  # JSON can be malformed in more ways than can be listed
        text = str(error) if isinstance(error, UsageError) else f"{whole} is damaged ({error!r})."
        student.warnings.append(text.replace(str(whole), str(path)))
        student.unreadable |= dict.fromkeys(_lessons_named(path.name) or _lessons_in(whole), path)
        return None
    if not (lessons := lessons or _guess_lessons(path, cells)):
        student.notes.append(f"{path} was not graded: it is no exercise notebook.")
        return None
    has_markers = any("### BEGIN SOLUTION" in cell.source for cell in cells)
    is_solution = has_markers and "fingerprint" not in notebooks.labels(notebook)
    return Notebook(path, lessons, cells, is_solution)


def _guess_lessons(path: Path, cells: list[Cell]) -> set[str]:
    """For a notebook that has lost its metadata. A lesson has the same name, but no answers."""
    cells = [c for c in cells if "with expect(" not in c.source]  # a lesson's wrong example
    code, named = "\n".join(cell.source for cell in cells), _lessons_named(path.name)
    mentioned = set(re.findall(r"""\b(?:check|hint)\(\s*["'](\w+)""", code))
    lessons = set()
    for lesson in LESSONS:
        exercises = [EXERCISES[name] for name in exercises_in({lesson}, cells)]
        answered = [e for e in exercises if any(defines(cell, e) for cell in cells)]
        is_checked = any(exercise.id in mentioned for exercise in answered)
        is_complete = len(answered) == len(exercises)
        if is_checked or is_complete or (lesson in named and 2 * len(answered) >= len(exercises)):
            lessons.add(lesson)
    return lessons


def _lessons_named(text: str) -> set[str]:
    return {lesson for lesson in LESSONS if lesson in text.lower()}


def _lessons_in(damaged: Path) -> set[str]:
    """By the labels that are left in it."""
    try:
        with damaged.open(errors="replace") as file:
            text = file.read(MOST_BYTES // 10)
    except OSError:
        return set()
    labels = set(re.findall(r'"(?:lesson|exercise)": *"(\w+)"', text))
    return {lesson for name, lesson in LESSON_OF.items() if {name, lesson} & labels}


def _reason_to_skip(notebook: Notebook, student: Student, own_lessons: set[str]) -> str | None:
    with_the_course = own_lessons and "solutions" in notebook.path.parts
    if notebook.is_solution and (with_the_course or notebook.lessons & own_lessons):
        return "it is the course's solution"
    rivals = [other for other in student.notebooks if other.lessons & notebook.lessons]
    for other in rivals:
        if (other.cells, other.path.parent) == (notebook.cells, notebook.path.parent):
            return f"its code is the same as that of {other.path}"
    if len(rivals) >= _MOST_COPIES:
        return f"only {_MOST_COPIES} notebooks are graded for one lesson"
    return None
