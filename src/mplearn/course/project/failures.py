"""Add what the project knows to the error of a run that did not finish."""

from dataclasses import replace

from mplearn.checking.report import Finding
from mplearn.course.project.milestones import LaunchPlan
from mplearn.errors import DeadlockError, MismatchError, RankError


def explained_failure(
    error: DeadlockError | MismatchError | RankError, launch: LaunchPlan, loads_with_dcp: bool
) -> Finding:
    finding = Finding.of_error(error)
    said = finding.advice.partition("\n\nSharding propagation")[0]  # pages of DTensor's internals
    cause, advice = finding.cause, ""
    if "must have the same mesh" in " ".join(said.split()):
        cause = "dtensors_on_different_meshes"
        advice = (
            "One operator got DTensors from two meshes. A weight that TP leaves alone, such as a "
            "norm's, is on the DP mesh, and the others are on DP × TP. To clip, take one norm for each "
            "mesh, and add their squares (lesson 14)."
        )
    elif loads_with_dcp and isinstance(error, RankError):
        advice = (
            "If this is about the optimizer's state: a key must mean the same on every stage and in "
            "every layout. Use `get_state_dict` and `set_state_dict`, with "
            "`flatten_optimizer_state_dict=True` (lesson 14)."
        )
    elif (
        cause == "shape_mismatch"
        and sum(n > 1 for n in (launch.tp, launch.pp, launch.cp, launch.dp)) > 1
    ):
        advice = (
            "But first check that these ranks belong in one group. On a mesh, a group's ranks must "
            "differ along its own axis, and agree on the others (lesson 13)."
        )
    return replace(finding, advice=f"{said}\n{advice}".strip(), cause=cause)
