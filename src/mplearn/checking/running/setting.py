"""Launch the ranks of one case, and turn a failed or unsafe run into findings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from mplearn.checking.report import Finding
from mplearn.checking.running.ranks import Observation
from mplearn.errors import DeadlockError, MismatchError, RankError
from mplearn.launch.result import Run
from mplearn.launch.running import DEFAULT_TIMEOUT, run
from mplearn.tracing import Trace
from mplearn.tracing.locations import owner_of
from mplearn.wording import format_ranks


@dataclass(frozen=True)
class Setting:
    """Where and how the cases run."""

    backend: str = "sim"
    seed: int = 0
    timeout: float | None = DEFAULT_TIMEOUT
    share_gpu: bool = False
    gpus: bool = False

    def simulated(self) -> Setting:
        return replace(self, backend="sim", share_gpu=False)

    def observe(
        self,
        trial: Callable[[], Observation | None],
        members: tuple[int, ...],
        measure: bool = False,
    ) -> tuple[list[Observation], Trace, list[Finding]]:
        """What the members saw and sent, and the run's own findings. Nothing seen if it failed.

        measure: also find each member's peak memory.
        """
        try:
            done = self._run(trial, members, measure and self.backend == "sim")
            if measure and self.backend != "sim":  # only the simulator has meters
                twin = self.simulated()._run(trial, members, True)
                for rank in members:
                    done.results[rank].peak = twin.results[rank].peak
        except (DeadlockError, MismatchError, RankError) as error:
            return [], Trace(), [_name_a_forgotten_group(Finding.of_error(error), members)]
        trace = Trace(s.own_calls(e) if s else () for e, s in zip(done.trace, done.results))
        return [done.results[r] for r in members], trace, [*map(Finding.of_hazard, done.hazards)]

    def _run(self, trial: Callable[[], object], members: tuple[int, ...], measure: bool) -> Run:
        return run(trial, members[-1] + 1, measure=measure, **vars(self))


def _name_a_forgotten_group(finding: Finding, members: tuple[int, ...]) -> Finding:
    """The general advice for this hang is about `if` and `return`, which are not to blame."""
    waits = finding.error.waits if isinstance(finding.error, DeadlockError) else ()
    strays = [wait.event for wait in waits if not set(wait.event.group) <= set(members)]
    if not strays:
        return finding
    where = strays[0].location  # in backward, that may be a line of the library
    line = f":\n  {where.with_source()}" if owner_of(where.file) == "user" else "."
    advice = (
        f"One {strays[0].call} is on all the ranks, but only {format_ranks(members)} run your "
        f"code{line}\nWithout a group, a call involves the whole world. Pass `group=group` to every "
        "call."
    )
    return replace(finding, advice=advice, cause="assumes_default_group")
