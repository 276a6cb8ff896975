"""Answers to lesson 03. Each is a forward step and a backward step, made into a Function."""

import torch
import torch.distributed as dist

from mplearn import parallel
from tests.course.answers import ADVISED


def function(forward, backward):
    """Both steps take `(tensor, dim, group)`. Where `apply` has no dim, they get None."""

    class Answer(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, *rest):
            ctx.rest = rest
            return forward(x, *(None, *rest)[-2:])

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *(None, *ctx.rest)[-2:]), *(None for _ in ctx.rest)

    Answer.__name__ = f"{forward.__name__}-{backward.__name__}"
    return Answer


def identity(x, dim, group):
    return x.view_as(x)


def add_up(x, dim, group):
    total = x.new_empty(x.shape).copy_(x)
    dist.all_reduce(total, group=group)
    return total


def add_up_in_two_steps(x, dim, group):
    return join(add_and_cut(x.flatten(), 0, group), 0, group).view(x.shape).clone()


def keep_piece(x, dim, group):
    size = x.size(dim) // dist.get_world_size(group)
    return x.narrow(dim, size * dist.get_rank(group), size)


def gathered(x, group):
    pieces = x.new_empty(dist.get_world_size(group), *x.shape)
    dist.all_gather(list(pieces), x.contiguous(), group=group)
    return list(pieces)


def join(x, dim, group):
    return torch.cat(gathered(x, group), dim)


def add_and_cut(x, dim, group):
    """A reduce-scatter, as one reduce for each piece."""
    members = dist.get_process_group_ranks(group)
    pieces = [p.new_empty(p.shape).copy_(p) for p in x.tensor_split(len(members), dim)]
    for member, piece in zip(members, pieces):
        dist.reduce(piece, dst=member, group=group)
    return pieces[dist.get_rank(group)]


# Mistakes.


def average(x, dim, group):
    return add_up(x, dim, group) / dist.get_world_size(group)


def add_up_in_place(x, dim, group):
    x = x.contiguous()
    dist.all_reduce(x, group=group)
    return x


def add_up_a_plain_clone(x, dim, group):
    total = x.clone()
    dist.all_reduce(total, group=group)
    return total


def add_up_over_the_world(x, dim, group):
    return add_up(x, dim, None)


def add_up_by_gathering(x, dim, group):
    return sum(gathered(x, group))


def keep_first_piece(x, dim, group):
    return x.chunk(dist.get_world_size(group), dim)[0]


def keep_piece_by_world_rank(x, dim, group):
    n = dist.get_world_size(group)
    return x.chunk(n, dim)[dist.get_rank() % n]


def pad(x, dim, group):
    me, n = dist.get_rank(group), dist.get_world_size(group)
    return torch.cat([x if r == me else torch.zeros_like(x) for r in range(n)], dim)


def pad_and_add_up(x, dim, group):
    return add_up(pad(x, dim, group), dim, group)


def repeat(x, dim, group):
    return torch.cat([x] * dist.get_world_size(group), dim)


def join_along_rows(x, dim, group):
    return join(x, 0, group)


def add_up_then_cut(x, dim, group):
    return keep_piece(add_up(x, dim, group), dim, group)


def scatter_into_own_piece(x, dim, group):
    pieces = list(x.chunk(dist.get_world_size(group), dim))
    mine = pieces[dist.get_rank(group)]
    dist.reduce_scatter(mine, pieces, group=group)
    return mine


class ForgetsNone(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx, grad):
        return add_up(grad, None, ctx.group)


def borrowed(x, dim, group):
    return parallel.split_to_group(x, dim, group)


CORRECT = {
    "copy_to_group": [function(identity, add_up), function(identity, add_up_in_two_steps)],
    "reduce_from_group": [function(add_up, identity), function(add_up_in_two_steps, identity)],
    "split_to_group": [function(keep_piece, join)],
    "gather_from_group": [function(join, keep_piece)],
    "all_gather": [function(join, add_and_cut)],
    "reduce_scatter": [function(add_and_cut, join)],
}

OVER = "too_much_communication"

WRONG = {
    "copy_to_group": [
        (function(identity, identity), "partial_gradient", "input_gradient_not_summed", 3),
        (function(identity, average), "scaled_gradient", "mean_instead_of_sum"),
        (function(identity, add_up_in_place), "interface", "gradient_overwritten"),
        (function(identity, add_up_a_plain_clone), "hazard", "not_contiguous"),
        (
            function(identity, add_up_over_the_world),
            "deadlock",
            "assumes_default_group",
            "all_reduce",
            ADVISED,
        ),
        (function(identity, add_up_by_gathering), OVER, "unknown", "sent backward"),
        (ForgetsNone, "exception", "unknown", "RuntimeError"),
        (parallel.copy_to_group, "off_limits", "calls_finished_code"),
    ],
    "reduce_from_group": [
        (function(add_up, add_up), "scaled_gradient", "extra_all_reduce", ADVISED),
        (function(add_up, average), OVER, "unknown", "sent backward"),
        (function(add_up_in_place, identity), "changed_input", "input_overwritten"),
        (function(identity, identity), "wrong_output", "output_not_summed"),
        (parallel.reduce_from_group, "off_limits", "calls_finished_code"),
    ],
    "split_to_group": [
        (function(keep_piece, pad), "partial_gradient", "gradient_not_gathered"),
        (function(keep_piece_by_world_rank, join), "wrong_slice", "assumes_default_group"),
        (function(keep_piece, pad_and_add_up), OVER, "unknown", "sent backward"),
        (borrowed, "off_limits", "calls_finished_code"),
    ],
    "gather_from_group": [
        (function(join, add_and_cut), "scaled_gradient", "extra_all_reduce", ADVISED),
        (function(join, keep_first_piece), "wrong_slice", "wrong_shard"),
        (function(join_along_rows, keep_piece), "interface", "wrong_shape"),
        (function(pad_and_add_up, keep_piece), OVER, "unknown", "sent forward"),
        (parallel.gather_from_group, "off_limits", "calls_finished_code"),
    ],
    "all_gather": [
        (function(join, keep_piece), "wrong_gradient", "input_gradient_not_summed", ADVISED),
        (function(join, scatter_into_own_piece), "interface", "gradient_overwritten"),
        (function(join, add_up_then_cut), OVER, "unknown", "sent backward"),
        (parallel.all_gather, "off_limits", "calls_finished_code"),
    ],
    "reduce_scatter": [
        (function(add_and_cut, pad), "partial_gradient", "gradient_not_gathered"),
        (function(add_and_cut, repeat), "wrong_slice", "wrong_element_order"),
        (function(add_up_then_cut, join), OVER, "unknown", "sent forward"),
        (parallel.reduce_scatter, "off_limits", "calls_finished_code"),
    ],
}
