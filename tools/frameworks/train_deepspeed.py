"""DeepSpeed, at the ZeRO stage that the argument names: 1, 2 or 3."""

import sys

import deepspeed
import tiny
import torch
import torch.distributed as dist
import torch.nn.functional as F

stage = int(sys.argv[1])
config = {
    "train_micro_batch_size_per_gpu": tiny.BATCH,
    "gradient_clipping": 0.5,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": stage,
        "overlap_comm": True,
        "contiguous_gradients": True,
        # Small, so that even this model has several buckets and keeps only its biases whole.
        "reduce_bucket_size": 1100,
        "allgather_bucket_size": 1100,
        "stage3_prefetch_bucket_size": 1100,
        "stage3_param_persistence_threshold": 100,
    },
}
deepspeed.init_distributed()
torch.manual_seed(0)
pretrained = tiny.mlp().state_dict()
with deepspeed.zero.Init(config_dict_or_path=config, enabled=stage == 3):
    model = tiny.mlp()
with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
    if dist.get_rank() == 0:
        model.load_state_dict(pretrained)

# A torch optimizer, because DeepSpeed's own need a CUDA compiler.
optimizer = torch.optim.SGD(model.parameters(), lr=tiny.LR, momentum=0.9)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
data = tiny.regression_data(dist.get_world_size())
loader = torch.utils.data.DataLoader(
    data, tiny.BATCH, sampler=torch.utils.data.DistributedSampler(data)
)

for step, (x, y) in enumerate(loader):
    loss = F.mse_loss(engine(x.to(engine.device)), y.to(engine.device))
    engine.backward(loss)
    engine.step()
    tiny.report(f"loss {step}", loss)

tiny.report("device", loss.device)
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    tiny.report("checksum", tiny.checksum(model.parameters()))
dist.destroy_process_group()
