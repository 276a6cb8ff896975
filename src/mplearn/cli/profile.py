import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from mplearn.cli.files import check_new_file, check_new_plot, write_plot
from mplearn.errors import UsageError


def _sweep(meaning: str, default: str) -> Any:
    return typer.Option(help=meaning, show_default=default, metavar="LIST")


def profile(
    parts: Annotated[
        str,
        typer.Argument(help="Any of embedding, mlp, attention, layer, gpt.", show_default="all"),
    ] = "embedding,mlp,attention,layer,gpt",
    ranks: Annotated[str | None, _sweep("Tensor-parallel ranks.", "1,2,4; gloo 1,2")] = None,
    vocab: Annotated[str | None, _sweep("Tokens in the vocabulary.", "50257; gloo 4096")] = None,
    hidden: Annotated[str | None, _sweep("The model's width.", "768; gloo 192")] = None,
    heads: Annotated[str | None, _sweep("Attention heads.", "12")] = None,
    layers: Annotated[str | None, _sweep("Layers in the GPT.", "12; gloo 2")] = None,
    batch: Annotated[str | None, _sweep("Sequences in a step.", "8; gloo 4")] = None,
    seq: Annotated[str | None, _sweep("Tokens in a sequence.", "1024; gloo 64")] = None,
    dtype: Annotated[
        str | None, _sweep("float32, bfloat16, float16, float64.", "bfloat16; gloo float32")
    ] = None,
    backend: Annotated[
        str, typer.Option(help="sim predicts; gloo, nccl and auto measure.")
    ] = "sim",
    hardware: Annotated[
        str | None,
        typer.Option(help="For sim: t4, a100, h100 or a JSON file.", show_default="a100"),
    ] = None,
    warmup: Annotated[int, typer.Option(help="Steps to discard before measuring.")] = 3,
    repeats: Annotated[int, typer.Option(help="Steps to measure.")] = 10,
    timeout: Annotated[float, typer.Option(help="Seconds for one point.")] = 300.0,
    csv: Annotated[Path | None, typer.Option(help="Also write the rows to a new file.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Also draw them in a new .png, .svg or .pdf file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
) -> int:
    """Sweep a tensor-parallel GPT's time, memory and traffic. A LIST is like 1,2,4."""
    from mplearn.profiling import running as profiling

    lists = {"ranks": ranks, "vocab": vocab, "hidden": hidden, "heads": heads}
    lists |= {"layers": layers, "batch": batch, "seq": seq}
    sizes: dict[str, Any] = {name: _numbers(name, text) for name, text in lists.items()}
    _check_outputs(csv, plot)
    result = profiling.profile(
        _words(parts),
        **sizes,
        dtype=None if dtype is None else _words(dtype),
        backend=backend,
        hardware=hardware,
        warmup=warmup,
        repeats=repeats,
        timeout=timeout,
        progress=lambda line: print(line, file=sys.stderr, flush=True),
    )
    try:
        print(json.dumps(result.to_dict()) if as_json else result, flush=True)
    finally:  # the files are wanted even if nobody reads stdout any more
        if csv and result.rows:
            with csv.open("x", encoding="utf-8") as table:
                table.write(result.to_csv())
        if plot and result.rows:
            from mplearn.viz.profiles import draw_profile  # matplotlib is slow to import

            write_plot(draw_profile(result), plot)
    return 130 if result.interrupted else 1 if result.failed else 0


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _numbers(flag: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in _words(text)]
    except ValueError:
        raise UsageError(
            f"--{flag} needs whole numbers with commas between, such as 1,2,4, not {text!r:.40}."
        ) from None


def _check_outputs(csv: Path | None, plot: Path | None) -> None:
    if csv:
        check_new_file("--csv", csv)
    if plot:
        check_new_plot(plot)
    if csv and plot and csv.resolve() == plot.resolve():
        raise UsageError(f"--csv and --plot both name {plot}. Give each a file of its own.")
