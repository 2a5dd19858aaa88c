"""Collective operations, as if every rank held the same tensors. No process group sees them."""

from typing import Any

import torch

from stormlog.torch._estimate.values import tensors_in


def run(func: Any, args: Any) -> Any:
    """Call this with the estimate's mode on, so that known values reach the outputs."""
    if any(kind in func.name() for kind in ("gather", "alltoall")):
        inputs = tensors_in(args[1])
        for output in tensors_in(args[0]):
            if (count := inputs[0].numel()) and output.numel() % count == 0:
                with torch.no_grad():
                    output.view(-1, count).copy_(inputs[0].view(-1))
    work = torch._C._distributed_c10d.FakeWork().boxed()
    return (None, work, (args[0], work))[len(func._schema.returns)]
