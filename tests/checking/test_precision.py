"""Mixed precision passes with a note, and a mistake under it keeps its cause."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Partial, Shard

import mplearn
from mplearn.checking import Budget
from mplearn.parallel import copy_to_group, reduce_from_group, split_to_group
from tests.checking.handwritten import Block, SplitBlock, assert_lead, randn

BATCH = randn(12, 5), torch.arange(12) % 3


class Classifier(nn.Module):
    def __init__(self, depth=1, width=11):
        super().__init__()
        hidden = [part for _ in range(depth) for part in (nn.ReLU(), nn.Linear(width, width))]
        self.layers = nn.Sequential(nn.Linear(5, width), *hidden, nn.Tanh(), nn.Linear(width, 3))

    def forward(self, x, labels):
        return F.cross_entropy(self.layers(x).float(), labels)


def data_parallel(shard, model=None, **options):
    return mplearn.compare(
        model or Classifier(), shard, BATCH, [2], Shard(0), Partial("avg"), **options
    )


def fsdp2(dtype=torch.bfloat16, reduce_dtype=torch.float32, divide_by=None):
    def shard(full):
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(full, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype))
        if divide_by:
            full.set_gradient_divide_factor(divide_by)
            full.set_force_sum_reduction_for_comms(True)
        return full

    return shard


def assert_rounds(report, dtype):
    assert report, report
    (note,) = report.notes
    assert f"compute in {dtype}" in note and "rounding" in note and "tolerance" in note


def test_fsdp2_with_a_bfloat16_policy():
    assert_rounds(data_parallel(fsdp2()), "bfloat16")
    assert_lead(data_parallel(fsdp2(divide_by=1)), "scaled_gradient", "sum_instead_of_mean")


@pytest.mark.full
def test_a_mistake_smaller_than_the_rounding_fails():
    assert_lead(data_parallel(fsdp2(divide_by=2.01)), "scaled_gradient", "wrong_scale", 0.995)


@pytest.mark.full
def test_rounding_that_flips_relus_and_adams_steps_passes():
    def adam(module):
        return torch.optim.AdamW(module.parameters(), lr=0.01)

    assert_rounds(data_parallel(fsdp2(), Classifier(12, 64), optimizer=adam), "bfloat16")
    assert_rounds(data_parallel(fsdp2(torch.float16, None), gpus=True), "float16")


@pytest.mark.full
@pytest.mark.parametrize("doubled", [False, True])
def test_fsdp1_with_mixed_precision(doubled):
    def shard(full):
        policy = MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
        return FullyShardedDataParallel(full, mixed_precision=policy, device_id=torch.device("cpu"))

    def double(module):
        for parameter in module.parameters():
            parameter.grad *= 1 + doubled

    report = data_parallel(shard, after_backward=double)
    if doubled:
        assert_lead(report, "scaled_gradient", "sum_instead_of_mean")
    else:
        assert_rounds(report, "bfloat16")


@pytest.mark.parametrize(
    ("hook", "dtype"),
    [(default_hooks.bf16_compress_hook, "bfloat16"), (default_hooks.fp16_compress_hook, "float16")],
)
def test_ddps_compression_hooks(hook, dtype):
    def shard(full):
        module = nn.parallel.DistributedDataParallel(full)
        # By its own name, torch refuses the bfloat16 hook where there is no NCCL.
        module.register_comm_hook(None, lambda state, bucket: hook(state, bucket))
        return module

    assert_rounds(data_parallel(shard), dtype)


def averaging(copies_back=True, refuses_float64=False, reduces=True):
    def average(module):
        for parameter in module.parameters():
            small = parameter.grad.bfloat16() / 2
            assert not refuses_float64 or small.dtype == torch.bfloat16
            if reduces:
                dist.all_reduce(small)
            if copies_back:
                parameter.grad.copy_(small)

    return average


@pytest.mark.full
def test_gradients_reduced_in_bfloat16_cost_their_real_bytes():
    sent = 2 * sum(p.numel() for p in Classifier().parameters())
    for limit in sent, sent - 1:
        budget = Budget(backward_bytes=limit)
        report = data_parallel(lambda m: m, after_backward=averaging(), budget=lambda n: budget)  # noqa: B023
        assert [f.kind for f in report.findings] == ["too_much_communication"] * (sent - limit)
    report = data_parallel(lambda m: m, after_backward=averaging(copies_back=False))
    assert_lead(report, "partial_gradient", "gradient_not_averaged")


def test_code_that_insists_on_its_dtype_gets_a_tolerance():
    report = data_parallel(lambda m: m, after_backward=averaging(refuses_float64=True))
    assert_rounds(report, "bfloat16")
    unsummed = averaging(refuses_float64=True, reduces=False)
    report = data_parallel(lambda m: m, after_backward=unsummed)
    assert_lead(report, "partial_gradient", "replicated_gradient_not_summed")
    assert report.findings[0].departure is None and "0.088" in report.advice()


class Autocast(SplitBlock):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(x)


class Upcast(SplitBlock):
    """Its float32 input cannot meet the float64 weights."""

    def forward(self, x):
        return super().forward(x.float())


class NarrowSum(SplitBlock):
    def forward(self, x):
        return x + self.leave(F.linear(self.hidden(x), self.w2).half()).to(x.dtype) + self.b2


def tensor_parallel(kind, **switches):
    return mplearn.compare(Block(), lambda full: kind(full, **switches), randn(7, 6), [2])


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (Autocast, "bfloat16"),
        (Upcast, "float32"),
        pytest.param(NarrowSum, "float16", marks=pytest.mark.full),
    ],
)
def test_casts_inside_a_module(kind, dtype):
    assert_rounds(tensor_parallel(kind), dtype)
    report = tensor_parallel(kind, enter=lambda x: x)
    assert_lead(report, "partial_gradient", "input_gradient_not_summed")
    report = tensor_parallel(kind, enter=lambda x: copy_to_group(copy_to_group(x)))
    assert_lead(report, "scaled_gradient", "extra_all_reduce")


def test_a_wrong_shard_in_bfloat16():
    def shard(full):
        def swapped(module, inputs, y):
            return split_to_group(y.bfloat16().roll(2, 0), 0)

        full.register_forward_hook(swapped)
        return full

    report = mplearn.compare(nn.Linear(5, 3), shard, randn(4, 5), [2], output=Shard(0))
    assert_lead(report, "wrong_slice", "wrong_shard")


def test_what_goes_wrong_only_in_the_narrow_float_fails():
    report = tensor_parallel(NarrowSum, leave=lambda y: reduce_from_group(y * 1e6) / 1e6)
    assert_lead(report, "wrong_output", "too_little_precision", "float16")
    assert report.findings[0].departure is None
    report = tensor_parallel(SplitBlock, enter=lambda x: copy_to_group(x.bfloat16()))
    assert_lead(report, "exception", "unknown", "BFloat16")


def test_a_reference_that_computes_a_layer_in_float32():
    class InFloat32(nn.Linear):
        def forward(self, x):
            return super().forward(x.float())

    assert_rounds(mplearn.compare(InFloat32(5, 3), lambda full: full, randn(4, 5), [2]), "float32")


@pytest.mark.full
def test_a_module_that_is_cast_as_a_whole():
    model = nn.Sequential(nn.Embedding(3, 6), Block())
    assert_rounds(mplearn.compare(model, lambda full: full.bfloat16(), BATCH[1], [2]), "bfloat16")


@pytest.mark.full
def test_garbage_in_the_narrow_float_fails_unless_the_model_itself_magnifies_rounding():
    def reverse_if_narrow(y):
        return reduce_from_group(y if y.dtype == torch.float64 else -9 * y)

    report = tensor_parallel(NarrowSum, leave=reverse_if_narrow)
    assert_lead(report, "wrong_output", "too_little_precision")
    deep = [part for _ in range(40) for part in (nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 32))]
    assert mplearn.compare(nn.Sequential(*deep), fsdp2(), randn(2, 32), [2])
