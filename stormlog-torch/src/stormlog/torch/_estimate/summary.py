"""Turn the ledger of a finished job into an `Estimate`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from stormlog.plugin import Estimate, Location, Part, StormlogError
from stormlog.torch._estimate import gpu
from stormlog.torch._estimate.ledger import CATEGORIES, Block
from stormlog.torch._estimate.operations import Operations

_LARGEST = 8


def summarize(operations: Operations) -> Estimate:
    accounts = operations.ledger.accounts
    if not accounts:
        raise StormlogError(
            "The job made no PyTorch tensor. It should build the model and run its steps."
        )
    gpus = [device for device in accounts if gpu.is_gpu(device)]
    device = max(gpus or accounts, key=lambda device: accounts[device].peak_bytes)
    blocks = accounts[device].at_peak()
    fullest = f"cuda:{device.index}, the fullest of {len(gpus)} GPUs" if gpus[1:] else "a CUDA GPU"
    return Estimate(
        peak_bytes=accounts[device].peak_bytes,
        backend=f"PyTorch on {fullest if gpus else 'the CPU'}",
        categories={
            category: sum(block.size_bytes for block in blocks if block.category == category)
            for category in CATEGORIES
        },
        modules=_by_module(blocks),
        largest=_largest(blocks),
        notes=list(_notes(operations, device)),
    )


def _by_module(blocks: Sequence[Block]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for block in blocks:
        path = block.module.split(".") if block.module else []
        for depth in range(len(path)):
            totals[".".join(path[: depth + 1])] += block.size_bytes
    return dict(totals)


def _largest(blocks: Sequence[Block]) -> list[Part]:
    totals: Counter[tuple[str, Location | None]] = Counter()
    for block in blocks:
        lasting = block.category not in ("activations", "temporaries")
        name = block.category if lasting else f"{block.category} from {block.operation}"
        totals[name, block.location] += block.size_bytes
    return [
        Part(name=name, bytes=size, location=location)
        for (name, location), size in totals.most_common(_LARGEST)
    ]


def _notes(operations: Operations, device: Any) -> Iterator[str]:
    if gpu.is_gpu(device):
        yield (
            "CUDA's choice of kernels is modelled, and only tensors on the GPU are counted. Leave"
            " room for the CUDA context, cuDNN's and cuBLAS's workspaces and the allocator's cache."
        )
    else:
        yield (
            "Only tensors are counted, not Python or its libraries. For a GPU's figure, move the"
            ' model and data to "cuda" in the job, which needs no GPU.'
        )
    if operations.has_modelled:
        yield "The workspaces of the CPU's kernels are modelled, not measured."
    if operations.roles.most_steps == 1:
        yield (
            "The job took one step. Later steps may need more, since the optimizer's state then"
            " exists during the forward pass: let it take two."
        )
    if lines := _listed(operations.values.read_at):
        yield f"A tensor's value was read at {lines}. It is unknown, so nan was given."
    if lines := _listed(operations.values.guessed_at):
        yield f"A library tested a tensor's values under {lines}. The usual outcome was assumed."


def _listed(lines: set[Location | None]) -> str:
    return ", ".join(map(str, sorted(filter(None, lines), key=lambda at: (at.file, at.line))))
