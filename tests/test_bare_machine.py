"""A GPU machine often has little more than torch and pytest."""

import subprocess
import sys

import pytest

from tests.conftest import OPTIONAL
from tests.support import ROOT


@pytest.mark.full
def test_the_gpu_tests_are_collected_without_the_courses_other_packages():
    program = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({OPTIONAL}));"
        "sys.exit(pytest.main(['-m', 'gpu', '--collect-only', '-q', '--disable-plugin-autoload']))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "test_trainer.py::test_on_each_backend[nccl" in done.stdout
