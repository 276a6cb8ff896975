"""What `mplearn doctor --gpu` and `./course test --gpu` both do."""

import json
import sys
import time

from mplearn.errors import UsageError
from mplearn.launch.backends import gpu_count, why_not_nccl
from mplearn.selftest.report import SelfTestReport, describe_machine

SECONDS = 330.0  # NCCL may hang for START_UP_SECONDS more, and that is still under 8 minutes


def self_test(
    backend: str = "nccl", only: str = "", seconds: float = SECONDS, as_json: bool = False
) -> int:
    """Run the tests, print the report, and give the exit status."""
    began = time.monotonic()
    if backend not in ("nccl", "gloo", "sim"):
        raise UsageError(
            f"--backend must be nccl, or gloo or sim to rehearse, not {backend!r:.40}."
        )
    if not 0 < seconds <= 86_400:
        raise UsageError(f"--seconds must be above 0 and at most 86,400, not {seconds:g}.")
    report = SelfTestReport(backend, describe_machine(backend))
    if backend == "nccl" and (reason := why_not_nccl(1)):
        from mplearn.launch.doctor import cuda_way_out

        way_out = cuda_way_out() if gpu_count() else "--backend gloo rehearses on the CPU."
        report.stopped = f"No test ran: {reason}. {way_out}"
    else:
        from mplearn.selftest.runner import run_tests
        from mplearn.selftest.suite import choose_tests

        try:
            for result in run_tests(choose_tests(only), backend, began + seconds, _announce):
                report.results.append(result)
        except KeyboardInterrupt:
            report.stopped = "Interrupted, so the other tests did not run."
    report.seconds = time.monotonic() - began
    print(json.dumps(report.to_dict()) if as_json else report)
    return int(not report.passed)


def _announce(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
