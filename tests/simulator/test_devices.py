"""Code for GPUs runs on simulated ones, and a tensor in the wrong place is a hazard."""

import copy

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import mplearn
from mplearn.parallel import ParallelMLP
from tests.support import assert_same, line_of, one_line

pytestmark = pytest.mark.usefixtures("shared_modules")


def on_gpus(program, ranks=2, **options):
    return mplearn.run(program, ranks, **{"gpus": True, **options})


def test_each_rank_sees_its_nodes_gpus():
    def program():
        torch.cuda.synchronize()
        found = torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.current_device()
        return *found, str(mplearn.device()), dist.get_backend()

    results = on_gpus(program, 4, nodes=2).results
    assert results == [(True, 2, gpu, f"cuda:{gpu}", "nccl") for gpu in (0, 1, 0, 1)]


def test_every_way_to_name_a_device():
    def program():
        x, on_2 = torch.ones(2), torch.ones(2, device="cuda:2")
        torch.cuda.set_device(1)
        with torch.device("cuda"):
            by_default = nn.Linear(2, 2).weight
        with torch.cuda.device(2):
            in_context = x.cuda()
        on_1 = [x.cuda(), x.to("cuda"), x.to(1), x.to(device=1), x.to(torch.device(1)), by_default]
        on_1 += [
            nn.Linear(2, 2).cuda().bias,
            nn.Linear(2, 2).to(1).bias,
            torch.as_tensor(x, device=1),
        ]
        on_1 += [nn.Linear(2, 2, device="meta").to_empty(device="cuda").bias, x.pin_memory().cuda()]
        derived = [
            x.cuda(2),
            x.to(on_2),
            x.type_as(on_2),
            on_2.new_zeros(1),
            on_2[0] + 1,
            in_context,
        ]
        derived += [torch.ops.aten.ones.default([1], device=on_2.device)]
        derived += [torch.zeros_like(on_2), torch.cat([on_2, on_2]), on_2.double(), on_2.data]
        on_host = [x, on_2.cpu(), on_2.to("cpu"), nn.Linear(2, 2).cuda().cpu().bias, x.cuda().to(x)]
        return [{str(t.device) for t in tensors} for tensors in (on_1, derived, on_host)]

    run = on_gpus(program, 1, gpus=3)
    assert (run.results, run.hazards) == ([[{"cuda:1"}, {"cuda:2"}, {"cpu"}]], [])


def test_a_move_is_a_copy_and_gradients_follow_it_back():
    def program():
        x = torch.ones(2, requires_grad=True)
        moved = x.cuda()
        assert moved.to("cuda:0") is moved and moved.is_cuda and moved.get_device() == 0
        moved.mul_(3).to("cuda:1").sum().backward()
        return x.tolist(), x.grad.tolist(), x.grad.is_cuda

    assert on_gpus(program, 1, gpus=2).results == [([1, 1], [3, 3], False)]


def test_a_tensor_whose_device_is_unknown_moves_as_its_reported_device_says():
    def program():
        gpu = mplearn.device()
        ones = distribute_tensor(torch.ones(2, 2), init_device_mesh("cuda", (2,)), [Shard(0)])
        snapshot, whole = ones.cpu(), ones.full_tensor()
        ones.to_local().to(gpu).mul_(2), whole.to(gpu).mul_(3)  # no copies, as they are there
        read = torch.frombuffer(bytearray(8), dtype=torch.float32)
        read.to(gpu).add_(1)  # a copy
        for count in (torch.ones(1).to(whole.device), torch.ones(1).type_as(whole)):
            dist.all_reduce(count)
        return [t.sum().item() for t in (snapshot.to_local(), ones.to_local(), whole, read)]

    run = on_gpus(program)
    assert (run.results, run.hazards) == ([[2, 4, 12, 0]] * 2, [])


def test_torchs_own_moves_between_the_host_and_a_gpu_are_copies():
    def program():
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        net = nn.Linear(2, 2).cuda()
        saved = get_model_state_dict(net, options=StateDictOptions(cpu_offload=True))["bias"]
        optimizer = torch.optim.SGD(net.parameters(), lr=1, momentum=0.5)
        momentum = torch.zeros(2)
        optimizer.load_state_dict(
            optimizer.state_dict() | {"state": {1: {"momentum_buffer": momentum}}}
        )
        net(torch.ones(2, device="cuda")).sum().backward()
        optimizer.step()
        step = optimizer.state[net.bias]["momentum_buffer"]
        assert torch.allclose((net.bias + step).cpu(), torch.from_numpy(saved.numpy()))
        return momentum.tolist()

    run = on_gpus(program, 1)
    assert (run.results, run.hazards) == ([[0, 0]], [])


def test_what_stays_on_the_host_says_so():
    def program():
        x = torch.ones(2, device="cuda")
        torch.cuda.memory_allocated()  # from here on, each kernel is watched
        on_host = [copy.deepcopy(nn.Linear(2, 2)).bias, x.type(torch.LongTensor)]
        on_host += [torch.from_numpy(numpy.ones(2)), torch.Tensor([1.0])]
        packed = nn.utils.rnn.pack_padded_sequence(x[:, None, None], [2])
        packed = nn.GRU(1, 1).cuda()(packed)[0]
        on_host += [packed.batch_sizes, nn.utils.rnn.pad_packed_sequence(packed)[1]]
        assert torch.zeros(2, out=x) is x
        return [tensor.is_cuda for tensor in on_host]

    run = on_gpus(program, 1)
    assert (run.results, run.hazards) == ([[False] * 6], [])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.full(grad.shape, 2.0, device=grad.device) * torch.ones(1, device="cuda")


def test_sound_training_has_no_hazard(tmp_path):
    def program():
        torch.manual_seed(0)
        layers = nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2), ParallelMLP(8, [8], 8)
        net = nn.Sequential(*layers, nn.BatchNorm1d(8)).cuda()
        optimizer = torch.optim.AdamW(net.parameters(), fused=True)
        for (tokens,) in torch.utils.data.DataLoader([(n,) for n in range(8)], 4, shuffle=True):
            with torch.autocast("cuda", torch.bfloat16):
                y = Doubled.apply(net(tokens.cuda(non_blocking=True)))
            (y[torch.tensor([0, 1])] * torch.tensor(2.0)).sum().backward()  # both may be on the CPU
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
        path = tmp_path / str(dist.get_rank())
        torch.save(net.state_dict(), path)
        net.load_state_dict(torch.load(path, map_location=mplearn.device()))
        dist.all_gather_object([None, None], y.detach().float().cpu().numpy())
        return y.dtype

    run = on_gpus(program)
    assert (run.results, run.hazards) == ([torch.bfloat16] * 2, [])


def test_fsdp_and_dtensor_move_what_they_are_given():
    def program():
        mesh = init_device_mesh("cuda", (2,))
        net = fully_shard(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), mesh=mesh)
        x = torch.ones(3, 2, device=mesh.device_type) * net[1].running_var
        copies = distribute_tensor(torch.ones(2), mesh), DTensor.from_local(torch.ones(2), mesh)
        net(x + copies[0].to_local() + copies[1].to_local()).sum().backward()
        return x.is_cuda

    run = on_gpus(program)
    assert (run.results, run.hazards) == ([True, True], [])


def test_mixed_precision_as_megatron_writes_it():
    def program():
        class Linear(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cuda")
            def forward(ctx, x, weight):
                ctx.save_for_backward(x)
                return x @ weight

            @staticmethod
            @torch.amp.custom_bwd(device_type="cuda")
            def backward(ctx, grad):
                return None, ctx.saved_tensors[0].T @ grad

        weight, scaler = nn.Parameter(on_gpu(2, 2)), torch.amp.GradScaler(init_scale=4)
        with torch.autocast("cuda"), sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            y = Linear.apply(on_gpu(3, 2), weight)
            nn.functional.scaled_dot_product_attention(y, y, y)
            dist.barrier()
        scaler.scale(y.float().sum()).backward()
        return y.dtype, weight.grad[0, 0].item()

    assert on_gpus(program).results == [(torch.float16, 12)] * 2
    assert torch.backends.cuda.flash_sdp_enabled()


def test_sync_batch_norm_equals_batch_norm_on_the_whole_batch():
    x, upstream = torch.randn(
        2, 5, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )

    def outcome(norm, x, upstream):
        x = x.clone().requires_grad_()
        y = norm(x)
        y.backward(upstream)
        return y, x.grad

    def program():
        norm = nn.SyncBatchNorm(3).double().cuda()
        mine = [whole.tensor_split(2)[dist.get_rank()].cuda() for whole in (x, upstream)]
        return (
            *outcome(nn.parallel.DistributedDataParallel(norm), *mine),
            norm.running_var,
            norm.weight.grad,
        )

    run, reference = on_gpus(program), nn.BatchNorm1d(3).double()
    outputs, gradients, variances, weight_gradients = zip(*run.results)
    assert_same((torch.cat(outputs), torch.cat(gradients)), outcome(reference, x, upstream))
    assert_same(
        (variances[1], 2 * weight_gradients[1]), (reference.running_var, reference.weight.grad)
    )
    assert run.hazards == []


def test_a_tensor_made_without_a_device_is_traced_to_its_line():
    def program():
        mask = torch.ones(3, 3).tril()
        return torch.ones(3, 3, device=mplearn.device()) * mask

    (hazard,) = on_gpus(program).hazards
    assert (hazard.kind, hazard.ranks) == ("device", (0, 1))
    for phrase in ("another on the CPU", line_of(program, "mask ="), line_of(program, "* mask")):
        assert phrase in one_line(hazard)
    assert mplearn.run(program, 2).hazards == []


def on_gpu(*shape):
    return torch.ones(shape, device=mplearn.device())


def transfer_on_gloo():
    group = dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(1), group=group)
    (dist.recv if dist.get_rank() else dist.send)(on_gpu(1), 1 - dist.get_rank(), group)


@pytest.mark.parametrize(
    ("program", "phrase"),
    [
        (lambda: nn.Linear(2, 2)(on_gpu(2)), "another on the CPU"),
        (lambda: on_gpu(2) + torch.from_numpy(numpy.ones(2)), "another on the CPU"),
        (lambda: torch.ones(2)[on_gpu(1).long()], "another on the CPU"),
        (lambda: torch.ones(1, device=0) + torch.ones(1, device=1), "another on cuda:1"),
        (lambda: on_gpu(2).numpy(), "`.cpu()`"),
        (lambda: dist.all_reduce(torch.tensor(1.0)), "on the CPU, and its group uses NCCL"),
        (lambda: dist.all_reduce(torch.ones(1, device=0)), "the rank's GPU is cuda:1"),
        (lambda: nn.parallel.DistributedDataParallel(nn.Linear(1, 1)) and None, "on the CPU"),
        (lambda: dist.all_reduce(torch.LongTensor([1])), "its group uses NCCL"),
        (lambda: dist.all_reduce(torch.Tensor([1.0])), "its group uses NCCL"),
        (transfer_on_gloo, "gloo cannot send or receive"),
    ],
)
def test_misplaced_tensors(program, phrase):
    hazards = on_gpus(program).hazards
    assert {hazard.kind for hazard in hazards} == {"device"}
    assert phrase in one_line(hazards[0]) and "test_devices.py:" in str(hazards[0])


def compile_a_kernel():
    raise OSError("CUDA_HOME environment variable is not set.")  # as torch's cpp_extension does


@pytest.mark.parametrize(
    ("program", "phrase"),
    [
        (lambda: torch.cuda.CUDAGraph(), "cannot simulate torch.cuda.CUDAGraph"),
        (lambda: dist.broadcast(on_gpu(1), 1, dist.new_group([0])), "are global ranks"),
        (lambda: __import__("flash_attn"), "custom GPU kernel"),
        (compile_a_kernel, '"torch_adam": true'),
        (lambda: torch.cuda.set_device(dist.get_rank()), "LOCAL_RANK, which is 0"),
    ],
)
def test_what_cannot_be_simulated_says_so(program, phrase):
    with pytest.raises(mplearn.RankError) as failure:
        on_gpus(program, nodes=2)
    assert phrase in one_line(failure.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="here `.cuda()` works for real")
def test_without_simulated_gpus_the_error_points_to_them():
    on_gpus(torch.cuda.is_available)
    assert not torch.cuda.is_available()
    with pytest.raises(mplearn.RankError, match="gpus=True"):
        mplearn.run(lambda: torch.ones(1).cuda(), 1)
