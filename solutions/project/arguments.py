"""The command line."""

import argparse
from pathlib import Path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a Llama.")
    add = parser.add_argument
    add("--model", type=Path, help="a folder with a config.json (default: a tiny random model)")
    add("--data", type=Path, help="a file of token ids (default: made-up documents)")
    add("--steps", type=int, default=10, help="the last step")
    add("--batch", type=int, default=12, help="sequences in each step, on all ranks together")
    add("--seq", type=int, default=24, help="tokens in each sequence")
    add("--lr", type=float, default=0.01, help="AdamW's learning rate")
    add("--tp", type=int, default=1, help="the TP degree")  # milestone 2
    add("--pp", type=int, default=1, help="the PP degree")  # milestone 3
    add("--microbatches", type=int, default=1, help="for each DP replica")  # milestone 3
    add("--sequence-parallel", action="store_true", help="over the TP ranks")  # milestone 4
    add("--cp", type=int, default=1, help="the CP degree")  # milestone 4
    add("--zero", type=int, default=0, choices=[0, 1], help="ZeRO's stage")  # milestone 5
    add("--clip", type=float, default=0, help="the largest gradient norm")  # milestone 5
    add("--save", type=Path, help="a folder for a checkpoint of the last step")  # milestone 6
    add("--resume", type=Path, help="the folder of a checkpoint")  # milestone 6
    add("--export", type=Path, help="a folder for the weights, for transformers")  # milestone 6
    return parser.parse_args()
