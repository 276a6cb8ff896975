"""Pass blocks of keys and values round a ring of ranks, in the background."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor

from ..shards import Group, rank_and_size


class Relay:
    """Two buffers that take turns: one is read and sent on, while the next block fills the other.

    A block is [2, batch, key heads, tokens, d], keys then values, or their gradients. That of rank
    r has `sizes[r]` tokens. At first the relay holds an unfilled block of rank `owner`.
    """

    def __init__(
        self, key: Tensor, dtype: torch.dtype, sizes: list[int], owner: int, group: Group
    ) -> None:
        batch, heads, _, width = key.shape
        self._shapes = [(2, batch, heads, tokens, width) for tokens in sizes]
        largest = max(map(math.prod, self._shapes))
        self._held, self._spare = (key.new_empty(largest, dtype=dtype) for _ in range(2))
        self._owner, self._group = owner, group
        self._transfers: list[dist.Work] = []

    @property
    def block(self) -> Tensor:
        """The block in hand. Between `start` and `finish` it may be read, but not changed."""
        return self._view(self._held, self._owner)

    def start(self) -> None:
        """Begin to send this block to the next rank, and to receive the previous rank's."""
        group = self._group
        rank, ranks = rank_and_size(group)
        incoming = self._view(self._spare, self._owner - 1)
        send = dist.P2POp(dist.isend, self.block, group=group, group_peer=(rank + 1) % ranks)
        receive = dist.P2POp(dist.irecv, incoming, group=group, group_peer=(rank - 1) % ranks)
        # As one batch, or on NCCL every rank's receive would queue behind its send.
        self._transfers = dist.batch_isend_irecv([send, receive])

    def finish(self) -> None:
        """Wait, and take the block that has arrived."""
        while self._transfers:
            self._transfers.pop().wait()
        self._held, self._spare, self._owner = self._spare, self._held, self._owner - 1

    def _view(self, buffer: Tensor, owner: int) -> Tensor:
        shape = self._shapes[owner % len(self._shapes)]
        return buffer[: math.prod(shape)].view(shape)
