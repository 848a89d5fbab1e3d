"""A training loop that keeps its logits, 4 MiB a step. The manual's examples run it."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 8192)).cuda()
optimiser = torch.optim.Adam(model.parameters())
history = []
for _ in range(100):
    batch = torch.randn(128, 512).cuda()
    logits = model(batch)
    logits.sum().backward()
    optimiser.step()
    optimiser.zero_grad()
    history.append(logits.detach())
print("Finished 100 steps.")
