"""Run a learner's script in one layout, and judge its weights, hazards and costs together."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mplearn.checking.report import UNKNOWN, Case, Finding
from mplearn.checking.verifying.pairing import Pairing
from mplearn.checking.verifying.recording import StepRecording
from mplearn.checking.verifying.runs import FAILURES, RecordedRun, judge_of, record
from mplearn.checking.verifying.verdict import StepFinding
from mplearn.course.project import losses
from mplearn.course.project.advice import explained_failure, in_the_projects_terms
from mplearn.course.project.backward import wrong_backward
from mplearn.course.project.budgets import Allowances, Spent
from mplearn.course.project.clipping import wrong_clipping
from mplearn.course.project.forward import ResidualStream
from mplearn.course.project.gauges import Gauges
from mplearn.course.project.methods import ignored_flags, unused_gpus, wrong_apis
from mplearn.course.project.milestones import RESUMED_STEPS, STEPS, LaunchPlan
from mplearn.course.project.overspending import overspending
from mplearn.course.project.resuming import wrong_resume, wrong_step_count
from mplearn.course.project.sources import REFERENCE, solution_folder
from mplearn.course.project.workload import TinyWorkload
from mplearn.launch.result import Run
from mplearn.wording import count

_MOST_STEPS = 10  # after which a script that ignores `--steps` is stopped
_SYMPTOMS = ("replica_drift", "same_batch")  # hazards for which a wrong step has a nearer cause


@dataclass
class ScriptTrial:
    script: Path
    workload: TinyWorkload
    launch: LaunchPlan
    is_native: bool
    stall: float | None

    def __post_init__(self) -> None:
        self._allowances = Allowances(self.workload, self.launch, self.is_native)
        self._gauges = Gauges(self.workload.config.hidden_size, self._allowances.parameters)

    def verified(self, *flags: object) -> Case:
        """From the first step on, against the hand-out's one-device loop."""
        launch, reference = self.launch, self.workload.flags(STEPS)

        def on_one_rank(recording: StepRecording, **options: Any) -> RecordedRun:
            return record(
                solution_folder() / REFERENCE,
                1,
                reference,
                recording,
                gpus=launch.is_metered,
                **options,
            )

        try:
            records, run, output = self._record(STEPS, flags, measure=launch.is_metered)
        except FAILURES as error:
            return self._case([explained_failure(error, launch, loads_with_dcp=False)])
        expected = on_one_rank(StepRecording(_MOST_STEPS), measure=launch.is_metered)
        judge = judge_of(records, expected.records, on_one_rank, _MOST_STEPS)
        readings, printed = self._gauges.readings, losses.printed_losses(output)
        wrong_steps = [judge] if isinstance(judge, StepFinding) else judge.findings()
        findings = [*self._broken_rules(run, flags)]
        if wrong_steps:
            pairing = None if isinstance(judge, StepFinding) else judge.pairing
            findings.append(self._explained(wrong_steps, pairing, printed))
        if findings or run is None:
            return self._case(findings)
        findings += [Finding.of_hazard(hazard) for hazard in run.hazards if hazard.applies]
        if launch.gpus and (unused := unused_gpus(readings)):
            return self._case([unused])
        one_device = expected.run.usage[0] if expected.run and expected.run.usage else None
        costs = [*self._allowances.spending(run, readings, one_device)]
        findings += filter(None, (overspending(each, self._allowances, readings) for each in costs))
        findings += ignored_flags(readings, launch, self._allowances.stream / launch.microbatches)
        right = losses.printed_losses(expected.output)
        if misprinted := losses.misprinted(right, printed, launch):
            findings.append(misprinted.at("printed losses"))
        return self._case(findings, ["gradients and weights", "printed losses"], costs)

    def resumed(self, saved: int, *flags: object) -> Case:
        """Its weights differ from the reference's by rounding, so `verify` could not find them."""
        try:
            _, run, output = self._record(saved + RESUMED_STEPS, flags)
        except FAILURES as error:
            return self._case([explained_failure(error, self.launch, self.is_native)])
        printed = losses.printed_losses(output)
        wrong = wrong_resume(self.workload, saved, saved + RESUMED_STEPS, printed)
        if wrong is None or wrong.cause == UNKNOWN:
            counts = set().union(*self._gauges.readings.adam_steps.values())
            wrong = wrong_step_count(counts, saved + RESUMED_STEPS) or wrong
        hazards = [Finding.of_hazard(h) for h in (run.hazards if run else ()) if h.applies]
        return self._case([*self._broken_rules(run, flags), *filter(None, [wrong]), *hazards])

    def _record(self, steps: int, flags: Sequence[object], **options: Any) -> RecordedRun:
        launch = self.launch
        return record(
            self.script,
            launch.ranks,
            [*self.workload.flags(steps), *launch.layout_flags, *flags],
            StepRecording(_MOST_STEPS),
            self._gauges,
            watch=True,
            nodes=launch.nodes,
            gpus=launch.gpus,
            stall=self.stall,
            **options,
        )

    def _broken_rules(self, run: Run | None, flags: Sequence[object]) -> Iterator[Finding]:
        if run is not None:
            yield from wrong_apis(
                run, self._gauges.readings, self.launch, self.is_native, bool(flags)
            )
            hazards = (h for h in run.hazards if h.applies and h.kind not in _SYMPTOMS)
            yield from map(Finding.of_hazard, hazards)

    def _explained(
        self, found: Sequence[StepFinding], pairing: Pairing | None, printed: losses.Printed
    ) -> Finding:
        """The first wrong tensor, or an earlier cause that the given model lets us name."""
        workload, launch = self.workload, self.launch
        lead = in_the_projects_terms(found[0], launch)
        if pairing is None or lead.step is None or not lead.tensor.endswith(".grad"):
            return _in_its_step(lead)
        if launch.clips and (explanation := wrong_clipping(workload, launch, pairing, lead.step)):
            return explanation.at(f"step {lead.step}'s gradients")
        if lead.step > 1:
            return _in_its_step(lead)
        stream = ResidualStream(workload, launch, self._gauges.readings)
        if stream.is_known and (difference := stream.first_difference()):
            return difference[1].at(difference[0])
        explanation = losses.wrong_cross_entropy(workload, launch, printed)
        if explanation := explanation or losses.wrong_weighting(workload, launch, pairing):
            return explanation.at("the loss")
        is_right = losses.is_printed(workload.train([1])[0][0], printed.get(1, []))
        if stream.is_known and (explanation := wrong_backward(found, launch, is_right)):
            lead = replace(lead, **explanation._asdict())
        return _in_its_step(lead)

    def _case(
        self, findings: list[Finding], checked: Sequence[str] = (), costs: Sequence[Spent] = ()
    ) -> Case:
        launch, tie = self.launch, "tied" if self.launch.is_tied else "untied"
        options = ["--nodes", str(launch.nodes)] * (launch.nodes > 1)
        options += ["--gpus", "0"] * (not launch.gpus)
        command = [*options, self.script.name, *launch.layout_flags, *self.workload.sizes]
        config = self.workload.config
        premise = (
            f"The check's model has {count(config.num_hidden_layers, 'layer')}, a vocabulary of "
            f"{config.vocab_size} and {tie} embeddings. `Config` in model.py sets those of the tiny "
            "model, and this runs it in the same layout:\n"
            f"  mplearn run -n {launch.ranks} {shlex.join(command)}"
        )
        rows = [(s.name, f"{s.text(max(s.by_rank))} (budget {s.text(s.limit)})") for s in costs]
        return Case(launch.label, findings, list(checked), rows, premise=premise)


def _in_its_step(finding: StepFinding) -> Finding:
    if finding.step is None:
        return finding
    return replace(finding, evidence=f"in step {finding.step}, {finding.evidence}")
