"""Run many tests in each launch, since CUDA and NCCL take longer to start than a test takes.

After an exception, a crash or a hang, new ranks go on from the next test.
"""

import contextlib
import io
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import cloudpickle

from mplearn.launch.running import run_script
from mplearn.selftest.ranks import TESTS_FILE, SelfTest, attempt
from mplearn.selftest.report import SelfTestResult, Status, anonymous
from mplearn.wording import count

STALL_SECONDS = 60.0  # with no communication for this long, a test has hung
_LEAST_SECONDS = 5.0  # no launch is worth starting with less
_SHOWN_LINES, _SHOWN_WARNINGS, _SHOWN_CHARACTERS = 8, 2, 200
_SCRIPT = "import sys\nfrom mplearn.selftest.ranks import be_a_rank\nbe_a_rank(*sys.argv[1:])\n"
_START, _END = "(starting the ranks)", "(ending the ranks)"


def run_tests(
    tests: Sequence[SelfTest], backend: str, deadline: float, announce: Callable[[str], object]
) -> Iterator[SelfTestResult]:
    """A result for each test, in order. A launch that fails outside its tests gets one too."""
    left, too_many = list(tests), float("inf")
    while left:
        first = left[0]
        if first.ranks >= too_many:
            reason = f"A launch of {count(int(too_many), 'rank')} did not start."
            results = [SelfTestResult(first.name, first.ranks, "skipped", detail=reason)]
        elif deadline - time.monotonic() < _LEAST_SECONDS:
            results = [SelfTestResult(first.name, first.ranks, "no time")]
        elif first.launches:
            announce(f"Testing {first.name}.")
            results = [_by_itself(first, backend, deadline)]
        else:
            batch = list(takewhile(lambda t: t.ranks == left[0].ranks and not t.launches, left))
            announce(f"Running {count(len(batch), 'test')} on {count(first.ranks, 'rank')}.")
            results = list(_in_one_launch(batch, backend, deadline))
        for result in results:
            if (result.name, result.status) == (_START, "failed"):
                too_many = first.ranks
            if result.name not in (_START, _END):
                del left[0]
            yield replace(result, detail=_shortened(anonymous(result.detail)))


def _by_itself(test: SelfTest, backend: str, deadline: float) -> SelfTestResult:
    began, output = time.monotonic(), io.StringIO()
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            found = attempt(test, backend, min(deadline - began, 2 * STALL_SECONDS))
        return SelfTestResult(test.name, test.ranks, **found)
    except Exception as error:
        return _stopped(test.name, test.ranks, began, deadline, _describe(error, output))


def _in_one_launch(
    tests: list[SelfTest], backend: str, deadline: float
) -> Iterator[SelfTestResult]:
    """The results up to the first test that did not end, and that test's."""
    ranks, began, output = tests[0].ranks, time.monotonic(), io.StringIO()
    with tempfile.TemporaryDirectory(prefix="mplearn-") as folder:
        Path(folder, TESTS_FILE).write_bytes(cloudpickle.dumps(tests))
        (script := Path(folder, "gpu_tests.py")).write_text(_SCRIPT)
        options: dict[str, Any] = {"stall": STALL_SECONDS, "share_gpu": True}
        options |= {"gpus": backend == "sim", "timeout": deadline - began}
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                done = run_script(script, ranks, [folder, backend], backend, **options)
            # On real ranks, the tests of the simulator's claims have hazards on purpose.
            problem = "\n".join(map(str, done.hazards)) if backend == "sim" else ""
        except KeyboardInterrupt:
            problem = None
        except Exception as error:
            problem = _describe(error, output)
        finished = list(zip(*(_read_log(Path(folder, f"{r}.jsonl")) for r in range(ranks))))
    for test, by_rank in zip(tests, finished[1:]):
        yield _merged(test, by_rank)
    if problem is None:
        raise KeyboardInterrupt
    if problem or len(finished) <= len(tests):
        name = [_START, *(test.name for test in tests), _END][len(finished)]
        since = finished[-1][0]["ended"] if finished else began
        yield _stopped(name, ranks, since, deadline, problem or "A rank exited during this test.")


def _read_log(path: Path) -> list[dict[str, Any]]:
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]  # a kill may cut the last line


def _merged(test: SelfTest, by_rank: Sequence[dict[str, Any]]) -> SelfTestResult:
    rank = next((r for r, each in enumerate(by_rank) if each["status"] == "failed"), 0)
    status, detail = by_rank[rank]["status"], by_rank[rank]["detail"]
    detail = f"On rank {rank}:\n{detail}" if status == "failed" else detail
    return SelfTestResult(test.name, test.ranks, status, max(r["seconds"] for r in by_rank), detail)


def _stopped(name: str, ranks: int, since: float, deadline: float, why: str) -> SelfTestResult:
    now = time.monotonic()
    is_cut_short = now >= deadline and now - since < STALL_SECONDS
    status: Status = "no time" if is_cut_short else "failed"
    return SelfTestResult(name, ranks, status, now - since, "" if is_cut_short else why)


def _describe(error: Exception, output: io.StringIO) -> str:
    """NCCL's warnings come first, since its errors only name a code."""
    lines = output.getvalue().splitlines()
    warnings = dict.fromkeys(
        line[line.index("NCCL WARN") :] for line in lines if "NCCL WARN" in line
    )
    return "\n".join([*list(warnings)[-_SHOWN_WARNINGS:], f"{type(error).__name__}: {error}"])


def _shortened(text: str) -> str:
    """A stack's outer lines are indented, and are the first to go."""
    lines = [line[:_SHOWN_CHARACTERS] for line in text.splitlines() if line.strip()]
    indented = [number for number, line in enumerate(lines) if line.startswith(" ")]
    dropped = indented[:-2][: max(0, len(lines) - _SHOWN_LINES)]
    return "\n".join([x for number, x in enumerate(lines) if number not in dropped][:_SHOWN_LINES])
