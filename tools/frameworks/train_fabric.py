"""Lightning Fabric, with the strategy that the argument names: ddp or fsdp."""

import os
import sys

import tiny
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.strategies import FSDPStrategy
from torch import nn
from torch.utils.data import DataLoader

strategy = FSDPStrategy(auto_wrap_policy={nn.Linear}) if sys.argv[1] == "fsdp" else "ddp"
fabric = Fabric(strategy=strategy, devices=int(os.environ["LOCAL_WORLD_SIZE"]))
fabric.launch()
fabric.seed_everything(0)
model = fabric.setup_module(tiny.mlp())
optimizer = fabric.setup_optimizers(torch.optim.SGD(model.parameters(), lr=tiny.LR))
loader = DataLoader(tiny.regression_data(fabric.world_size), tiny.BATCH, shuffle=True)

for step, (x, y) in enumerate(fabric.setup_dataloaders(loader)):
    loss = F.mse_loss(model(x), y)
    fabric.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    tiny.report(f"loss {step}", loss)
    tiny.report(f"mean loss {step}", fabric.all_reduce(loss.detach().clone()))

tiny.report("device", loss.device)
tiny.report("checksum", tiny.checksum(model.state_dict().values()))
