"""The 3D trainer with PyTorch's APIs: GPipe, norms as DTensors, and a Stateful checkpoint."""

import logging

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Replicate, distribute_module
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from trainer.topology import start

from arguments import parse_arguments
from data import IGNORED, get_batch, load_documents
from model import load_model

log = logging.getLogger("train")
OPTIONS = StateDictOptions(flatten_optimizer_state_dict=True)


class TrainState(Stateful):
    def __init__(self, model, optimizer) -> None:
        self.model, self.optimizer, self.step = model, optimizer, 0

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer, options=OPTIONS)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def load_state_dict(self, state) -> None:
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(self.model, self.optimizer, **parts, options=OPTIONS)
        self.step = state["step"]


def parallelize(model, mesh):
    stage, stages, tp = mesh["pp"].get_local_rank(), mesh["pp"].size(), mesh["tp"]
    for name in list(model.layers):
        if int(name) * stages // model.config.num_hidden_layers != stage:
            del model.layers[name]
    plan = {
        name: RowwiseParallel() if name.endswith(("o_proj", "down_proj")) else ColwiseParallel()
        for name, _ in model.named_modules()
        if name.endswith("_proj")
    }
    if stage == 0:
        plan["embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
    else:
        model.embed_tokens = nn.Identity()
    if stage == stages - 1:
        plan["lm_head"] = ColwiseParallel(output_layouts=Replicate())
    else:
        model.norm = model.lm_head = nn.Identity()
    parallelize_module(model.float(), tp, plan)
    for norm in [module for module in model.modules() if isinstance(module, nn.RMSNorm)]:
        distribute_module(
            norm,
            tp,
            input_fn=lambda _, inputs, tp: DTensor.from_local(inputs[0], tp, [Replicate()]),
            output_fn=lambda _, output, tp: output.to_local(),
        )
    if stages == 1 and model.config.tie_word_embeddings:
        model.lm_head.weight = model.embed_tokens.weight
    return fully_shard(model, mesh=mesh["dp"])


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s", force=True)
    args, device = parse_arguments(), start()
    shape = dist.get_world_size() // (args.tp * args.pp), args.pp, args.tp
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "pp", "tp"))
    dp, pp = mesh["dp"], mesh["pp"]
    first, last = pp.get_local_rank() == 0, pp.get_local_rank() == args.pp - 1
    model = parallelize(load_model(args.model), mesh)
    tied = None
    if model.config.tie_word_embeddings and args.pp > 1:
        pairs = mesh.mesh.movedim(1, -1).reshape(-1, args.pp)[:, [0, -1]]
        ends, _ = dist.new_subgroups_by_enumeration(pairs.tolist())
        tied = model.embed_tokens.weight if first else model.lm_head.weight if last else None
    state = TrainState(model, torch.optim.AdamW(model.parameters(), lr=args.lr))
    if args.resume:
        dcp.load({"train": state}, checkpoint_id=args.resume)

    def loss_fn(logits, labels):
        """FSDP and the schedule average, so this is scaled by d and m."""
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return total * dp.size() * args.microbatches / targets

    stage = PipelineStage(model, pp.get_local_rank(), args.pp, device, group=pp.get_group())
    schedule = ScheduleGPipe(stage, args.microbatches, loss_fn)
    documents = load_documents(args.data)
    while state.step < args.steps:
        state.step += 1
        batch = get_batch(documents, state.step, args.batch, args.seq)
        targets, losses = (batch[1] != IGNORED).sum().item(), []
        tokens, labels = (
            x[dp.get_local_rank() :: dp.size()].contiguous().to(device) for x in batch
        )
        schedule.step(*[tokens] * first, target=labels if last else None, losses=losses)
        if tied is not None:
            dist.all_reduce(tied.grad.to_local(), group=ends)
        if args.clip:
            grads = [p.grad for p in model.parameters() if first or p is not tied]
            squares = nn.utils.get_total_norm(grads).full_tensor().square()
            dist.all_reduce(squares, group=pp.get_group())
            nn.utils.clip_grads_with_norm_(model.parameters(), args.clip, squares.sqrt())
        state.optimizer.step()
        state.optimizer.zero_grad()
        if last:
            loss = torch.stack(losses).detach().mean() / dp.size()
            dist.all_reduce(loss, group=dp.get_group())
            if dist.get_rank() == dist.get_world_size() - 1:
                log.info("step %d loss %.4f", state.step, loss.item())
    if args.save:
        dcp.save({"train": state}, checkpoint_id=args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
