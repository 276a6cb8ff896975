"""How long it takes to ask whether a 7B model fits on 8 H100s, and how much host memory.

python benchmarks/fitting.py
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path

from timing import describe_machine

SCRIPT = Path(__file__).with_name("fitting_llama.py")
CASES = {
    "DDP, built on the CPU": "",
    "FSDP2, built on meta, with checkpointing": "--fsdp --build-on meta --checkpointing",
}


def main() -> None:
    describe_machine()
    for name, flags in CASES.items():
        command = ["-m", "mplearn", "run", "-n", "8", "--hardware", "h100", SCRIPT, *flags.split()]
        start = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *command], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        ) as child:
            report = child.stderr.read()
            _, status, used = os.wait4(child.pid, 0)  # the ranks are threads of this one process
        seconds = time.perf_counter() - start
        assert status == 0, report
        host_bytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"{name}: {seconds:.0f} s ({used.ru_utime + used.ru_stime:.0f} s of CPU time), "
            f"{host_bytes / 1e9:.2f} GB of host memory"
        )
        print(report[report.index("The peak is") : report.index("This run had no values")])


if __name__ == "__main__":
    main()
