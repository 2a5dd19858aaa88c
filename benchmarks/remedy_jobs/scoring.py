"""Score batches with an encoder in evaluation mode."""

import torch
from torch import nn

layer = nn.TransformerEncoderLayer(128, 4, 1024, dropout=0.0, batch_first=True)
encoder = nn.TransformerEncoder(layer, 8, enable_nested_tensor=False).eval()
total = 0.0
for _ in range(5):
    total += encoder(torch.randn(256, 48, 128)).mean().item()
print(total)
