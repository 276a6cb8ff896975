"""A tiny Llama, loaded with transformers' own tensor-parallel plan, and then trained."""

import tempfile

import tiny
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

with tempfile.TemporaryDirectory() as folder:
    tiny.llama().save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
model.train()
optimizer = torch.optim.SGD(model.parameters(), lr=tiny.LR, foreach=False)

for step, tokens in enumerate(tiny.token_data(replicas=1).split(tiny.BATCH)):
    tokens = tokens.to(model.device)
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    tiny.report(f"loss {step}", loss)

shards = [p.to_local() if isinstance(p, DTensor) else p for p in model.parameters()]
tiny.report("device", loss.device)
tiny.report("parameters", sum(shard.numel() for shard in shards))
tiny.report("checksum", tiny.checksum(shards))
dist.destroy_process_group()
