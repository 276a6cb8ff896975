"""Answers that learners might give to lesson 04's exercises."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from mplearn.parallel import (
    ColumnParallelLinear,
    ParallelMLP,
    RowParallelLinear,
    all_gather,
    copy_to_group,
    gather_from_group,
    reduce_from_group,
    reduce_scatter,
    split_to_group,
    take_shard,
)
from tests.course.answers import ADVISED


def piece(whole, dim, group):
    return nn.Parameter(take_shard(whole, dim, group))


class ColumnStoredAsLinear(nn.Module):
    def __init__(self, conv, group):
        super().__init__()
        self.group = group
        self.w, self.b = piece(conv.weight.T, 0, group), piece(conv.bias, 0, group)

    def forward(self, x):
        return F.linear(copy_to_group(x, self.group), self.w, self.b)


class ColumnWithAddmm(nn.Module):
    def __init__(self, conv, group):
        super().__init__()
        self.group = group
        rank, n = dist.get_rank(group), dist.get_world_size(group)
        self.w = nn.Parameter(conv.weight.tensor_split(n, 1)[rank].clone())
        self.b = nn.Parameter(conv.bias.tensor_split(n)[rank].clone())

    def forward(self, x):
        rows = copy_to_group(x.flatten(0, -2), self.group)
        return torch.addmm(self.b, rows, self.w).unflatten(0, x.shape[:-1])


class ColumnWithoutCopy(ColumnStoredAsLinear):
    def forward(self, x):
        return F.linear(x, self.w, self.b)


class ColumnThatGathers(ColumnStoredAsLinear):
    def forward(self, x):
        return gather_from_group(super().forward(x), -1, self.group)


class ColumnThatForgetsTheGroup(ColumnStoredAsLinear):
    def forward(self, x):
        return F.linear(copy_to_group(x), self.w, self.b)


class ColumnCutForTheWorld(ColumnStoredAsLinear):
    def __init__(self, conv, group):
        super().__init__(conv, group)
        self.w = piece(conv.weight.T, 0, None)


class ColumnCutLikeLinear(ColumnStoredAsLinear):
    def __init__(self, conv, group):
        super().__init__(conv, group)
        self.w = piece(conv.weight, 0, group)


class ColumnThatKeepsEverything(nn.Module):
    def __init__(self, conv, group):
        super().__init__()
        self.conv, self.group = conv, group

    def forward(self, x):
        return split_to_group(self.conv(x), -1, self.group)


def library_column(conv, group):
    return ColumnParallelLinear.from_conv1d(conv, group=group)


class RowStoredAsLinear(nn.Module):
    def __init__(self, conv, group):
        super().__init__()
        self.group = group
        self.w, self.b = piece(conv.weight.T, 1, group), nn.Parameter(conv.bias.clone())

    def forward(self, x):
        return self.b + reduce_from_group(F.linear(x, self.w), self.group)


class RowWithBiasOnOneRank(RowStoredAsLinear):
    def __init__(self, conv, group):
        super().__init__(conv, group)
        if dist.get_rank(group) != 0:
            self.b = None

    def forward(self, x):
        return reduce_from_group(F.linear(x, self.w, self.b), self.group)


class RowWithBiasInEveryTerm(RowStoredAsLinear):
    def forward(self, x):
        return reduce_from_group(F.linear(x, self.w, self.b), self.group)


class RowWithoutSum(RowStoredAsLinear):
    def forward(self, x):
        return F.linear(x, self.w, self.b)


class RowThatSumsBothWays(RowStoredAsLinear):
    def forward(self, x):
        y = reduce_from_group(F.linear(x, self.w), self.group)
        return copy_to_group(y, self.group) + self.b


class RowThatCopiesItsPiece(RowStoredAsLinear):
    def forward(self, x):
        return super().forward(copy_to_group(x, self.group))


class RowThatGathersItsInput(nn.Module):
    def __init__(self, conv, group):
        super().__init__()
        self.conv, self.group = conv, group

    def forward(self, x):
        return self.conv(gather_from_group(x, -1, self.group))


def library_row(conv, group):
    return RowParallelLinear.from_conv1d(conv, group=group)


class GatedAndFused(nn.Module):
    def __init__(self, mlp, group):
        super().__init__()
        self.group = group
        self.w = nn.Parameter(self.fuse(mlp.gate.weight, mlp.up.weight))
        self.b = nn.Parameter(self.fuse(mlp.gate.bias, mlp.up.bias))
        self.down_w = piece(mlp.down.weight, 1, group)
        self.down_b = nn.Parameter(mlp.down.bias.clone())

    def fuse(self, gate, up):
        return torch.cat([take_shard(gate, 0, self.group), take_shard(up, 0, self.group)])

    def hidden(self, x):
        gate, up = F.linear(copy_to_group(x, self.group), self.w, self.b).chunk(2, -1)
        return F.silu(gate) * up

    def forward(self, x):
        return reduce_from_group(F.linear(self.hidden(x), self.down_w), self.group) + self.down_b


class GatedWithTwoCopies(GatedAndFused):
    def hidden(self, x):
        gate, up = (
            F.linear(copy_to_group(x, self.group), w, b)
            for w, b in zip(self.w.chunk(2), self.b.chunk(2))
        )
        return F.silu(gate) * up


class GatedWithOneBranchCopied(GatedAndFused):
    def hidden(self, x):
        inputs = copy_to_group(x, self.group), x
        gate, up = map(F.linear, inputs, self.w.chunk(2), self.b.chunk(2))
        return F.silu(gate) * up


class GatedWithoutCopy(GatedAndFused):
    def hidden(self, x):
        gate, up = F.linear(x, self.w, self.b).chunk(2, -1)
        return F.silu(gate) * up


class GatedWithBiasInEveryTerm(GatedAndFused):
    def forward(self, x):
        return reduce_from_group(F.linear(self.hidden(x), self.down_w, self.down_b), self.group)


class GatedThatGathersTheHidden(GatedAndFused):
    def __init__(self, mlp, group):
        super().__init__(mlp, group)
        self.down_w, self.down_b = piece(mlp.down.weight, 0, group), piece(mlp.down.bias, 0, group)

    def forward(self, x):
        hidden = all_gather(self.hidden(x), -1, self.group)
        return gather_from_group(F.linear(hidden, self.down_w, self.down_b), -1, self.group)


def not_sharded(full, group):
    return full


class BiasAddedLast(nn.Module):
    def __init__(self, mlp, group):
        super().__init__()
        self.group = group
        self.a, self.a_bias = piece(mlp[0].weight.T, 1, group), piece(mlp[0].bias, 0, group)
        self.b, self.b_bias = piece(mlp[2].weight.T, 0, group), nn.Parameter(mlp[2].bias.clone())

    def term(self, x):
        return F.gelu(copy_to_group(x, self.group) @ self.a + self.a_bias) @ self.b

    def forward(self, x):
        return reduce_from_group(self.term(x), self.group).add(self.b_bias)


class BiasStillInEveryTerm(BiasAddedLast):
    def forward(self, x):
        return reduce_from_group(self.term(x) + self.b_bias, self.group)


class BiasDividedByRanks(BiasAddedLast):
    def forward(self, x):
        share = self.b_bias / dist.get_world_size(self.group)
        return reduce_from_group(self.term(x) + share, self.group)


class BiasUsedOnlyByOneRank(BiasAddedLast):
    def forward(self, x):
        first = dist.get_rank(self.group) == 0
        return reduce_from_group(self.term(x) + (self.b_bias if first else 0), self.group)


class BiasSummedInTwoSteps(BiasAddedLast):
    def forward(self, x):
        piece = reduce_scatter(self.term(x), -1, self.group)
        return gather_from_group(piece, -1, self.group) + self.b_bias


def library_mlp(mlp, group):
    return ParallelMLP.from_sequential(mlp, group)


CORRECT = {
    "conv1d_column": [ColumnStoredAsLinear, ColumnWithAddmm],
    "conv1d_row": [RowStoredAsLinear, RowWithBiasOnOneRank],
    "gated_mlp": [GatedAndFused],
    "repair_bias": [BiasAddedLast],
}

WRONG = {
    "conv1d_column": [
        (ColumnWithoutCopy, "partial_gradient", "input_gradient_not_summed"),
        (ColumnThatGathers, "wrong_output", "wrong_shape"),
        (ColumnThatForgetsTheGroup, "deadlock", "assumes_default_group", "group=group", ADVISED),
        (ColumnCutForTheWorld, "exception", "assumes_default_group"),
        (ColumnCutLikeLinear, "exception", "unknown", ADVISED),
        (ColumnThatKeepsEverything, "too_much_memory", "holds_more_than_its_shard"),
        (library_column, "off_limits", "calls_finished_code"),
    ],
    "conv1d_row": [
        (RowWithBiasInEveryTerm, "repeated_term", "bias_added_on_every_rank", 3),
        (RowWithoutSum, "wrong_output", "output_not_summed"),
        (RowThatSumsBothWays, "scaled_gradient", "extra_all_reduce"),
        (RowThatCopiesItsPiece, "mismatch", "shards_all_reduced"),
        (RowThatGathersItsInput, "too_much_memory", "holds_more_than_its_shard"),
        (library_row, "off_limits", "calls_finished_code"),
    ],
    "gated_mlp": [
        (GatedWithTwoCopies, "too_much_communication", "all_reduce_per_branch"),
        (GatedWithoutCopy, "partial_gradient", "input_gradient_not_summed"),
        (GatedWithOneBranchCopied, "wrong_gradient", "input_gradient_not_summed", ADVISED),
        (GatedWithBiasInEveryTerm, "repeated_term", "bias_added_on_every_rank", "down.bias", 3),
        (GatedThatGathersTheHidden, "too_much_memory", "needless_all_gather"),
        (not_sharded, "too_much_memory", "holds_more_than_its_shard"),
    ],
    "repair_bias": [
        (BiasStillInEveryTerm, "repeated_term", "bias_added_on_every_rank", "2.bias", 3),
        (BiasDividedByRanks, "scaled_gradient", "parameter_divided_by_ranks", 3),
        (BiasUsedOnlyByOneRank, "missing_gradient", "bias_added_on_one_rank"),
        (
            BiasSummedInTwoSteps,
            "too_much_communication",
            "unknown",
            "sent forward",
            "reduce_scatter",
        ),
        (library_mlp, "off_limits", "calls_finished_code"),
    ],
}
