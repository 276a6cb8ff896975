"""One short text to paste into an issue. It has no user name, host name, address or folder."""

import contextlib
import getpass
import os
import platform
import re
import subprocess
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from mplearn.launch.backends import gpu_count, why_not_nccl
from mplearn.launch.capacity import cores
from mplearn.version import __version__
from mplearn.wording import count, paragraph

Status = Literal["passed", "failed", "skipped", "no time"]

_REHEARSALS = {"gloo": "on gloo", "sim": "on simulated GPUs"}


@dataclass(frozen=True)
class SelfTestResult:
    name: str
    ranks: int
    status: Status
    seconds: float = 0.0
    detail: str = ""


@dataclass
class SelfTestReport:
    backend: str
    machine: dict[str, str]
    results: list[SelfTestResult] = field(default_factory=list)
    seconds: float = 0.0
    stopped: str = ""  # why, if the tests did not reach their end

    @property
    def passed(self) -> bool:
        statuses = {result.status for result in self.results}
        return "passed" in statuses and not statuses & {"failed", "no time"} and not self.stopped

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"passed": self.passed, "rehearsal": self.backend in _REHEARSALS}

    def __str__(self) -> str:
        title = "mplearn's GPU tests, on NCCL"
        if where := _REHEARSALS.get(self.backend):
            title = f"REHEARSAL of mplearn's GPU tests, {where}. It says nothing about real GPUs."
        header = [title, *(f"{name:8} {value}" for name, value in self.machine.items())]
        table = [
            f"{row.status.replace('failed', 'FAILED'):8} {row.ranks:5} {row.seconds:8.1f}  {row.name}"
            for row in self.results
        ]
        alike: dict[tuple[str, str], list[str]] = {}
        for each in self.results:
            if each.detail:
                alike.setdefault((each.status, each.detail), []).append(each.name)
        details = [
            f"{status.capitalize()}: {names[0] if len(names) == 1 else count(len(names), 'test')}\n"
            + textwrap.indent(detail, "    ")
            for (status, detail), names in alike.items()
        ]
        tally = Counter(each.status.replace("no time", "skipped for time") for each in self.results)
        totals = ", ".join(f"{number} {status}" for status, number in tally.items())
        ending = [f"{totals}, in {self.seconds:.0f} s."] if tally else []
        blocks = [
            header,
            ["result   ranks  seconds  test", *table] if table else [],
            details,
            [*ending, paragraph(self.stopped)] if self.stopped else ending,
        ]
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)


def describe_machine(backend: str) -> dict[str, str]:
    import torch

    system = f"{platform.system()} {platform.machine()}, {count(cores(), 'core')}"
    machine = {"mplearn": __version__, "python": f"{platform.python_version()} on {system}"}
    machine["torch"] = f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}"
    if backend != "nccl" or not gpu_count():
        return machine
    machine["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    machine["driver"] = next(iter(_ask_nvidia_smi("driver_version")), "unknown")
    if why_not_nccl(1):
        return machine | {"GPUs": _tally(_ask_nvidia_smi("name"))}
    gpus = map(torch.cuda.get_device_properties, range(gpu_count()))
    machine["GPUs"] = _tally(
        [f"{gpu.name} (sm{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus]
    )
    machine["sharing"] = (
        f"tests with more than {count(gpu_count(), 'rank')} share GPUs, and use sockets"
        if gpu_count() < 4
        else "none"
    )
    settings = [
        f"{name}={value if value.isdigit() else '...'}"  # text could name a host
        for name, value in sorted(os.environ.items())
        if name.startswith(("NCCL_", "TORCH_NCCL_"))
    ]
    return machine | ({"settings": " ".join(settings)} if settings else {})


def anonymous(text: str) -> str:
    """`text` without what could identify a person or a machine. A path keeps only its last part."""
    if (home := os.path.expanduser("~").rstrip("/")) != "":
        text = re.sub(rf"{re.escape(home)}\b", "/home/USER", text)  # it may have spaces
    text = re.sub(r"(?<![\w.])(?:/[^\s/:'\"]+)+/", ".../", text)
    text = re.sub(r"\b\d{1,3}(\.\d{1,3}){3}\b", "ADDRESS", text)
    text = re.sub(r"(?<![\w:])([\da-f]{0,4}:){3,7}[\da-f]{1,4}\b", "ADDRESS", text)
    names = [(platform.node(), "HOST"), (platform.node().partition(".")[0], "HOST")]
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.append((getpass.getuser(), "USER"))
    for name, replacement in names:
        if name:
            text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", replacement, text)
    return text


def _ask_nvidia_smi(query: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={query}", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=10).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _tally(names: list[str]) -> str:
    return ", ".join(f"{number} × {name}" for name, number in Counter(names).items()) or "unknown"
