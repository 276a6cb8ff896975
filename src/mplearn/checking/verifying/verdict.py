"""What `verify` found, and how it reads."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from mplearn.checking.report import Explanation, Finding
from mplearn.wording import count, format_list, paragraph

NOT_COMPARABLE = "not_comparable"  # the kind of a finding that is no mistake of the script
_SHOWN_NAMES = 4


@dataclass(frozen=True)
class StepFinding(Finding):
    step: int | None = field(default=None, kw_only=True)  # from 1
    parameter: str | None = field(default=None, kw_only=True)  # its name on one rank

    @classmethod
    def of(
        cls, finding: Finding, step: int | None = None, parameter: str | None = None
    ) -> StepFinding:
        known = {each.name: getattr(finding, each.name) for each in fields(Finding)}
        return cls(**known, step=step, parameter=parameter)

    @property
    def message(self) -> str:
        when = "" if self.step is None else f"Step {self.step}, "
        return f"{when}{self.tensor}: {self.evidence}\n{self.advice}".rstrip()


def not_comparable(cause: str, evidence: str, advice: str, step: int | None = None) -> StepFinding:
    finding = Explanation(cause, evidence, advice, NOT_COMPARABLE).at("the runs")
    return StepFinding.of(finding, step)


@dataclass(frozen=True, repr=False)
class Verification:
    script: str
    world_size: int
    findings: list[
        StepFinding
    ]  # of the first step that differs. The one nearest the cause is first
    steps: int = 0  # how many were right
    parameters: int = 0  # how many elements the reference trains
    notes: list[str] = field(default_factory=list)  # what a pass does not show

    @property
    def passed(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.passed  # so that `assert verify(...)` tests something

    def _as_json(self) -> dict[str, Any]:
        keys = "kind", "cause", "step", "parameter", "ranks", "message"
        findings = [{key: getattr(finding, key) for key in keys} for finding in self.findings]
        return {
            "passed": self.passed,
            "findings": findings,
            "steps": self.steps,
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        run = f"{self.script} on {count(self.world_size, 'rank')}"
        if self.passed:
            compared = f"{count(self.parameters, 'parameter')}, {count(self.steps, 'step')}"
            lines = [f"{run} computes what it computes on one ({compared})."]
            return paragraph("\n".join([*lines, *(f"Note: {note}" for note in self.notes)]))
        lead, *others = self.findings
        if lead.error:
            return f"{run} does not finish.\n\n{lead.advice}"
        verdict = "cannot be compared with" if lead.kind == NOT_COMPARABLE else "differs from"
        right = f" It is right for {count(self.steps, 'step')}." if self.steps else ""
        lines = [f"{run} {verdict} its run on one rank.{right}", "", lead.message]
        if names := [finding.parameter or finding.tensor for finding in others]:
            if len(names) > _SHOWN_NAMES:
                names[_SHOWN_NAMES - 1 :] = [f"{len(names) - _SHOWN_NAMES + 1} more"]
            lines += ["", f"Fix that first. These differ too: {format_list(names)}."]
        return paragraph("\n".join(lines))
