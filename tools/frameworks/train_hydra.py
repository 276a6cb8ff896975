"""DDP, configured by hydra. Each rank works in an output folder of its own."""

import logging
from pathlib import Path

import hydra
import tiny
import torch
import torch.distributed as dist
import torch.nn.functional as F
from omegaconf import DictConfig
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


@hydra.main(version_base=None, config_path=".", config_name="train_hydra")
def main(config: DictConfig) -> None:
    device = tiny.start_process_group()
    logging.getLogger(__name__).info("training with %s", config.optimizer)
    torch.manual_seed(config.seed)
    model = DistributedDataParallel(tiny.mlp().to(device))
    optimizer = hydra.utils.instantiate(config.optimizer, model.parameters())
    data = tiny.regression_data(dist.get_world_size())

    for step, (x, y) in enumerate(DataLoader(data, tiny.BATCH, sampler=DistributedSampler(data))):
        loss = F.mse_loss(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        tiny.report(f"loss {step}", loss)

    tiny.report("device", loss.device)
    tiny.report("folder", int(Path.cwd().name.removeprefix("rank_")))
    tiny.report("checksum", tiny.checksum(model.parameters()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
