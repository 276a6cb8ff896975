"""`torch.cuda`'s memory counters, against sizes that are worked out by hand."""

import pytest
import torch
import torch.distributed as dist
from torch import cuda, nn

import mplearn

KIB, MIB = 2**10, 2**20


def kibibytes(count, **options):
    return torch.zeros(count * KIB, dtype=torch.uint8, **{"device": "cuda"} | options)


def allocations():
    kibibytes(64).sum(dtype=torch.uint8)  # a peak that nobody asks for until later
    host, kept = kibibytes(100, device="cpu"), kibibytes(4)
    view, scalar = kept[:10], torch.tensor(1.0, device="cuda")
    assert (cuda.memory_allocated(), cuda.max_memory_allocated()) == (4608, 64 * KIB + 512)
    assert cuda.memory_stats()["requested_bytes.all.current"] == 4 * KIB + 4
    cuda.reset_peak_memory_stats()
    copies = kept.cpu(), host * 2, host.to(f"cuda:{1 - dist.get_rank()}")
    assert torch.accelerator.max_memory_allocated() == 4608
    assert cuda.memory_allocated(copies[-1].device) == 100 * KIB
    del kept, scalar
    assert cuda.memory_allocated() == 4 * KIB  # the view keeps it
    view.untyped_storage().resize_(KIB)
    assert cuda.memory_allocated() == KIB
    view.resize_(2 * KIB)
    assert cuda.memory_allocated() == 2 * KIB

    kibibytes(5 * KIB)
    free, total = cuda.mem_get_info()
    assert cuda.memory_reserved() == total - free == 8 * MIB
    cuda.empty_cache()
    assert (cuda.memory_reserved(), cuda.max_memory_reserved()) == (2 * MIB, 8 * MIB)
    cuda.reset_accumulated_memory_stats()
    stats = cuda.memory_stats()
    assert stats["active_bytes.all.peak"] == 5 * MIB + 2 * KIB
    assert stats["allocation.all.allocated"] == stats["num_alloc_retries"] == stats["num_ooms"] == 0
    assert "2048 B" in cuda.memory_summary()
    with pytest.raises(ValueError, match="Invalid fraction"):
        cuda.set_per_process_memory_fraction(1.5)


def test_allocations():
    assert not mplearn.run(allocations, 2, gpus=True).hazards


def training(ask):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    sizes = []
    for is_sharded in (False, True):
        model = nn.Linear(256, 256, bias=False)  # 256 KiB
        model = (
            fully_shard(model, mesh=init_device_mesh("cuda", (2,))) if is_sharded else model.cuda()
        )
        model(torch.ones(1, 256, device="cuda")).sum().backward()
        sizes.append(ask())
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.step()
        sizes.append(ask())
        del optimizer
        model.zero_grad()
        sizes.append(ask())
    return [size / KIB for size in sizes]


def test_parameters_gradients_and_optimizer_state():
    run = mplearn.run(lambda: training(cuda.memory_allocated), 2, gpus=True)
    assert run.results == [[512, 1024, 256, 256, 512, 128]] * 2


def test_a_question_that_was_not_foreseen_counts_what_is_alive(monkeypatch):
    name = "memory_allocated"

    def leave_shards_behind():
        from torch.distributed.fsdp import fully_shard

        torch.left_behind.append(fully_shard(nn.Linear(64, 64).cuda()))

    monkeypatch.setattr(torch, "left_behind", [], raising=False)
    mplearn.run(leave_shards_behind, 2, gpus=True, processes=False)
    assert len(torch.left_behind) == 2  # an earlier run's, which must not count
    run = mplearn.run(lambda: training(getattr(cuda, name)), 2, gpus=True)
    assert run.results == [[512, 1024, 256, 256, 512, 128]] * 2
