"""The 3D trainer again, with PyTorch's own DTensor, FSDP2, pipelining and distributed checkpoints.

    torchrun --standalone --nproc-per-node 8 train_native.py --tp 2 --pp 2 --microbatches 2

The order matters: apply TP and keep this stage's layers, then apply FSDP, and make the optimizer last.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

from arguments import parse_arguments
from data import IGNORED, get_batch, load_documents
from data_parallel import shard_batch
from mesh import divide, group_along, initialize_distributed
from model import Llama, load_model
from pipeline_parallel import keep_stage

# By default the optimizer's settings are a list, in which the stages' entries would collide.
BY_NAME = StateDictOptions(flatten_optimizer_state_dict=True)


def apply_tensor_parallel(model: Llama, mesh: DeviceMesh) -> None:
    divide(model.config.num_key_value_heads, mesh.size(), "KV heads")
    is_tied = model.config.tie_word_embeddings
    plan = {
        "embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        # This is f. Without it, each column-parallel linear would all-reduce its own input's gradient.
        "layers.*.self_attn": PrepareModuleInput(
            input_layouts=(Replicate(), None), desired_input_layouts=(Replicate(), None)
        ),
        "layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "layers.*.self_attn.o_proj": RowwiseParallel(),
        "layers.*.mlp": PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Replicate()
        ),
        "layers.*.mlp.gate_proj": ColwiseParallel(),
        "layers.*.mlp.up_proj": ColwiseParallel(),
        "layers.*.mlp.down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
    }
    parallelize_module(model, mesh, plan, src_data_rank=None)  # every rank has the same weights
    if is_tied:
        model.lm_head.weight = model.embed_tokens.weight  # the plan has sharded it twice


def build_model(args: argparse.Namespace, mesh: DeviceMesh, device: torch.device) -> Llama:
    model = load_model(args.model).float()
    if args.tp > 1:
        apply_tensor_parallel(model, mesh["tp"])
    keep_stage(model, mesh.get_group("pp"))
    model.to(device)
    # Each call makes one unit, whose parameters are all-gathered together. The last takes the rest.
    for module in (*model.layers.values(), model):
        fully_shard(module, mesh=mesh["dp"], reshard_after_forward=args.microbatches == 1)
    return model


def all_reduce_tied_gradients(model: Llama, group: ProcessGroup | None) -> None:
    """`pipelining` knows nothing of tied weights. Both copies are sharded alike."""
    if model.config.tie_word_embeddings and group is not None and group.size() > 1:
        (weight,) = *model.embed_tokens.parameters(), *model.lm_head.parameters()
        dist.all_reduce(weight.grad.to_local(), group=group)


def clip_grad_norm(model: Llama, max_norm: float, pp: ProcessGroup) -> None:
    """torch's `clip_grad_norm_` fails here in two ways.

    The norms' gradients are on the DP mesh, and the others on the DP × TP mesh, and no operator takes
    DTensors from two meshes. And a DTensor knows nothing of the other stages.
    """
    by_mesh = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not (name == "lm_head.weight" and model.config.tie_word_embeddings):
            by_mesh[parameter.device_mesh].append(parameter.grad)
    squares = sum(nn.utils.get_total_norm(grads).full_tensor() ** 2 for grads in by_mesh.values())
    dist.all_reduce(squares, group=pp)
    scale = (max_norm / (squares.sqrt() + 1e-6)).clamp(max=1)
    for parameter in model.parameters():
        parameter.grad.to_local().mul_(scale)


def training_state(model: Llama, optimizer: torch.optim.Optimizer, step: int) -> dict[str, Any]:
    """Each DTensor tells the checkpoint which part of the whole tensor it is."""
    weights, moments = get_state_dict(model, optimizer, options=BY_NAME)
    return {"model": weights, "optimizer": moments, "step": step}


def with_one_name(state: dict[str, Any], model: Llama) -> dict[str, Any]:
    """Save a tied weight under one name, so that it does not matter whether two stages have it."""
    if model.config.tie_word_embeddings:
        for part in ("model", "optimizer"):
            renamed = {key.replace("lm_head", "embed_tokens"): x for key, x in state[part].items()}
            state = state | {part: renamed}
    return state


def resume(folder: Path, model: Llama, optimizer: torch.optim.Optimizer) -> int:
    state = training_state(model, optimizer, step=0)
    dcp.load(loaded := with_one_name(state, model), checkpoint_id=folder)  # it fills the tensors
    set_state_dict(
        model,
        optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=BY_NAME,
    )
    return loaded["step"]


def build_train_step(
    model: Llama, optimizer: torch.optim.Optimizer, args: argparse.Namespace, mesh: DeviceMesh
) -> Callable[[Tensor, Tensor], float]:
    """The result takes a global batch, and returns its mean loss."""
    pp, dp, device = mesh.get_group("pp"), mesh.get_group("dp"), next(model.parameters()).device
    embedding = group_along(mesh.mesh[sorted({0, args.pp - 1})], 0)
    divide(args.batch, dp.size() * args.microbatches, "sequences")
    targets = torch.ones((), device=device)

    def loss_fn(logits: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        loss = loss.to_local() if isinstance(loss, DTensor) else loss
        return loss * dp.size() / targets  # FSDP averages the ranks' gradients

    stage = PipelineStage(model, pp.rank(), args.pp, device, group=pp)
    # The loss is weighted already, so the schedule must not divide by the number of microbatches.
    schedule = Schedule1F1B(stage, args.microbatches, loss_fn, scale_grads=False)

    def train_step(tokens: Tensor, labels: Tensor) -> float:
        targets.copy_((labels != IGNORED).sum())
        inputs, losses = [shard_batch(tokens, dp)] if stage.is_first else [], []
        optimizer.zero_grad()
        with loss_parallel():  # cross-entropy on logits that stay sharded, forward and backward
            schedule.step(
                *inputs, target=shard_batch(labels, dp), losses=losses, return_outputs=False
            )
        all_reduce_tied_gradients(model, embedding)
        if args.clip:
            clip_grad_norm(model, args.clip, pp)
        optimizer.step()
        loss = sum((x.detach() for x in losses), torch.zeros((), device=device))
        dist.all_reduce(loss)  # each TP rank of the last stage has its replica's part
        return loss.item() / (dp.size() * args.tp)

    return train_step


def build_mesh(args: argparse.Namespace, device: torch.device) -> DeviceMesh:
    dp = divide(dist.get_world_size(), args.tp * args.pp, "ranks")
    mesh = init_device_mesh(device.type, (args.pp, dp, args.tp), mesh_dim_names=("pp", "dp", "tp"))
    mesh["dp", "tp"]._flatten()  # so that a sum over both axes is one all-reduce
    return mesh


def main() -> None:
    args = parse_arguments()
    if args.cp > 1 or args.sequence_parallel or args.zero or args.export:
        raise SystemExit("Only train.py has --cp, --sequence-parallel, --zero and --export.")
    device = initialize_distributed()
    mesh = build_mesh(args, device)
    model = build_model(args, mesh, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    train_step = build_train_step(model, optimizer, args, mesh)
    documents = load_documents(args.data)
    step = resume(args.resume, model, optimizer) if args.resume else 0

    while step < args.steps:
        step += 1
        loss = train_step(*(x.to(device) for x in get_batch(documents, step, args.batch, args.seq)))
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss:.4f}", flush=True)

    if args.save:
        state = training_state(model, optimizer, step)
        dcp.save(with_one_name(state, model), checkpoint_id=args.save)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
