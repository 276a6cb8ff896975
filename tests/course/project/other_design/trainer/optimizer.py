"""Gradient reduction, clipping, and ZeRO-1 by whole parameters."""

import torch
import torch.distributed as dist

from .layout import is_norm


class DistributedOptimizer:
    def __init__(self, stage, args) -> None:
        self.w, self.topo, self.clip = stage.w, stage.topo, args.clip
        self.tied = stage.config.tie_word_embeddings and args.pp > 1 and "wte" in self.w
        self.owners, load = {}, [0] * self.topo.dp.size
        if args.zero:
            for name in sorted(self.w, key=lambda name: -self.w[name].numel()):
                self.owners[name] = owner = load.index(min(load))
                load[owner] += self.w[name].numel()
        me = self.topo.dp.rank
        self.mine = {name: p for name, p in self.w.items() if self.owners.get(name, me) == me}
        self.adam = torch.optim.AdamW([{"params": list(self.mine.values())}], lr=args.lr)

    def reduce_gradients(self) -> None:
        topo = self.topo
        if self.tied:
            dist.all_reduce(self.w["wte"].grad, group=topo.ends)
        for name, p in self.w.items():
            if topo.sp and is_norm(name):
                topo.tp.all_reduce(p.grad)
            topo.dp.all_reduce(topo.cp.all_reduce(p.grad)).div_(topo.dp.size * topo.cp.size)

    def clip_gradients(self) -> None:
        topo, squares = self.topo, 0
        for name, p in self.w.items():
            copies = topo.tp.size if is_norm(name) else 2 if self.tied and name == "wte" else 1
            squares = squares + p.grad.square().sum() / copies
        norm = topo.pp.all_reduce(topo.tp.all_reduce(squares)).sqrt()
        torch.nn.utils.clip_grads_with_norm_(self.w.values(), self.clip, norm)

    def step(self) -> None:
        self.reduce_gradients()
        if self.clip:
            self.clip_gradients()
        self.adam.step()
        for name, owner in self.owners.items():
            dist.broadcast(self.w[name].data, group=self.topo.dp.group, group_src=owner)
        self.w.zero_grad()
