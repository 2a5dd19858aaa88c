"""Train a small tagger on synthetic sequences, with a plain PyTorch loop."""

import argparse
import csv
import logging
import math
import os

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, random_split

VOCABULARY, LENGTH, WIDTH = 4096, 256, 32

log = logging.getLogger("train")


class Sequences(Dataset):
    def __init__(self, count):
        self.tokens = np.random.default_rng(0).integers(VOCABULARY, size=(count, LENGTH + 1))

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        row = torch.from_numpy(self.tokens[index])
        return row[:-1], row[1:]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.down(F.gelu(self.up(self.norm(x)))))


class Tagger(nn.Module):
    def __init__(self, depth=4):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def train_epoch(model, loader, optimizer, scheduler, device):
    model.train()
    total = 0.0
    for step, (tokens, targets) in enumerate(loader):
        tokens, targets = tokens.to(device, non_blocking=True), targets.to(device)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        if math.isnan(loss.item()):
            raise RuntimeError("The loss diverged")
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        total += float(loss.detach())
        log.info(f"step {step}: loss {loss:.4f}, gradient norm {norm:.2f}")
    return total / len(loader)


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    total, correct, seen = 0.0, 0, 0
    for tokens, targets in loader:
        tokens, targets = tokens.to(device), targets.to(device)
        logits = model(tokens)
        total += F.cross_entropy(logits.flatten(0, 1), targets.flatten()).item()
        correct += (logits.argmax(-1) == targets).sum().item()
        seen += targets.numel()
    return total / len(loader), correct / seen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--out", default="runs/plain")
    args = parser.parse_args()

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    os.makedirs(args.out, exist_ok=True)
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    size = args.batch_size
    train_set, val_set = random_split(Sequences(6 * size), [4 * size, 2 * size])
    train_loader = DataLoader(
        train_set, size, shuffle=True, num_workers=args.workers, pin_memory=device.type == "cuda"
    )
    val_loader = DataLoader(val_set, size, num_workers=args.workers)

    model = Tagger().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(
        optimizer, args.epochs * len(train_loader)
    )

    best = float("inf")
    with open(os.path.join(args.out, "metrics.csv"), "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["epoch", "train_loss", "val_loss", "accuracy"])
        for epoch in range(args.epochs):
            train_loss = train_epoch(model, train_loader, optimizer, scheduler, device)
            loss, accuracy = evaluate(model, val_loader, device)
            writer.writerow([epoch, train_loss, loss, accuracy])
            print(f"epoch {epoch}: perplexity {math.exp(loss):.1f}, accuracy {accuracy:.1%}")
            if loss < best:
                best = loss
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state, os.path.join(args.out, "best.pt"))


if __name__ == "__main__":
    main()
