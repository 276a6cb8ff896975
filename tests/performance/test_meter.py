"""FLOPs and memory against closed forms. A float32 is 4 bytes."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils import _python_dispatch
from torch.utils.checkpoint import checkpoint

import mplearn
from mplearn.parallel import ParallelMLP
from mplearn.performance import restart_measuring

devices = pytest.mark.parametrize("device", ["cpu", "meta"])


def usage_of(fn, *args, ranks=1):
    done = mplearn.run(fn, ranks, args, measure=True)
    assert done.hazards == []
    return done.usage[0] if ranks == 1 else done.usage


@devices
def test_a_matrix_product(device):
    def multiply():
        a = torch.ones(3, 5, device=device, requires_grad=True)
        b = torch.ones(5, 7, device=device, requires_grad=True)
        (a @ b).backward(torch.ones(3, 7, device=device))

    used = usage_of(multiply)
    assert (used.forward_flops, used.backward_flops, used.flops) == (210, 420, 630)
    assert used.saved_bytes == 4 * (15 + 35)
    assert used.peak_bytes == 2 * 4 * (15 + 35 + 21)  # each matrix and its gradient


@pytest.mark.parametrize(
    ("product", "flops"),
    [
        (lambda: torch.ones(2, 3, 5) @ torch.ones(2, 5, 7), 2 * 2 * 3 * 5 * 7),
        (lambda: torch.ones(3, 5) @ torch.ones(5), 2 * 3 * 5),
        (lambda: torch.ones(5) @ torch.ones(5), 2 * 5),
        (lambda: torch.einsum("ij,kj->ik", torch.ones(3, 5), torch.ones(7, 5)), 210),
        (lambda: torch.ones(3, 7).addmm_(torch.ones(3, 5), torch.ones(5, 7)), 210),
        (lambda: torch.mm(torch.ones(3, 5), torch.ones(5, 7), out=torch.ones(3, 7)), 210),
        (lambda: nn.Conv2d(4, 6, 3, groups=2)(torch.ones(1, 4, 5, 5)), 2 * (6 * 9) * (2 * 9)),
        (lambda: nn.ConvTranspose1d(4, 6, 3)(torch.ones(1, 4, 5)), 2 * (4 * 5) * (6 * 3)),
        (lambda: torch.ones(9).exp().sum(), 0),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_form_of_product_counts(product, flops, mode):
    def compute():
        with mode():
            product()

    assert usage_of(compute).flops == flops


def test_a_convolution_costs_twice_as_much_backward():
    def step():
        nn.Conv1d(4, 6, 3)(torch.ones(2, 4, 9, requires_grad=True)).sum().backward()

    used = usage_of(step)
    assert used.backward_flops == 2 * used.forward_flops == 4 * (2 * 6 * 7) * (4 * 3)


def test_views_count_once_and_freed_memory_stops_counting():
    def allocate():
        x = torch.zeros(100)
        piece = x[:1].view(1, 1).T
        del x
        torch.zeros(50)
        del piece
        torch.tensor([1.0, 2.0]).resize_(10)

    assert usage_of(allocate).live_bytes == [0, 400, 600, 0, 8, 40, 0]


@devices
def test_resizing_a_storage_counts(device):
    def resize():
        x = torch.zeros(100, device=device)
        x.untyped_storage().resize_(0)
        x.untyped_storage().resize_(800)

    assert usage_of(resize).live_bytes == [0, 400, 0, 800, 0]


def test_arguments_count_but_the_simulators_copies_do_not():
    def exchange(x):
        dist.all_reduce(x)
        dist.broadcast(x, 0, async_op=True).wait()
        dist.all_gather([torch.empty_like(x) for _ in range(3)], x)
        return x

    for used in usage_of(exchange, torch.ones(100), ranks=3):
        assert (used.peak_bytes, used.flops) == (4 * 400, 0)


def test_set_up_can_be_left_out_but_what_it_leaves_still_counts():
    def step():
        weight = (torch.ones(100, 100) @ torch.ones(100, 100))[:2].clone()
        restart_measuring()
        weight @ weight.T

    used = usage_of(step)
    assert (used.flops, used.peak_bytes) == (2 * 2 * 100 * 2, 800 + 16)
    assert mplearn.run(step, 1).usage is None


def mlp_step(device, tokens=8, width=12, hidden=48):
    mlp = ParallelMLP(width, [hidden], width, bias=False, device=device)
    x = torch.ones(tokens, width, device=device, requires_grad=True)
    restart_measuring()
    mlp(x).sum().backward()


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_a_tensor_parallel_mlp(ranks):
    on_cpu, on_meta = (mplearn.run(mlp_step, ranks, (d,), measure=True) for d in ("cpu", "meta"))
    assert on_cpu.usage == on_meta.usage
    share = 48 // ranks
    for used in on_cpu.usage:
        assert used.forward_flops == 4 * 8 * 12 * share
        assert used.backward_flops == 2 * used.forward_flops
        assert used.saved_bytes == 4 * 8 * (12 + 2 * share)  # the input, and GELU's in and out
        assert used.live_bytes[0] == 4 * (2 * 12 * share + 8 * 12)
        # What backward adds to the weights and the input, at the moments that can be the peak.
        weight, narrow, wide = 12 * share, 8 * 12, 8 * share
        at_gelu, at_first_layer = weight + 3 * wide, 2 * weight + narrow + wide
        at_all_reduce = 2 * weight + 2 * narrow
        added = max(at_gelu, at_first_layer, at_all_reduce) + 2  # the loss and its gradient
        assert used.peak_bytes == used.live_bytes[0] + 4 * added


@devices
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_saves_only_inputs_and_repeats_forward(device, reentrant):
    def step(recompute):
        layers = [nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Tanh()]
        block = nn.Sequential(*layers).to(device)
        x = torch.ones(100, 16, device=device, requires_grad=True)
        for _ in range(6):
            x = checkpoint(block, x, use_reentrant=reentrant) if recompute else block(x)
        x.sum().backward()

    plain, recomputed = usage_of(step, False), usage_of(step, True)
    assert plain.saved_bytes == 4 * 100 * (16 + 6 * (64 + 64 + 16))
    # The reentrant form builds a graph as it recomputes, one block's at a time.
    assert recomputed.saved_bytes == 4 * 100 * (6 * 16 + reentrant * (64 + 64 + 16))
    assert recomputed.forward_flops == plain.forward_flops
    assert recomputed.backward_flops == plain.backward_flops + plain.forward_flops
    assert recomputed.peak_bytes < plain.peak_bytes / 2


def test_measuring_changes_no_result():
    def train():
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3, batch_first=True).double()
        x = torch.randn(2, 5, 8, dtype=torch.float64, requires_grad=True)
        layer(x).square().sum().backward()
        return x.grad, [p.grad for p in layer.parameters()], torch.rand(3)

    measured, plain = (mplearn.run(train, 2, measure=m).results for m in (True, False))
    torch.testing.assert_close(measured, plain, rtol=1e-9, atol=1e-12)


def test_changing_a_saved_tensor_is_still_an_error():
    def spoil():
        y = torch.ones(3, requires_grad=True).exp()
        y.mul_(2)
        y.sum().backward()

    with pytest.raises(mplearn.RankError, match="modified by an inplace operation"):
        usage_of(spoil)


def test_a_graph_that_is_dropped_frees_its_activations():
    def forward_only():
        F.softmax(torch.ones(100, requires_grad=True), 0)
        torch.ones(1)

    assert usage_of(forward_only).live_bytes[-3:] == [0, 4, 0]


def process_state():
    flags = {name: value for name, value in vars(_python_dispatch).items() if "_is_in_" in name}
    return (
        {name: value for name, value in flags.items() if isinstance(value, bool)},
        torch.UntypedStorage.resize_,
        torch.backends.mha.get_fastpath_enabled(),
        torch._C._dispatch_dump("aten::scaled_dot_product_attention"),
    )


@pytest.fixture
def no_collections():
    """The exception that stops a rank could land in other packages' callbacks, such as hypothesis's."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("ending", ["return", "raise", "deadlock", "spin"])
def test_nothing_of_the_meters_outlasts_a_run(ending, no_collections):
    def interleave():
        dist.all_reduce(torch.ones(2))
        if dist.get_rank() == 1 and ending == "raise":
            raise ValueError
        while dist.get_rank() == 1 and ending == "spin":
            torch.ones(2).sum()
        if dist.get_rank() != 1 or ending == "return":
            dist.barrier()

    before = process_state()
    if ending == "return":
        mplearn.run(interleave, 3, measure=True)
    else:
        with pytest.raises(mplearn.DeadlockError if ending == "deadlock" else mplearn.RankError):
            mplearn.run(interleave, 3, measure=True, timeout=0.5 if ending == "spin" else 60)
    assert process_state() == before
    assert not _python_dispatch.is_in_torch_dispatch_mode()


def test_a_measured_run_shows_its_figures():
    done = mplearn.run(mlp_step, 2, ("cpu",), measure=True)
    assert "ranks 0, 1: 9.22 kFLOP forward, 18.43 kFLOP backward; peak memory 6,152 B" in repr(done)
    assert "FLOP" not in repr(mplearn.run(mlp_step, 2, ("cpu",)))
