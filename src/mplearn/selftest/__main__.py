"""`mplearn doctor --gpu`, for a Python that lacks the packages of the `mplearn` command."""

import argparse
import sys

from mplearn.errors import UsageError
from mplearn.selftest.command import SECONDS, self_test

if __name__ == "__main__":
    parser = argparse.ArgumentParser("./course test --gpu", description="Test mplearn on GPUs.")
    parser.add_argument("--backend", default="nccl", help="gloo or sim rehearses with no GPU")
    parser.add_argument("--only", default="", help="run the tests whose names contain this text")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="then skip the other tests")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print only JSON")
    try:
        sys.exit(self_test(**vars(parser.parse_args())))
    except UsageError as error:
        parser.exit(2, f"mplearn: {error}\n")
