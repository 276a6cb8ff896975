"""Find out what this machine can run, by running it."""

import contextlib
import importlib.metadata
import io
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from mplearn.errors import Error
from mplearn.launch.backends import gpu_count, why_not_nccl
from mplearn.launch.bus import all_reduce_seconds, bus_bandwidth
from mplearn.launch.known_answers import try_calls, wrong_values
from mplearn.launch.running import run
from mplearn.launch.torchrun_launcher import torchrun
from mplearn.wording import count

_NOTEBOOK_PACKAGES = ("jupyterlab", "ipykernel", "ipywidgets", "matplotlib", "scikit-learn")
_SCRIPT = "import mplearn\nwith mplearn.process_group():\n    pass\n"
_TIMEOUT = 120.0
_SHOWN_LINES = 40
_SMALL, _LARGE = 32 * 2**10, 256 * 2**20  # bytes: one shows the latency, the other the bandwidth
_NCCL_WAY_OUT = (
    "NCCL_DEBUG=INFO mplearn doctor says more. If NCCL_P2P_DISABLE=1 fixes it, the fault is in "
    "the direct path between the GPUs."
)


@dataclass(frozen=True)
class Examination:
    name: str
    status: Literal["ok", "unavailable", "broken"]
    detail: str


def examine() -> Iterator[Examination]:
    machine = f"{platform.system()} {platform.machine()}, {count(os.cpu_count() or 1, 'core')}"
    yield Examination("python", "ok", f"{platform.python_version()} on {machine}")
    yield Examination("torch", "ok", torch.__version__)
    yield _notebooks()
    yield _try("sim", lambda: _self_test("sim", 3), 'Use backend="gloo" meanwhile.')
    yield _try("gloo", lambda: _self_test("gloo", 2), "It needs the loopback network interface.")
    yield _try("torchrun", _start_torchrun, "It needs to open a port on 127.0.0.1.")
    yield from _gpus()


def _gpus() -> Iterator[Examination]:
    if reason := why_not_nccl(1):
        if gpu_count():  # the driver lists GPUs, so they are meant to work
            yield Examination("nccl", "broken", f"{reason}.\n{cuda_way_out()}")
        else:
            yield Examination("nccl", "unavailable", f"{reason}; every lesson runs without it")
        return
    nccl = _try("nccl", lambda: _self_test("nccl", gpu_count()), _NCCL_WAY_OUT)
    yield nccl
    if nccl.status != "ok":
        yield Examination("bus", "unavailable", "not measured, since the self-test failed")
    elif gpu_count() == 1:
        yield Examination("bus", "unavailable", "with one GPU there is no bus to measure")
    else:
        yield _try("bus", lambda: _measure_bus("nccl", gpu_count()), _NCCL_WAY_OUT)


def cuda_way_out() -> str:
    return (
        f"This torch is built for CUDA {torch.version.cuda}. If nvidia-smi shows an older CUDA "
        "version, update the driver, or install a torch that is built for that version."
    )


def _notebooks() -> Examination:
    missing = [
        name for name in _NOTEBOOK_PACKAGES if not any(importlib.metadata.distributions(name=name))
    ]
    if missing:
        return Examination(
            "notebooks", "unavailable", f"no {', '.join(missing)}; run ./course setup"
        )
    return Examination("notebooks", "ok", f"JupyterLab {importlib.metadata.version('jupyterlab')}")


def _try(name: str, attempt: Callable[[], str], way_out: str) -> Examination:
    output = io.StringIO()  # NCCL's log is in it, if that was asked for
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            return Examination(name, "ok", attempt())
    except Exception as error:
        last_lines = output.getvalue().splitlines()[-_SHOWN_LINES:]
        if "no kernel image" in str(error):
            way_out = "This torch has no kernels for this GPU. Install a build that supports it."
        return Examination(name, "broken", "\n".join([str(error), *last_lines, way_out]))


def _self_test(backend: str, ranks: int) -> str:
    results = run(try_calls, ranks, backend=backend, timeout=_TIMEOUT).results
    if faults := wrong_values(results):
        raise Error("\n".join(faults))
    calls = "collectives and transfers" if ranks > 1 else "collectives"
    where = count(ranks, "GPU" if backend == "nccl" else "rank")
    return f"{len(results[0])} {calls} give the right values on {where}"


def _time_both(small: int, large: int) -> tuple[float, float]:
    return all_reduce_seconds(small, repeats=50), all_reduce_seconds(large)


def _measure_bus(backend: str, ranks: int) -> str:
    done = run(_time_both, ranks, (_SMALL, _LARGE), backend, _TIMEOUT, trace=False)
    small, large = done.results[0]
    return (
        f"all-reduce bus bandwidth {bus_bandwidth(_LARGE, large, ranks) / 1e9:.1f} GB/s at "
        f"{_LARGE // 2**20} MiB; {_SMALL // 2**10} KiB takes {1e6 * small:,.0f} µs"
    )


def _start_torchrun() -> str:
    with tempfile.TemporaryDirectory(prefix="mplearn-") as folder:
        script = Path(folder, "doctor.py")
        script.write_text(_SCRIPT)
        torchrun(script, 2, backend="gloo", timeout=_TIMEOUT)
    return "a script on 2 ranks starts and ends"
