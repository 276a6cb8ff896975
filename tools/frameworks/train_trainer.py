"""A tiny Llama, trained with data parallelism by transformers' Trainer."""

import tempfile

import tiny
import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        output_dir=folder,
        max_steps=tiny.STEPS,
        per_device_train_batch_size=tiny.BATCH,
        optim="sgd",
        learning_rate=tiny.LR,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    rows = [{"input_ids": row, "labels": row} for row in tiny.token_data(arguments.world_size)]
    trainer = Trainer(model=tiny.llama(), args=arguments, train_dataset=rows)
    trainer.train()

for step, entry in enumerate(trainer.state.log_history[: tiny.STEPS]):
    tiny.report(f"loss {step}", entry["loss"])
    tiny.report(f"gradient norm {step}", entry["grad_norm"])
tiny.report("device", trainer.model.device)
tiny.report("checksum", tiny.checksum(trainer.model.parameters()))
dist.destroy_process_group()
