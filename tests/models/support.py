"""Small GPTs in which every parameter matters, and a comparison with one device by hand."""

import copy

import torch
from torch.overrides import TorchFunctionMode

from mplearn.models import GPTConfig, make_masks
from tests.support import assert_same


def small(n=1, **changes):
    """A model that n ranks can share, in which little else divides."""
    sizes = {"vocab": 23, "positions": 16, "hidden": 4 * n, "heads": 2 * n, "layers": 2}
    return GPTConfig(**{**sizes, "mlp_hidden": 13, **changes})


def llama(n=1, **changes):
    """The same, with grouped KV heads, and queries that are wider than the model."""
    sizes = {"key_heads": n, "head_width": 6, "rope_base": 50, "tied": False}
    return small(n, family="llama", **{**sizes, **changes})


@torch.no_grad()
def randomised(module, device="cpu"):
    """Biases of zero and gains of one would hide mistakes."""
    for parameter in module.parameters():
        parameter.normal_(0, 0.4)
    return module.to(device)


def batch(config, device="cpu", size=3, length=11):
    tokens, targets = torch.randint(config.vocab, (2, size, length))
    targets[0, 2:7] = -100
    return tokens.to(device), targets.to(device)


def is_sim(options):
    return options["backend"] == "sim"


def packed(tokens):
    """A mask and positions. These restart inside a document too: RoPE sees only differences."""
    return make_masks(tokens, 3).attention, make_masks(tokens % 5, 3).positions


def assert_same_gradients(share, full, shard):
    """`shard` cuts a model that holds the gradients as weights, and so gives each rank's part."""
    holder = copy.deepcopy(full)
    with torch.no_grad():
        for place, parameter in zip(holder.parameters(), full.parameters()):
            place.copy_(parameter.grad)
    expected = {name: p.detach() for name, p in shard(holder).named_parameters()}
    assert_same({name: p.grad for name, p in share.named_parameters()}, expected)


class LargestTensor(TorchFunctionMode):
    """Notes the most elements in any tensor that takes memory, as a mapped file does not."""

    elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        has_values = isinstance(result, torch.Tensor) and not result.is_meta
        if has_values and result.untyped_storage().resizable():
            self.elements = max(self.elements, result.numel())
        return result
