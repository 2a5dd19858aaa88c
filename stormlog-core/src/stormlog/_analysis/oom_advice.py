"""The fix that fits each cause."""

from stormlog._base.text import MIB
from stormlog._model.oom.figures import Figures

_GENERAL = {
    "shared_memory": (
        "Enlarge /dev/shm (docker run --shm-size, or a Memory emptyDir in Kubernetes), or use fewer"
        " loader workers or less prefetching."
    ),
    "host_memory": (
        "Hold less on the host (smaller arrays and batches, fewer workers, data read on demand),"
        " or ask for more memory."
    ),
    "compiled_program": (
        "Make the compiled function need less at once: a smaller batch or sequence, rematerialised"
        " layers, donated arguments, or arrays sharded over more devices."
    ),
    "request_too_large": (
        "No amount of freeing would make this fit. Check the shapes on this line for an unintended"
        " broadcast, or compute it in chunks."
    ),
    "process_cap": "The device has room. Raise or remove the cap on this process.",
    "other_process": (
        "Stop the other processes (nvidia-smi or your vendor's tool lists them) or use another"
        " device. If they are this job's own ranks, give each its device before it first uses one."
    ),
    "outside_allocator": (
        "Look for what else in this process uses the device: a second framework, communication"
        " buffers, library workspaces, compiled graphs or an extension that allocates for itself."
    ),
    "fragmentation": (
        "Keep tensor sizes alike from step to step (pad or bucket them), and run the largest first."
    ),
    "live_tensors": (
        "The tensors themselves fill the device, so emptying the cache will not help. Use a smaller"
        " batch with gradient accumulation, lower precision, activation checkpointing or sharding."
    ),
    "unknown": (
        "Check that nothing else is using the device. If nothing is, lower the batch size or the"
        " precision."
    ),
}
_CONF = "PYTORCH_CUDA_ALLOC_CONF"
# For a cause and a framework: a sentence, and the settings that make it needless when one is on.
_PARTICULAR: dict[tuple[str, str | None], list[tuple[str, set[str]]]] = {
    ("fragmentation", "torch"): [
        (
            f"Set {_CONF}=expandable_segments:True (PyTorch 2.1 or later).",
            {"expandable_segments", "cudaMallocAsync"},
        ),
        (
            f"Where that is not available, set {_CONF}=max_split_size_mb:{{split_mib}}.",
            {"expandable_segments", "cudaMallocAsync", "max_split_size_mb"},
        ),
    ],
    ("fragmentation", "tensorflow"): [
        ("Set TF_GPU_ALLOCATOR=cuda_malloc_async.", {"TF_GPU_ALLOCATOR"})
    ],
    ("fragmentation", "jax"): [
        ("Try XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async.", {"XLA_PYTHON_CLIENT_ALLOCATOR"})
    ],
    ("process_cap", "torch"): [("Look for set_per_process_memory_fraction.", set())],
    ("process_cap", "tensorflow"): [("Look for a logical device's memory_limit.", set())],
    ("process_cap", "cupy"): [("Look for set_limit or CUPY_GPU_MEMORY_LIMIT.", set())],
    ("process_cap", "jax"): [
        ("Raise XLA_PYTHON_CLIENT_MEM_FRACTION, which is 0.75 unless it is set.", set())
    ],
}


def advice_for(cause: str, figures: Figures) -> str:
    # Blocks of the request's size must stay whole. PyTorch takes no value of 20 or less.
    split_mib = min(max((figures.requested_bytes or 0) // MIB, 32), 512)
    # Their allocators do not read CUDA's variable.
    other_backend = (figures.device or "").startswith(("mps", "xpu"))
    sentences = [
        sentence.format(split_mib=split_mib)
        for sentence, needless in _PARTICULAR.get((cause, figures.framework), ())
        if not needless & figures.settings and not (other_backend and _CONF in sentence)
    ]
    if cause == "fragmentation":
        return " ".join([*sentences, _GENERAL[cause]])
    return " ".join([_GENERAL[cause], *sentences])
