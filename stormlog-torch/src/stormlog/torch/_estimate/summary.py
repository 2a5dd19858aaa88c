"""Turn the ledger of a finished job into an `Estimate`."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import attrs

from stormlog.plugin import HOST, Estimate, Peak, PeakPart, StormlogError, made_by, with_remedies
from stormlog.torch._estimate import gpu
from stormlog.torch._estimate.ledger import Block, Frames
from stormlog.torch._estimate.operations import Operations
from stormlog.torch._estimate.reserved import Reserved, reserved

# Their frames are there only because the job runs under our modes.
_DISPATCH = re.compile(r"torch[/\\](?:_compile\.py|_ops\.py|overrides\.py|_dynamo|_subclasses)")
_INDEX = re.compile(r"\.\d+(?![^.])")


def summarize(operations: Operations, *, is_script: bool = False) -> Estimate:
    accounts = operations.ledger.accounts
    if not accounts:
        raise StormlogError(
            "The job made no PyTorch tensor. It should build the model and run its steps."
        )
    gpus = [device for device in accounts if gpu.is_gpu(device)]
    device = max(gpus or accounts, key=lambda device: accounts[device].peak_bytes)
    blocks = accounts[device].at_peak()
    cached = reserved(accounts[device]) if gpus else None
    rank = ", as rank {} of {}".format(*operations.ledger.rank) if operations.ledger.rank else ""
    fullest = f"cuda:{device.index}, the fullest of {len(gpus)} GPUs" if gpus[1:] else "a CUDA GPU"
    name, steps = f"cuda:{device.index}" if gpus else HOST, operations.roles.most_steps
    peak = _peak(name, blocks, steps)
    if peak.bytes:
        ranks = operations.ledger.rank[1] if operations.ledger.rank else 1
        situation = operations.roles.evidence.situation(
            name, accounts[device], part_of, steps=steps, ranks=ranks
        )
        peak = with_remedies(peak, situation)
    return Estimate.of(
        peak,
        backend=f"PyTorch on {fullest if gpus else 'the CPU'}{rank}",
        modules=_by_module(blocks),
        reserved_bytes=cached and cached.peak_bytes,
        least_reserved_bytes=cached and cached.least_bytes,
        notes=list(_notes(operations, device, cached, is_script)),
    )


def part_of(block: Block) -> PeakPart:
    return attrs.evolve(
        _origin(block.frames),
        bytes=block.size_bytes,
        role=block.category,
        module=block.module and _pattern(block.module),
        operation=block.operation,
        shape=block.shape,
        dtype=block.dtype,
    )


@functools.lru_cache(2**12)
def _origin(frames: Frames) -> PeakPart:
    part = made_by(frame for frame in frames if not _DISPATCH.search(frame[0]))
    # This build of PyTorch need not be the one that will run the job.
    is_torch = part.library and part.library.name == "torch"
    return attrs.evolve(part, library=None) if is_torch else part


def _peak(device: str, blocks: Sequence[Block], steps: int) -> Peak:
    """`blocks` are in the order made, so the last one reached the peak."""
    parts = [part_of(block) for block in blocks]
    if not parts:
        return Peak.of(device, ())
    step = blocks[-1].steps + 1 if blocks[-1].steps < steps else None
    return Peak.of(
        device, parts, step=step, location=parts[-1].location, activity=parts[-1].activity
    )


def _pattern(path: str) -> str:
    """As in a recording: "GPT.blocks.3.mlp" is "blocks[*].mlp"."""
    root, _, inner = (path := _INDEX.sub("[*]", path)).partition(".")
    return inner if inner and not root.endswith("]") else path


def _by_module(blocks: Sequence[Block]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for block in blocks:
        path = block.module.split(".") if block.module else []
        for depth in range(len(path)):
            totals[".".join(path[: depth + 1])] += block.size_bytes
    return dict(totals)


def _notes(
    operations: Operations, device: Any, cached: Reserved | None, is_script: bool
) -> Iterator[str]:
    if cached:
        yield (
            "CUDA's kernels and PyTorch's allocator are modelled. The peak counts tensors, and"
            " what is reserved adds the allocator's cache and a workspace of cuBLAS. The CUDA"
            " context, cuDNN's workspaces and cuBLAS's second, for the backward pass, come on top."
        )
        if settings := operations.ledger.accounts[device].settings.not_modelled:
            yield f"What is reserved was worked out as if without {', '.join(settings)}."
        if 1 < operations.roles.most_steps == cached.steps + 1:
            yield "The allocator still grew in the last step, so a longer run may reserve more."
    else:
        counted = "Only tensors are counted, not Python or its libraries."
        moved = (
            'For a GPU\'s figure, move the model and data to "cuda" in the job, which needs no GPU.'
        )
        # A script has --device.
        yield counted if is_script else f"{counted} {moved}"
    if rank := operations.ledger.rank:
        left_out = sorted({"the buffers of NCCL or Gloo", *operations.ledger.left_out})
        yield (
            f"Only rank {rank[0]} ran, and the others were taken to hold the same values. The"
            f" figure leaves out {' and '.join(left_out)}."
        )
    if operations.has_modelled:
        yield "The workspaces of the CPU's kernels are modelled, not measured."
    if operations.roles.most_steps == 1:
        yield (
            "The job took one step. Later steps may need more, since the optimizer's state then"
            " exists during the forward pass: let it take two."
        )
    yield from operations.values.notes()
