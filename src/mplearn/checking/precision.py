"""Tell the rounding of mixed precision from a mistake.

A loose tolerance alone would hide small mistakes, and blur the evidence for a cause. So code that
uses a narrower float runs again with its casts taken out, where it must be exact. The run with the
casts must then be right within a tolerance that follows the narrowest float.
"""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from mplearn.checking.experiment import Experiment, JudgedRun
from mplearn.checking.judging import budgets
from mplearn.checking.judging.budgets import Budget
from mplearn.checking.judging.error_patterns import explain_gradient, explain_output
from mplearn.checking.judging.tensor_diff import Comparison
from mplearn.checking.report import Case, Explanation, Finding
from mplearn.checking.running.reference import Reference
from mplearn.checking.running.setting import Setting
from mplearn.checking.running.stash import stash_for

_ABOUT_DTYPES = re.compile(r"dtype|scalar type|\bDouble\b|float64")
_ABOUT_FLOAT64 = re.compile(r"\bdouble\b|float64", re.IGNORECASE)
_PATTERNS = ("scaled_gradient", "partial_gradient")  # rounding does not make these


def allowing_for_rounding(
    experiment: Experiment, members: tuple[int, ...], setting: Setting, budget: Budget
) -> Case:
    with stash_for(experiment.module) as stash:
        trial = experiment.trial(members, setting, stash)
        written = experiment.attempt(trial, setting, budget)
        narrow = _narrow_floats(written) if written.wrong else set()
        # A tensor that is cast to float32 cannot meet a weight that is float64 only here.
        clashes = _is_all_narrow(written) if written.seen else _failed_with(written, _ABOUT_DTYPES)
        exact = written
        if narrow or clashes:
            exact = experiment.attempt(trial, replace(setting, float64_only=True), budget)
        if narrow and not exact.seen:
            return _with_a_tolerance(experiment, written, budget, narrow)
        autocasts = {dtype for seen in exact.seen for dtype in seen.autocasts}
        if not exact.seen or not (narrow or clashes or autocasts):
            return experiment.concluded(written, budget)

        case = experiment.concluded(exact, Budget())
        if case.findings:
            premise = "Rounding is not the cause: this is a run in float64, with no narrower float."
            return replace(case, premise=f"{premise} {case.premise}".rstrip())
        rounded = written
        if clashes or autocasts:
            rounded = _in_its_own_dtype(experiment, exact)
            held = {p.values.dtype for seen in written.seen for p in seen.parameters}
            narrow |= {*autocasts, *held, *_narrow_floats(rounded), rounded.trial.dtype} - {
                torch.float64
            }
        # Bytes count as the code really sends and holds them.
        case = _with_costs(experiment, case, written if written.seen else exact, budget)
        return _with_rounding(case, rounded, narrow)


def tolerance_of(dtypes: Collection[torch.dtype]) -> tuple[str, float]:
    """The narrowest float's name, and the error at which half of its digits are lost."""
    dtype = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    return str(dtype).removeprefix("torch."), math.sqrt(torch.finfo(dtype).eps)


def _narrow_floats(attempt: JudgedRun) -> set[torch.dtype]:
    evidence = attempt.evidence
    if not evidence or evidence.ownership.findings:
        return set()
    # The messages are known even if the probed run fails.
    sent = {event.dtype for event in evidence.calls()} & {torch.bfloat16, torch.float16}
    found = {dtype for seen in evidence.probed for dtype in seen.narrow}
    return found | {dtype for dtype in sent if dtype} | evidence.reference.narrow


def _is_all_narrow(attempt: JudgedRun) -> bool:
    """Whether the whole module is cast. One narrow shard among others is a mistake."""
    dtypes = {p.values.dtype for seen in attempt.seen for p in seen.parameters}
    return bool(dtypes) and torch.float64 not in dtypes


def _failed_with(attempt: JudgedRun, pattern: re.Pattern[str]) -> bool:
    return any(
        f.kind in ("exception", "mismatch") and pattern.search(str(f.error))
        for f in attempt.findings
    )


def _in_its_own_dtype(experiment: Experiment, exact: JudgedRun) -> JudgedRun:
    """The run with the weights' dtype as the user gave it. Autocast works only there."""
    dtype = next((p.dtype for p in experiment.module.parameters()), torch.float32)
    trial = replace(exact.trial, dtype=dtype, loop=None)
    setting = replace(exact.setting, float64_only=False)
    own = JudgedRun(trial, setting, *setting.observe(trial, trial.members))
    for seen, same in zip(own.seen, exact.seen):  # only float64 values say where they are from
        values = {p.name: p.kept_values for p in same.parameters}
        for parameter in seen.parameters:
            parameter.kept_values = values.get(parameter.name, parameter.kept_values)
    return experiment.judged(own)


def _with_costs(experiment: Experiment, case: Case, attempt: JudgedRun, budget: Budget) -> Case:
    over = budgets.overspending(attempt.trace, attempt.seen, budget)
    return replace(
        case,
        findings=[*attempt.findings, *over],
        costs=experiment.costs(attempt, budget),
        trace=attempt.trace,
        parameter_bytes=[seen.held_bytes for seen in attempt.seen],
        peak_bytes=[seen.peak.bytes for seen in attempt.seen if seen.peak],
    )


def _with_rounding(exact: Case, rounded: JudgedRun, narrow: set[torch.dtype]) -> Case:
    """The verdict on code that is right in float64."""
    if not narrow or (not rounded.evidence and _failed_with(rounded, _ABOUT_FLOAT64)):
        note = "It is exact in float64, with no narrower float. Its rounding could not be checked."
        return replace(exact, notes=[*exact.notes, note])
    name, tolerance = tolerance_of(narrow)
    premise = "The code is right in float64, with no narrower float. It goes wrong "
    if not rounded.evidence or "output" not in rounded.evidence.comparisons:
        return Case(
            exact.label,
            rounded.findings + rounded.wrong[:1],
            premise=f"{premise}in its own dtypes.",
        )
    compared = [c for c in rounded.evidence.comparisons.values() if c.name in exact.checked]
    loose = [replace(c, tolerance=tolerance) for c in compared]
    if findings := [*_beyond_rounding(loose, name, rounded.evidence.reference, tolerance)]:
        return replace(exact, findings=findings + exact.findings, premise=f"{premise}in {name}.")
    gap, where = max((c.worst / (wide.scale or 1), c.name) for c, wide in zip(compared, loose))
    note = (
        f"The ranks compute in {name}, and differ from one device only by rounding: in float64 "
        f"they are exact. The largest difference is {gap:.2g} of the tensor's largest value, in "
        f"`{where}`. The tolerance for {name} is {tolerance:.2g}."
    )
    if gap > tolerance:
        note += (
            " Rounding can exceed it in a deep model, or where it changes a choice, such as a "
            "ReLU's sign or a token's expert."
        )
    return replace(exact, notes=[*exact.notes, note])


def _beyond_rounding(
    comparisons: list[Comparison], dtype: str, reference: Reference, tolerance: float
) -> Iterator[Finding]:
    """A large error alone is no mistake: one rounded value can send a token to another expert."""
    advice = (
        f"In {dtype} a value overflows or loses most of its digits, or the code does something "
        "else for that dtype. Use a form that stays accurate there, or compute that part in float32."
    )
    wrong = [c for c in comparisons if c.wrong]
    lost = [c for c in wrong if not math.isfinite(c.worst)]
    # The output, or most of the gradients, may have nothing left of the true values.
    gradients = [c for c in comparisons if c.name != "output"]
    unlike = [c for c in wrong if _is_unlike(c)]
    is_garbage = unlike and (unlike[0].name == "output" or len(unlike) > len(gradients) / 2)
    if not lost and is_garbage and _is_stable(reference, getattr(torch, dtype), tolerance):
        lost = unlike
    for c in wrong:
        finding = explain_output(c) if c.name == "output" else explain_gradient(c)
        assert finding
        if (
            finding.kind in _PATTERNS
            and finding.cause != "wrong_scale"
            and wrong[0].name != "output"
        ):
            yield finding
        elif any(c is other for other in lost):
            found = Explanation("too_little_precision", finding.evidence, advice, finding.kind)
            yield found.instead_of(finding)


def _is_stable(reference: Reference, dtype: torch.dtype, tolerance: float) -> bool:
    """Whether one device's gradients survive rounding its weights. A deep model's may not."""
    weights = {name: p.to(dtype).double() for name, p in reference.parameters.items()}
    rounded = reference.variant(weights, reference.inputs).gradients
    errors = [
        (rounded[name] - true).norm() / true.norm() for name, true in reference.gradients.items()
    ]
    return not errors or bool(torch.stack(errors).nanmedian() < tolerance)


def _is_unlike(c: Comparison) -> bool:
    """Whether the error is about as large as the tensor, in the mean of squares."""
    pairs = [(float((v - e).square().sum()), float(e.square().sum())) for v, e in c.pairs(c.claims)]
    error, size = map(sum, zip(*pairs))
    return error > 0.8 * size


def _with_a_tolerance(
    experiment: Experiment, written: JudgedRun, budget: Budget, narrow: set[torch.dtype]
) -> Case:
    """For code that does not run with its casts taken out."""
    name, tolerance = tolerance_of(narrow)
    case = experiment.concluded(experiment.judged(written, tolerance), budget)
    said = (
        f"The ranks compute in {name}, and do not run without it. To allow for rounding, the "
        f"tolerance is {tolerance:.2g} of a tensor's largest value. A smaller mistake does not "
        "show, and rounding that changes a choice, such as a ReLU's sign, can exceed it. Also "
        "compare with mixed precision off."
    )
    return replace(case, notes=[*case.notes, said], premise=f"{said} {case.premise}".rstrip())
