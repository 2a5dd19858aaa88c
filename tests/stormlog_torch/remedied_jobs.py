"""Estimate jobs, apply each one's first remedy, and estimate them again."""

import json

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import stormlog.torch


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self, width, layers, words, change):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head, self.change = nn.Linear(width, words), change

    def loss(self, x):
        return functional.cross_entropy(self.head(x), x.new_zeros(len(x), dtype=torch.long))

    def forward(self, x):
        for block in self.blocks:
            x = again(block, x) if self.change == "checkpointing" else block(x)
        if self.change == "a chunked loss":
            return sum(again(self.loss, rows) for rows in x.chunk(8))
        return self.loss(x)


def again(function, x):
    return checkpoint(function, x, use_reentrant=False)


def job(rows, width, layers, words, trains=True, change=None):
    model = Model(width, layers, words, change).cuda()
    if not trains:
        with torch.set_grad_enabled(change != "no_grad"):
            return model(torch.ones(rows, width, device="cuda"))
    optimizer = torch.optim.AdamW(model.parameters(), fused=change == "a fused optimizer" or None)
    for _ in range(2):
        model(torch.ones(rows, width, device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()
    return None


def outcome(*sizes):
    before = stormlog.torch.estimate(lambda: job(*sizes))
    best = before.peak.remedies[0]
    after = stormlog.torch.estimate(lambda: job(*sizes, change=best.name))
    names = [each.name for each in after.peak.remedies]
    return [best.name, best.saves_bytes, before.peak_bytes - after.peak_bytes, names]


JOBS = {
    "deep": (16384, 256, 8, 10),
    "many words": (8192, 256, 1, 50000),
    "wide": (8, 2048, 2, 10),
    "inference": (16384, 256, 8, 10, False),
}
print(json.dumps({name: outcome(*sizes) for name, sizes in JOBS.items()}))
