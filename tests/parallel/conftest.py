import functools

import pytest

from tests.parallel.oracle import GROUPS, run_in_groups

# Starting processes costs more than a check does, so gloo runs every group in one launch.
LAUNCHES = [
    *(("sim", world_size, [members]) for world_size, members in GROUPS),
    ("gloo", 4, [members for _, members in GROUPS]),
    *(pytest.param(("nccl", n, [members]), marks=pytest.mark.gpu) for n, members in GROUPS),
]


def name_of(launch):
    backend, world_size, groups = launch
    return backend if len(groups) > 1 else f"{backend}-{len(groups[0])}-of-{world_size}"


@pytest.fixture(params=LAUNCHES, ids=name_of)
def in_each_group(request, nccl):
    """`in_each_group(check)` is `run_in_group` for each of GROUPS, on each backend."""
    backend, world_size, groups = request.param
    options = nccl(world_size) if backend == "nccl" else {"backend": backend}
    return functools.partial(run_in_groups, world_size=world_size, groups=groups, **options)
