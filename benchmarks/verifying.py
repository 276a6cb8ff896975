"""Time the whole `mplearn verify` command on 8 ranks, beside `mplearn run` on the same script."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / "tests" / "checking" / "scripts" / "train.py"
CASES = ["ddp", "fsdp2", "tp", "dtensor_tp --tp 2", "tp --fault no_copy_to_group"]
ROUNDS = 3


def seconds(command: str, case: str) -> float:
    arguments = [command, "-n", "8", str(SCRIPT), *case.split(), "--batch", "16", "--steps", "10"]
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "mplearn", *arguments], capture_output=True)
    assert done.returncode == (command == "verify" and "--fault" in case), done
    return time.perf_counter() - start


def main() -> None:
    print(f"{'case':30}{'verify':>8}{'run':>8}{'ratio':>8}")
    for case in CASES:
        rounds = [(seconds("verify", case), seconds("run", case)) for _ in range(ROUNDS)]
        verify, run = map(statistics.median, zip(*rounds))
        print(f"{case:30}{verify:6.1f} s{run:6.1f} s{verify / run:8.2f}", flush=True)


if __name__ == "__main__":
    main()
