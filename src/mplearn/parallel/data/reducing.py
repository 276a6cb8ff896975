"""Collect a bucket's gradients as backward produces them, and sum them over the ranks."""

from __future__ import annotations

from collections import Counter

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .buckets import Bucket


class Reducer:
    """`grad` ends as the gradient of `bucket.shard`.

    Without ZeRO it takes an all-reduce. With ZeRO a rank needs only its own part of the sum, which is
    a reduce-scatter. From stage 2 on, the whole gradient is dropped as soon as that is done.
    """

    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket
        self.grad: Tensor | None = None
        self.arrivals: Counter[nn.Parameter] = Counter()  # since the last sum
        self._terms: Tensor | None = None  # this rank's, laid out as `bucket.flat` is
        self._views: dict[nn.Parameter, Tensor] = {}
        self._written: set[nn.Parameter] = set()  # those whose part of `_terms` is not stale
        self._summing: tuple[dist.Work | None, Tensor] | None = None

    def is_complete(self, arrivals: int) -> bool:
        return len(self.arrivals) == len(self.bucket.parameters) and (
            min(self.arrivals.values()) >= arrivals
        )

    @torch.no_grad()
    def take(self, parameter: nn.Parameter, weight: Tensor) -> None:
        """Move the parameter's gradient into the buffer, times this rank's share of the batch."""
        assert parameter.grad is not None
        view, grad = self._view_of(parameter), parameter.grad.to_dense()
        if parameter in self._written:
            view.addcmul_(grad, weight)
        else:
            torch.mul(grad, weight, out=view)
        self._written.add(parameter)
        parameter.grad = None

    @torch.no_grad()
    def start(self, weight: Tensor) -> None:
        bucket = self.bucket
        self.finish()
        for parameter in bucket.parameters:
            if parameter.grad is not None:
                self.take(parameter, weight)
            elif parameter not in self._written:  # other ranks may have used it
                self._view_of(parameter).zero_()
        self.arrivals.clear()
        self._written.clear()
        terms = total = self._terms
        assert terms is not None and total is not None
        work = None
        if bucket.ranks > 1 and bucket.zero:
            scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
            total = torch.empty_like(bucket.shard)
            work = scatter(total, terms, group=bucket.group, async_op=True)
        elif bucket.ranks > 1:
            work = dist.all_reduce(terms, group=bucket.group, async_op=True)
        self._summing = work, total
        if bucket.zero >= 2:
            self._terms, self._views = None, {}

    @torch.no_grad()
    def finish(self) -> None:
        if self._summing is None:
            return
        (work, total), self._summing = self._summing, None
        if work is not None:
            work.wait()
        if not self.bucket.zero:
            self.grad = total
            for parameter, view in self._views.items():
                parameter.grad = view if parameter.requires_grad else None
        elif self.grad is not None:
            self.grad += total
        elif self.bucket.zero == 1 and self._terms is not None:  # there is room for it there
            self.grad = self._terms[self.bucket.own].copy_(total)
        else:
            self.grad = total

    @torch.no_grad()
    def begin_step(self) -> None:
        if self._summing is not None:  # left by a step that raised, so its sum is not wanted
            (work, _), self._summing = self._summing, None
            if work is not None:
                work.wait()
        self.arrivals.clear()
        self._written.clear()
        if not self.bucket.zero:
            self._keep_earlier_gradients()
        elif self.bucket.zero == 1 and self.grad is not None:
            self.grad = self.grad.clone()  # it is still wanted, and the buffer will be overwritten

    def _keep_earlier_gradients(self) -> None:
        """They are sums already, so they take no weight, and one rank alone adds them to the next."""
        for parameter in self.bucket.parameters:
            if parameter.grad is not None:
                view = self._view_of(parameter).copy_(parameter.grad)
                if dist.get_rank(self.bucket.group):
                    view.zero_()
                self._written.add(parameter)
                parameter.grad = None

    def _view_of(self, parameter: nn.Parameter) -> Tensor:
        if self._terms is None:
            self._terms = self.bucket.shard.new_empty(self.bucket.flat.shape)
            self._terms[self.bucket.places[self.bucket.parameters[-1]].stop :] = 0  # the padding
            self._views = self.bucket.views_of(self._terms)
        return self._views[parameter]
