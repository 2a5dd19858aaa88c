"""Train a stack of MLPs on several ranks, with DDP or FSDP2. Start it with torchrun."""

import argparse
import os

import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY, LENGTH, WIDTH = 2048, 64, 768


def block():
    up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
    return nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--out", default="runs/ranks")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    is_own_group = not dist.is_initialized()
    if is_own_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    torch.manual_seed(0)
    blocks = [block() for _ in range(4)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    if args.strategy == "fsdp":
        for part in (*blocks, model):
            fully_shard(part)
    else:
        ids = [device.index] if device.type == "cuda" else None
        model = DistributedDataParallel(model.to(device), device_ids=ids)
    optimizer = torch.optim.AdamW(model.parameters())

    count = 3 * args.batch_size * dist.get_world_size()
    data = TensorDataset(torch.randint(VOCABULARY, (count, LENGTH + 1)))
    for (tokens,) in DataLoader(data, args.batch_size, sampler=DistributedSampler(data)):
        tokens = tokens.to(device)
        optimizer.zero_grad()
        logits = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)

    losses = [None] * dist.get_world_size()
    dist.all_gather_object(losses, total.item())
    if dist.get_rank() == 0:
        os.makedirs(args.out, exist_ok=True)
        with open(os.path.join(args.out, "loss.txt"), "w") as file:
            print(losses, file=file)
    dist.barrier()
    if is_own_group:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
