"""It prints what tests/jobs/hello.py prints. With a file's name as its argument, it trains until that file exists."""

import itertools
import os
import sys

import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = accelerator.prepare(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))))
for step in itertools.count() if sys.argv[1:] else ():
    accelerator.backward(model(torch.ones(256, 256)).sum())
    if step == 200:
        os.write(1, b"trained\n")
    if accelerator.reduce(torch.tensor(int(os.path.exists(sys.argv[1])))):
        break
total = accelerator.reduce(torch.ones(1))
os.write(1, f"rank {accelerator.process_index} of {accelerator.num_processes} sum {int(total)}\n".encode())
# A thread of Gloo's that is still busy as Python exits aborts the process. Freeing the group waits for them.
(model,) = accelerator.free_memory(model)
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
