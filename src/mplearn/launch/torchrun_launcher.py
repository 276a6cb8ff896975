"""Launch a script under the real torchrun, from Python."""

import functools
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from mplearn.errors import Error, RankError, UsageError
from mplearn.launch.backends import (
    backend_environment,
    check_world_size,
    choose_backend,
    loopback_environment,
    python_environment,
)
from mplearn.launch.children import Child, listen
from mplearn.launch.script_runner import check_script
from mplearn.tracing.output import LabelledOutput
from mplearn.tracing.watchdog import Timeouts

# `--standalone` can hang where the host's name does not resolve.
_ONE_MACHINE = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
_RANK_LINE = re.compile(r"\[rank (\d+)\] (?:\[rank\d+\]: )?(.*)", re.DOTALL)
_ROOT_CAUSE = re.compile(r"Root Cause.*?rank\s*: (\d+).*?exitcode\s*: (-?\d+)", re.DOTALL)
_SHOWN_LINES = 25
_STOP_SECONDS = 45.0  # torchrun gives a worker 30 s between SIGTERM and SIGKILL


def torchrun(
    script: str | os.PathLike[str],
    world_size: int,
    args: Sequence[object] = (),
    backend: str = "auto",
    timeout: float | None = 600.0,
    *,
    share_gpu: bool = False,
) -> list[str]:
    """Run `torchrun --nproc-per-node=world_size script args...` on this machine.

    Output is shown as it comes, labelled by rank. Returns what each rank wrote to stdout, and
    raises `RankError` if one fails. `backend` and `share_gpu` are for `mplearn.process_group`;
    a script that calls `init_process_group` itself makes its own choice.
    """
    check_script(script, args)
    if backend == "sim":
        raise UsageError("torchrun starts real processes. Use the backend auto, gloo or nccl.")
    check_world_size(world_size, simulated=False)
    Timeouts(timeout)
    choose_backend(backend, world_size, share_gpu)  # refuse now what every rank would refuse later
    variables = backend_environment(backend, share_gpu) | {
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "[rank ${rank}] ",
        "PYTHONIOENCODING": "utf-8",
    }
    # torchrun sets one thread only for two ranks or more, which would flatter a one-rank baseline.
    environment = (
        {"OMP_NUM_THREADS": "1"} | loopback_environment() | python_environment() | variables
    )
    with tempfile.TemporaryDirectory(prefix="mplearn-") as logs:
        flags = [*_ONE_MACHINE, f"--nproc-per-node={world_size}", "--tee=3", f"--log-dir={logs}"]
        arguments = [*flags, "--", os.fspath(script), *map(str, args)]
        stdout, stderr = _Transcript(sys.stdout), _Transcript(sys.stderr)
        task = functools.partial(_be_torchrun, arguments)
        try:
            with Child(task, environment, stdout, stderr, ["torch"], _STOP_SECONDS) as child:
                has_ended = listen([child], timeout or float("inf"))  # it sends no message
                status = child.wait(_STOP_SECONDS if has_ended else 0)
        finally:
            for transcript in (stdout, stderr):
                transcript.write("\n")
    if not has_ended:
        raise RankError(
            f"{Path(script).name} was still running at the timeout of {timeout:g} s, and was "
            "stopped. If it hangs, `mplearn run` can say where; if it is slow, raise the timeout."
        )
    if status != 0:
        raise _failure(Path(script).name, stderr)
    return ["".join(stdout.by_rank[rank]) for rank in range(world_size)]


class _Transcript:
    """Shows the ranks' lines and keeps them. torchrun's own chatter is only kept."""

    def __init__(self, target: Any) -> None:
        self.by_rank: defaultdict[int, list[str]] = defaultdict(list)
        self.from_torchrun = ""
        self._target = target
        self._unfinished = ""

    def write(self, text: str) -> None:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        # torchrun runs a rank's unfinished last line into the next rank's first.
        for line in (
            part for whole in lines for part in re.split(r"(?<=.)(?=\[rank \d+\] )", whole)
        ):
            if labelled := _RANK_LINE.match(line):
                rank, content = int(labelled[1]), labelled[2] + "\n"
                self.by_rank[rank].append(content)
                LabelledOutput.for_rank(self._target, rank).write(content)
            else:
                self.from_torchrun += line + "\n"

    def flush(self) -> None:
        self._target.flush()


def _be_torchrun(arguments: list[str], channel: Connection) -> None:
    from torch.distributed.run import main

    main(arguments)


def _failure(script: str, stderr: _Transcript) -> Error:
    cause = _ROOT_CAUSE.search(stderr.from_torchrun)
    if cause is None:
        return Error(f"torchrun could not start {script}:\n{stderr.from_torchrun[-2000:]}")
    rank, status = int(cause[1]), int(cause[2])
    if status > 0 and _only_lost_a_peer(stderr.by_rank[rank]):
        culprits = (r for r, lines in stderr.by_rank.items() if not _only_lost_a_peer(lines))
        rank = next((r for r in culprits if "Traceback" in "".join(stderr.by_rank[r])), rank)
    ending = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
    lines = stderr.by_rank[rank]
    text = f"Rank {rank} of {script} {ending}.\n{''.join(lines[-_SHOWN_LINES:])}"
    return RankError(text.rstrip(), rank, "".join(lines))


def _only_lost_a_peer(lines: list[str]) -> bool:
    return any("closed by peer" in line or "reset by peer" in line for line in lines)
