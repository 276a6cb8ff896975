from typing import Annotated

import typer


def generate(
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = "",
    model: Annotated[
        str, typer.Option(help="A GPT-2 on the Hugging Face hub, or a folder that holds one.")
    ] = "distilbert/distilgpt2",
    tokens: Annotated[int, typer.Option(help="The most tokens to add.")] = 20,
    tp: Annotated[int, typer.Option(help="Tensor-parallel ranks.")] = 1,
    pp: Annotated[int, typer.Option(help="Pipeline stages, each with --tp ranks.")] = 1,
    backend: Annotated[str, typer.Option(help="sim, gloo, nccl or auto.")] = "sim",
    share_gpu: Annotated[
        bool, typer.Option("--share-gpu", help="Let NCCL ranks share GPUs (correctness only).")
    ] = False,
) -> None:
    """Print a prompt and GPT-2's greedy continuation, which is the same on any ranks."""
    from mplearn.training import generating

    print(
        generating.generate(
            model, prompt, tokens, tp=tp, pp=pp, backend=backend, share_gpu=share_gpu
        )
    )
