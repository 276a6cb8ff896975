"""What titan_results.py must print: the same weights in transformers' Llama, on one device.

The arguments name the run's methods of parallelism.
"""

import sys

import tiny
import torch
from titan_inputs import REPLICAS, debug_llama, documents, titan_weights

model = debug_llama()
optimizer = torch.optim.AdamW(model.parameters(), 0.1, (0.9, 0.95), eps=1e-2, weight_decay=0.1)
# Each data-parallel rank reads one contiguous part of the documents.
batches = documents().view(REPLICAS, tiny.STEPS, tiny.BATCH, -1).transpose(0, 1).flatten(1, 2)
# With PP, torchtitan 0.2.2 differentiates the sum of the tokens' losses, and not their mean.
scale = REPLICAS * tiny.BATCH * tiny.LENGTH if "pipeline" in sys.argv else 1

for step, tokens in enumerate(batches):
    loss = model(input_ids=tokens, labels=tokens).loss
    (scale * loss).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    tiny.report(f"mean loss {step}", loss, rank=0)
    tiny.report(f"gradient norm {step}", norm, rank=0)

weights = titan_weights(model)
tiny.report("checksum", tiny.checksum(weights[name] for name in sorted(weights)), rank=0)
