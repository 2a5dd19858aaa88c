"""Resume from a checkpoint, as nanoGPT does."""

import tempfile

import torch
from torch import nn

model = nn.Sequential(*(nn.Linear(2560, 2560) for _ in range(10)))
with tempfile.TemporaryFile() as file:
    torch.save({"model": model.state_dict(), "step": 7}, file)
    file.seek(0)
    saved = torch.load(file)
weights = saved["model"]
model.load_state_dict(weights)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
for _ in range(12):
    model(torch.randn(8, 2560)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
