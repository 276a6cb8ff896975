"""Run the simulator's and the library's tests on a named version of torch.

    python tools/test_on_torch.py 2.11.0 [pytest's arguments]

It installs that torch into an environment of its own, which on Linux takes several GB.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["numpy", "cloudpickle", "typer", "scikit-learn", "matplotlib", "safetensors"]
PACKAGES += ["charset-normalizer", "lazy-loader", "psutil"]
TEST_PACKAGES = ["pytest", "pytest-xdist", "hypothesis", "transformers"]
TESTS = ["simulator", "launch", "tracing", "parallel", "models", "checking", "training", "planning"]
TESTS += ["performance", "profiling", "datasets", "course/test_exercises.py"]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--env", type=Path, help="the environment's folder (default: .venv-torch-VERSION)"
    )
    parser.add_argument("version", help="such as 2.11.0")
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not re.fullmatch(r"\d+\.\d+\.\d+\S*", options.version):
        parser.error(f"{options.version!r} is not a whole version number, such as 2.11.0")

    folder = options.env or ROOT / f".venv-torch-{options.version}"
    python = str(folder.absolute() / "bin" / "python")
    if not Path(python).exists():
        venv.create(folder, with_pip=True)
    install = [
        python,
        "-m",
        "pip",
        "install",
        "-q",
        f"torch=={options.version}",
        *PACKAGES,
        *TEST_PACKAGES,
    ]
    if subprocess.run(install).returncode:
        return 1
    subprocess.run([python, "-c", "import torch; print('torch', torch.__version__)"], check=True)
    tests = [f"tests/{name}" for name in TESTS]
    return subprocess.run(
        [python, "-m", "pytest", *tests, *options.pytest_arguments], cwd=ROOT
    ).returncode


if __name__ == "__main__":
    sys.exit(main())
