from pathlib import Path

import pytest

from mplearn.course.project.folder import replace_files
from mplearn.course.project.sources import files_after

OTHER_DESIGN = Path(__file__).parent / "other_design"


@pytest.fixture
def project(tmp_path):
    """`project(files)` writes them, and gives their folder."""

    def write(files):
        replace_files(tmp_path / "project", files)
        return tmp_path / "project"

    return write


@pytest.fixture
def other_design(project):
    """It is functional and sequence-first, with fused and padded weights, and logs on its last rank."""
    own = {str(p.relative_to(OTHER_DESIGN)): p.read_bytes() for p in OTHER_DESIGN.rglob("*.py")}
    return project(files_after(0) | own)
