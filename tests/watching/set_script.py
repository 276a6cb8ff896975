"""A script for two ranks. Its faulty functions are sound with --fixed.

Only a script and its modules are rewritten, so these cannot be functions of a test.
"""

import copy
import enum
import sys
import zlib
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler

FIXED = "--fixed" in sys.argv
NAMES = ["loss", "top1", "top5", "norm"]


def metrics():
    return {name: torch.ones(1) for name in NAMES}


def names():
    return sorted(set(NAMES)) if FIXED else list(set(NAMES))


def unique(items):
    return list(dict.fromkeys(items)) if FIXED else [*set(items)]


def faulty_loop():
    values = metrics()
    for name in sorted(values) if FIXED else values.keys() & {"loss", "norm"}:
        dist.all_reduce(values[name])


def faulty_comprehension():
    values = metrics()
    handles = [dist.all_reduce(values[name], async_op=True) for name in names()]
    for handle in handles:
        handle.wait()


def faulty_dict():
    for value in {name: torch.ones(1) for name in names()}.values():
        dist.broadcast(value, 0)


def faulty_filled_dict():
    totals = defaultdict(lambda: torch.zeros(1))
    for name in names():
        totals[name] += 1
    for _, total in totals.items():
        dist.all_reduce(total)


def faulty_stack():
    values = metrics()
    buffer = torch.stack([values[name] for name in names()]).float() / 2
    dist.all_reduce(buffer)


def faulty_appended_buffer():
    values, parts = metrics(), []
    for name in names():
        parts.append(values[name].view(-1))
    dist.all_reduce(torch.cat(parts))


def faulty_positions():
    buffer = torch.zeros(4)
    for i, name in enumerate(names()):
        buffer[i] = len(name)
    dist.all_reduce(buffer)


def faulty_parameters():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    for weight in unique(model.parameters()):
        dist.broadcast(weight.data, 0)


def faulty_dtypes():
    for dtype in unique([torch.float32, torch.int32]):
        dist.all_reduce(torch.ones(1, dtype=dtype))


def faulty_enum():
    for _ in unique(enum.Enum("Task", "A B")):
        dist.all_reduce(torch.ones(1))


def faulty_transfers():
    values = metrics()
    for name in names():
        (dist.recv if dist.get_rank() else dist.send)(values[name], 1 - dist.get_rank())


def faulty_module_dict():
    DDP(nn.Sequential(nn.ModuleDict({name: nn.Linear(2, 2) for name in names()})))


def faulty_added_modules():
    model = nn.Module()
    for name in names():
        setattr(model, name, nn.Linear(2, 2))
    for weight in nn.Sequential(model).parameters():
        dist.broadcast(weight.data, 0)


def faulty_zero():
    groups = [{"params": unique(nn.Linear(2, 2).parameters())}]
    ZeroRedundancyOptimizer(groups, torch.optim.SGD, lr=0.1)


def faulty_optimizer_state():
    optimizer = torch.optim.AdamW([{"params": unique(nn.Linear(2, 2).parameters())}])
    optimizer.load_state_dict(optimizer.state_dict())


def faulty_shard():
    return names()[dist.get_rank() :: 2]


def faulty_sampler():
    DistributedSampler(names())


def faulty_owner_by_place():
    world = dist.get_world_size()
    return {name: i % world for i, name in enumerate(names())}


def faulty_owner_by_hash():
    code = zlib.crc32(b"loss") if FIXED else abs(hash("loss"))
    return code % 2 == dist.get_rank()


def sound_numbers():
    for layer in {3, 1, 2}:
        dist.all_reduce(torch.ones(layer))
    for _ in {(0, 1), (1, 0)}:
        dist.all_reduce(torch.ones(1))
    return hash(7) % dist.get_world_size()


def sound_membership():
    wanted = {"loss", "norm"}
    for name, value in metrics().items():
        if name in wanted:
            dist.all_reduce(value)


def sound_keyed_by_name():
    values, ones = metrics(), {}
    for name in set(NAMES):
        values[name] = ones[name] = torch.ones(1)
    for value in values.values():
        dist.all_reduce(value)
    dist.all_reduce(torch.stack([ones[name] for name in NAMES]))


def sound_sorted_later():
    kept = list(set(NAMES))
    again = sorted(kept)
    kept.sort()
    for _ in (*kept, *list(again)):
        dist.all_reduce(torch.ones(1))


def sound_sum():
    values = metrics()
    dist.all_reduce(torch.stack([values[name] for name in set(NAMES)]).sum())
    dist.all_reduce(sum(values[name] for name in set(NAMES)))
    dist.all_reduce(torch.tensor([0.0 for _ in set(NAMES)]))


def sound_one_call():
    for name in set(NAMES):
        dist.barrier()
        if name == "loss":
            dist.all_reduce(torch.ones(1))


def sound_order_of_rank_0():
    kept = list(set(NAMES))
    dist.broadcast_object_list(box := [kept])
    for _ in box[0]:
        dist.all_reduce(torch.ones(1))
    dist.broadcast_object_list(kept := list(set(NAMES)), src=0)
    for _ in kept:
        dist.all_reduce(torch.ones(1))


def sound_names_travel_too():
    for name in set(NAMES):
        dist.all_gather_object([None, None], (name, 1.0))


def sound_training_data():
    model, by_hand = DDP(nn.BatchNorm1d(2)), nn.Linear(2, 2)
    for _ in set(NAMES):
        model(torch.ones(2, 2)).sum().backward()
    for _ in set(NAMES):
        by_hand(torch.ones(2)).sum().backward()
        dist.all_reduce(by_hand.weight.grad)
    for _ in set(NAMES):
        model(torch.ones(2, 2))


def sound_generator_of_data():
    def batches():
        for _ in set(NAMES):
            yield torch.ones(1)

    for batch in batches():
        dist.all_reduce(batch)


def sound_sharded_one_by_one():
    heads = nn.ModuleDict({name: nn.Linear(2, 2) for name in set(NAMES)})
    for head in heads.values():
        fully_shard(head)
    fully_shard(nn.Sequential(heads))


def sound_plain_optimizer():
    model = DDP(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(list(set(model.parameters())), lr=0.1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()


def sound_one_rank_chooses_the_order():
    order = torch.tensor([NAMES.index(name) for name in set(NAMES)])
    dist.broadcast(order, 0)


def sound_local_uses():
    rank, first = dist.get_rank(), list(set(NAMES))[:2]
    seed = hash("loss") % 2**32 + rank
    buckets = [hash(name) % 2 for name in NAMES]
    return first, seed, buckets, copy.deepcopy(list(set(NAMES)))


dist.init_process_group("gloo")
for name, program in list(globals().items()):
    if name.startswith(("faulty_", "sound_") if FIXED else "faulty_"):
        program()
dist.destroy_process_group()
