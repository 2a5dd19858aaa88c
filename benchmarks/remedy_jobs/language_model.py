"""Train a small transformer. The sizes decide what fills the memory."""

import sys

import torch
from torch import nn
from torch.nn import functional

device = "cuda" if torch.cuda.is_available() else "cpu"
batch, length, width, layers, vocabulary = map(int, sys.argv[1:])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def attention(self, x):
        q, k, v = self.qkv(x).view(len(x), length, 3, 4, -1).permute(2, 0, 3, 1, 4)
        mixed = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
        return mixed.transpose(1, 2).flatten(2)

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.down(functional.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(width, vocabulary)

    def loss(self, x, targets):
        return functional.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())

    def forward(self, x, targets):
        for block in self.blocks:
            x = block(x)
        return self.loss(x, targets)


with torch.device(device):
    model = Model()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(5):
    inputs = torch.ones(batch, length, width, device=device)
    labels = torch.zeros(batch, length, dtype=torch.long, device=device)
    model(inputs, labels).backward()
    optimizer.step()
    optimizer.zero_grad()
