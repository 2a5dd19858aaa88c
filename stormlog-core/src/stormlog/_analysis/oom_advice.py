"""The fix that fits each cause of an out-of-memory error."""

from stormlog._analysis.advice import Advisor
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


def advice_for(cause: str, figures: Figures, advisor: Advisor) -> str:
    kind_of_device = (figures.device or "").partition(":")[0]
    own = advisor.on(cause, figures.framework, {*figures.settings, kind_of_device})
    # A setting is less work than a change to the program.
    return " ".join(
        [*own, _GENERAL[cause]] if cause == "fragmentation" else [_GENERAL[cause], *own]
    )
