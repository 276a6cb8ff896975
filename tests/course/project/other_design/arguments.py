"""The command line, generated from a dataclass."""

import argparse
from dataclasses import dataclass, fields
from pathlib import Path


@dataclass(frozen=True)
class Options:
    model: Path = None
    data: Path = None
    steps: int = 10
    batch: int = 12
    seq: int = 24
    lr: float = 0.01
    tp: int = 1
    pp: int = 1
    cp: int = 1
    microbatches: int = 1
    sequence_parallel: bool = False
    zero: int = 0
    clip: float = 0.0
    save: Path = None
    resume: Path = None
    export: Path = None


def parse_arguments() -> Options:
    parser = argparse.ArgumentParser(description="Train a Llama.")
    for field in fields(Options):
        kind = {"action": "store_true"} if field.type is bool else {"type": field.type}
        parser.add_argument("--" + field.name.replace("_", "-"), default=field.default, **kind)
    return Options(**vars(parser.parse_args()))
