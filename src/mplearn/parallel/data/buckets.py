"""Parameters that lie end to end in one buffer, so that one call can move them all."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..shards import Group, rank_and_size


def in_buckets(parameters: Iterable[nn.Parameter], limit: float) -> Iterator[list[nn.Parameter]]:
    """Runs of parameters of one dtype. A run ends once it has `limit` bytes."""
    by_dtype: dict[torch.dtype, list[nn.Parameter]] = {}
    for parameter in parameters:
        run = by_dtype.setdefault(parameter.dtype, [])
        run.append(parameter)
        if sum(each.nbytes for each in run) >= limit:
            yield by_dtype.pop(parameter.dtype)
    yield from by_dtype.values()


class Bucket:
    """The parameters become views of `flat`. This rank updates `shard`, which is the part `own` of it.

    ZeRO cuts the buffer evenly, wherever that falls among the parameters. Without it, `own` is all.
    """

    @torch.no_grad()
    def __init__(self, parameters: Sequence[nn.Parameter], group: Group, zero: int) -> None:
        self.parameters, self.group, self.zero = list(parameters), group, zero
        rank, self.ranks = rank_and_size(group)
        ends = list(itertools.accumulate((p.numel() for p in parameters), initial=0))
        self.places = {p: range(*pair) for p, pair in zip(parameters, itertools.pairwise(ends))}
        shards = self.ranks if zero else 1
        size = math.ceil(ends[-1] / shards)  # the buffer is padded to divide
        self.own = slice(rank * size, (rank + 1) * size) if zero else slice(0, size)

        self.flat = parameters[0].new_zeros(size * shards)
        self._views = self.views_of(self.flat)
        for parameter, view in self._views.items():
            parameter.data = view.copy_(parameter)
        if self.ranks > 1:  # replicas must start equal
            dist.broadcast(self.flat, group=group, group_src=0)
        self.shard = self.flat[self.own].clone() if zero == 3 else self.flat[self.own]
        self.is_whole = True
        self._is_filling = False  # meanwhile the parameters still read as NaN
        self._gathering: dist.Work | None = None
        self._nothing = self.flat.new_full((), math.nan)

    def views_of(self, flat: Tensor) -> dict[nn.Parameter, Tensor]:
        return {p: flat[at.start : at.stop].view(p.shape) for p, at in self.places.items()}

    def fragments(self) -> Iterator[tuple[nn.Parameter, range, slice]]:
        """Each parameter that `shard` has some of: which of its elements, and where in `shard`."""
        offset = self.own.start
        for parameter, place in self.places.items():
            start, stop = max(place.start, offset), min(place.stop, self.own.stop)
            if start < stop:
                elements = range(start - place.start, stop - place.start)
                yield parameter, elements, slice(start - offset, stop - offset)

    def holds_its_parameters(self) -> bool:
        """`.to()` and `deepcopy` give a parameter other memory. At stage 3 each gather undoes that."""
        storage = self.flat.untyped_storage()
        return self.zero == 3 or all(p.untyped_storage() is storage for p in self.parameters)

    def start_gathering(self) -> None:
        """Start to fill `flat` with every rank's shard."""
        if self.zero == 3:
            if self.is_whole:
                return
            self.flat.untyped_storage().resize_(self.flat.nbytes)
            self.is_whole, self._is_filling = True, True
        if self.zero and self.ranks > 1:
            gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # its new name
            mine = self.shard if self.zero == 3 else self.shard.clone()  # not a part of the output
            self._gathering = gather(self.flat, mine, group=self.group, async_op=True)
        elif self.zero == 3:
            self.flat.copy_(self.shard)

    def finish_gathering(self) -> None:
        if self._gathering is not None:
            self._gathering.wait()
            self._gathering = None
        if self._is_filling:
            for parameter, view in self._views.items():
                parameter.data = view
            self._is_filling = False

    def release(self) -> None:
        """ZeRO-3: keep only `shard`.

        Autograd has saved views of `flat`, so dropping our own would free nothing. Emptying the
        storage under them does, and they are good again once it has been refilled.
        """
        if self.zero == 3 and self.is_whole:
            self.finish_gathering()
            for parameter in self.parameters:  # reading an emptied storage could crash
                parameter.data = self._nothing.expand(parameter.shape)
            self.flat.untyped_storage().resize_(0)
            self.is_whole = False
