"""Data parallelism (DP): each replica has the same weights, and other rows of the batch.

Each rank divides the sum of its tokens' losses by the count of targets in the *global* batch. So the
ranks' gradients are partial sums of the gradient of the mean loss, whatever their own counts are.
"""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from mesh import divide


def shard_batch(batch: Tensor, group: ProcessGroup) -> Tensor:
    return batch.split(divide(len(batch), group.size(), "sequences"))[group.rank()]


def all_reduce_gradients(parameters: Iterable[nn.Parameter], group: ProcessGroup) -> None:
    """Sum the gradients over the group. They share one bucket, since each collective has a latency."""
    grads = [parameter.grad for parameter in parameters]
    if group.size() == 1 or not grads:
        return
    bucket = torch.cat([grad.flatten() for grad in grads])
    dist.all_reduce(bucket, group=group)
    for grad, total in zip(grads, bucket.split([grad.numel() for grad in grads])):
        grad.copy_(total.view_as(grad))
