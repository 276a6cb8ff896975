"""Explain the first step's wrong gradients, when its forward pass is right."""

from collections.abc import Sequence

from mplearn.checking.report import UNKNOWN, Explanation
from mplearn.checking.verifying.verdict import StepFinding
from mplearn.course.project.milestones import LaunchPlan


def wrong_backward(
    found: Sequence[StepFinding], launch: LaunchPlan, is_loss_right: bool
) -> Explanation | None:
    """`found` has every wrong gradient, in the order of backward. None keeps `verify`'s words."""
    lead, wrong = found[0], {finding.parameter or "" for finding in found}
    said, kind = lead.evidence, lead.kind
    is_partial_norm = lead.cause == "gradient_not_summed" and "norm" in (lead.parameter or "")
    if is_partial_norm and launch.tp > 1 and launch.dp * launch.cp == 1:
        if launch.sequence_parallel and all("norm" in name for name in wrong):
            advice = (
                "With SP, a norm sees only this rank's tokens. All-reduce the norms' gradients over "
                "the TP ranks, once per step (lesson 10)."
            )
            return Explanation("replicated_gradient_not_summed", said, advice, kind)
        if not launch.sequence_parallel:
            advice = (
                "The column-parallel linears after this norm give each rank only a partial sum of "
                "their input's gradient. Megatron's f is missing after the norm (lessons 03 and 04)."
            )
            return Explanation("input_gradient_not_summed", said, advice, kind)
    if lead.cause != UNKNOWN:
        return None
    return Explanation(UNKNOWN, said, _where_to_look(lead, wrong, launch, is_loss_right), kind)


def _where_to_look(
    lead: StepFinding, wrong: set[str], launch: LaunchPlan, is_loss_right: bool
) -> str:
    layer = (lead.parameter or "").rpartition("self_attn.")[0]
    if launch.cp > 1 and layer and f"{layer}self_attn.o_proj.weight" not in wrong:
        advice = "The forward pass is right, and so is backward down to this attention's output. "
        if f"{layer}self_attn.q_proj.weight" in wrong:
            return advice + (
                "Each block's backward needs that block's k and v, its mask, and the output and LSE of "
                "all blocks together (lesson 11)."
            )
        return advice + (
            "∇q is right too. A block's ∇k and ∇v must collect every rank's part, and end on the rank "
            "that owns the block. Round a ring, that takes n hops (lesson 11)."
        )
    if not is_loss_right:
        return (
            "The forward pass is right up to the last norm, but the printed loss is not. Check the LM "
            "head, the loss, and that the labels are sharded as the tokens are."
        )
    if launch.pp > 1 and not launch.is_tied and lead.parameter == "lm_head.weight":
        return (
            "The loss is right. This LM head is not tied, so check that no other stage adds to it."
        )
    rules = {
        "The forward pass and the loss are right, and this is backward's first wrong gradient.": True,
        "A stage must pair each gradient that arrives with its oldest microbatch.": launch.pp > 1,
        "The backward of Megatron's f must sum over the TP ranks, and that of g must not.": launch.tp
        > 1,
        "A gradient must be summed once over the ranks that used its weight on other tokens.": (
            launch.dp * launch.cp > 1 or launch.sequence_parallel
        ),
    }
    return " ".join(rule for rule, applies in rules.items() if applies)
