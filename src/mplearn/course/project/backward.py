"""Say where to look, for a gradient that is wrong in no known way after a right forward pass."""

from collections.abc import Sequence

from mplearn.checking.verifying.verdict import StepFinding
from mplearn.course.project.milestones import Launch


def where_to_look(found: Sequence[StepFinding], launch: Launch, is_loss_right: bool) -> str:
    """`found` has every wrong gradient of the first step, in the order of backward."""
    wrong = {finding.parameter or "" for finding in found}
    layer = (found[0].parameter or "").rpartition("self_attn.")[0]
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
    advice = "The forward pass and the loss are right, and this is the first wrong gradient in backward. "
    if launch.pp > 1:
        advice += "A stage must pair each gradient that it receives with its oldest microbatch. "
    return advice + (
        "Each collective needs a backward of its own, and the gradient must then be summed over all "
        "the ranks that used this weight, and no others."
    )
