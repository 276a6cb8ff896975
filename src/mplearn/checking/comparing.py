"""`mplearn.compare`: run a sharded module beside its one-device reference."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import Replicate

from mplearn.checking.experiment import Experiment
from mplearn.checking.judging.budgets import Budget
from mplearn.checking.layouts import Layout
from mplearn.checking.precision import allowing_for_rounding
from mplearn.checking.report import Case, Report
from mplearn.checking.running.footprint import warn_if_short_of_memory
from mplearn.checking.running.optimizer_steps import OnModule
from mplearn.checking.running.setting import Setting
from mplearn.errors import UsageError
from mplearn.launch.backends import check_world_size
from mplearn.launch.running import DEFAULT_TIMEOUT

_REPLICATED = Replicate()


def compare(
    reference: nn.Module,
    shard: Callable[..., nn.Module],
    example: Any,
    world_sizes: Sequence[int] = (2, 3, 4),
    input: Layout | Sequence[Layout] = _REPLICATED,
    output: Layout = _REPLICATED,
    after_backward: Callable[[nn.Module], object] | None = None,
    backend: str = "sim",
    *,
    subgroup: bool = False,
    step: Callable[..., Tensor | None] | None = None,
    budget: Callable[[int], Budget] | None = None,
    optimizer: OnModule | None = None,
    steps: int = 2,
    before_step: OnModule | None = None,
    reference_optimizer: OnModule | None = None,
    reference_before_step: OnModule | None = None,
    dropout: bool = False,
    gpus: bool = False,
    seed: int = 0,
    timeout: float | None = DEFAULT_TIMEOUT,
    share_gpu: bool = False,
) -> Report:
    """Check that `shard(reference)` gives the reference's output and gradients, and say why not.

    It works on a float64 copy with random parameters, and works out by itself which part of them
    each rank holds. It allows for the rounding of mixed precision. It stops at the first of
    `world_sizes` that fails.

    shard: runs on each rank. Takes a copy of the reference, and returns that rank's module.
    example: the reference's input, or a tuple of inputs.
    input, output: how they lie across the ranks: torch's `Replicate()`, `Shard(dim)` or
        `Partial()`, or `Indexed` or `OnRank` from `mplearn.checking`. One for each input.
    after_backward: takes the rank's module, and synchronises its gradients.
    subgroup: run in a group that leaves out rank 0, and call `shard(full, group)`.
    step: `step(module, *inputs)` runs forward and backward itself and returns the loss. The
        reference must then return its loss too.
    budget: takes the number of ranks, and gives limits on communication and memory.
    optimizer: takes a module and returns its optimizer. Both sides then take `steps` steps, and the
        weights are compared with one device's, and the replicas with each other.
    before_step: takes the module before each optimizer step, to clip its gradients.
    reference_optimizer, reference_before_step: their one-device counterparts, where those differ.
    dropout: also run with dropout on, where replicas must agree and shards' masks must differ.
    gpus: run on simulated GPUs, where a tensor on the wrong device is a finding.
    """
    if not isinstance(reference, nn.Module):
        raise UsageError(f"The reference must be an nn.Module, not {reference!r:.60}.")
    if isinstance(shard, nn.Module) or not callable(shard):
        raise UsageError("shard must be a function from the full module to this rank's module.")
    if not isinstance(world_sizes, Iterable) or not (sizes := list(world_sizes)):
        raise UsageError(f"world_sizes must list rank counts, as (2, 3) does, not {world_sizes!r}.")
    for size in sizes:
        check_world_size(size, simulated=backend == "sim")
    experiment = Experiment(
        reference,
        shard if subgroup else lambda full, group: shard(full),
        example,
        input,
        output,
        after_backward=after_backward,
        step=step,
        optimizer=optimizer,
        steps=steps,
        before_step=before_step,
        reference_optimizer=reference_optimizer,
        reference_before_step=reference_before_step,
        dropout=dropout,
        exact_reference=True,
        starves_experts=True,
    )
    warn_if_short_of_memory(reference, max(sizes), steps if optimizer else 0)
    setting = Setting(backend, seed, timeout, share_gpu, gpus)
    cases = (
        allowing_for_rounding(
            experiment, members_of(size, subgroup), setting, budget(size) if budget else Budget()
        )
        for size in sizes
    )
    return until_failure(type(reference).__name__, cases)


def members_of(ranks: int, subgroup: bool = False) -> tuple[int, ...]:
    """Global ranks. A subgroup leaves out rank 0, so that no member's two numbers are the same."""
    return tuple(range(subgroup, ranks + subgroup))


def until_failure(title: str, cases: Iterable[Case]) -> Report:
    done = []
    for case in cases:
        done.append(case)
        if case.findings:
            break
    return Report(title, done)
