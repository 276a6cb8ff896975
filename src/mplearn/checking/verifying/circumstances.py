"""Causes that the numbers do not show, and the rest of the run does: its data, dropout, a tie."""

from mplearn.checking.judging.tensor_diff import Comparison
from mplearn.checking.report import UNKNOWN, Explanation, Finding
from mplearn.checking.verifying.pairing import Pairing
from mplearn.checking.verifying.records import TensorHistory
from mplearn.checking.verifying.verdict import StepFinding, not_comparable
from mplearn.wording import format_list


def earlier_cause(pairing: Pairing, step: int, lead: Finding) -> list[StepFinding]:
    """What made the gradients differ before any of them was computed."""
    batches = pairing.batches(step)
    if batches and (difference := batches.difference()):
        return [StepFinding.of(difference.at("the data", batches.ranks), step)]
    if lead.cause != UNKNOWN:
        return []
    taken = [*pairing.reference.at(step), *pairing.run.at(step)]
    if module := next((each.random_module for each in taken if each.random_module), None):
        said = f"{module} draws random numbers, as dropout does, and the gradients differ."
        advice = (
            "One rank and several draw different numbers, so this is no sign of a mistake. Set "
            "dropout to 0 for this check. `mplearn.compare(..., dropout=True)` checks the masks."
        )
        return [not_comparable("dropout", said, advice, step)]
    return []


def in_context(
    pairing: Pairing, step: int, whole: TensorHistory, finding: Finding, c: Comparison
) -> Explanation | None:
    if finding.cause == "detached_graph" and pairing.copies.holdings[whole]:
        advice = (
            "Forward uses another copy of this parameter, which no optimizer has. Make the "
            "optimizer after the model is sharded, wrapped or moved."
        )
        return Explanation("update_not_applied", finding.evidence, advice, finding.kind)
    if finding.cause == "gradient_not_summed" and len(whole.names) > 1:
        advice = (
            f"It is tied ({format_list(whole.names)}), and each copy has the gradient of its own "
            "use only. All-reduce it between the ranks that have a copy (lesson 08)."
        )
        if (
            len({h.history.name for h in pairing.holdings[whole]}) > 1
            or len(c.claims) < pairing.size
        ):
            return Explanation("tied_gradient_not_summed", finding.evidence, advice, finding.kind)
    if finding.cause != UNKNOWN:
        return None
    if step > 1 and c.matches(whole.gradient(step) + whole.gradient(step - 1)):
        said = f"step {step - 1}'s gradient is still in it, on {c.who}."
        advice = "`zero_grad` must clear every gradient, buffer and bucket."
        return Explanation("gradients_not_cleared", said, advice, finding.kind)
    norm = next((each.batch_norm for each in pairing.run.at(step) if each.batch_norm), None)
    if norm and (batches := pairing.batches(step)) and len(batches.shards) > 1:
        advice = (
            f"{norm} normalises by the statistics of each rank's own batch, so the ranks cannot "
            "compute what one device does. That is often accepted. For this check, use "
            "`SyncBatchNorm`, or put the norm in eval mode."
        )
        return Explanation("local_batch_statistics", finding.evidence, advice, finding.kind)
    return None
