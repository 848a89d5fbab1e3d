"""A loop that leaks or doesn't. It leaves reports, and PyTorch's own figures and snapshots.

usage: leak_jobs.py leak|tidy
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import spillway


def note(name):
    Path(f"{name}.json").write_text(json.dumps(spillway.report()))
    torch.cuda.memory._dump_snapshot(f"{name}.pickle")
    figures[name] = {
        "allocated": torch.cuda.memory_allocated(),
        "peak": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
        "fragmented": torch.cuda.memory_stats()["inactive_split_bytes.all.current"],
    }


def train(steps):
    for step in range(steps):
        # Awkward sizes leave gaps that are too small for PyTorch to split off.
        scratch = torch.empty(3_000_000 + 70_001 * (step % 13), dtype=torch.uint8, device="cuda")
        batch = torch.randn(128, 512).pin_memory().cuda()
        with torch.cuda.nvtx.range(f"step {len(history)}"), torch.cuda.nvtx.range("forward"):
            logits = model(batch)  # site: logits
        logits.sum().backward()
        optimiser.step()
        optimiser.zero_grad()
        history.append(logits.detach() if sys.argv[1] == "leak" else logits.sum().detach())
        del scratch


torch.cuda.memory._record_memory_history(stacks="python")
figures, history = {}, []
model = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 8192)).cuda()
optimiser = torch.optim.Adam(model.parameters())
for name in "early", "late":
    train(25)
    note(name)
torch.cuda.empty_cache()
note("emptied")

torch.cuda.memory._record_memory_history(None)
torch.cuda.memory._record_memory_history(stacks="python", max_entries=300)
torch.cuda.reset_peak_memory_stats()
train(12)
note("wrapped")
print(json.dumps(figures))
