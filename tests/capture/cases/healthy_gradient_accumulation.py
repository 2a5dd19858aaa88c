# Losses are summed with their graphs for twenty batches, and then stepped on.
# expect: healthy
import time

import torch

torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(8, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for _ in range(12):
    total = 0
    for _ in range(20):
        total = total + model(torch.randn(512, 8)).square().mean()
        time.sleep(0.015)
    total.backward()
    optimizer.step()
    optimizer.zero_grad()
