"""Read large batches faster than they are used."""

import time

import torch
from torch.utils.data import DataLoader, Dataset


class Volumes(Dataset):
    def __len__(self):
        return 600

    def __getitem__(self, index):
        return torch.full((96, 128, 128), float(index))


for volumes in DataLoader(Volumes(), batch_size=4, num_workers=2, prefetch_factor=12):
    volumes.max().item()
    time.sleep(0.1)
