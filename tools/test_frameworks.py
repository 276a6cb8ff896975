"""Train a tiny model with each framework under `mplearn run --strict`, and check the numbers.

    python tools/test_frameworks.py [CASE ...]

It installs frameworks/requirements.txt into an environment of its own, which takes several GB.
Each case leaves its commands, logs and files in build/frameworks.
"""

from __future__ import annotations

import argparse
import math
import re
import shlex
import shutil
import subprocess
import sys
import time
import venv
from pathlib import Path

from framework_cases import (
    CASES,
    PROGRAMS,
    ROOT,
    Case,
    environment,
    mplearn_run,
    torchrun,
    with_paths,
)

# Relative and absolute. It allows for float32 sums in another order. A rank that reads another's
# data, a missing all-reduce or a doubled gradient moves some result over 100 times as far.
TOLERANCE = 1e-5
NORM_TOLERANCE = 2e-4  # a gradient norm is a float32 sum of millions of squares
TIME_LIMIT = 900  # seconds for one command
RESULT = re.compile(r"result: (rank \d+ [\w ]+) = (\S+);")


class Failure(Exception):
    """Why a case did not pass, in a few words."""


def execute(command: list[str], log: Path, hide_gpus: bool = False) -> str:
    """Run a command in the log's folder, and return its output."""
    log.parent.mkdir(parents=True, exist_ok=True)
    variables = environment(command[0], hide_gpus) | {"HF_HOME": str(log.parent / "cache")}
    with log.open("w") as file:
        print("$", shlex.join(command), file=file, flush=True)
        process = subprocess.Popen(command, stdout=file, stderr=file, cwd=log.parent, env=variables)
        try:
            process.wait(TIME_LIMIT)
        except subprocess.TimeoutExpired:
            process.terminate()  # SIGKILL would leave the ranks running
            process.wait()
            raise Failure(f"{log.stem}: not finished after {TIME_LIMIT} s") from None
    output = log.read_text(errors="replace")
    if process.returncode:
        print(f"The end of {log}:", *output.splitlines()[-30:], sep="\n    ")
        raise Failure(f"{log.stem}: exit {process.returncode}")
    return output


def parse(output: str) -> tuple[dict[str, float], set[str]]:
    """The numbers that a run printed, and the types of device that it ran on."""
    found = RESULT.findall(output)
    numbers = [(name, float(value)) for name, value in found if not name.endswith("device")]
    if not numbers:
        raise Failure("no result was printed")
    if len(dict(numbers)) < len(numbers):
        raise Failure("a result was printed twice")
    return dict(numbers), {value for name, value in found if name.endswith("device")}


def run_reference(case: Case, python: str, folder: Path) -> dict[str, float]:
    if case.on_one_device:
        command = [python, *with_paths(case.on_one_device)]
    else:
        command = torchrun(python, case.ranks, case.on_gloo or case.program)
    numbers, _ = parse(execute(command, folder / "reference.log", hide_gpus=True))
    return numbers


def run_program(case: Case, python: str, folder: Path, backend: str) -> dict[str, float]:
    if case.before:
        execute([python, *with_paths(case.before)], folder / "before.log")
    flags = ["--strict"] if backend == "sim" else ["--strict", "--backend", backend]
    output = execute(mplearn_run(python, case.ranks, case.program, flags), folder / "mplearn.log")
    if case.after:
        output = execute([python, *with_paths(case.after)], folder / "after.log")
    numbers, devices = parse(output)
    if devices - {"cuda"}:
        raise Failure("it did not use the simulated GPUs")
    return numbers


def compare(ours: dict[str, float], theirs: dict[str, float]) -> float:
    """Return the largest difference (relative, above 1), if every number agrees."""
    if unmatched := ours.keys() ^ theirs.keys():
        raise Failure(f"only one run printed {min(unmatched)}")
    for name, value in theirs.items():
        tolerance = NORM_TOLERANCE if "norm" in name else TOLERANCE
        if not math.isclose(ours[name], value, rel_tol=tolerance, abs_tol=tolerance):
            raise Failure(f"{name} is {ours[name]:.8g}, not {value:.8g}")
    return max(abs(ours[name] - value) / max(1, abs(value)) for name, value in theirs.items())


def check(name: str, python: str, backend: str) -> tuple[str, float]:
    """The case's result, and the seconds that it took apart from its reference."""
    folder = ROOT / "build" / "frameworks" / backend / name
    shutil.rmtree(folder, ignore_errors=True)
    start, seconds = time.perf_counter(), None
    try:
        ours = run_program(CASES[name], python, folder, backend)
        seconds = time.perf_counter() - start
        difference = compare(ours, run_reference(CASES[name], python, folder / "reference"))
    except Failure as failure:
        return f"FAILED: {failure}", seconds or time.perf_counter() - start
    return f"passed (within {difference:.0e})", seconds


def install(folder: Path) -> str:
    python = folder / "bin" / "python"
    if not python.exists():
        venv.create(folder, with_pip=True)
    requirements = PROGRAMS / "requirements.txt"
    if subprocess.run([python, "-m", "pip", "install", "-q", "-r", requirements]).returncode:
        sys.exit(f"pip could not install {requirements}.")
    return str(python)


def installed_versions(python: str) -> dict[str, str]:
    code = "import importlib.metadata as m\nfor d in m.distributions(): print(d.name, d.version)"
    lines = subprocess.check_output([python, "-c", code], text=True).splitlines()
    return dict(line.lower().replace("_", "-").split() for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--python", help="use this Python as it is, and install nothing")
    parser.add_argument("--backend", choices=["sim", "gloo"], default="sim")
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help="a name, or its start:\n" + "\n".join(CASES)
    )
    options = parser.parse_args()
    for start in options.cases:
        if not any(name.startswith(start) for name in CASES):
            parser.error(f"there is no case {start!r}. The cases are: {', '.join(CASES)}")
    if options.python and not shutil.which(options.python):
        parser.error(f"--python needs a Python program, and {options.python} is not one")

    python = shutil.which(options.python) if options.python else install(ROOT / ".venv-frameworks")
    python = str(Path(python).absolute())
    versions = installed_versions(python)
    table = [("case", "versions", "ranks", "reference", "result", "seconds")]
    for name, case in CASES.items():
        if not name.startswith(tuple(options.cases or [""])):
            continue
        result, seconds = check(name, python, options.backend)
        print(f"{name}: {result}", flush=True)
        packages = ", ".join(f"{p} {versions.get(p, 'missing')}" for p in case.packages.split())
        reference = "one device" if case.on_one_device else "torchrun on gloo"
        table.append((name, packages, str(case.ranks), reference, result, f"{seconds:.0f}"))

    print(
        f"\ntorch {versions.get('torch')}, backend {options.backend}, "
        f"tolerance {TOLERANCE:g} ({NORM_TOLERANCE:g} for gradient norms)"
    )
    widths = [max(map(len, column)) for column in zip(*table)]
    for row in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    return int(any(result.startswith("FAILED") for *_, result, _ in table))


if __name__ == "__main__":
    sys.exit(main())
