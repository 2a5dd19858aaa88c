"""Train a model that has no repeated blocks."""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
rows = 262_144 if device == "cuda" else 40_000
encoder, decoder = nn.Linear(64, 1536, device=device), nn.Linear(1536, 64, device=device)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
for _ in range(6):
    for _ in range(1):
        x = torch.ones(rows, 64, device=device)
        (decoder(nn.functional.gelu(encoder(x))) - x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
