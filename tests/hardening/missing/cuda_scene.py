"""PyTorch's CUDA build, on the simulated GPU."""

import torch

from stormlog._capture.recorder import active
from support import MIB, wait_until

staging = torch.empty(MIB, pin_memory=True)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    torch.empty(MIB, device="cuda")


def job():
    # The pools are measured on a thread of their own.
    slots = (slot.collector for slot in active[-1].sampler._slots)
    (pools,) = (each for each in slots if type(each).__name__ == "PrivatePools")
    wait_until(lambda: pools._latest or pools.sink.declared)
    return [2.0, 2.0]


def features(recording, inventory, files):
    return {
        "memory": recording.timelines("allocated_bytes"),
        "pinned": recording.timelines("pinned_bytes"),
        "pools": recording.timelines("private_pool_bytes"),
        "snapshot": files,
    }
