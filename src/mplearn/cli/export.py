from pathlib import Path
from typing import Annotated

import typer

from mplearn.errors import UsageError


def export(
    checkpoint_dir: Annotated[
        Path, typer.Argument(help="The --checkpoint-dir of a run, or one checkpoint in it.")
    ],
    folder: Annotated[Path, typer.Argument(help="A new or empty folder to write.")],
) -> None:
    """Write the newest checkpoint's model as a safetensors folder that transformers loads."""
    from mplearn.training import checkpoints
    from mplearn.training.checkpoints.disk import check_empty

    check_empty(folder)  # first, since reading a checkpoint takes time
    checkpoint = checkpoints.latest(checkpoint_dir)
    if checkpoint is None:
        raise UsageError(
            f"There is no checkpoint in {checkpoint_dir}. Name the --checkpoint-dir of a run of "
            "`mplearn train`."
        )
    checkpoints.export(checkpoint, folder)
    print(f"Wrote the model of step {checkpoint.step} to {folder}.")
