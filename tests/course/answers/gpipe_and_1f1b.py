"""Answers that learners might give to lesson 08's exercises."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from mplearn.parallel.pipeline import Pipeline, Schedule, build_schedule, time_schedule
from tests.course.answers import ADVISED


def share_of_rows(logits, targets, sizes):
    return F.cross_entropy(logits, targets) * len(targets) / sum(sizes)


class ByHand:
    """The parts of a GPipe step. Most answers differ only in how they put them together."""

    def __init__(self, stage, x, targets, sizes, group, loss=share_of_rows):
        self.stage, self.sizes, self.group, self.loss = stage, sizes, group, loss
        self.r, self.first, self.last = dist.get_rank(group), x is not None, targets is not None
        self.x = dict(enumerate(x.split(sizes))) if self.first else {}
        self.targets = targets.split(sizes) if self.last else None
        self.y, self.all = {}, range(len(sizes))

    def receive(self, i, width, towards):
        buffer = next(self.stage.parameters()).new_empty(self.sizes[i], width)
        dist.recv(buffer, group=self.group, group_src=self.r + towards)
        return buffer

    def send(self, tensor, towards):
        dist.send(tensor, group=self.group, group_dst=self.r + towards)

    def fetch(self, i):
        if i not in self.x:
            self.x[i] = self.receive(i, self.stage.in_features, -1).requires_grad_()

    def forward(self, i):
        self.fetch(i)
        self.y[i] = self.stage(self.x[i])
        if self.last:
            self.y[i] = self.loss(self.y[i], self.targets[i], self.sizes)
        else:
            self.send(self.y[i].detach(), 1)

    def backward(self, i):
        self.y[i].backward(None if self.last else self.receive(i, self.stage.out_features, 1))
        if not self.first:
            self.send(self.x[i].grad, -1)

    def total(self):
        return sum(loss.item() for loss in self.y.values()) if self.last else None

    def gpipe(self):
        for i in self.all:
            self.forward(i)
        for i in reversed(self.all):
            self.backward(i)
        return self.total()


def gpipe_backwards_in_reverse(*args):
    return ByHand(*args).gpipe()


def gpipe_without_waiting_for_sends(*args):
    work, handles = ByHand(*args), []
    work.send = lambda tensor, towards: handles.append(
        dist.isend(tensor, group=work.group, group_dst=work.r + towards)
    )
    loss = work.gpipe()
    for handle in handles:
        handle.wait()
    return loss


def gpipe_with_a_mean_of_means(*args):
    return ByHand(*args, lambda y, t, sizes: F.cross_entropy(y, t) / len(sizes)).gpipe()


def gpipe_that_never_divides(*args):
    return ByHand(*args, lambda y, t, sizes: F.cross_entropy(y, t)).gpipe()


def gpipe_that_divides_only_the_report(*args):
    work = ByHand(*args, lambda y, t, sizes: F.cross_entropy(y, t, reduction="sum"))
    loss = work.gpipe()
    return loss and loss / sum(work.sizes)


def gpipe_that_averages_the_report(*args):
    work = ByHand(*args)
    loss = work.gpipe()
    return loss and loss / len(work.sizes)


def one_microbatch_at_a_time(*args):
    work = ByHand(*args)
    for i in work.all:
        work.forward(i)
        work.backward(i)
    return work.total()


def the_whole_batch_at_once(stage, x, targets, sizes, group):
    return ByHand(stage, x, targets, [sum(sizes)], group).gpipe()


def gpipe_that_receives_everything_first(*args):
    work = ByHand(*args)
    for i in work.all:
        work.fetch(i)
    return work.gpipe()


def gpipe_with_one_backward_on_the_last_rank(*args):
    work = ByHand(*args)
    if not work.last:
        return work.gpipe()
    for i in work.all:
        work.forward(i)
    sum(work.y.values()).backward()
    for i in reversed(work.all):
        work.send(work.x[i].grad, -1)
    return work.total()


def gpipe_whose_last_rank_turns_round_at_once(*args):
    work = ByHand(*args)
    return one_microbatch_at_a_time(*args) if work.last else work.gpipe()


def gpipe_without_requires_grad(*args):
    work = ByHand(*args)
    work.fetch = lambda i: (
        work.first or work.x.update({i: work.receive(i, work.stage.in_features, -1)})
    )
    return work.gpipe()


def gpipe_that_clears_the_gradients(*args):
    work = ByHand(*args)
    backward = work.backward
    work.backward = lambda i: (work.stage.zero_grad(), backward(i))
    return work.gpipe()


def gpipe_whose_first_rank_goes_back_in_another_order(stage, x, targets, sizes, group):
    work = ByHand(stage, x, targets, sizes, group)
    if work.first and sizes[1] == sizes[2]:  # equal shapes, so no backend objects
        backward = work.backward
        work.backward = lambda i: backward({1: 2, 2: 1}.get(i, i))
    return work.gpipe()


def gpipe_with_group_ranks_as_peers(*args):
    work = ByHand(*args)
    work.send = lambda tensor, towards: dist.send(tensor, work.r + towards, work.group)
    return work.gpipe()


def library_gpipe(stage, x, targets, sizes, group):
    schedule = build_schedule("gpipe", dist.get_world_size(group), len(sizes))
    return Pipeline(stage, schedule, group).step(
        x, targets, torch.nn.CrossEntropyLoss(reduction="sum")
    )


def steps_of(warm_up, m):
    steps = [("F", i) for i in range(warm_up)]
    for i in range(m):
        steps += [("F", warm_up + i)] * (warm_up + i < m) + [("BW", i)]
    return steps


def in_one_order(worker, r, p, m, warm_up=lambda r, p, m: min(p - 1 - r, m)):
    rows = [[(kind, q, i) for kind, i in steps_of(warm_up(q, p, m), m)] for q in range(p)]
    timing, line = time_schedule(Schedule(rows)), []
    for q, row in enumerate(rows):
        for (kind, _, i), start, end in zip(row, timing.starts[q], timing.ends[q]):
            what, to = ("activation", q + 1) if kind == "F" else ("gradient", q - 1)
            if q == r:
                line += [(start, p, kind, i), (end, q, f"send_{what}", i)]
            elif to == r:
                line.append((end, q, f"receive_{what}", i))
    for *_, action, i in sorted(line):
        if action in ("F", "BW"):
            (worker.forward if action == "F" else worker.backward)(i)
        else:
            worker.transfer(**{action: i})


def each_transfer_beside_its_step(worker, steps):
    for kind, i in steps:
        what = "activation" if kind == "F" else "gradient"
        worker.transfer(**{f"receive_{what}": i})
        (worker.forward if kind == "F" else worker.backward)(i)
        worker.transfer(**{f"send_{what}": i})


def everybody_sends_first(worker, r, p, m):
    each_transfer_beside_its_step(worker, steps_of(min(p - 1 - r, m), m))


def gpipe_again(worker, r, p, m):
    each_transfer_beside_its_step(worker, steps_of(m, m))


def no_warm_up(worker, r, p, m):
    each_transfer_beside_its_step(worker, steps_of(0, m))


def warm_up_one_too_long(worker, r, p, m):
    in_one_order(worker, r, p, m, lambda r, p, m: min(p - r, m))


def paired(worker, m, warm_up, cool_down=True, looks_too_far=False):
    for i in range(warm_up):
        each_transfer_beside_its_step(worker, [("F", i)])
    if warm_up < m:
        worker.transfer(receive_activation=warm_up)
    for i in range(warm_up, m):
        worker.forward(i)
        worker.transfer(send_activation=i, receive_gradient=i - warm_up)
        worker.backward(i - warm_up)
        following = i + 1 if i + 1 < m or looks_too_far else None
        worker.transfer(send_gradient=i - warm_up, receive_activation=following)
    if cool_down:
        each_transfer_beside_its_step(worker, [("BW", i) for i in range(m - warm_up, m)])


def warm_up_longer_than_the_batch(worker, r, p, m):
    paired(worker, m, p - 1 - r)


def no_cool_down(worker, r, p, m):
    paired(worker, m, min(p - 1 - r, m), cool_down=False)


def receives_one_input_too_many(worker, r, p, m):
    paired(worker, m, min(p - 1 - r, m), looks_too_far=True)


def steps_without_transfers(worker, r, p, m):
    for kind, i in steps_of(min(p - 1 - r, m), m):
        (worker.forward if kind == "F" else worker.backward)(i)


def other_end(group):
    return dist.get_global_rank(group, dist.get_world_size(group) - 1 - dist.get_rank(group))


def added_up_by_the_first(weight, group, send_back=True):
    if weight is None or dist.get_world_size(group) == 1:
        return
    if dist.get_rank(group) == 0:
        term = torch.empty_like(weight)
        dist.recv(term, other_end(group), group)
        weight.grad = weight.grad + term
        if send_back:
            dist.send(weight.grad, other_end(group), group)
    else:
        dist.send(weight.grad, other_end(group), group)
        if send_back:
            dist.recv(weight.grad, other_end(group), group)


def left_untied(weight, group):
    pass


def only_the_first_gets_the_sum(weight, group):
    added_up_by_the_first(weight, group, send_back=False)


def averaged(weight, group):
    added_up_by_the_first(weight, group)
    if weight is not None:
        weight.grad /= 2


def both_ends_send_first(weight, group):
    if weight is not None:
        term = torch.empty_like(weight)
        dist.send(weight.grad, other_end(group), group)
        dist.recv(term, other_end(group), group)
        weight.grad += term


def both_ends_isend_first(weight, group):
    if weight is not None:
        term, peer = torch.empty_like(weight), other_end(group)
        for handle in [dist.isend(weight.grad, peer, group), dist.irecv(term, peer, group)]:
            handle.wait()
        weight.grad += term


def all_reduce_without_the_middle(weight, group):
    if weight is not None:
        dist.all_reduce(weight.grad, group=group)


def a_group_that_only_the_ends_make(weight, group):
    if weight is not None:
        dist.all_reduce(weight.grad, group=dist.new_group([dist.get_rank(), other_end(group)]))


def count_of(targets):
    return (targets >= 0).sum()


def token_losses(logits, targets, i):
    return F.cross_entropy(logits.transpose(1, 2), targets[i], reduction="none")


def summed_token_by_token(logits, targets, i):
    return token_losses(logits, targets, i).sum() / count_of(torch.cat(targets))


def own_mean(logits, targets, i):
    return F.cross_entropy(logits.transpose(1, 2), targets[i])


def mean_over_microbatches(logits, targets, i):
    return own_mean(logits, targets, i) / len(targets)


def mean_weighted_by_rows(logits, targets, i):
    return own_mean(logits, targets, i) * len(targets[i]) / sum(map(len, targets))


def mean_weighted_by_count(logits, targets, i):
    return own_mean(logits, targets, i) * count_of(targets[i]) / count_of(torch.cat(targets))


def padding_in_the_divisor(logits, targets, i):
    return token_losses(logits, targets, i).sum() / torch.cat(targets).numel()


def divided_by_microbatches_too(logits, targets, i):
    return summed_token_by_token(logits, targets, i) / len(targets)


CORRECT = {
    "gpipe_step": [gpipe_backwards_in_reverse, gpipe_without_waiting_for_sends],
    "one_f_one_b_order": [in_one_order],
    "tied_embeddings": [added_up_by_the_first],
    "repair_loss_scale": [summed_token_by_token],
}

WRONG = {
    "gpipe_step": [
        (gpipe_with_a_mean_of_means, "reweighted_loss", "mean_of_microbatch_means"),
        (gpipe_that_never_divides, "reweighted_loss", "sum_of_microbatch_means"),
        (gpipe_that_divides_only_the_report, "scaled_gradient", "sum_instead_of_mean"),
        (gpipe_that_averages_the_report, "wrong_output", "divided_twice"),
        (one_microbatch_at_a_time, "wrong_order", "warm_up_too_short"),
        (the_whole_batch_at_once, "wrong_order", "batch_not_microbatched", 1),
        (gpipe_that_receives_everything_first, "wrong_order", "unknown", "predicted time"),
        (gpipe_with_one_backward_on_the_last_rank, "wrong_order", "send_too_late"),
        (gpipe_whose_last_rank_turns_round_at_once, "deadlock", "p2p_cycle", ADVISED),
        (gpipe_without_requires_grad, "exception", "missing_requires_grad"),
        (gpipe_that_clears_the_gradients, "reweighted_loss", "accumulated_gradient_lost"),
        (
            gpipe_whose_first_rank_goes_back_in_another_order,
            "wrong_gradient",
            "unknown",
            "stages.0.linear.bias.grad",
            ADVISED,
        ),
        (gpipe_with_group_ranks_as_peers, "exception", "assumes_default_group"),
        (library_gpipe, "off_limits", "calls_finished_code"),
    ],
    "one_f_one_b_order": [
        (everybody_sends_first, "deadlock", "p2p_cycle", ADVISED),
        (warm_up_longer_than_the_batch, "interface", "surplus_send"),
        (gpipe_again, "too_much_memory", "too_many_in_flight", 5, 3),
        (warm_up_one_too_long, "too_much_memory", "too_many_in_flight", 4, 3),
        (no_warm_up, "wrong_order", "warm_up_too_short"),
        (no_cool_down, "interface", "action_missing"),
        (receives_one_input_too_many, "interface", "microbatch_out_of_range"),
        (steps_without_transfers, "interface", "action_too_early"),
    ],
    "tied_embeddings": [
        (left_untied, "partial_gradient", "tied_gradient_not_summed"),
        (averaged, "scaled_gradient", "mean_instead_of_sum"),
        (only_the_first_gets_the_sum, "wrong_gradient", "tied_gradient_summed_on_one_rank"),
        (both_ends_send_first, "deadlock", "p2p_cycle", ADVISED),
        (both_ends_isend_first, "hazard", "ordering"),
        (all_reduce_without_the_middle, "deadlock", "missing_collective", ADVISED),
        (a_group_that_only_the_ends_make, "hazard", "group_creation", 1),
    ],
    "repair_loss_scale": [
        (own_mean, "reweighted_loss", "sum_of_microbatch_means"),
        (mean_over_microbatches, "reweighted_loss", "mean_of_microbatch_means"),
        (mean_weighted_by_rows, "reweighted_loss", "padding_in_microbatch_weights"),
        (mean_weighted_by_count, "wrong_output", "mean_of_no_tokens"),
        (padding_in_the_divisor, "wrong_output", "padding_in_token_count"),
        (divided_by_microbatches_too, "wrong_output", "divided_twice"),
    ],
}
