"""Megatron Core's GPT with TP 2 and PP 2. More than 4 ranks add data parallelism."""

from collections.abc import Callable, Iterator

import gpt_checkpoint as gpt
import tiny
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn


def forward_step(microbatches: Iterator[Tensor], model: nn.Module) -> tuple[Tensor, Callable]:
    tokens = next(microbatches).to(device)
    inputs, labels = tokens[:, :-1], tokens[:, 1:]
    positions = torch.arange(tiny.LENGTH, device=device).expand_as(inputs)
    output = model(inputs, positions, attention_mask=None, labels=labels)
    return output, lambda losses: (losses.mean(), {"loss": losses.detach().mean()})


def count_distinct(weight: Tensor) -> int:
    """How many different values the ranks of this TP group hold."""
    copies = [torch.empty_like(weight) for _ in range(gpt.TP)]
    dist.all_gather(copies, weight.detach(), parallel_state.get_tensor_model_parallel_group())
    return len({tiny.checksum([copy]) for copy in copies})


device = tiny.start_process_group()
parallel_state.initialize_model_parallel(gpt.TP, gpt.PP)
stage = parallel_state.get_pipeline_model_parallel_rank()
replicas = parallel_state.get_data_parallel_world_size()
torch.manual_seed(123)
model_parallel_cuda_manual_seed(123)

config = TransformerConfig(
    num_layers=gpt.PP,
    hidden_size=gpt.WIDTH,
    num_attention_heads=gpt.HEADS,
    hidden_dropout=0.0,
    attention_dropout=0.0,
    tensor_model_parallel_size=gpt.TP,
    pipeline_model_parallel_size=gpt.PP,
    pipeline_dtype=torch.float32,
    finalize_model_grads_func=finalize_model_grads,
)
module = GPTModel(
    config,
    get_gpt_layer_local_spec(),
    vocab_size=tiny.VOCABULARY,
    max_sequence_length=tiny.LENGTH,
    pre_process=stage == 0,
    post_process=stage == gpt.PP - 1,
    share_embeddings_and_output_weights=True,
).to(device)

# The RNG tracker gives each TP rank its own shard, and all of them the same replicated weights.
tiny.report("distinct shards", count_distinct(module.decoder.layers[0].mlp.linear_fc1.weight))
if stage == 0:
    tiny.report("distinct replicas", count_distinct(module.get_parameter(gpt.POSITIONS)))

weights = gpt.shards(gpt.whole_weights(), parallel_state.get_tensor_model_parallel_rank(), stage)
with torch.no_grad():
    for name, parameter in module.named_parameters():
        parameter.copy_(weights[name])

model = DistributedDataParallel(
    config, DistributedDataParallelConfig(overlap_grad_reduce=True), module
)
config.no_sync_func = model.no_sync
optimizer = get_megatron_optimizer(
    OptimizerConfig(optimizer="sgd", lr=tiny.LR, weight_decay=0.0, clip_grad=gpt.MAX_NORM), [model]
)

for step, batch in enumerate(tiny.token_data(replicas, tiny.LENGTH + 1).chunk(tiny.STEPS)):
    tokens = batch.chunk(replicas)[parallel_state.get_data_parallel_rank()]
    model.zero_grad_buffer()
    optimizer.zero_grad()
    outputs = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(tokens.chunk(gpt.MICROBATCHES)),
        model=model,
        num_microbatches=gpt.MICROBATCHES,
        seq_length=tiny.LENGTH,
        micro_batch_size=tiny.BATCH // gpt.MICROBATCHES,
        forward_only=False,
    )
    _, norm, _ = optimizer.step()
    tiny.report(f"gradient norm {step}", norm)
    if outputs:  # on the last stage
        tiny.report(f"loss {step}", sum(output["loss"] for output in outputs) / len(outputs))

tiny.report("device", next(module.parameters()).device)
tiny.report("checksum", tiny.checksum(module.get_parameter(name) for name in weights))
dist.destroy_process_group()
