import importlib.util
import os
import subprocess
import sys

import pytest

from mplearn.launch.backends import SHARED_GPU_NOTE, gpu_count, python_environment, why_not_nccl
from mplearn.simulator import modules
from tests.warm.plugin import warm_python

os.environ["MPLEARN_NO_PROGRESS"] = "1"  # the tests' answers are not the learner's

RANKS_PER_GPU = 2  # the most, without --share-gpu

# A GPU machine often has no Jupyter. `pytest -m gpu` must still be able to collect its tests.
OPTIONAL = [
    *("IPython", "ipywidgets", "matplotlib", "nbclient", "nbformat", "rich", "typer"),
    *("huggingface_hub", "safetensors", "tokenizers", "transformers", "hypothesis", "playwright"),
    "markdown_it",
]
MISSING = [package for package in OPTIONAL if importlib.util.find_spec(package) is None]

if "hypothesis" not in MISSING:
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


class Module(pytest.Module):
    """A test file, which is skipped if it imports one of the missing packages."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            module = getattr(error.__cause__, "name", None) or ""
            if module.partition(".")[0] in MISSING:
                pytest.skip(f"needs {module}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")
    parser.addoption(
        "--share-gpu",
        action="store_true",
        help=f"put over {RANKS_PER_GPU} ranks on a GPU if need be",
    )


def pytest_configure(config):
    if config.getoption("--full"):
        os.environ.setdefault("MPLEARN_EXAMPLES", "2")


def pytest_report_header(config):
    lines = [f"skipped: the test files that need {', '.join(MISSING)}"] if MISSING else []
    if gpu_count():
        lines.append(f"{gpu_count()} GPU(s). In tests that need more, {SHARED_GPU_NOTE}")
    return lines


def pytest_collection_modifyitems(items):
    """A file stays on one worker, so a long one that started late would finish alone."""
    longest = "test_trainer.py", "test_in_a_browser.py", "test_exercises.py", "test_checkpoints.py"
    longest += "test_torch_programs.py", "test_train_mlp_script.py", "test_train_encoder_script.py"
    items.sort(key=lambda item: item.path.name not in longest)


def pytest_runtest_setup(item):
    backend = item.callspec.params.get("on_backend") if hasattr(item, "callspec") else None
    is_repeat = any(backend in mark.args for mark in item.iter_markers("full_on"))
    if (item.get_closest_marker("full") or is_repeat) and not item.config.getoption("--full"):
        pytest.skip("slow: run it with --full")
    if item.get_closest_marker("gpu") and (reason := why_not_nccl(1)):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture
def nccl(request):
    """`nccl(ranks)` gives the options for running that many NCCL ranks here, or skips."""

    def options(ranks):
        if reason := why_not_nccl(1):
            pytest.skip(f"needs a GPU: {reason}")
        if ranks > RANKS_PER_GPU * gpu_count() and not request.config.getoption("--share-gpu"):
            pytest.skip(f"{ranks} ranks on {gpu_count()} GPU(s) are slow; --share-gpu runs it")
        return {"backend": "nccl", "share_gpu": True}

    return options


@pytest.fixture(params=["sim", "gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def on_backend(request, nccl):
    """`on_backend(ranks)` gives the options for `run` or `compare`, on each backend in turn."""
    return nccl if request.param == "nccl" else lambda ranks: {"backend": request.param}


@pytest.fixture(scope="module")
def shared_modules():
    """Ranks share the test modules, as if installed. Importing them anew is most of a small run."""
    ours = {name for name in sys.modules if name.partition(".")[0] == "tests"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modules, "_installed", modules._installed | ours)
        yield


@pytest.fixture
def cli(tmp_path):
    """Runs the command in a process of its own, in an empty folder. torch is imported already."""

    def run(*arguments, **options):
        return subprocess.run(
            [warm_python(), "-m", "mplearn", *map(os.fspath, arguments)],
            **{"cwd": tmp_path, "env": python_environment(), **options},
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run
