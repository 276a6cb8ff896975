"""When different calls meet, the report says what each carries, and gives no advice about buffers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import mplearn
from tests.support import line_of, one_line
from tests.tracing import different_programs as p

pytestmark = pytest.mark.usefixtures("shared_modules")

BUCKET, UNUSED = "DDP's gradient bucket", "no gradient in the last backward pass: experts.1.weight"

# The program, and what its report must say.
ERRORS = [
    (p.a_layer_is_never_used, [UNUSED, "find_unused_parameters"]),
    (p.a_layer_is_frozen_too_late, ["backward pass: experts.0.bias."]),
    (p.one_rank_leaves_a_layer_unused, ["Different calls", BUCKET, "On rank 1, these", UNUSED]),
    (p.unused_in_the_last_step, [BUCKET, UNUSED]),
    (p.uneven_batches, [f"{BUCKET}: experts.0.bias", "rank 0 3 0 3 rank 1 4 0 4", "model.join()"]),
    (p.no_sync_on_one_rank, [BUCKET, "Fix: Under `no_sync()`"]),
    (p.one_rank_skips_backward, [BUCKET, "rank 0 4 0 4 rank 1 4 0 3"]),
    (p.a_metric_in_a_branch, ["communication hook: experts.0.weight", "Fix: First check that"]),
    (p.own_collective_in_join, ["your own all_reduce", line_of(p.own_collective_in_join, "dist.")]),
    (p.validation_on_one_rank, ["buffer broadcast in forward: 1.running_mean", "`model.module`"]),
    (p.ddp_on_one_rank, ["same parameter shapes", "Creating DDP communicates"]),
    (p.gathers_on_one_rank(p.full_tensors), ["'experts.0.weight', inside full_tensor()"]),
    (p.gathers_on_one_rank(p.clip), ["inside clip_grad_norm_()"]),
    (p.gathers_on_one_rank(p.save), ["torch.distributed.checkpoint's save()"]),
    (p.fsdp1_state_dict_on_one_rank, ["parameters of module 0, inside state_dict()"]),
    (p.experts_of_two_sizes, ["module experts.0", "module experts.1"]),
    (p.redistribute_on_one_rank, ["redistribute of [4, 2] from [Shard(dim=0)] to [Replicate()]"]),
    (p.one_stage_takes_another_step, ["pipelining", "`step()`"]),
    (p.a_cut_graph, ["Rank 1 skipped this backward all_to_all", "no input of this forward call"]),
    (p.a_result_that_the_loss_does_not_use, ["as many backward passes", "graph was cut"]),
    (p.an_early_break, ["Different calls"]),
    (p.two_unrelated_conditions, ["Different calls"]),
    (p.a_missing_gradient_of_another_size, ["gradient of experts.1.weight", "is None on some"]),
]
HAZARDS = [
    (p.another_expert, ["parameters of module experts.0", "parameters of module experts.1"]),
    (p.fsdp1_modules_in_another_order, ["module experts.0", "module experts.1"]),
    (p.two_ddp_models_cross, ["DDP model number 2", "in the same order"]),
    (p.none_gradients_are_skipped, ["gradient of experts.0.weight", "of experts.1.weight"]),
    (p.gradients_in_hook_order, ["gradient of experts.0.bias", "Hooks run"]),
    (p.gradients_in_tensor_hooks, ["gradient of experts.0.bias"]),
    (p.forward_meets_backward, ["a part of its backward pass"]),
    (p.backward_passes_cross, ["of different forward calls"]),
    (p.one_rank_is_a_call_ahead, ["mean(100)", "mean(step)"]),
    (p.two_scalars_in_opposite_orders, ["all_reduce(tokens)", "all_reduce(loss)"]),
    *(
        (p.metrics_in_order(reduce), ["'loss'", "'top1'", "sorted()"])
        for reduce in (p.by_items, p.by_values, p.by_keys, p.stacked)
    ),
]
SOUND = [
    p.tied_embeddings,
    p.names_that_depend_on_the_rank,
    p.the_root_takes_turns,
    p.a_rank_without_data_goes_on,
    p.a_helper_decides_who_takes_part,
    p.join_with_a_hook_of_ones_own,
    p.a_parameter_whose_memory_is_freed,
    p.a_join_written_by_hand,
    p.zeros_stand_in_for_ddp,
    p.recomputation,
    p.rank_0_works_first,
    p.backward_on_two_lines,
    p.sorted_metrics,
    p.tasks_in_another_order,
]
FORMS = [
    pytest.param({"processes": False}, id="threads"),
    pytest.param({"processes": True, "gpus": False}, id="processes", marks=pytest.mark.full),
]


def run(program, *args, ranks=2, **options):
    return mplearn.run(lambda: program(dist.get_rank(), *args), ranks, **options)


def says(report, phrases):
    text = one_line(report)
    assert [phrase for phrase in phrases if phrase not in text] == [], report
    assert "pad them" not in text and "empty_like" not in text


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("program", "phrases"), ERRORS)
def test_the_error_says_what_happened(program, phrases, form):
    with pytest.raises(mplearn.Error) as failure:
        run(program, True, **form)
    says(failure.value, phrases)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("program", "phrases"), HAZARDS)
def test_unlike_things_of_one_shape(program, phrases, form):
    (hazard,) = run(program, True, **form).hazards
    assert hazard.kind == "unlike_calls"
    says(hazard, phrases)


@pytest.mark.parametrize(
    "program",
    [program for program, _ in HAZARDS]
    + [pytest.param(program, marks=pytest.mark.full) for program, _ in ERRORS],
)
def test_the_sound_twin_draws_nothing(program):
    assert run(program, False, processes=False).hazards == []


@pytest.mark.parametrize("program", SOUND)
def test_what_is_meant_to_differ_draws_nothing(program):
    assert run(program, processes=False).hazards == []


def test_one_ranks_right_is_anothers_left():
    assert run(p.a_group_for_each_neighbour, ranks=3, processes=False).hazards == []


@pytest.mark.full
@pytest.mark.parametrize(("program", "phrases"), [ERRORS[i] for i in (0, 2, 8, 9, 18)])
def test_real_gloo_gets_the_same_report(program, phrases):
    with pytest.raises(mplearn.Error) as failure:
        run(program, True, backend="gloo")
    says(failure.value, phrases)


def test_a_rebuilt_bucket_is_named_by_what_torch_put_in_it():
    def program(rank):
        model = p.DDP(p.Experts((4, 6, 2)), bucket_cap_mb=1e-4)
        for _ in range(3):
            model(2, 0, 1).backward()
        names = {id(each): name for name, each in model.module.named_parameters()}
        buckets = model.reducer._get_zeros_like_grad_buckets()
        return [[names[id(each)] for each in bucket.parameters()] for bucket in buckets]

    done = run(program, processes=False)
    buckets = done.results[1]
    assert len(buckets) > 1
    assert [event.purpose.names for event in done.trace[1][-len(buckets) :]] == buckets


def test_sync_batch_norm_is_named():
    def program(rank):
        model = nn.Sequential(nn.Linear(4, 4), nn.SyncBatchNorm(4)).cuda()
        for _ in range(2):
            loss = model(torch.randn(2, 4).cuda()).sum()
            if rank == 0:
                loss.backward()

    with pytest.raises(mplearn.DeadlockError) as failure:
        run(program, gpus=True, processes=False)
    says(failure.value, ["batch statistics for module 1", "SyncBatchNorm's gradient statistics"])


def in_two_branches(rank):
    for root in (0, 1):
        if rank == root:
            dist.broadcast(torch.ones(2), root)
        else:
            dist.broadcast(torch.empty(2), root)
    if rank == 0:
        dist.broadcast(torch.ones(3), 0)
    else:
        dist.broadcast(torch.empty(2), 0)


def under_two_conditions(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(3))
    if rank == 1:
        dist.all_reduce(torch.ones(2))


def after_an_early_return(rank):
    if rank == 0:
        return dist.all_reduce(torch.ones(3))
    return dist.all_reduce(torch.ones(2))


@pytest.mark.parametrize("program", [in_two_branches, under_two_conditions, after_an_early_return])
def test_one_call_on_two_lines_keeps_the_advice_about_buffers(program):
    with pytest.raises(mplearn.MismatchError) as failure:
        run(program, processes=False)
    assert failure.value.cause == "shape_mismatch" and "pad them" in one_line(failure.value)
