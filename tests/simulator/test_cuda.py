"""Generators, DTensors and the everyday parts of `torch.cuda` on simulated GPUs."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import mplearn
from mplearn.torch_internals.efficient_attention import (
    efficient_attention,
    efficient_attention_on_cpu,
)
from tests.support import assert_same, one_line

pytestmark = pytest.mark.usefixtures("shared_modules")


@pytest.fixture(params=["sim", pytest.param("nccl", marks=pytest.mark.gpu)])
def on_gpus(request, nccl):
    """Runs a program that checks itself, on simulated GPUs and on real ones."""

    def run(program, ranks=1, **options):
        options |= nccl(ranks) if request.param == "nccl" else {"gpus": True}
        done = mplearn.run(program, ranks, **options)
        assert [hazard for hazard in done.hazards if "nccl" in hazard.backends] == []
        return done.results

    return run


def draw(device="cuda"):
    return torch.rand(4, device=device).tolist()


DRAWS = [
    lambda x: torch.randn(3, device=x.device),
    lambda x: torch.randperm(9, device="cuda"),
    lambda x: x.exponential_(),
    lambda x: x.multinomial(1),
    lambda x: nn.Dropout()(x),
    lambda x: nn.init.kaiming_uniform_(x),
    lambda x: nn.init.trunc_normal_(x),
    lambda x: nn.init.orthogonal_(x),
    lambda x: F.gumbel_softmax(x),
    lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5),
]


def test_a_gpu_draws_from_its_own_generator(on_gpus):
    def program():
        for number, operation in enumerate(DRAWS):
            host, gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
            operation(torch.ones(4, 4, device="cuda"))
            assert torch.equal(host, torch.get_rng_state()), number
            assert not torch.equal(gpu, gpu := torch.cuda.get_rng_state()), number
        nn.Linear(2, 2), draw("cpu"), torch.normal(0.0, 1.0, (2,))
        list(torch.utils.data.DataLoader(range(4), shuffle=True))
        assert torch.equal(gpu, torch.cuda.get_rng_state())

    on_gpus(program)


def test_torchs_seeding_rules(on_gpus):
    def program():
        torch.manual_seed(1)
        first, host = draw(), draw("cpu")
        torch.manual_seed(1)
        torch.cuda.manual_seed(2)
        assert draw() != first and draw("cpu") == host
        assert (torch.initial_seed(), torch.cuda.initial_seed()) == (1, 2)
        torch.cuda.manual_seed_all(1)
        torch.set_rng_state(torch.get_rng_state())
        state = torch.cuda.random.get_rng_state()
        with torch.random.fork_rng(devices=[torch.cuda.current_device()]):
            assert draw() == first
        with torch.random.fork_rng(devices=[]):
            assert draw() == first
        assert draw() != first
        torch.cuda.default_generators[torch.cuda.current_device()].set_state(state)
        assert draw() == first
        own = torch.Generator("cuda").manual_seed(1)
        assert isinstance(own, torch.Generator) and copy.deepcopy(own).device.type == "cuda"
        assert torch.rand(4, device="cuda", generator=own).tolist() == first
        with pytest.raises(RuntimeError):
            torch.cuda.set_rng_state(torch.get_rng_state())

    on_gpus(program)


def test_one_ranks_gpus_have_a_generator_each():
    def program():
        torch.manual_seed(0)
        torch.cuda.manual_seed(5)
        torch.rand(1, device="cuda", generator=torch.Generator())
        return draw(0), draw(1), draw(2)

    run = mplearn.run(program, 1, gpus=3)
    (zero, one, two), (hazard,) = run.results[0], run.hazards
    assert zero != one == two and "with a generator for the CPU" in one_line(hazard)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_a_gpus_dropout(on_gpus, reentrant):
    def program():
        x = torch.ones(64, device="cuda", requires_grad=True)
        y = checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=reentrant)
        draw()
        state = torch.cuda.get_rng_state()
        y.sum().backward()
        assert torch.equal(x.grad, 2 * y) and torch.equal(state, torch.cuda.get_rng_state())

    on_gpus(program)


def test_a_dtensors_shards_differ_and_its_replicas_agree(on_gpus):
    def program():
        mesh = init_device_mesh("cuda", (2, 2))
        torch.manual_seed(0)
        x = distribute_tensor(torch.empty(4, 3), mesh, [Replicate(), Shard(0)]).normal_()
        y = torch.distributed.tensor.rand(4, device_mesh=mesh, placements=[Replicate(), Shard(0)])
        return x.to_local().tolist(), y.to_local().tolist(), draw()

    *dtensors, afterwards = zip(*on_gpus(program, 4))
    for by_rank in dtensors:
        assert by_rank[0] == by_rank[2] != by_rank[1] == by_rank[3]
    assert afterwards.count(afterwards[0]) == 4


def attend(attention, tensors, upstream, **options):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    out = attention(*tensors, **options)
    return [out, *torch.autograd.grad(out, tensors, upstream)]


def attention_inputs(kv_heads=6, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, heads, 12, 8) for heads in (6, kv_heads, kv_heads, 6)]
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(12, 12).bool().tril(-1)},
        {"attn_mask": torch.arange(12.0).double()},
    ],
)
def test_the_cpus_efficient_attention_equals_torchs_attention(options):
    *inputs, upstream = attention_inputs(kv_heads=2)
    options = options | {"enable_gqa": True}
    with efficient_attention_on_cpu():
        ours = attend(efficient_attention, inputs, upstream, **options)
    if "attn_mask" in options:
        options["attn_mask"] = options["attn_mask"].expand(12, 12)
    assert_same(ours, attend(F.scaled_dot_product_attention, inputs, upstream, **options))


def test_its_backward_repeats_its_dropout():
    def attention(*inputs):
        torch.manual_seed(0)
        return efficient_attention(*inputs, dropout_p=0.5)

    inputs = [x[:1, :1, :3, :2].requires_grad_() for x in attention_inputs()[:3]]
    with efficient_attention_on_cpu(), torch.random.fork_rng(devices=[]):
        assert torch.autograd.gradcheck(attention, inputs)


def test_attention_on_dtensors_and_under_context_parallel_equals_one_devices(on_gpus):
    *inputs, upstream = wholes = attention_inputs(dtype=torch.float32)

    def program():
        from torch.distributed.tensor.experimental import context_parallel
        from torch.distributed.tensor.experimental._attention import context_parallel_unshard

        mesh = init_device_mesh("cuda", (3,))
        *by_heads, grad = (distribute_tensor(x.cuda(), mesh, [Shard(1)]) for x in wholes)
        sharded = attend(F.scaled_dot_product_attention, by_heads, grad, is_causal=True)
        assert sharded[0].placements == (Shard(1),)
        buffers = [x.cuda() for x in wholes]
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2] * 4):
            ring = attend(F.scaled_dot_product_attention, buffers[:3], buffers[3], is_causal=True)
        return [x.full_tensor() for x in sharded], context_parallel_unshard(mesh, ring, [2] * 4)

    expected = attend(F.scaled_dot_product_attention, inputs, upstream, is_causal=True)
    for results in on_gpus(program, 3):
        torch.testing.assert_close(list(results), [expected] * 2, rtol=1e-4, atol=1e-5)


def test_fsdp1_equals_one_device(on_gpus):
    x = torch.arange(24.0).view(6, 4).sin()

    def train(model, inputs):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for _ in range(2):
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model(x).detach().cpu()

    def program():
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        with torch.no_grad():
            net[0].bias += dist.get_rank()  # which `sync_module_states` undoes
        options = {"auto_wrap_policy": ModuleWrapPolicy([nn.Linear]), "sync_module_states": True}
        model = FullyShardedDataParallel(net, device_id=torch.cuda.current_device(), **options)
        return train(model, x.chunk(3)[dist.get_rank()])

    net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    torch.testing.assert_close(on_gpus(program, 3), [train(net, x)] * 3)


def test_fsdp1_shards_within_a_node_and_offloads():
    x = torch.arange(16.0).view(4, 4).sin()

    def step(model, inputs):
        model(inputs).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.5).step()

    def program():
        from torch.distributed import fsdp

        warnings.simplefilter("ignore", FutureWarning)
        model = fsdp.FullyShardedDataParallel(
            net,
            device_id=torch.cuda.current_device(),
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([]),
            sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD,
            cpu_offload=fsdp.CPUOffload(offload_params=True),
        )
        step(model, x[dist.get_rank()])
        whole = fsdp.StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig(offload_to_cpu=True)
        with model.state_dict_type(model, *whole):
            weight = model.state_dict()["weight"]
        assert not weight.is_cuda
        return next(model.parameters()).numel(), weight

    net = nn.Linear(4, 2)
    run = mplearn.run(program, 4, nodes=2, gpus=True)
    step(net, x)
    assert run.hazards == []
    torch.testing.assert_close(run.results, [(5, net.weight.detach())] * 4)


def test_split_group_and_a_bfloat16_hook():
    def program():
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

        gpu = mplearn.device()
        with pytest.raises(RuntimeError, match="No device associated"):
            dist.split_group(split_ranks=[[0]])
        dist.destroy_process_group()
        dist.init_process_group("nccl", device_id=gpu)
        group = dist.split_group(split_ranks=[[0, 2], [1]])
        assert dist.get_backend(group) == "nccl"
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).to(gpu), process_group=group)
        model.register_comm_hook(group, bf16_compress_hook)
        model(torch.full((1,), dist.get_rank() ** 2.0, device=gpu)).backward()
        return model.module.weight.grad.item()

    run = mplearn.run(program, 3, gpus=True)
    assert (run.results, run.hazards) == ([2, 1, 2], [])


def test_a_stager_copies_a_checkpoint_to_the_host(on_gpus):
    def program():
        from torch.distributed.checkpoint.staging import DefaultStager

        weight, stager = torch.ones(2, device="cuda"), DefaultStager()
        staged = stager.stage({"weight": weight}).result()
        weight.zero_()
        assert staged["weight"].numpy().tolist() == [1, 1]
        stager.close()

    on_gpus(program)


@pytest.mark.full
def test_flex_attention_has_a_backward_pass(on_gpus):
    def program():
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        warnings.simplefilter("ignore", UserWarning)  # that it is not compiled
        q = torch.randn(1, 2, 128, 16, device="cuda", requires_grad=True)
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 128, 128, device="cuda")
        flex = flex_attention(q, q, q, block_mask=mask)
        plain = F.scaled_dot_product_attention(q, q, q, is_causal=True)
        both = [(y, torch.autograd.grad(y.square().sum(), q)) for y in (flex, plain)]
        torch.testing.assert_close(*both, atol=1e-3, rtol=1e-3)

    on_gpus(program)


def test_autocast_keeps_a_gpus_operations_in_float32(on_gpus):
    def program():
        x = torch.full((2, 2), 200.0, device="cuda")
        with torch.autocast("cuda"):
            y = x @ x.fill_diagonal_(0)
            wide = [y.sum(), y.softmax(0), y**2, 1 / y, F.layer_norm(y, (2,)), torch.exp(input=y)]
            assert {each.dtype for each in wide} == {torch.float32} and y.mean().dtype == torch.half
        assert wide[0] == 80_000 and y.sum().isinf()

    on_gpus(program)


def test_everyday_calls(on_gpus):
    def program():
        x = torch.cuda.FloatTensor([1.0])
        assert x.is_cuda and x.type() == "torch.cuda.FloatTensor" != x.cpu().type()
        assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(
            x.cpu(), torch.cuda.FloatTensor
        )
        assert torch.ones(1).type(torch.cuda.LongTensor).type() == "torch.cuda.LongTensor"
        assert (
            torch.get_device_module() is torch.cuda and torch._C._get_accelerator().type == "cuda"
        )
        assert (
            torch.cuda.is_initialized() and torch.cuda.get_device_properties().multi_processor_count
        )
        with torch.device("cuda"), torch.cuda.nvtx.range("a range"):
            assert torch.get_default_device() == x.device
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.min_ctas = 1
        dist.all_reduce(x, group=dist.new_group(pg_options=options))
        with warnings.catch_warnings(record=True) as caught:
            list(torch.utils.data.DataLoader(range(2), pin_memory=True))
        assert not caught
        counts = torch.histc(torch.tensor([0, 2, 2], device="cuda"), bins=3, min=0, max=2)
        assert (counts.tolist(), counts.dtype) == ([1, 0, 2], torch.int64)
        host = torch.ones(1)
        assert host.pin_memory().is_pinned() and torch.ones(1, pin_memory=True).is_pinned()
        assert not host.is_pinned()
        assert int(torch.version.cuda.split(".")[0]) >= 11 and torch.backends.cudnn.version()
        with torch.accelerator.device_index(0):
            gpu = torch.cuda.get_device_properties()
        assert gpu.uuid and gpu.memory_clock_rate * gpu.memory_bus_width

    on_gpus(program)


@pytest.mark.parametrize(
    "choice",
    [
        "torch.distributed.device_mesh.init_device_mesh('cuda', (2,))",
        "os.environ['CUDA_VISIBLE_DEVICES'] = os.environ['LOCAL_RANK']",
    ],
)
def test_other_ways_to_choose_a_gpu_are_no_hazard(choice, tmp_path):
    lines = ["import os, torch", "torch.distributed.init_process_group('nccl')", choice]
    lines.append("torch.distributed.all_reduce(torch.ones(1, device='cuda'))")
    (tmp_path / "train.py").write_text("\n".join(lines))
    assert mplearn.run_script(tmp_path / "train.py", 2).hazards == []


def test_ddp_with_a_static_graph(on_gpus):
    def program():
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), static_graph=True)
        for _ in range(3):
            model(torch.full((1,), float(dist.get_rank()), device="cuda")).backward()
        return model.module.weight.grad.item()

    assert on_gpus(program, 2) == [1.5, 1.5]
