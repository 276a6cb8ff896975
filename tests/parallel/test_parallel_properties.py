import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mplearn.parallel import shard_sizes
from tests.parallel.oracle import GROUPS, run_in_group
from tests.parallel.test_all_to_all import assert_like_one_device
from tests.parallel.test_collectives import check_all_six
from tests.parallel.test_layers import check_mlp

groups = st.sampled_from(GROUPS)


@given(st.integers(0, 100), st.integers(1, 12))
def test_shard_sizes_are_tensor_splits(size, parts):
    assert shard_sizes(size, parts) == [len(p) for p in torch.arange(size).tensor_split(parts)]


@settings(max_examples=20)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(-3, 2), groups)
def test_collectives_on_any_shape(shape, dim, group):
    dim = max(-len(shape), min(dim, len(shape) - 1))
    run_in_group(check_all_six(tuple(shape), dim), *group)


@settings(max_examples=20)
@given(
    st.lists(st.integers(4, 11), min_size=1, max_size=5), st.integers(1, 6), st.booleans(), groups
)
def test_mlps_of_any_sizes(sizes, outputs, bias, group):
    run_in_group(check_mlp([*sizes, outputs], bias), *group)


@settings(max_examples=30)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=3), groups, st.data())
def test_all_to_all_with_any_sizes(shape, group, data):
    n, dims = len(group[1]), st.integers(0, len(shape) - 1)
    split_dim, concat_dim = data.draw(dims), data.draw(dims)
    by_rank = st.lists(st.integers(0, 3), min_size=n, max_size=n)
    if split_dim == concat_dim:
        sends = [data.draw(by_rank) for _ in range(n)]
    else:  # slices that are concatenated must agree in every other dimension
        sends = [data.draw(by_rank)] * n
    shapes = [list(shape) for _ in range(n)]
    for own, size, send in zip(shapes, data.draw(by_rank), sends):
        own[concat_dim], own[split_dim] = size, sum(send)

    def check(*place):
        inputs = [torch.randn(own) for own in shapes]
        assert_like_one_device(place, inputs, split_dim, concat_dim, sends)

    run_in_group(check, *group)
