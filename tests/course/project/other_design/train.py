"""Train a Llama with DP, TP, SP, CP, PP and ZeRO-1."""

import logging

import torch.distributed as dist
from trainer import checkpoint, schedule
from trainer.network import Stage
from trainer.optimizer import DistributedOptimizer
from trainer.topology import Topology

from arguments import parse_arguments
from data import IGNORED, get_batch, load_documents
from model import load_model

log = logging.getLogger("train")


def microbatches(x, topo, count):
    """This rank's strided rows and contiguous columns, as [sequence, rows] microbatches."""
    x = x[topo.dp.rank :: topo.dp.size].chunk(topo.cp.size, 1)[topo.cp.rank]
    return [x[i::count].T.contiguous().to(topo.device) for i in range(count)]


def main() -> None:
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", force=True
    )
    args = parse_arguments()
    topo = Topology(args)
    whole = load_model(args.model)
    stage = Stage(whole.config, whole.state_dict(), topo)
    optimizer = DistributedOptimizer(stage, args)
    documents = load_documents(args.data)
    done = checkpoint.load(args.resume, stage, optimizer) if args.resume else 0
    replicas = topo.dp.size * topo.cp.size

    for step in range(done + 1, args.steps + 1):
        batch = get_batch(documents, step, args.batch, args.seq)
        tokens, labels = (microbatches(x, topo, args.microbatches) for x in batch)
        targets = (batch[1] != IGNORED).sum().item()
        weights = [(x != IGNORED).sum() * replicas / targets for x in labels]
        loss = schedule.run(stage, tokens, labels, weights)
        optimizer.step()
        if topo.last:
            loss = topo.dp.all_reduce(topo.cp.all_reduce(loss)) / replicas
        if dist.get_rank() == dist.get_world_size() - 1:
            log.info("step %d loss %.4f", step, loss.item())

    if args.save:
        checkpoint.save(args.save, max(done, args.steps), stage, optimizer)
    if args.export:
        checkpoint.export(args.export, stage)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
