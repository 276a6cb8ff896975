"""Every link works on GitHub and in JupyterLab: in the checkout, and in a folder made by `init`."""

import functools
import re
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from mplearn.course import installing, notebooks
from tests.release.released import unpack
from tests.support import ROOT

MARKDOWN = MarkdownIt("commonmark").enable("table")
PAGES = ["README.md", "docs/*.md", "notebooks/*.ipynb", "solutions/*.ipynb", "exercises/*.ipynb"]
PAGES += ["*/project/*.md"]


def texts(path):
    if path.suffix != ".ipynb":
        return [path.read_text()]
    cells = notebooks.load(path)["cells"]
    prose = [cell["source"] for cell in cells if cell["cell_type"] == "markdown"]
    return [re.sub(r"\$\$[^$]*\$\$|\$[^$\n]*\$", "math", text) for text in prose]


rendered = functools.cache(MARKDOWN.render)  # every test here reads the same pages


def html_of(path):
    return "".join(map(rendered, texts(path)))


def anchors(path):
    """The ids that both viewers have. Jupyter keeps a heading's capitals and punctuation."""
    if path.suffix != ".md":  # GitHub cannot open a notebook at a section
        return set()
    page = html_of(path)
    titles = [re.sub("<.*?>", "", title) for title in re.findall(r"<h\d>(.*?)</h\d>", page)]
    in_jupyter = {title.replace(" ", "-") for title in titles}
    on_github = {re.sub(r"[^\w-]", "", name.lower()) for name in in_jupyter}
    return in_jupyter & on_github | set(re.findall(r'<a id="([a-z0-9_-]+)"></a>', page))


def dead_links(folder):
    pages = [path for pattern in PAGES for path in folder.glob(pattern)]
    for page in pages:
        for link in re.findall(r'<(?:a|img) [^>]*?(?:href|src)="(.*?)"', html_of(page)):
            scheme, _, name, _, section = urlsplit(unquote(link))
            target = (page.parent / name).resolve() if name else page
            if scheme:
                continue
            where = f"{page.relative_to(folder)}: {link}"
            if not (target.is_relative_to(folder.resolve()) and target.exists()):
                yield f"{where} is not here"
            elif target.name not in [path.name for path in target.parent.iterdir()]:
                yield f"{where} differs in case"
            elif section and section not in anchors(target):
                yield f'{where} needs <a id="{section}"></a> above a heading of a .md file'


def test_in_the_checkout():
    assert list(dead_links(ROOT)) == []


@pytest.mark.parametrize("solutions", [True, False])
def test_in_a_learners_folder(solutions, tmp_path):
    installing.install(tmp_path, solutions)
    assert list(dead_links(tmp_path)) == []
    assert "(`tests/simulator/test_errors.py` in" in (tmp_path / "docs/mistakes.md").read_text()


def test_from_released_notebooks_that_a_learner_has_kept(tmp_path):
    installing.install(tmp_path)
    assert list(dead_links(unpack("course.zip", tmp_path))) == []


def test_each_anchor_stands_above_a_heading():
    for page in ROOT.glob("docs/*.md"):
        assert not re.findall(r'(?m)^<a id=".*"></a>$(?!\n\n(?:#|<a id))', page.read_text()), page


@pytest.mark.parametrize(
    ("link", "is_dead"),
    [
        *[
            (link, False)
            for link in ("b.md", "b.md#both", "b.md#lower", "../docs", "http://a.b/#C")
        ],
        *[(link, True) for link in ("c.md", "../tests", "b.md#upper", "b.md#Upper", "#both")],
    ],
)
def test_a_dead_link_is_noticed(link, is_dead, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.md").write_text(f"| a |\n|---|\n| [`text`]({link}) |")
    (tmp_path / "docs/b.md").write_text('# Upper\n# lower\n<a id="both"></a>\n\n# Both')
    assert bool(list(dead_links(tmp_path))) == is_dead
