"""Train a Llama on many ranks, and compute what one device would.

    torchrun --standalone --nproc-per-node 4 train.py

Each method is applied to the one-device model from outside, and has a file of its own.
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from arguments import parse_arguments
from checkpointing import export_weights, load_checkpoint, save_checkpoint
from clip_grads import clip_grad_norm
from context_parallel import apply_context_parallel, zigzag_positions
from data import IGNORED, get_batch, load_documents
from data_parallel import all_reduce_gradients, shard_batch
from distributed_optimizer import DistributedOptimizer
from mesh import Mesh, build_mesh, divide, initialize_distributed
from model import Llama, load_model
from pipeline_parallel import P2PCommunicator, all_reduce_tied_gradients, keep_stage, one_f_one_b
from sequence_parallel import all_reduce_norm_gradients, apply_sequence_parallel
from tensor_parallel import apply_tensor_parallel, vocab_parallel_cross_entropy


def build_model(args: argparse.Namespace, mesh: Mesh, device: torch.device) -> Llama:
    """Every rank opens the same whole model. Only what it keeps of that goes to its device."""
    model = load_model(args.model)
    if args.tp > 1:  # milestone 2
        if args.sequence_parallel:  # milestone 4
            apply_sequence_parallel(model, mesh.tp)
        else:
            apply_tensor_parallel(model, mesh.tp)
    if args.cp > 1:  # milestone 4
        apply_context_parallel(model, mesh.cp)
    keep_stage(model, mesh.pp)  # milestone 3
    return model.to(device, torch.float32)


def forward_backward(
    model: Llama, tokens: Tensor, labels: Tensor, args: argparse.Namespace, mesh: Mesh
) -> Tensor:
    """Run this rank's part of the global batch. Returns its part of the mean loss."""
    targets = (labels != IGNORED).sum()  # counted before the batch is sharded
    tokens, labels = shard_batch(tokens, mesh.dp), shard_batch(labels, mesh.dp)
    positions = torch.arange(args.seq, device=tokens.device)
    if args.cp > 1:  # milestone 4
        positions = zigzag_positions(positions, mesh.cp)
        tokens, labels = tokens[:, positions], labels[:, positions]

    def forward_step(x: Tensor, labels: Tensor) -> Tensor:
        y = model(x, positions)
        if mesh.pp.rank() < args.pp - 1:  # milestone 3
            return y
        if args.tp > 1:  # milestone 2
            vocab_size = model.config.vocab_size
            return vocab_parallel_cross_entropy(y, labels, vocab_size, mesh.tp) / targets
        return F.cross_entropy(y.flatten(0, 1), labels.flatten(), reduction="sum") / targets

    if args.pp > 1 or args.microbatches > 1:  # milestone 3
        length = len(positions)  # of what passes between the stages
        if args.sequence_parallel:  # milestone 4
            length = divide(length, args.tp, "tokens on each CP rank")
        rows = divide(len(tokens), args.microbatches, "sequences on each DP rank")
        p2p = P2PCommunicator(mesh.pp, (rows, length, model.config.hidden_size), tokens.device)
        loss = one_f_one_b(forward_step, tokens.split(rows), labels.split(rows), p2p)
    else:
        loss = forward_step(tokens, labels)
        loss.backward()
    return loss.detach()


def train_step(
    model: Llama,
    optimizer: torch.optim.Optimizer,
    batch: list[Tensor],
    args: argparse.Namespace,
    mesh: Mesh,
) -> float:
    """Returns the mean loss of the global batch."""
    optimizer.zero_grad()
    loss = forward_backward(model, *batch, args, mesh)

    # Wherever several ranks have used one weight, each has a partial sum of its gradient.
    if args.sequence_parallel:  # milestone 4
        all_reduce_norm_gradients(model, mesh.tp)
    all_reduce_tied_gradients(model, mesh.embedding)  # milestone 3
    if args.zero:  # milestone 5
        optimizer.reduce_scatter_gradients()
    else:
        all_reduce_gradients(model.parameters(), mesh.replicas)

    if args.clip:  # milestone 5
        clip_grad_norm(model, args.clip, mesh, is_zero=args.zero > 0)
    optimizer.step()
    dist.all_reduce(loss, group=mesh.replicas)
    dist.all_reduce(loss, group=mesh.pp)  # milestone 3
    return loss.item()


def main() -> None:
    args = parse_arguments()
    device = initialize_distributed()
    mesh = build_mesh(
        tp=args.tp,  # milestone 2
        pp=args.pp,  # milestone 3
        cp=args.cp,  # milestone 4
    )
    model = build_model(args, mesh, device)
    if args.zero:  # milestone 5
        optimizer = DistributedOptimizer(model.parameters(), mesh.replicas, lr=args.lr)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    documents, step = load_documents(args.data), 0
    if args.resume:  # milestone 6
        step = load_checkpoint(args.resume, model, optimizer, mesh)

    while step < args.steps:
        step += 1
        batch = [x.to(device) for x in get_batch(documents, step, args.batch, args.seq)]
        loss = train_step(model, optimizer, batch, args, mesh)
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss:.4f}", flush=True)

    if args.save:  # milestone 6
        save_checkpoint(args.save, step, model, optimizer, mesh)
    if args.export:  # milestone 6
        export_weights(args.export, model, mesh)
    dist.barrier()  # a rank that left now could cut off one that is still receiving
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
