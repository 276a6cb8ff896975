"""Find out, by trying it, whether a module treats each token on its own."""

import contextlib
import enum
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from ..dropout import rewound, stream_positions
from ..rng import borrowed_generators, rng_state

FEWEST_TOKENS, MOST_TOKENS = 8, 128


class TokenUse(enum.IntEnum):
    PER_TOKEN = 0
    DEPENDS_ON_PLACE = 1  # on where a token is in its shard, or on the shard's length
    MIXES_TOKENS = 2
    CHANGES_TOKENS = 3  # the output is not one tensor with an entry for each token


def probe(module: nn.Module, inputs: Sequence[Tensor], dim: int) -> TokenUse:
    """Run `module` on made-up tokens. Its buffers, gradients and the generators stay as they are."""
    with torch.no_grad():
        for in_float64 in (True, False):  # float64 tells a faint leak from rounding
            with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
                return _TokenProbe(module, dim, in_float64).token_use(inputs)
        # If it fails on the real input too, then the module's own error is the one to show.
        _TokenProbe(module, dim, in_float64=False).run(inputs)
        return TokenUse.DEPENDS_ON_PLACE


def tokens_in(x: Any, dim: int) -> int | None:
    return x.size(dim) if isinstance(x, Tensor) and -x.dim() <= dim < x.dim() else None


class _TokenProbe:
    def __init__(self, module: nn.Module, dim: int, in_float64: bool) -> None:
        self.module, self.dim, self.in_float64 = module, dim, in_float64
        self.generator = torch.Generator().manual_seed(0)
        self.parameters = {name: self._awake(p) for name, p in module.named_parameters()}
        self.drew = False  # whether the last run drew random numbers

    def token_use(self, inputs: Sequence[Tensor]) -> TokenUse:
        dim = self.dim
        length = min(max(inputs[0].size(dim), FEWEST_TOKENS), MOST_TOKENS)
        tokens = [self._made_up(x, length) for x in inputs]
        out = self.run(tokens)
        if tokens_in(out, dim) != length:
            return TokenUse.CHANGES_TOKENS
        order = torch.randperm(length, generator=self.generator, device="cpu")
        order = inputs[0].new_empty(length, dtype=torch.long).copy_(order)
        few, rest = order.tensor_split([length // 3])

        # Replace some tokens, and see whether the others notice. Any noise is the same as before.
        others = [self._made_up(x, len(few)) for x in inputs]
        changed = self.run([x.index_copy(dim, few, new) for x, new in zip(tokens, others)])
        if not self._agree(changed.index_select(dim, rest), out.index_select(dim, rest)):
            return TokenUse.MIXES_TOKENS

        # Run it on shuffled shards. Noise would fall on other tokens, so it has to be off.
        with contextlib.ExitStack() as undo:
            for part in self.module.modules() if self.drew else ():
                undo.callback(setattr, part, "training", part.training)
                part.training = False
            out = self.run(tokens)
            for shard in () if self.drew else (few, rest):
                alone = self.run([x.index_select(dim, shard) for x in tokens])
                if not self._agree(alone, out.index_select(dim, shard)):
                    return TokenUse.DEPENDS_ON_PLACE
        return TokenUse.PER_TOKEN

    def run(self, inputs: Sequence[Tensor]) -> Any:
        buffers = {name: self._cast(b).clone() for name, b in self.module.named_buffers()}
        copies = tuple(x.clone() for x in inputs)  # the module may work in place
        device = inputs[0].device
        with borrowed_generators(device), rewound(stream_positions(self.module)):
            before = rng_state(device)
            with _WithoutDropout():
                out = functional_call(self.module, (self.parameters, buffers), copies)
            self.drew = not torch.equal(rng_state(device), before)
        return out

    def _agree(self, a: Tensor, b: Tensor) -> bool:
        if a.shape != b.shape or not a.is_floating_point():
            return torch.equal(a, b)
        # Even in float64 this leaves room for a module that works in float32 inside.
        tolerance = max(1e-5, 4 * torch.finfo(a.dtype).eps)
        largest = b.nan_to_num(0, 0, 0).abs().max().item()
        return torch.allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=True)

    def _made_up(self, like: Tensor, length: int) -> Tensor:
        """Random tokens: the real ones may be all alike, as in a warm-up, and that hides mixing."""
        shape = list(like.shape)
        shape[self.dim] = length
        values = self._uniform(shape)  # between 0 and 1 most functions are defined
        if not like.is_floating_point():
            least, most = min(int(like.min()), 0), int(like.max())
            values = (least + values * (most + 1 - least)).floor()
        return self._cast(like.new_empty(shape).copy_(values))

    def _awake(self, parameter: Tensor) -> Tensor:
        """A layer that starts at zero, or nearly, would only begin to mix tokens once trained."""
        if (parameter.abs() < 1e-3).all():
            parameter = torch.empty_like(parameter).copy_(0.1 * self._uniform(parameter.shape))
        return self._cast(parameter.detach())

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float64, device="cpu")

    def _cast(self, x: Tensor) -> Tensor:
        return x.double() if self.in_float64 and x.is_floating_point() else x


class _WithoutDropout(TorchFunctionMode):
    """Switch off dropout alone. `eval()` would also stop a batch norm from mixing tokens."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.dropout, F.alpha_dropout, F.rrelu):
            kwargs = {**kwargs, "training": False}
        return func(*args, **(kwargs or {}))
