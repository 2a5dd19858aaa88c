"""Start the tools that have no launcher of their own. Other jobs must find this cheap to import."""

import os
import sys

OLD_INTERVAL_S = 0.1


def threads():
    return set(map(int, os.listdir("/proc/self/task")))


def start(tool):
    """Return the tool's threads, and a function that ends the job unless the tool has recorded."""
    if tool in ("0.4.3", "0.4.3 with a sink"):
        return _start_old_tracker(has_sink=tool != "0.4.3")
    if tool == "torch":
        return _start_torch_profiler()
    return threads() - {os.getpid()}, lambda: None


def _start_old_tracker(has_sink):
    from stormlog.cpu_profiler import CPUMemoryTracker
    from stormlog.telemetry_sink import TelemetrySinkConfig

    sink = TelemetrySinkConfig("output") if has_sink else None
    tracker = CPUMemoryTracker(OLD_INTERVAL_S, telemetry_sink_config=sink)
    before = threads()
    tracker.start_tracking()

    def finish():
        tracker.stop_tracking()
        expected = tracker.get_statistics()["tracking_duration_seconds"] / OLD_INTERVAL_S
        if len(tracker.get_events("sample")) < expected // 2:
            sys.exit("0.4.3's tracker took too few samples")

    return threads() - before, finish


def _start_torch_profiler():
    import torch

    profiler = torch.profiler.profile(profile_memory=True)
    profiler.start()

    def finish():
        if not (profiler.profiler and torch.autograd._profiler_enabled()):
            sys.exit("PyTorch's profiler was not on")
        # To stop it after millions of operations takes minutes, and is no part of the steady state.
        os._exit(0)

    return set(), finish
