"""1F1B as a list of actions, and the loop that runs such a list."""

import torch
import torch.distributed as dist


def one_f_one_b(stage: int, stages: int, microbatches: int) -> list[tuple[str, int]]:
    actions = [(kind, i) for i in range(microbatches) for kind in "FB"]
    return sorted(actions, key=lambda a: a[1] + (a[0] == "B") * (stages - stage - 0.5))


def run(stage, tokens, labels, weights):
    """All microbatches, forward and backward. Returns the weighted sum of their mean losses."""
    topo, pp = stage.topo, stage.topo.pp
    seq, rows = tokens[0].shape
    shape = seq // (topo.tp.size if topo.sp else 1), rows, stage.config.hidden_size
    in_flight, sends, loss = {}, [], torch.zeros((), device=topo.device)

    def receive(offset, group):
        buffer = torch.empty(shape, device=topo.device)
        dist.irecv(buffer, pp.ranks[pp.rank + offset], group).wait()
        return buffer

    def send(x, offset, group):
        sends.append(dist.isend(x.detach().contiguous(), pp.ranks[pp.rank + offset], group))

    for kind, i in one_f_one_b(pp.rank, pp.size, len(tokens)):
        if kind == "F":
            x = tokens[i] if topo.first else receive(-1, pp.group).requires_grad_()
            y = stage(x, labels[i])
            if topo.last:
                y = y * weights[i]
                loss += y.detach()
            else:
                send(y, 1, pp.group)
            in_flight[i] = x, y
        else:
            x, y = in_flight.pop(i)
            y.backward(None if topo.last else receive(1, topo.upstream))
            if not topo.first:
                send(x.grad, -1, topo.upstream)
    for work in sends:
        work.wait()
    return loss
