"""Column- and row-parallel linear layers (Shoeybi et al. 2019, arXiv 1909.08053).

"Column" and "row" refer to W in y = xW + b, which is [in, out]. `nn.Linear` stores W transposed,
and so do these layers: a column layer holds some *rows* of the stored weight.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..collectives import gather_from_group, reduce_from_group, split_to_group
from ..shards import Group
from ..weight_gradients import linear
from .products import copy_and_multiply
from .sequence_parallel import gather_and_multiply, scatter_and_add
from .sharded_linear import ShardedLinear


class ColumnParallelLinear(ShardedLinear):
    """Each rank computes some of the output's features, from the whole input.

    The output stays sharded along its last dimension, ready for a `RowParallelLinear`, unless
    `gather_output` is set. Seed every rank alike, and the weights are those of an `nn.Linear`.

    sections: the sizes of several outputs that are fused in this layer. A rank gets a piece of each.
    sequence_parallel: the input is this rank's tokens, of `length` in all. Without `length`, the
        ranks first exchange their sizes.
    """

    shard_dim = 0

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        gather_output: bool = False,
        sections: Sequence[int] | None = None,
        sequence_parallel: bool = False,
        length: int | None = None,
        group: Group = None,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if gather_output and sections is not None:
            raise ValueError("A gathered output needs no sections. Leave out one of the two.")
        super().__init__(in_features, out_features, bias, group, generator, device, dtype, sections)
        self.gather_output = gather_output
        self.sequence_parallel, self.length = sequence_parallel, length

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias  # [..., in] → [..., out / ranks]
        if self.sequence_parallel:  # lesson 10
            y = gather_and_multiply(x, weight, bias, self.group, self.length, self.postponed)
        else:  # F.linear(copy_to_group(x), weight, bias), with a quicker backward: lesson 05
            y = copy_and_multiply(x, weight, bias, self.group, self.postponed)
        if self.gather_output:
            y = gather_from_group(y, -1, self.group, size=self.out_features)  # [..., out]
        return y


class RowParallelLinear(ShardedLinear):
    """Each rank computes one term of the output, from some of the input's features.

    The input is expected sharded along its last dimension, as a `ColumnParallelLinear` leaves it.
    With `input_is_parallel=False` it is replicated, and the layer takes its own piece.
    With `sequence_parallel` the output is only this rank's tokens.
    Seed every rank alike, and the weights are those of an `nn.Linear`.
    """

    shard_dim = 1

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        input_is_parallel: bool = True,
        sequence_parallel: bool = False,
        group: Group = None,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, group, generator, device, dtype)
        self.input_is_parallel, self.sequence_parallel = input_is_parallel, sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        self._check_width(x)
        if not self.input_is_parallel:
            x = split_to_group(x, -1, self.group)  # [..., in] → [..., in / ranks]
        term = linear(x, self.weight, None, self.postponed)  # [..., in / ranks] → [..., out]
        if self.sequence_parallel:  # lesson 10
            return scatter_and_add(term, self.bias, self.group)
        y = reduce_from_group(term, self.group)
        # The bias comes after the sum. Before it, every rank would add it once.
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def _check_width(self, x: Tensor) -> None:
        expected = self.weight.size(1) if self.input_is_parallel else self.in_features
        if x.size(-1) != expected:
            raise ValueError(
                f"With input_is_parallel={self.input_is_parallel}, this RowParallelLinear takes "
                f"{expected} of its {self.in_features} input features, but it got {x.size(-1)}. "
                "Pass True for this rank's piece of the input, and False for the whole."
            )
