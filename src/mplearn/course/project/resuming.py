"""Judge a run that resumed from a checkpoint, and the weights that a run exported."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from mplearn.checking.report import UNKNOWN, Explanation, Finding
from mplearn.course.project.losses import AFTER_A_STEP, Printed, is_printed
from mplearn.course.project.workload import TinyWorkload
from mplearn.wording import format_list

_SHOWN_NAMES = 3
_KIND = "wrong_checkpoint"


def wrong_resume(workload: TinyWorkload, saved: int, last: int, printed: Printed) -> Finding | None:
    steps = range(1, last + 1)
    right, _ = workload.train(steps)

    def misfits(losses: list[float]) -> list[int]:
        return [
            s
            for s in steps[saved:]
            if not is_printed(losses[s - 1], printed.get(s, []), AFTER_A_STEP)
        ]

    if printed and (first := min(printed)) != saved + 1:
        said = f"it begins with step {first}, but the checkpoint was saved after step {saved}."
        if is_printed(right[0], printed[first]):
            advice = (
                "Its first loss is that of the untrained model. `--resume` must load the weights."
            )
            return Explanation("checkpoint_not_loaded", said, advice, _KIND).at("the resumed run")
        advice = "Save the step's number with the weights, and go on with the next one."
        return Explanation("wrong_resume_step", said, advice, _KIND).at("the resumed run")
    if not (step := next(iter(misfits(right)), None)):
        return None
    found = f"{printed[step][0]:.4f}" if step in printed else "not printed"
    said = f"step {step}'s loss is {found}, and {right[step - 1]:.4f} on one device."
    for explanation, losses in _suspects(workload, saved, last):
        if not misfits(losses):
            return explanation._replace(evidence=said, kind=_KIND).at("the resumed run")
    advice = (
        "It is the first step after the checkpoint, so the weights or the data are wrong. Each rank "
        "needs its own shard of the whole tensor, and a layer must keep its number on any stage."
        if step == saved + 1
        else "The first loss after the checkpoint is right, so the model's weights and the data are. "
        "Look at the optimizer: its moments, its count of steps, and any copy of the weights."
    )
    advice += " Check too that this layout trains correctly without `--resume`."
    return Explanation(UNKNOWN, said, advice, _KIND).at("the resumed run")


def wrong_step_count(counts: set[int], last: int) -> Finding | None:
    """It may change the losses too little to show in them."""
    if not (wrong := counts - {last}):
        return None
    said = f"after step {last}, Adam's own `step` is {min(wrong)}."
    advice = "Its bias correction depends on that. Restore it to the number of the saved step."
    return Explanation("wrong_optimizer_step_count", said, advice, _KIND).at("the resumed run")


def _suspects(
    workload: TinyWorkload, saved: int, last: int
) -> Iterator[tuple[Explanation, list[float]]]:
    steps = range(1, last + 1)

    def losing(keys: tuple[str, ...], count: int = saved, weights: bool = False) -> list[float]:
        def lose(step: int, model: Any, optimizer: Any) -> None:
            for state in optimizer.state.values() if step == saved + 1 else ():
                state["step"].fill_(count)
                for key in keys:
                    state[key].zero_()
            if weights and step == saved + 1:
                model.load_state_dict(workload.model().state_dict())

        return workload.train(steps, lose)[0]

    moments = "exp_avg", "exp_avg_sq"
    advice = "Adam starts again with moments of zero. Save and load both, as you do the weights."
    for count in 0, 1, saved:  # torch's `get_state_dict` takes one empty step, to create the state
        yield Explanation("optimizer_state_reset", "", advice), losing(moments, count)
    advice = "The model has its first weights again. Copy the checkpoint's into its parameters."
    for losses in losing(moments, 0, weights=True), losing((), weights=True):
        yield Explanation("checkpoint_not_loaded", "", advice), losses

    before, start = workload.train(steps[:saved])[1].state_dict(), workload.model().state_dict()

    def from_the_start(step: int, model: Any, optimizer: Any) -> None:
        for name, parameter in model.named_parameters() if step == saved + 2 else ():
            parameter.data += start[name] - before[name]

    advice = (
        "The model has the checkpoint's weights, but the optimizer updates a copy that still has the "
        "first ones. Load ZeRO's shard of the weights too (lesson 12)."
    )
    yield Explanation("stale_master_weights", "", advice), workload.train(steps, from_the_start)[0]
    advice = "The data starts again from the first batch. Pass `get_batch` the step's true number."
    batches = [*steps[:saved], *steps[: last - saved]]
    yield Explanation("data_position_ignored", "", advice), workload.train(batches)[0]


def wrong_export(workload: TinyWorkload, last: int, folder: Path) -> Finding | None:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        files = sorted(folder.glob("*.safetensors")) or [folder / "model.safetensors"]
        found = {name: x for file in files for name, x in load_file(file).items()}
    except (OSError, ValueError, SafetensorError) as error:
        said = f"it cannot be read: {str(error).replace(f'{folder}/', '')}"
        advice = "`save_model` in `model.py` writes what transformers needs."
        return Explanation("export_unreadable", said, advice, _KIND).at("the export")
    expected = asdict(workload.config) | {"model_type": "llama"}
    if keys := [
        key for key in expected if not isinstance(config, dict) or config.get(key) != expected[key]
    ]:
        said = f"its config.json has another {format_list(keys[:_SHOWN_NAMES])} than the model's."
        advice = "Give `save_model` the configuration of the whole model, and not of a shard."
        return Explanation("export_unreadable", said, advice, _KIND).at("the export")
    start, (_, model) = workload.model().state_dict(), workload.train(range(1, last + 1))
    wrong: dict[Explanation, list[str]] = {}
    for name, weight in model.named_parameters():
        stored = found.get(name if name == "lm_head.weight" else f"model.{name}")
        if explanation := _wrong_tensor(stored, weight.detach(), start[name]):
            wrong.setdefault(explanation, []).append(name)
    for explanation, names in wrong.items():
        names[_SHOWN_NAMES:] = [f"{len(names) - _SHOWN_NAMES} more"] * (len(names) > _SHOWN_NAMES)
        said = f"{explanation.evidence}: {format_list(names)}."
        return explanation._replace(evidence=said, kind=_KIND).at("the export")
    return None


def _wrong_tensor(
    stored: torch.Tensor | None, weight: torch.Tensor, start: torch.Tensor
) -> Explanation | None:
    if stored is None:
        advice = (
            "It needs every stage's weights, and each layer under its number in the whole model."
        )
        return Explanation("missing_parameter", "missing", advice)
    if stored.shape != weight.shape:
        advice = "Join the TP shards along the dimension that was cut, and remove any padding."
        return Explanation("wrong_shape", "of the wrong shape", advice)
    # Adam magnifies the rounding of a gradient near 0, so the worst two elements do not count.
    slack = 0.05 * (weight - start).norm()
    if (
        stored.isfinite().all()
        and (stored - weight).abs().flatten().sort().values[:-2].norm() <= slack
    ):
        return None
    if (stored - start).norm() <= slack:
        advice = "Export the parameters that were trained, and not the model as it was loaded."
        return Explanation("update_not_applied", "as before the training", advice)
    advice = (
        "Check the order of the shards, the dimension along which you join them, and the names."
    )
    return Explanation(UNKNOWN, "not one device's", advice)
