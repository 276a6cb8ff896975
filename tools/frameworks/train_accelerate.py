"""Data parallelism with accelerate, which shards the data loader and wraps the model in DDP."""

import tiny
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=not torch.cuda.is_available())
set_seed(0, device_specific=True)  # the ranks start with different weights, and DDP must fix that
model = tiny.mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=tiny.LR)
loader = DataLoader(tiny.regression_data(accelerator.num_processes), tiny.BATCH, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for step, (x, y) in enumerate(loader):
    loss = F.mse_loss(model(x), y)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    tiny.report(f"loss {step}", loss)
    tiny.report(f"mean loss {step}", accelerator.gather(loss.detach()).mean())

tiny.report("device", loss.device)
tiny.report("checksum", tiny.checksum(model.parameters()))
accelerator.end_training()
