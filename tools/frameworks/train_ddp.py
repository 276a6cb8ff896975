"""torch's DistributedDataParallel, and no other package."""

import tiny
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

device = tiny.start_process_group()
torch.manual_seed(0)
model = DistributedDataParallel(tiny.mlp().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=tiny.LR)
data = tiny.regression_data(dist.get_world_size())

for step, (x, y) in enumerate(DataLoader(data, tiny.BATCH, sampler=DistributedSampler(data))):
    loss = F.mse_loss(model(x.to(device)), y.to(device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    tiny.report(f"loss {step}", loss)

tiny.report("device", loss.device)
tiny.report("checksum", tiny.checksum(model.parameters()))
dist.destroy_process_group()
