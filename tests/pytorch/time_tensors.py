"""Prints the nanoseconds that making and freeing a tensor takes, inside a model's forward pass.

usage: time_tensors.py [STACKS]   with STACKS, PyTorch records its own history in that way
"""

import statistics
import sys
import time

import torch
from torch import nn

LAP = 2000


class Timed(nn.Module):
    def forward(self, device):
        start = time.perf_counter_ns()
        for _ in range(LAP):
            torch.empty(1024, device=device)
        return (time.perf_counter_ns() - start) / LAP


if sys.argv[1:]:
    torch.cuda.memory._record_memory_history(stacks=sys.argv[1], max_entries=100_000)
model = nn.Sequential(nn.Sequential(Timed()))
print(statistics.quantiles([model(torch.device("cuda")) for _ in range(100)])[0])
