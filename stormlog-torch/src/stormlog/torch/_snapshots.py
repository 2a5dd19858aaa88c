"""Keep a bounded snapshot of the CUDA allocator when a request fails, for PyTorch's viewer."""

import inspect
from pathlib import Path
from typing import Any

from stormlog.plugin import FrameworkCollector, write_atomically
from stormlog.torch._custom_allocators import custom_allocators

_FILE = "allocator-snapshot.pickle"
# With the job's own history on, each past allocation may be an entry, of several KB with its stack.
_MOST_PAST_ALLOCATIONS = 20_000
_MOST_ENTRIES, _MOST_BLOCKS, _MOST_FRAMES = 10_000, 50_000, 32


class Snapshots(FrameworkCollector):
    """History is neither switched on nor changed, so stacks are there only if the job has them."""

    module_name, measures = "torch", "the snapshot of PyTorch's allocator"

    def attach(self, torch: Any) -> None:
        self.sink.watch_errors(torch.cuda.OutOfMemoryError)

    def out_of_memory(self, folder: Path) -> Path | None:
        snapshot = None
        with self.needed_for(self.measures):
            if self.module and (whole := _take(self.module)) and whole["segments"]:
                snapshot = _bounded(whole)
        if not snapshot:
            return None
        import pickle  # not at the top: every job loads this module as it starts

        write_atomically(folder / _FILE, pickle.dumps(snapshot, protocol=4))
        return folder / _FILE


def _take(torch: Any) -> Any:
    cuda = torch.cuda
    is_native = cuda.is_initialized() and cuda.get_allocator_backend() == "native"
    if not is_native or custom_allocators.any_made:
        return None
    devices = range(torch._C._cuda_getDeviceCount())
    used = filter(torch._C._cuda_hasPrimaryContext, devices)
    past = sum(cuda.memory_stats_as_nested_dict(i)["allocation"]["all"]["allocated"] for i in used)
    if past <= _MOST_PAST_ALLOCATIONS or not torch._C._cuda_isHistoryEnabled():
        return cuda.memory._snapshot()
    # A long history takes minutes to convert, and older versions cannot leave it out.
    if "include_traces" not in inspect.signature(cuda.memory_snapshot).parameters:
        return None
    segments = cuda.memory_snapshot(include_traces=False)
    return {"segments": segments, "device_traces": [[] for _ in devices]}


def _bounded(snapshot: dict[str, Any]) -> dict[str, Any]:
    """The newest entries and the largest segments."""
    traces = [entries[-_MOST_ENTRIES:] for entries in snapshot["device_traces"]]
    segments: list[Any] = []
    blocks: list[Any] = []
    for segment in sorted(snapshot["segments"], key=lambda segment: -segment["total_size"]):
        if len(blocks) < _MOST_BLOCKS:
            segments.append(segment)
            blocks += segment["blocks"]
    for item in (*segments, *blocks, *(entry for entries in traces for entry in entries)):
        if "frames" in item:
            # Innermost first, and with C++ stacks the job's own lines come last.
            frames = item["frames"]
            if len(frames) > _MOST_FRAMES:
                item["frames"] = frames[: _MOST_FRAMES // 2] + frames[-_MOST_FRAMES // 2 :]
    segments.sort(key=lambda segment: (segment["device"], segment["address"]))
    # Annotations are kept for the whole run, however short the history is.
    return {**snapshot, "segments": segments, "device_traces": traces, "external_annotations": []}
