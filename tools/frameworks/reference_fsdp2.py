"""What train_fsdp2.py must print on 4 ranks: the same model and whole batches, on one device."""

import tiny
import torch
import torch.nn.functional as F
from attention_model import transformer

RANKS, REPLICAS = 4, 2

model = transformer()
optimizer = torch.optim.SGD(model.parameters(), lr=tiny.LR)
results = {}
for step, tokens in enumerate(tiny.token_data(REPLICAS, tiny.LENGTH + 1).chunk(tiny.STEPS)):
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    results[f"mean loss {step}"] = loss
results["checksum"] = tiny.checksum(model.parameters())

for rank in range(RANKS):
    for name, value in results.items():
        tiny.report(name, value, rank)
