"""What checking one exercise gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from mplearn.checking import Report

Status = Literal["passed", "failed", "not_started"]


@dataclass(frozen=True, repr=False)
class Result:
    id: str
    status: Status
    report: Report | None = None  # None if it is not started
    symptoms: Report | None = None  # of a repair that is still as it was handed out
    reason: str = ""  # why a milestone counts as not started

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        if self.report is not None:
            return repr(self.report)
        more = self.reason or f'If you are stuck, call mplearn.hint("{self.id}").'
        return f"{self.id}: not started. {more}"

    def _ipython_display_(self) -> None:
        """Show nothing as a cell's value: `check` has shown it already."""


@dataclass(frozen=True)
class ExerciseVerdict:
    """A result as text, which can leave the process that checked the answer."""

    id: str
    status: Status
    message: str
    kinds: tuple[str, ...] = ()  # of the findings
    causes: tuple[str, ...] = ()  # of the same findings

    @classmethod
    def of(cls, result: Result) -> ExerciseVerdict:
        findings = [] if result.report is None else result.report.findings
        kinds, causes = tuple(f.kind for f in findings), tuple(f.cause for f in findings)
        return cls(result.id, result.status, repr(result), kinds, causes)
