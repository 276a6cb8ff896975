"""What was released, as the tests keep it."""

import json
import zipfile
from pathlib import Path

FOLDER = Path(__file__).parent / "0.1.0"
INTERFACE = json.loads((FOLDER / "interface.json").read_text())
# A learner's folder as `mplearn init` made it, without the docs and the lessons' outputs.
COURSE = FOLDER / "course.zip"


def files(prefix, suffix):
    with zipfile.ZipFile(COURSE) as course:
        return [n for n in course.namelist() if n.startswith(prefix) and n.endswith(suffix)]


def code_of(name):
    """A script, or a notebook's code cells."""
    text = zipfile.Path(COURSE, name).read_text(encoding="utf-8")
    if name.endswith(".py"):
        return [text]
    return ["".join(c["source"]) for c in json.loads(text)["cells"] if c["cell_type"] == "code"]


def unpack(name, folder):
    with zipfile.ZipFile(FOLDER / name) as archive:
        archive.extractall(folder)
    return folder
