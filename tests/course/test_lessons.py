"""The stored lessons read well without a kernel. nbval runs them."""

import re

import nbformat
import pytest

import mplearn
from mplearn.course.outputs import refresh
from tests.support import ROOT

NOTEBOOKS = sorted([*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("solutions/*.ipynb")])


@pytest.mark.parametrize(
    "path",
    [*NOTEBOOKS, ROOT / "README.md", *ROOT.glob("docs/*.md")],
    ids=lambda p: f"{p.parent.name}/{p.stem}",
)
def test_links_lead_somewhere(path):
    text = path.read_text()
    if path.suffix == ".ipynb":
        text = "\n".join(
            c.source for c in nbformat.reads(text, 4).cells if c.cell_type == "markdown"
        )
    links = re.findall(r"\]\((?!http|#)([\w./-]+\.\w+)[)#]", text)
    assert [link for link in links if not (path.parent / link).exists()] == []


def lesson(tmp_path, source):
    path = tmp_path / "notebooks" / "lesson.ipynb"
    path.parent.mkdir()
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path)
    return path


def test_refresh_keeps_a_widgets_still_and_names_lines_by_cell(tmp_path, warm):
    source = """\
import torch.distributed as dist, mplearn
from mplearn.viz.style import Picture
def meet():
    dist.barrier()
print(*(mplearn.run(meet, 2, backend=b).trace[1][0].location.with_source() for b in ("sim", "gloo")))
mplearn.viz.explore(lambda n: Picture(n, 1, "blank"), n=[1, 2])"""
    path = lesson(tmp_path, source)
    refresh(path)
    printed, widget = nbformat.read(path, 4).cells[0].outputs
    assert printed.text == "In[1]:4  dist.barrier() In[1]:4  dist.barrier()\n"
    assert set(widget.data) == {"image/png", "text/plain"}


@pytest.mark.parametrize("source", ["1 / 0", "import os; print(os.getcwd())"])
def test_a_lesson_that_fails_or_shows_a_local_path_is_left_as_it_was(source, tmp_path, warm):
    path = lesson(tmp_path, source)
    before = path.read_bytes()
    with pytest.raises(mplearn.Error, match="left as it was"):
        refresh(path)
    assert path.read_bytes() == before
