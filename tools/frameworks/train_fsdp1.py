"""torch's FullyShardedDataParallel, with prefetching in both passes and gradient clipping."""

import tiny
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader, DistributedSampler

device = tiny.start_process_group()
torch.manual_seed(0)
model = FullyShardedDataParallel(
    tiny.mlp(),
    auto_wrap_policy=ModuleWrapPolicy({nn.Linear}),
    device_id=device,
    forward_prefetch=True,
    use_orig_params=True,
)
optimizer = torch.optim.SGD(model.parameters(), lr=tiny.LR)
data = tiny.regression_data(dist.get_world_size())

for step, (x, y) in enumerate(DataLoader(data, tiny.BATCH, sampler=DistributedSampler(data))):
    loss = F.mse_loss(model(x.to(device)), y.to(device))
    loss.backward()
    tiny.report(f"gradient norm {step}", model.clip_grad_norm_(0.5))
    optimizer.step()
    optimizer.zero_grad()
    tiny.report(f"loss {step}", loss)

tiny.report("device", loss.device)
tiny.report("checksum", tiny.checksum(model.state_dict().values()))
dist.destroy_process_group()
