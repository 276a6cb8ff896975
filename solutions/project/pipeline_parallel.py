"""Pipeline parallelism (PP), with the 1F1B schedule (Narayanan et al. 2021, arXiv 2104.04473).

Each stage has some of the layers. Activations go to the next stage, and their gradients come back.

    stage 0   F1 F2 F3 .  .  B1 F4 B2 .  B3 .  B4
    stage 1   .  F1 F2 .  B1 F3 B2 F4 B3 .  B4 .
    stage 2   .  .  F1 B1 F2 B2 F3 B3 F4 B4 .  .

After a warm-up, a stage alternates one forward and one backward pass. So stage s of p has at most
p − s microbatches in flight, however many there are.
"""

from collections import deque
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from data_parallel import all_reduce_gradients
from model import Llama


def keep_stage(model: Llama, group: ProcessGroup) -> None:
    """Delete what the other stages compute. The model then maps this stage's input to its output."""
    stage, stages, layers = group.rank(), group.size(), len(model.layers)
    if stages > layers:
        raise SystemExit(f"{stages} stages are too many for {layers} layers.")
    for number in range(layers):
        if number * stages // layers != stage:  # as evenly as possible
            del model.layers[str(number)]
    if stage > 0:
        model.embed_tokens = nn.Identity()
    if stage < stages - 1:
        model.norm = model.lm_head = nn.Identity()


class P2PCommunicator:
    """Exchanges tensors with the two neighbours. Beyond an end of the pipeline, it gives None."""

    def __init__(self, group: ProcessGroup, shape: tuple[int, ...], device: torch.device) -> None:
        self.group, self.shape, self.device = group, shape, device

    def communicate(
        self, peer: int, send: Tensor | None = None, recv: bool = False
    ) -> Tensor | None:
        """Both neighbours may want to send first. In one batch, a send cannot block a receive."""
        if not 0 <= peer < self.group.size():
            return None
        where, operations, received = {"group": self.group, "group_peer": peer}, [], None
        if send is not None:
            operations.append(dist.P2POp(dist.isend, send.detach().contiguous(), **where))
        if recv:
            received = torch.empty(self.shape, device=self.device)
            operations.append(dist.P2POp(dist.irecv, received, **where))
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        return received


def one_f_one_b(
    forward_step: Callable[[Tensor, Tensor], Tensor],
    tokens: Sequence[Tensor],
    labels: Sequence[Tensor],
    p2p: P2PCommunicator,
) -> Tensor:
    """Add every microbatch's gradient to `.grad`. Returns the loss, which is 0 but on the last stage.

    `forward_step(x, labels)` takes tokens on the first stage, and returns a loss on the last.
    """
    stage, stages, microbatches = p2p.group.rank(), p2p.group.size(), len(tokens)
    previous, following = stage - 1, stage + 1
    in_flight: deque[tuple[Tensor | None, Tensor]] = deque()  # each microbatch's input and output
    loss = torch.zeros((), device=p2p.device)

    def forward(microbatch: int, x: Tensor | None) -> Tensor:
        y = forward_step(
            tokens[microbatch] if x is None else x.requires_grad_(), labels[microbatch]
        )
        in_flight.append((x, y))
        if stage == stages - 1:
            loss.add_(y.detach())
        return y

    def backward(grad_y: Tensor | None) -> Tensor | None:
        x, y = in_flight.popleft()  # the oldest, whose activations backward now frees
        y.backward(grad_y)
        return None if x is None else x.grad

    warmup = min(stages - stage - 1, microbatches)
    for microbatch in range(warmup):
        x = p2p.communicate(previous, recv=True)
        p2p.communicate(following, send=forward(microbatch, x))

    if warmup < microbatches:
        x = p2p.communicate(previous, recv=True)
    for microbatch in range(warmup, microbatches):  # the steady state
        grad_y = p2p.communicate(following, send=forward(microbatch, x), recv=True)
        x = p2p.communicate(previous, send=backward(grad_y), recv=microbatch < microbatches - 1)

    for _ in range(warmup):  # the cooldown
        grad_y = p2p.communicate(following, recv=True)
        p2p.communicate(previous, send=backward(grad_y))
    return loss


def all_reduce_tied_gradients(model: Llama, group: ProcessGroup | None) -> None:
    """The first and the last stage each have a copy of a tied weight, with the gradient of one use."""
    if model.config.tie_word_embeddings and group is not None:
        all_reduce_gradients([*model.embed_tokens.parameters(), *model.lm_head.parameters()], group)
