import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from mplearn.parallel.modules import ShardSpec
from mplearn.training.checkpoints.boxes import boxes_of


@given(st.lists(st.integers(1, 5), max_size=4), st.data())
def test_any_run_of_any_shard_is_boxes_of_the_whole(shape, data):
    shard = whole = torch.arange(torch.Size(shape).numel()).view(shape)
    specs = []
    for dim in data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(0, 4))]:
        cuts = sorted(data.draw(st.sets(st.integers(0, shape[dim]), min_size=2)))
        parts = st.sampled_from([range(*pair) for pair in itertools.pairwise(cuts)])
        ranges = data.draw(st.lists(parts, min_size=1, unique=True))
        shard = torch.cat([shard.narrow(dim, part.start, len(part)) for part in ranges], dim)
        specs.append(ShardSpec(data.draw(st.sampled_from([dim, dim - len(shape)])), ranges, None))
    first, stop = sorted(data.draw(st.sets(st.integers(0, shard.numel()), min_size=2, max_size=2)))

    values = torch.full([stop - first], -1)
    boxes = boxes_of("x", values, first, shard.shape, specs)
    for box in boxes:
        place = tuple(slice(at, at + size) for at, size in zip(box.offsets, box.values.shape))
        box.values.copy_(whole[place])
    assert torch.equal(values, shard.flatten()[first:stop])
    assert sum(box.values.numel() for box in boxes) == len(values)
