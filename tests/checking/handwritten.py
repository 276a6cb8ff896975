"""Modules as a user might write them, each with a switch for one mistake."""

import re

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from mplearn.parallel import copy_to_group, reduce_from_group, take_shard
from tests.support import one_line


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_finding(finding, kind, cause, *facts, tensor=None):
    """A fact is the ranks as a tuple, or a number, name or shape in the message. Never a sentence."""
    message = one_line(finding.message)
    assert (finding.kind, finding.cause) == (kind, cause), message
    assert tensor in (None, finding.tensor), message
    for fact in facts:
        if isinstance(fact, tuple):
            assert finding.ranks == fact, message
        elif isinstance(fact, str):
            assert fact in message
        else:
            assert re.search(rf"(?<![\w.]){re.escape(str(fact))}(?!\w)", message), message
    return finding


def assert_lead(report, *expected, tensor=None):
    assert not report
    return assert_finding(report.findings[0], *expected, tensor=tensor)


def sum_gradients(module):
    for parameter in module.parameters():
        dist.all_reduce(parameter.grad)


def piece_of(tensor, dim):
    return nn.Parameter(take_shard(tensor, dim), tensor.requires_grad)


class Block(nn.Module):
    def __init__(self, width=6, hidden=12, p=0.0):
        super().__init__()
        self.norm, self.p = nn.LayerNorm(width), p
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        hidden = F.dropout(self.up(self.norm(x)).tanh(), self.p, self.training)
        return x + F.dropout(self.down(hidden), self.p, self.training)


class SplitBlock(nn.Module):
    def __init__(self, full, enter=copy_to_group, leave=reduce_from_group):
        super().__init__()
        self.ln, self.b2, self.enter, self.leave = full.norm, full.down.bias, enter, leave
        self.w1, self.b1 = piece_of(full.up.weight, 0), piece_of(full.up.bias, 0)
        self.w2 = piece_of(full.down.weight, 1)

    def hidden(self, x):
        return F.linear(self.enter(self.ln(x)), self.w1, self.b1).tanh()

    def forward(self, x):
        return x + self.leave(F.linear(self.hidden(x), self.w2)) + self.b2


def attend(q, k, v, width, **options):
    """q, k and v are [batch, sequence, heads × width]."""
    q, k, v = (x.unflatten(-1, (-1, width)).transpose(1, 2) for x in (q, k, v))
    y = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    return y.transpose(1, 2).flatten(2)
