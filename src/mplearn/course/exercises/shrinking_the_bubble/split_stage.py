"""Grade lesson 09's split backward: its gradients, FLOPs and memory, after each step."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mplearn.checking import Case, Finding
from mplearn.checking.comparing import Setting
from mplearn.checking.report import UNKNOWN, Explanation, InterfaceError
from mplearn.course.exercise import ELEMENT, attempt, random_tensor
from mplearn.course.exercises import off_limits
from mplearn.launch import device
from mplearn.models import GatedMLP
from mplearn.parallel.pipeline import Schedule, Step
from mplearn.performance.meter import current_meter, uncounted

_FEATURES, _HIDDEN = 13, 23
_TOKENS = (11, 17, 7)  # by microbatch
_ORDERS = ("F0 B0 W0", "F0 F1 B0 F2 B1 W1 B2 W0 W2")
_METHODS = {"F": "forward", "B": "backward_input", "W": "backward_weight"}
_RESULTS = {"F": "output", "B": "input gradient"}
_PRODUCTS = 3  # in each of F, B and W: one for each linear layer
_WEIGHTS = ("gate.weight", "up.weight", "down.weight")


class _After(NamedTuple):
    """One step, and how things stood after it."""

    step: Step
    result: Tensor | None
    gradients: dict[str, Tensor]
    products: float  # its FLOPs, in those of one matrix product
    held_bytes: int


@dataclass
class _SplitRun:
    answer: Any
    mlp: GatedMLP
    steps: tuple[Step, ...]
    given: dict[str, tuple[Tensor, ...]]  # by kind and microbatch: F's x, and B's ∇y

    def __call__(self, _group: object) -> list[_After]:
        torch.set_default_dtype(torch.float64)
        log, mlp = [], self.mlp.to(device())
        for parameter in mlp.parameters():
            parameter.grad = torch.zeros_like(parameter)
        stage = self.answer(mlp)
        _, baseline = _read_meter()
        for step in self.steps:
            before, _ = _read_meter()
            result = self._take(stage, step)
            flops, live = _read_meter()
            with uncounted():
                gradients = {name: _gradient_of(p) for name, p in mlp.named_parameters()}
            products = (flops - before) / (2 * _TOKENS[step.microbatch] * _FEATURES * _HIDDEN)
            log.append(_After(step, result, gradients, products, live - baseline))
        return log

    def _take(self, stage: Any, step: Step) -> Tensor | None:
        """Whatever outlives this call is kept by the answer."""
        kind, _, i = step
        method = getattr(stage, _METHODS[kind], None)
        if method is None:
            said = f"The class needs a method called {_METHODS[kind]}."
            raise InterfaceError(said, cause="missing_method")
        if kind == "W":
            method(i)
            return None
        result = method(i, self.given[kind][i].to(device(), copy=True))
        if not isinstance(result, Tensor) or result.shape != (_TOKENS[i], _FEATURES):
            found = list(result.shape) if isinstance(result, Tensor) else f"{result!r:.40}"
            raise InterfaceError(
                f"{_METHODS[kind]} must return the {_RESULTS[kind]}, of shape "
                f"{[_TOKENS[i], _FEATURES]}, but it returned {found}."
            )
        with uncounted():
            return result.detach().to("cpu", torch.float64, copy=True)


def _read_meter() -> tuple[int, int]:
    if meter := current_meter():
        usage = meter.usage()
        return usage.flops, usage.live_bytes[-1]
    return 0, 0


def _gradient_of(parameter: Tensor) -> Tensor:
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return gradient.detach().to("cpu", copy=True)


def split_stage_cases(answer: Any, setting: Setting) -> Iterator[Case]:
    torch.default_generator.manual_seed(setting.seed)
    mlp = GatedMLP(_FEATURES, _HIDDEN).double()
    x, grad_y = random_tensor(2, sum(_TOKENS), _FEATURES, setting=setting)
    given = {"F": x.split(list(_TOKENS)), "B": grad_y.split(list(_TOKENS))}
    expected = [_on_one_device(mlp, *pair) for pair in zip(*given.values())]
    checked = [*_RESULTS.values(), *(f"{name}.grad" for name, _ in mlp.named_parameters())]
    for order in _ORDERS:
        trial = _SplitRun(answer, copy.deepcopy(mlp), Schedule.parse(order).steps[0], given)
        run, label = (
            partial(attempt, trial, off_limits=off_limits.SPLIT_BACKWARD),
            f"the steps {order}",
        )
        tried = metered = run(setting.simulated(), measure=True)  # only the simulator has meters
        if metered.results and setting.backend != "sim":
            tried = run(setting)
        if not tried.results:
            yield Case(label, tried.findings)
            return
        (log,), (costs,) = tried.results, metered.results
        findings = [*tried.findings, *tried.overspent]
        findings += [*_wrong_results(log, expected), *_wrong_gradients(log, expected)]
        findings += [*_extra_work(costs)][:1] + [*_extra_memory(costs)][:1]
        yield Case(label, findings, checked, _cost_rows(costs))


def _on_one_device(mlp: GatedMLP, x: Tensor, grad_y: Tensor) -> dict[str, Tensor]:
    leaves = {"B": x.clone().requires_grad_(), **dict(mlp.named_parameters())}
    with torch.enable_grad():
        y = mlp(leaves["B"])
    gradients = torch.autograd.grad(y, list(leaves.values()), grad_y)
    return {"F": y.detach(), **dict(zip(leaves, gradients))}


def _name(step: Step) -> str:
    return f"{step.kind}{step.microbatch}"


def _is_sum(found: Tensor, terms: list[Tensor]) -> bool:
    return torch.allclose(found, sum(terms, torch.zeros_like(found)), rtol=1e-8, atol=1e-10)


def _wrong_results(log: list[_After], expected: list[dict[str, Tensor]]) -> Iterator[Finding]:
    for step, result, *_ in log:
        if result is None or _is_sum(result, [expected[step.microbatch][step.kind]]):
            continue
        kind, advice = "wrong_output", "It should be `mlp.down(F.silu(mlp.gate(x)) * mlp.up(x))`."
        if step.kind == "B":
            kind = "wrong_gradient"
            advice = "x goes into both gate and up, so its gradient is the sum of two terms."
            if len(log) > len(_METHODS):
                advice = (
                    "Several microbatches are under way at once. Keep each one's tensors apart."
                )
        yield Finding(kind, _RESULTS[step.kind], (0,), f"wrong in {_name(step)}.", advice)
        return


def _wrong_gradients(log: list[_After], expected: list[dict[str, Tensor]]) -> Iterator[Finding]:
    for name in log[0].gradients:
        terms = [each[name] for each in expected]
        taken: dict[str, list[Tensor]] = {kind: [] for kind in _METHODS}
        for after in log:
            step, found = after.step, after.gradients[name]
            taken[step.kind].append(terms[step.microbatch])
            is_due = name in _WEIGHTS or after is log[-1]  # a bias may have its gradient from B on
            if is_due and not _is_sum(found, taken["W"]):
                yield _explain(step, found, taken, name in _WEIGHTS).at(f"{name}.grad", (0,))
                break


def _explain(
    step: Step, found: Tensor, taken: dict[str, list[Tensor]], is_weight: bool
) -> Explanation:
    """`taken[kind]` has the gradients of the microbatches that have had that kind of step."""
    if step.kind != "W":
        advice = (
            "That is W's work, done while the stage before waits. `.backward()` fills every "
            "`.grad`; `torch.autograd.grad` finds only the gradients that you ask for."
        )
        said = f"changes already in {_name(step)}."
        return Explanation("weight_gradient_computed_early", said, advice, "wrong_order")
    if _is_sum(found, []):
        advice = "Nothing was added to it. Each layer's weight and bias need their gradients."
        said = f"still zero after {_name(step)}."
        return Explanation("gradient_not_computed", said, advice, "missing_gradient")
    if len(taken["W"]) > 1 and (_is_sum(found, taken["W"][-1:]) or _is_sum(found, taken["B"][-1:])):
        advice = "The microbatches' gradients must add up. Write `+=`, not `=`."
        said = f"has only one microbatch's part after {_name(step)}."
        return Explanation("accumulated_gradient_lost", said, advice, "wrong_gradient")
    if is_weight and any(_is_sum(found, taken["B"][:k]) for k in range(1, len(taken["B"]) + 1)):
        advice = "The W steps may come in any order, and each must do its own microbatch alone."
        said = f"gets another microbatch's part in {_name(step)}."
        return Explanation("microbatches_mixed_up", said, advice, "wrong_order")
    advice = (
        "A layer's weight gradient is the product of its own input and the gradient of its own "
        "output, which for gate is before the silu. The bias's is that gradient, summed over tokens."
    )
    return Explanation(UNKNOWN, f"wrong after {_name(step)}.", advice, "wrong_gradient")


def _extra_work(log: list[_After]) -> Iterator[Finding]:
    for step, _, _, products, _ in log:
        if products <= _PRODUCTS + 0.5:  # a bias's sum may be written as a small product
            continue
        total = sum(after.products for after in log if after.step.microbatch == step.microbatch)
        if total > len(_METHODS) * _PRODUCTS + 0.5:
            kind, cause = "too_much_work", "work_repeated"
            advice = (
                "Some work is done twice. A second pass through the graph finds the hidden "
                "gradient again, and a second forward finds everything again. Let B keep each "
                "layer's input and its output's gradient: then W is one product a layer."
            )
        elif step.kind == "W":
            kind, cause = "wrong_order", UNKNOWN
            advice = "This W does work that belongs to another step."
        else:
            kind, cause = "wrong_order", "weight_gradient_computed_early"
            advice = (
                "The weights' gradients are computed early, and only added in W. The stage before "
                "waits for B, so it is the products themselves that must move to W."
            )
        evidence = f"{_name(step)} makes {products:.3g} (budget {_PRODUCTS})."
        yield Finding(kind, "matrix products", (0,), evidence, advice, cause=cause)


def _budgets(log: list[_After]) -> Iterator[int]:
    """The bytes that may be held after each step."""
    allowed: dict[int, int] = {}
    for kind, _, i in (after.step for after in log):
        allowed[i] = {
            "F": _TOKENS[i] * (2 * _FEATURES + 4 * _HIDDEN),
            "B": _TOKENS[i] * (2 * _FEATURES + 3 * _HIDDEN) + _FEATURES + 2 * _HIDDEN,  # and ∇b
            "W": 0,
        }[kind]
        yield sum(allowed.values()) * ELEMENT


def _extra_memory(log: list[_After]) -> Iterator[Finding]:
    advice = {
        "F": "Keep no more than autograd would, and the output. Is there a copy of something?",
        "B": "W needs only each layer's input and its output's gradient. Drop the rest, y too, and "
        "do not pass `retain_graph=True`.",
        "W": "This microbatch is finished, so `pop` what was kept for it. A sum with a tensor that "
        "is part of a graph keeps that graph too: add under `torch.no_grad()`.",
    }
    for after, budget in zip(log, _budgets(log)):
        if after.held_bytes > budget:
            evidence = f"{after.held_bytes:,} B after {_name(after.step)} (budget {budget:,} B)."
            cause = (
                "activations_not_freed" if after.step.kind == "W" else "too_much_saved_for_backward"
            )
            found = Explanation(cause, evidence, advice[after.step.kind], "too_much_memory")
            yield found.at("activations", (0,))


def _cost_rows(log: list[_After]) -> list[tuple[str, str]]:
    most = {kind: max(a.products for a in log if a.step.kind == kind) for kind in _METHODS}
    held = max(after.held_bytes for after in log)
    return [
        ("matrix products", ", ".join(f"{count:.3g} in {kind}" for kind, count in most.items())),
        ("activations", f"{held:,} B at most (budget {max(_budgets(log)):,} B)"),
    ]
