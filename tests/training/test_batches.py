import torch

from mplearn.training.loop import Sequences


def test_each_epoch_has_every_sequence_once_whatever_the_batches():
    sequences = Sequences(bytes(range(42)), 4, seed=1)
    tokens, targets = sequences.batch(0, 20)
    assert targets.equal((tokens + 1) % 42)
    assert [len(epoch.unique()) for epoch in tokens.split(10)] == [40, 40]
    assert not tokens[:10].equal(tokens[10:])
    assert torch.cat([sequences.batch(0, 7)[0], sequences.batch(7, 13)[0]]).equal(tokens)
