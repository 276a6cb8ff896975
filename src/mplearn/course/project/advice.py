"""Add what the project knows to the findings of `verify`, and to the error of a failed run."""

from dataclasses import replace

from mplearn.checking.report import UNKNOWN, Finding
from mplearn.checking.verifying.verdict import StepFinding
from mplearn.course.project.milestones import LaunchPlan
from mplearn.errors import DeadlockError, MismatchError, RankError

_ENDS = ("embed_tokens.weight", "lm_head.weight")
_CARRIED_OVER = (
    "The step before it is right. So look at what one step leaves for the next: gradients, buffers, "
    "queues, and copies of the weights."
)
_ADVICE = {
    "other_global_batch": "`--batch` is the global batch, which the DP ranks share among them.",
    "weights_not_copied": "Load the whole model from `--model`, and take each rank's shard from that.",
    "init_differs_on_replicas": "Every rank must load the model from `--model`.",
    "other_samples": "Take each step's global batch from `get_batch`, and shard that.",
    "other_step_count": "Every rank must take one optimizer step for each of `--steps`.",
    "no_optimizer": "Update the weights with `torch.optim.AdamW`, whose steps the check reads.",
    "dropout": "The model has no dropout, and must draw no random numbers.",
}


def in_the_projects_terms(finding: StepFinding, launch: LaunchPlan) -> StepFinding:
    cause, advice = finding.cause, _ADVICE.get(finding.cause, finding.advice)
    if cause == "other_optimizer_setting":
        advice = advice.partition(" on one rank. ")[0] + " in the hand-out. Keep its settings."
    elif cause == "missing_parameter" and finding.parameter in _ENDS and not launch.is_tied:
        advice = (
            "This model's LM head has a weight of its own. Keep both, and tie only by the config."
        )
    elif cause == "tied_gradient_not_summed" and launch.zero:
        advice += " Do that before ZeRO's reduce-scatter, while both copies are still whole."
    elif cause == "mean_instead_of_sum" and launch.microbatches > 1:
        advice += (
            f" There are also {launch.microbatches} microbatches. A loss that is divided by the global "
            "count must not be divided by them too, as torch's schedules do unless `scale_grads=False`."
        )
    elif cause == UNKNOWN and (finding.step or 0) > 1 and finding.tensor.endswith(".grad"):
        advice = _CARRIED_OVER
    return replace(finding, advice=advice)


def explained_failure(
    error: DeadlockError | MismatchError | RankError, launch: LaunchPlan, loads_with_dcp: bool
) -> Finding:
    finding = Finding.of_error(error)
    said = finding.advice.partition("\n\nSharding propagation")[0]  # pages of DTensor's internals
    said = said.replace("--stall", "--timeout")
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
