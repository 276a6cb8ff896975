"""Advice on the mistakes that are particular to lesson 10's exercises."""

from collections.abc import Iterator

from mplearn.checking import Case, Finding
from mplearn.checking.judging.budgets import PEAK
from mplearn.course.advice import Advice


def wrapper_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    in_attention = lead.tensor.startswith("attention")
    if in_attention and lead.cause == "extra_all_reduce":
        yield Advice(
            "Attention now does the same work on every rank, on all the tokens, so each rank has "
            "the whole gradient of its parameters already. `call` sums the ranks' gradients, which "
            "is right only where each rank does its own part of the work."
        )
    if lead.tensor.startswith("attention_norm") and lead.kind == "wrong_gradient":
        yield Advice(
            "The output is right, and backward goes wrong on its way out of attention. If each rank "
            "keeps only its own tokens' results, it finds one term of every key's and value's "
            "gradient. Which of lesson 03's two gathers sums such terms?"
        )
    if lead.tensor == PEAK:
        yield Advice(
            "The values are right, but a rank needs too much memory. Only attention has to see "
            "other ranks' tokens. The MLP has the widest activations, and must still run on pieces."
        )


def mlp_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    if lead.tensor == PEAK:
        yield Advice(
            "Each MLP is right, but in a row they keep too much for backward. `F.linear` saves its "
            "input, and here that is the gathered x, with every rank's tokens. Save only this "
            "rank's piece, and gather it again in backward.",
            cause="too_much_saved_for_backward",
        )
    if lead.tensor == "input gradient" and lead.kind in ("wrong_gradient", "partial_gradient"):
        yield Advice(
            "Every rank multiplies all the tokens by its own columns of gate and of up, so it finds "
            "one term of every token's gradient. Backward must add both branches, and then sum over "
            "the ranks as it splits: a reduce-scatter, where `gather_from_group` only takes a piece."
        )
    if lead.kind == "too_much_communication":
        yield Advice(
            f"{lead.advice}\nGate and up read the same x, so they can share each gather and the "
            "reduce-scatter of x's gradient. Give a gather `size=length`, or it makes one more call "
            "to ask for the sizes."
        )
    if lead.kind in ("exception", "mismatch") and "size" in lead.advice:
        yield Advice(
            f"{lead.advice}\nHere x is [sequence, batch, features]: tokens lie along dimension 0."
        )


def norm_mistake(case: Case, lead: Finding) -> Iterator[Advice]:
    layer = lead.tensor.partition(".")[0]
    too_large = lead.cause == "extra_all_reduce"
    if layer in ("first_norm", "last_norm") and too_large:
        yield Advice(
            f"`{layer}` does the same work on every rank, on all the tokens, so each rank had its "
            "whole gradient already. Sum only the norms that see a sharded tensor."
        )
    if layer in ("qkv", "out") and (too_large or lead.kind == "wrong_gradient"):
        yield Advice(
            f"`{layer}` had complete gradients before your function ran. Adding the ranks' "
            "gradients mixes up different pieces, or counts a whole one again. Leave both linear "
            "layers alone.",
            cause="extra_all_reduce",
        )
    if layer in ("query_norm", "key_norm") and lead.kind == "partial_gradient":
        yield Advice(
            f"Each rank found one term of this gradient. `{layer}` sees every token, but does it see "
            "every head? If you did sum it, check that the sum was copied back into `.grad`.",
            cause="replicated_gradient_not_summed",
        )
    if lead.kind == "partial_gradient" and any(case.trace.select(kind="all_reduce")):
        yield Advice(
            f"{lead.advice} If this gradient was in your all-reduce, copy the sum back into `.grad`: "
            "`torch.cat` makes a new tensor."
        )
    if lead.kind == "too_much_communication":
        yield Advice(
            "The gradients are right. Four of these calls are the model's own, and you may add one, "
            "for no more numbers than the norms have. Join the gradients in one flat tensor."
        )
