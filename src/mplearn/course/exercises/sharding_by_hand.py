"""Lesson 01's exercises. They know no ranks, so the checks put each shard on one themselves."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import Partial, Shard

from mplearn.checking import Budget, Case
from mplearn.checking.comparing import Experiment, Setting, members_of
from mplearn.checking.report import Explanation, Finding, InterfaceError
from mplearn.checking.running.reference import Intercept
from mplearn.course.advice import Advice, Fix
from mplearn.course.exercise import ELEMENT, Exercise, FunctionCase, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.costs import largest_share
from mplearn.models import Conv1D
from mplearn.parallel import copy_to_group, shard_sizes

_SHARD_COUNTS = (3, 2, 4)
_TOKENS = (2, 3)  # so few that only a weight is as large as the whole weight
_IN, _OUT = 41, 50
_UNEVEN_WIDTHS = [30, 5, 15]  # which no rule for cutting would give
_DEFAULT_NOTES = {torch.float64: "", torch.float32: " with float32 as torch's default dtype"}

# The usual advice for these speaks of ranks and collectives, which come in later lessons.
_ADVICE = {
    "wrong_slice": "Keep the shards in order: piece r of the weight and of the bias goes into "
    "shard r, and the shards' outputs are joined in that order.",
    "missing_gradient": "Backward never gets here. Use each Parameter as it is: autograd does not "
    "see through `.detach()`, `.data` or `torch.no_grad()` in forward, and skips a frozen one.",
    "wrong_gradient": "Check that forward uses each shard's Parameters as they are, and once.",
}


def _reworded(finding: Finding, one_rank: bool) -> Finding:
    if finding.error:
        return replace(finding, advice=re.sub(r"^Rank \d+", "Your code", finding.advice))

    def reword(text: str) -> str:
        if one_rank:  # which then stands for no shard in particular
            text = text.replace(" on rank 0", "")
        return re.sub(r"\b[Rr]ank(?=s?\b)", lambda m: "Shard" if m[0] == "Rank" else "shard", text)

    if finding.kind == "off_limits" and "torch.autograd" in finding.evidence:
        advice = "Work the gradient out yourself, from `grad_output` and the weights."
        return replace(finding, evidence="uses autograd.", advice=advice)
    advice = _ADVICE.get(finding.kind, finding.advice)
    return replace(finding, evidence=reword(finding.evidence), advice=reword(advice))


def _in_shards(case: Case, n: int, note: str = "", one_rank: bool = False) -> Case:
    """Say "shard" where the report says "rank", and leave out the traffic, which is ours."""
    findings = [_reworded(finding, one_rank) for finding in case.findings]
    costs = [(name, cost) for name, cost in case.costs if not name.startswith("sent")]
    return replace(case, label=f"{n} shards{note}", findings=findings, costs=costs)


def _build(answer: Any, full: nn.Module, n: int, default_dtype: torch.dtype) -> Any:
    """`answer(full, n)`. Only a default unlike the layer's dtype shows which of them it uses."""
    usual = torch.get_default_dtype()
    torch.set_default_dtype(default_dtype)
    try:
        built = answer(full, n)
    finally:
        torch.set_default_dtype(usual)
    parts = built if isinstance(built, list | tuple) else [built]
    shards = nn.ModuleList(part for part in parts if isinstance(part, nn.Module))
    if strays := [p.dtype for p in shards.parameters() if p.dtype != full.weight.dtype]:
        raise InterfaceError(
            f"A shard is {strays[0]}, but the layer is {full.weight.dtype}. A new layer or tensor "
            "has torch's default dtype, and `copy_` converts to that. Pass `dtype=`, or make the "
            "Parameter from a clone of the piece.",
            cause="wrong_dtype",
        )
    if full.bias is None and any(getattr(s, "bias", None) is not None for s in shards.modules()):
        raise InterfaceError(
            "The layer has no bias, but a shard has one. An nn.Linear makes a bias of its own "
            "unless you pass `bias=False`.",
            cause="extra_parameter",
        )
    return built


class _OneShard(nn.Module):
    def __init__(self, shards: Any, group: dist.ProcessGroup, shares_input: bool) -> None:
        super().__init__()
        n = dist.get_world_size(group)
        is_list = isinstance(shards, list | tuple | nn.ModuleList)
        if not is_list or not all(isinstance(shard, nn.Module) for shard in shards):
            raise InterfaceError(f"Return a list of nn.Linear layers, not {shards!r:.60}.")
        if len(shards) != n:
            said = f"Asked for {n} shards, but got {len(shards)}."
            raise InterfaceError(said, cause="wrong_shard_count")
        self.shard, self.group = shards[dist.get_rank(group)], group
        self.shares_input = shares_input

    def forward(self, x: Tensor) -> Tensor:
        self._check_shapes(x.size(-1))
        if self.shares_input:  # in one process, autograd would sum the shards' input gradients
            x = copy_to_group(x, self.group)
        return self.shard(x)

    def _check_shapes(self, features: int) -> None:
        if not isinstance(self.shard, nn.Linear):
            return
        name, shape = f"Shard {dist.get_rank(self.group)}", list(self.shard.weight.shape)
        if shape[-1] != features and self.shares_input:
            raise InterfaceError(
                f"{name}'s weight is {shape}, but a column shard reads all {features} inputs. An "
                "nn.Linear stores [out, in], so W's columns are the stored weight's rows.",
                cause="split_along_wrong_dimension",
            )
        if shape[-1] != features:
            raise InterfaceError(
                f"{name}'s weight takes {shape[-1]} input features, but its piece of the input "
                f"has {features}. The input is cut by `x.tensor_split(n, -1)`, and an nn.Linear "
                "stores its weight as [out, in].",
                cause="weight_and_input_split_differently",
            )
        if self.shard.bias is not None and self.shard.bias.numel() != shape[0]:
            raise InterfaceError(
                f"{name} makes {shape[0]} outputs, but its bias is {list(self.shard.bias.shape)}. "
                "There is one bias for each output, so it is cut if and only if the outputs are.",
                cause="bias_split_wrongly",
            )


def _split_linear(by_columns: bool) -> Callable[[Any, Setting], Iterator[Case]]:
    def cases(answer: Any, setting: Setting) -> Iterator[Case]:
        def shard(dtype: torch.dtype, full: nn.Linear, group: dist.ProcessGroup) -> nn.Module:
            shards = _build(answer, full, dist.get_world_size(group), dtype)
            return _OneShard(shards, group, shares_input=by_columns)

        x = random_tensor(*_TOKENS, _IN, setting=setting)
        layouts: dict[str, Any] = {"input": Shard(-1), "output": Partial()}
        layouts = {"output": Shard(-1)} if by_columns else layouts
        usual = [(n, True, torch.float64) for n in _SHARD_COUNTS]
        for n, bias, dtype in [*usual, (3, False, torch.float64), (3, True, torch.float32)]:
            columns, rows = largest_share(_OUT, n), largest_share(_IN, n)
            share = (_IN + bias) * columns if by_columns else (rows + bias) * _OUT
            linear = nn.Linear(_IN, _OUT, bias)
            experiment = Experiment(
                linear, partial(shard, dtype), x, **layouts, off_limits=off_limits.LAYERS
            )
            case = experiment.run(members_of(n), setting, Budget(parameter_bytes=share * ELEMENT))
            yield _in_shards(case, n, _DEFAULT_NOTES[dtype] if bias else " without a bias")

    return cases


def _refuse_a_whole_weight(function: Any, args: Any, kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    if isinstance(result, Tensor) and result.numel() >= _IN * _OUT:
        raise InterfaceError(
            f"`{function.__name__}` makes a tensor of {list(result.shape)}, as large as the whole "
            "weight. That is what would not fit on one device: work with one shard at a time.",
            cause="whole_weight_materialised",
        )
    return result


def _input_gradient(answer: Any, setting: Setting) -> Iterator[Case]:
    weight, grad_output = random_tensor(_OUT * (_IN + 6), setting=setting).split(_OUT * _IN)
    weight, grad_output = weight.view(_OUT, _IN), grad_output.view(*_TOKENS, _OUT)
    expected = grad_output @ weight
    for widths in [*(shard_sizes(_OUT, n) for n in _SHARD_COUNTS), _UNEVEN_WIDTHS]:
        shards = weight.split(widths)

        def call(grad: Tensor, group: dist.ProcessGroup, shards: Any = shards) -> Any:
            weights, n = [shard.to(grad.device, copy=True) for shard in shards], len(shards)
            with Intercept(_refuse_a_whole_weight):
                result = answer(weights, grad)
            if isinstance(result, Tensor) and result.shape == (*_TOKENS, n * _IN):
                raise InterfaceError(
                    f"The result is {list(result.shape)}: {n} tensors of x's shape, side by side. "
                    "They are not pieces of x's gradient, but terms of a sum.",
                    cause="partial_sums_concatenated",
                )
            return result

        terms = [g @ w for g, w in zip(grad_output.split(widths, -1), shards)]
        all_terms = "Every shard used all of x, so every shard contributes to x's gradient."
        first_columns = [grad_output[..., : len(w)] @ w for w in shards]
        equal_steps = [
            grad_output.narrow(-1, shard * len(w), len(w)) @ w for shard, w in enumerate(shards)
        ]
        suspects = {
            Explanation("output_not_summed", "this is the first shard's term alone.", all_terms): [
                terms[0]
            ],
            Explanation("output_not_summed", "this is the last shard's term alone.", all_terms): [
                terms[-1]
            ],
            Explanation(
                "mean_instead_of_sum",
                "this is the mean of the shards' terms.",
                "When a tensor is used several times, the chain rule adds its gradients up.",
            ): [expected / len(shards)],
            Explanation(
                "wrong_shard",
                "every shard was given the first columns of grad_output.",
                "Each shard made its own columns of the output, and needs the gradient of those.",
            ): [torch.stack(first_columns).sum(0)],
            Explanation(
                "assumes_equal_shards",
                "each shard's columns of grad_output start at its number times its own size.",
                "The shards are not all the same size. Each starts where the one before it ends.",
            ): [torch.stack(equal_steps).sum(0)],
        }
        autograd = ["torch.autograd.graph"]  # where every backward pass starts
        case = FunctionCase(call, (0,), [grad_output], [expected], Budget(), suspects, autograd)
        note = f" of widths {widths}" if widths == _UNEVEN_WIDTHS else ""
        yield _in_shards(case.run(setting), len(shards), note, one_rank=True)


def _assumes_even_shards(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.kind == "exception" and str(_UNEVEN_WIDTHS) in case.label:
        yield Fix(
            "These shards were not cut by `tensor_split`. Take the width of each piece of grad_output "
            "from its shard's weight.",
            cause="assumes_equal_shards",
        )


class _AllShards(nn.Module):
    def __init__(self, layer: Any, n: int) -> None:
        super().__init__()
        if not isinstance(layer, nn.Module):
            raise InterfaceError(f"SplitConv1D(conv, n) must be an nn.Module, not {layer!r:.60}.")
        limit = _IN * largest_share(_OUT, n)
        for name, parameter in layer.named_parameters():
            if parameter.dim() == 2 and _IN not in parameter.shape:
                raise InterfaceError(
                    f"`{name}` is {list(parameter.shape)}, so the {_IN} inputs were split. Split the "
                    f"{_OUT} outputs: a Conv1D stores its weight as [in, out], unlike an nn.Linear.",
                    cause="split_along_wrong_dimension",
                )
            if parameter.untyped_storage().nbytes() > limit * ELEMENT:
                cause, problem = "holds_more_than_its_shard", "has"
                if parameter.numel() <= limit:
                    cause, problem = "view_keeps_whole_tensor", "is a view that keeps"
                raise InterfaceError(
                    f"`{name}` {problem} {parameter.untyped_storage().nbytes() // ELEMENT} elements "
                    f"in memory, and one of {n} shards may hold {limit}. Split evenly, and clone.",
                    cause=cause,
                )
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        with Intercept(_refuse_a_whole_weight):
            y = self.layer(x)
        if isinstance(y, Tensor) and y.shape != (expected := (*x.shape[:-1], _OUT)):
            raise InterfaceError(
                f"The output is {list(y.shape)}, not {list(expected)}. It must keep x's leading "
                "dimensions, and have all the shards' outputs side by side along the last.",
                cause="wrong_shape",
            )
        return y


def _split_conv1d(answer: Any, setting: Setting) -> Iterator[Case]:
    budget = Budget(parameter_bytes=(_IN + 1) * _OUT * ELEMENT)

    def shard(n: int, dtype: torch.dtype, full: Conv1D, group: dist.ProcessGroup) -> nn.Module:
        return _AllShards(_build(answer, full, n, dtype), n)

    usual = zip(_SHARD_COUNTS, (_TOKENS, _TOKENS, (5,)), [torch.float64] * 3)
    for n, tokens, dtype in [*usual, (3, _TOKENS, torch.float32)]:
        experiment = Experiment(
            Conv1D(_OUT, _IN),
            partial(shard, n, dtype),
            random_tensor(*tokens, _IN, setting=setting),
            off_limits=off_limits.LAYERS,
        )
        yield _in_shards(
            experiment.run((0,), setting, budget), n, _DEFAULT_NOTES[dtype], one_rank=True
        )


EXERCISES = [
    Exercise("column_split", "split_columns", _split_linear(by_columns=True)).with_hints(
        "Print `linear.weight.shape`. Which of its dimensions counts the output features?",
        "nn.Linear stores W transposed, so W's columns are the stored weight's rows. There is "
        "one bias for each output, so the bias is cut at the same places.",
        "Cut the weight and the bias (if there is one) with `tensor_split`. For each piece make "
        "an nn.Linear of that size, and put a detached clone of the piece in it as a Parameter.",
    ),
    Exercise("row_split", "split_rows", _split_linear(by_columns=False)).with_hints(
        "The shards' outputs are added up. How many times does the bias end up in that sum?",
        "W's rows are the stored weight's columns: dimension 1. The bias cannot be cut along "
        "the inputs, since it has no such dimension.",
        "Cut the weight with `tensor_split` along dimension 1. Make an nn.Linear for each piece. "
        "Give the whole bias to one of them, and build the others with `bias=False`.",
    ),
    Exercise(
        "input_gradient", "input_gradient", _input_gradient, [_assumes_even_shards]
    ).with_hints(
        "For one whole nn.Linear, y = x @ weight.T. Which product of grad_output and weight "
        "has the shape of x?",
        "Shard r made `len(weights[r])` columns of the output, so only those columns of "
        "grad_output concern it. Every shard read all of x.",
        "Cut grad_output along its last dimension into pieces as wide as the shards. Multiply "
        "each by its shard's weight, which gives one term of x's shape. Combine the terms.",
    ),
    Exercise("conv1d_split", "SplitConv1D", _split_conv1d).with_hints(
        "A Conv1D's weight is stored as [in, out], just like W in the lesson. Which dimension "
        "holds the outputs now?",
        "Parameters in a plain Python list are invisible to the module: use nn.ParameterList. "
        "`torch.addmm(bias, rows, weight)` takes matrices only.",
        "In __init__, cut weight and bias by outputs and keep clones as Parameters. In forward, "
        "flatten x to [tokens, in], do one addmm for each shard, join the results side by side, "
        "and restore the leading dimensions.",
    ),
]
