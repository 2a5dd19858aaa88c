"""The allocator settings to suggest where no plugin speaks for the library, as in a log."""

from stormlog._model.events import Advice

_CONF = "PYTORCH_CUDA_ALLOC_CONF"
_NOT_FOR = ("expandable_segments", "cudaMallocAsync", "mps", "xpu")
_FRAGMENTATION = [
    ("torch", f"Set {_CONF}=expandable_segments:True (PyTorch 2.1 or later).", _NOT_FOR),
    (
        "torch",
        f"Where that is not available, set {_CONF}=max_split_size_mb:128, or as low as 32 if the"
        " request was smaller.",
        (*_NOT_FOR, "max_split_size_mb"),
    ),
    ("tensorflow", "Set TF_GPU_ALLOCATOR=cuda_malloc_async.", ("TF_GPU_ALLOCATOR",)),
    ("jax", "Try XLA_PYTHON_CLIENT_ALLOCATOR=cuda_async.", ("XLA_PYTHON_CLIENT_ALLOCATOR",)),
]
_CAPS = {
    "torch": "Look for set_per_process_memory_fraction.",
    "tensorflow": "Look for a logical device's memory_limit.",
    "jax": "Raise XLA_PYTHON_CLIENT_MEM_FRACTION, which is 0.75 unless it is set.",
    "cupy": "Look for set_limit or CUPY_GPU_MEMORY_LIMIT.",
}

SETTINGS_ADVICE = [
    *(Advice(packages=(p,), cause="fragmentation", text=t, unless=u) for p, t, u in _FRAGMENTATION),
    *(Advice(packages=(p,), cause="process_cap", text=t) for p, t in _CAPS.items()),
]
