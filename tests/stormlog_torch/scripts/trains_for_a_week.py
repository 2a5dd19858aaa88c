"""Reads values in every way. One late batch is long, and the evaluation is larger still."""

import math
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

WIDTH = 1024
assert torch.cuda.is_available() and torch.cuda.device_count() == 1
assert torch.cuda.get_device_properties(0).total_memory > torch.cuda.memory_allocated()
device = torch.device("cuda", 0)
torch.cuda.set_device(device)
model = nn.Sequential(nn.Embedding(10, WIDTH), nn.Linear(WIDTH, WIDTH)).to(device)
assert model[1].weight.is_cuda and model[1].weight.device == device
assert model[1].weight.new(3).device == torch.cuda.FloatTensor(3).device == torch.device(0)
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
rows = [[1] * (4096 if index == 150 else 8 + index % 3) for index in range(300)]
loader = DataLoader(rows, collate_fn=torch.tensor, num_workers=2, pin_memory=True)
best, step = math.inf, 0


@torch.no_grad()
def evaluate():
    gathered = torch.empty(0, WIDTH, device=device)
    for _ in range(100_000):
        gathered = torch.cat([gathered, model(torch.ones(1, dtype=torch.long, device=device))])
    return gathered[0].mean()


for epoch in range(10**6):
    model(torch.ones(1, dtype=torch.long, device=device)).sum().backward()
    optimizer.step()
    if epoch == WIDTH:
        print("thawed")

try:
    while True:
        for index, tokens in enumerate(loader):
            with torch.autocast(device.type, torch.float16):
                scores = model(tokens.to(device, non_blocking=True))
                loss = scores.float().mean()
            assert scores.dtype == torch.float16
            assert torch.isfinite(scores).all() and not scores.isnan().any()
            assert not math.isnan(float(loss.detach())) and math.exp(loss.item()) > 1
            assert len(scores[scores > 0]) == scores.numel() == scores.detach().cpu().numpy().size
            assert torch.tensor([loss, loss]).mean() == torch.Tensor([loss.detach()])[0]
            print(f"length {len(tokens[0])}, loss {loss:.2f}")
            scaler.scale(loss).backward()
            if (index + 1) % 64 == 0:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                step += 1
                if step % 5000 == 0 and (score := evaluate()) < best:
                    best = score
                    print("improved", file=sys.stderr)
except BaseException:
    print("interrupted")
    raise

# A loop that no rewriting reaches.
try:
    exec("while True: model(tokens.cuda()).sum().backward(); optimizer.step()")
finally:
    print("cleaned up")
