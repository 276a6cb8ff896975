import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from mplearn.parallel.modules import ShardSpec
from mplearn.training.checkpoints.boxes import boxes_of
from mplearn.training.checkpoints.index import part_of


@given(st.lists(st.integers(1, 7), min_size=1, max_size=2), st.data())
def test_any_run_of_any_shard_is_boxes_of_the_whole(shape, data):
    whole = torch.arange(torch.Size(shape).numel()).view(shape)
    dim = data.draw(st.integers(0, len(shape) - 1))
    cuts = sorted(data.draw(st.sets(st.integers(0, shape[dim]), min_size=2)))
    parts = st.sampled_from([range(*pair) for pair in itertools.pairwise(cuts)])
    ranges = data.draw(st.lists(parts, min_size=1, unique=True))
    shard = torch.cat([whole.narrow(dim, part.start, len(part)) for part in ranges], dim)
    first, stop = sorted(data.draw(st.sets(st.integers(0, shard.numel()), min_size=2, max_size=2)))

    values = torch.full([stop - first], -1)
    boxes = list(boxes_of("x", values, first, shard.shape, [ShardSpec(dim, tuple(ranges), None)]))
    for box in boxes:
        box.values.copy_(part_of(whole, box.offsets, box.values.shape))
    assert torch.equal(values, shard.flatten()[first:stop])
    assert sum(box.values.numel() for box in boxes) == len(values)
