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
    return parser.parse_args()
