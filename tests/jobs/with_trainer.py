"""The Hugging Face Trainer on a model of its own. It prints what tests/jobs/hello.py prints."""

import os

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, values):
        return {"loss": super().forward(values).square().mean()}


arguments = TrainingArguments("trained", max_steps=2, save_strategy="no", report_to=[], disable_tqdm=True)
trainer = Trainer(Model(1, 1), arguments, train_dataset=[{"values": torch.ones(1)}] * 32)
trainer.train()
total = trainer.accelerator.reduce(torch.ones(1))
os.write(1, f"rank {arguments.process_index} of {arguments.world_size} sum {int(total)}\n".encode())
# A thread of Gloo's that is still busy as Python exits aborts the process. Freeing the group waits for them.
trainer.accelerator.free_memory()
del trainer
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
