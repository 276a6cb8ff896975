"""Compare with one device by hand, so that these tests do not rest on `mplearn.compare`."""

import torch
import torch.distributed as dist

import mplearn

# World size, and the members of the group under test.
GROUPS = [(1, [0]), (2, [0, 1]), (3, [0, 1, 2]), (4, [0, 1, 2, 3]), (4, [1, 2, 3])]


def run_in_group(check, world_size, members, **options):
    """Run `check(group, rank, n, device)`, which asserts, on every member."""
    return run_in_groups(check, world_size, [members], **options)


def run_in_groups(check, world_size, groups, **options):
    """`run_in_group` for one list of members after another, in one launch."""

    def program():
        torch.set_default_dtype(torch.float64)
        rank, checked = dist.get_rank(), 0
        for members in groups:
            group = dist.new_group(members) if len(members) < world_size else None
            if rank in members:
                torch.manual_seed(0)
                check(group, members.index(rank), len(members), mplearn.device())
                checked += 1
        return checked

    run = mplearn.run(program, world_size, **options)
    assert run.results == [sum(r in members for members in groups) for r in range(world_size)]
    assert run.hazards == []
    return run


def loss(y):
    return (y.sin() + y.square()).sum()
