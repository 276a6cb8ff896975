"""Lesson 15's exercises."""

from __future__ import annotations

import copy
import functools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from types import SimpleNamespace as Sizes
from typing import Any

from mplearn.checking import Case, Finding
from mplearn.checking.comparing import Setting
from mplearn.checking.report import UNKNOWN, Explanation, InterfaceError
from mplearn.config import PRESETS
from mplearn.course.exercise import Exercise, attempt
from mplearn.course.exercises import off_limits
from mplearn.course.exercises.planning_a_run import formulas
from mplearn.layout import divisors
from mplearn.planning import estimate

_OFF_LIMITS = *off_limits.PLANNER, formulas.__name__
_TOLERANCE = 0.005
TRIALS, MARGIN = 8, 0.05

# dp, tp, pp, cp, zero, microbatch, microbatches, chunks, recompute
_LAYOUTS = {
    "tensor with pipeline": (1, 3, 4, 1, 0, 2, 7, 1, "none"),
    "ZeRO-1": (5, 2, 3, 1, 1, 1, 12, 3, "none"),
    "context with ZeRO-2": (2, 6, 3, 3, 2, 2, 5, 1, "none"),
    "few microbatches with ZeRO-3": (3, 2, 6, 2, 3, 3, 4, 3, "full"),
    "plain replicas": (7, 1, 4, 4, 0, 1, 3, 1, "full"),
}
_FIELDS = "dp", "tp", "pp", "cp", "zero", "microbatch", "microbatches", "chunks", "recompute"
_MODEL_FIELDS = "layers", "hidden", "heads", "key_heads", "mlp_hidden", "vocab", "seq"


def _asked(setting: Setting, call: Callable[[], Any]) -> tuple[Any, list[Finding]]:
    """What `call` returns, and any reason not to look at that."""
    tried = attempt(lambda _: call(), setting.simulated(), off_limits=_OFF_LIMITS)
    return next(iter(tried.results), None), [*tried.findings, *tried.overspent]


def _formula_cases(
    formula: Callable[..., dict[str, float]],
    slips: Mapping[str, Mapping[str, str]],
    fields: int,
    answer: Any,
    setting: Setting,
) -> Iterator[Case]:
    draw = random.Random(setting.seed).choice
    for label, degrees in _LAYOUTS.items():
        heads = draw([24, 48])
        sizes = 36, 128 * heads, heads, 6, 384 * draw([41, 47, 53]), 6 * draw([16001, 21001])
        model = Sizes(**dict(zip(_MODEL_FIELDS, (*sizes, 1152 * draw([3, 5])))))
        layout = Sizes(**dict(zip(_FIELDS[:fields], degrees)))
        call = functools.partial(answer, copy.copy(model), copy.copy(layout))
        result, findings = _asked(setting, call)
        findings = findings or list(_judged(result, formula, slips, model, layout))
        failed_early = any(finding.tensor not in slips for finding in findings)
        yield Case(label, findings, [] if failed_early else list(slips))


def _judged(
    result: Any,
    formula: Callable[..., dict[str, float]],
    slips: Mapping[str, Mapping[str, str]],
    model: Sizes,
    layout: Sizes,
) -> Iterator[Finding]:
    if not isinstance(result, Mapping) or not all(isinstance(result.get(k), Real) for k in slips):
        advice = f"Return a number of bytes for each of {list(slips)}, not {result!r:.80}."
        said = "not a dict of numbers."
        yield Finding("interface", "result", (), said, advice, cause="wrong_return_type")
        return
    for name, expected in formula(model, layout).items():
        near = functools.partial(math.isclose, result[name], rel_tol=_TOLERANCE)
        if near(expected):
            continue
        known = {slip: formula(model, layout, slip)[name] for slip in slips[name]}
        known |= {"in_gigabytes": expected / 1e9, "halved": expected / 2}
        slip = next((slip for slip, value in known.items() if near(value)), "")
        usual = "Work this case out by hand, one tensor or call at a time."
        advice = {**slips[name], **formulas.UNIT_SLIPS}.get(slip, usual)
        cause = f"formula_{slip}" if slip else UNKNOWN
        evidence = f"{float(result[name]):,.0f} bytes, not {expected:,.0f}."
        given = ", ".join(f"{key}={value}" for key, value in (vars(model) | vars(layout)).items())
        yield Explanation(cause, evidence, f"{advice}\nThe case: {given}.").at(name)


@dataclass(frozen=True)
class _PlanningTask:
    model: str
    gpus: int
    gpu: str
    gpus_per_node: int
    batch: int


_CLUSTERS = (
    _PlanningTask("llama3-8b", 64, "h100", 8, 128),
    _PlanningTask("llama2-70b", 256, "h100", 8, 1024),
    _PlanningTask("llama2-13b", 32, "a100", 2, 256),
    _PlanningTask("llama3-70b", 512, "h100", 8, 128),
)


@functools.cache
def _outcomes(cluster: _PlanningTask) -> dict[tuple[int, int], tuple[float, bool, int]]:
    """The seconds, whether it fits and the bytes, for every allowed tp and pp."""
    model, found = PRESETS[cluster.model], {}
    options: dict[str, Any] = {"zero": 1, "sequence_parallel": True, "chunks": 1, "microbatch": 1}
    options |= {"batch": cluster.batch, "gpu": cluster.gpu, "gpus_per_node": cluster.gpus_per_node}
    for tp in divisors(model.key_heads or model.heads):
        for pp in divisors(model.layers):
            dp, rest = divmod(cluster.gpus, tp * pp)
            if not rest and cluster.batch % dp == 0:
                one = estimate(model, dp=dp, tp=tp, pp=pp, **options)
                found[tp, pp] = one.step_seconds, one.fits, one.memory_bytes
    return found


_ALLOWED = "tp must divide key_heads, pp the layers, tp × pp the GPUs, and dp the batch."


def _choosing(answer: Any, cluster: _PlanningTask) -> Callable[[], Any]:
    outcomes, shape = _outcomes(cluster), PRESETS[cluster.model]

    def choose() -> tuple[Any, int]:
        tried = []

        def trial(tp: int, pp: int) -> float | None:
            if (tp, pp) not in outcomes:
                said = f"trial({tp}, {pp}) is not a possible layout: {_ALLOWED}"
                raise InterfaceError(said, cause="layout_impossible")
            tried.append((tp, pp))
            seconds, fits, _ = outcomes[tp, pp]
            return seconds if fits else None

        model = Sizes(**{name: getattr(shape, name) for name in _MODEL_FIELDS})
        chosen = answer(model, cluster.gpus, cluster.gpus_per_node, cluster.batch, trial)
        return chosen, len(set(tried))

    return choose


def _choose_layout(answer: Any, setting: Setting) -> Iterator[Case]:
    for cluster in _CLUSTERS:
        label = f"{cluster.model}, {cluster.gpus} GPUs, batch {cluster.batch}"
        result, findings = _asked(setting, _choosing(answer, cluster))
        if findings:
            yield Case(label, findings)
            continue
        chosen, trials = result
        findings = list(filter(None, [_judged_layout(chosen, cluster)]))
        if trials > TRIALS:
            advice = "Rule layouts out by arithmetic first: those that cannot fit need no trial."
            evidence = f"{trials} layouts tried, and {TRIALS} are allowed."
            findings.append(
                Finding("too_slow", "trials", (), evidence, advice, cause="search_too_slow")
            )
        yield Case(label, findings, ["layout"], [("trials", f"{trials} of {TRIALS}")])


def _judged_layout(chosen: Any, cluster: _PlanningTask) -> Finding | None:
    outcomes = _outcomes(cluster)
    is_pair = isinstance(chosen, tuple | list) and all(isinstance(n, Real) for n in chosen)
    if not is_pair or tuple(chosen) not in outcomes:
        advice = f"Return the pair (tp, pp), not {chosen!r:.60}: {_ALLOWED}"
        said = "not a possible layout."
        return Finding("interface", "layout", (), said, advice, cause="layout_impossible")
    (tp, pp), (seconds, fits, size) = chosen, outcomes[tuple(chosen)]
    if not fits:
        advice = (
            "Return only a layout whose trial gave a time. `predict_memory` can rule layouts out and "
            "save trials, but cannot rule one in: it leaves out the loss and the working tensors."
        )
        evidence = f"tp={tp}, pp={pp} needs {size / 1e9:.1f} GB."
        return Finding(
            "too_much_memory", "layout", (), evidence, advice, cause="layout_out_of_memory"
        )
    least, (best_tp, best_pp) = min((one[0], key) for key, one in outcomes.items() if one[1])
    if seconds <= (1 + MARGIN) * least:
        return None
    microbatches = cluster.batch * tp * pp // cluster.gpus
    if tp > cluster.gpus_per_node:
        cause = "tp_spans_nodes"
        advice = f"Its tensor group spans nodes: here each has {cluster.gpus_per_node} GPUs."
    elif pp > best_pp and (pp - 1) / microbatches > MARGIN:
        cause = "pp_too_large"
        advice = f"Its bubble is large: {pp} stages share {microbatches} microbatches."
    elif tp > best_tp:
        cause = "tp_too_large"
        advice = (
            "Fewer tensor ranks would do. Each one more makes matrices smaller and waits longer."
        )
    else:
        cause = "dp_too_large"
        advice = "It has too many replicas, so summing the gradients takes too much of the step."
    evidence = f"tp={tp}, pp={pp} is {seconds / least - 1:.0%} slower than the best."
    return Finding("too_slow", "layout", (), evidence, advice, cause=cause)


EXERCISES = [
    Exercise(
        "predict_memory",
        "predict_memory",
        functools.partial(_formula_cases, formulas.memory, formulas.MEMORY_SLIPS, 7),
    ).with_hints(
        "Count this rank's parameters first, then the bytes that each of them costs. For the "
        "activations, count one token in one layer, then the tokens, layers and microbatches.",
        "Keys and values are hidden × key_heads / heads wide. ZeRO's group is dp × cp. The first "
        "stage starts pp microbatches before any comes back, if there are that many.",
        "With k the keys' width, a layer has h(2h + 2k + 3H) parameters and saves 6h + 2k + 3H "
        "numbers a token. Divide both by tp. ZeRO's stages share 0, 12, 14 and 16 of the bytes.",
    ),
    Exercise(
        "predict_traffic",
        "predict_traffic",
        functools.partial(_formula_cases, formulas.traffic, formulas.TRAFFIC_SLIPS, 9),
    ).with_hints(
        "For each group, ask three things: how large is the tensor, what share of it does a rank "
        "send in one call, and how many calls are there in a step?",
        "Count in all-gathers and reduce-scatters, which each send (n − 1)/n of the whole: an "
        "all-reduce is two. Recomputation repeats a layer's forward calls, and no others.",
        "Tensor: 10 calls a layer and microbatch, or 14. Context: cp − 1 hops of 4 blocks' bytes, "
        "or 5. Pipeline: 2 sends a chunk and microbatch. Data: 2, 2, m + 1 or 3m calls.",
    ),
    Exercise("choose_layout", "choose_layout", _choose_layout).with_hints(
        "Arithmetic is free and trials are not. Which layouts can you rule out without one?",
        "Leave out tensor groups that span nodes, and all that `predict_memory` says are too "
        "large. For one tp, more stages than are needed mostly add bubble.",
        "For each tp up to the node's size, go through the possible pp from the smallest. Skip "
        "those that cannot fit, try the others, and stop at the first that gives a time.",
    ),
]
