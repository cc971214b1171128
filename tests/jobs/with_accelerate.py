"""It prints what tests/jobs/hello.py prints. With a file's name as its argument, it trains until that file exists."""

import os
import sys

import torch
from accelerate import Accelerator

accelerator = Accelerator()
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
while sys.argv[1:] and not os.path.exists(sys.argv[1]):
    accelerator.backward(model(torch.ones(256, 256)).sum())
total = accelerator.reduce(torch.ones(1))
os.write(1, f"rank {accelerator.process_index} of {accelerator.num_processes} sum {int(total)}\n".encode())
