"""Sample the command's own process with the framework's tracker, as 0.4 does."""

import gc
import math
import time
import warnings
from argparse import Namespace
from collections.abc import Callable
from statistics import fmean
from typing import Any

from stormlog._base.lazy import is_installed, require
from stormlog._base.text import MIB
from stormlog._profilers.commands.arguments import JAX, TENSORFLOW
from stormlog._profilers.commands.capture import Capture, on_stop
from stormlog._profilers.commands.console import ERROR, USAGE, CommandError, say
from stormlog._profilers.formats.upgrade import as_events
from stormlog._profilers.profiling import event_trackers
from stormlog._profilers.profiling.series_tracker import Tracked
from stormlog.jax._profilers import tracker as jax_tracker
from stormlog.tensorflow._profilers import tracker as tf_tracker
from stormlog.torch._profilers.device import detect_torch_runtime_backend

_POLL_S = 0.05
_UNSAMPLED = "PyTorch has no accelerator here"


def sample_own_process(options: Namespace, save: Callable[[Capture], object]) -> None:
    received: list[int] = []
    with on_stop(lambda number, frame: received.append(number)):
        tracker = _tracker(options)
        say(
            f"This watches nothing: {options.tool} is measuring its own idle process. To watch a"
            " job, add --pid PID, or end the line with -- COMMAND.",
        )
        tracker.start_tracking()
        say(f"Sampling every {options.interval:g} s. Press Ctrl+C to stop.")
        end_s = time.monotonic() + (math.inf if options.duration is None else options.duration)
        while not received and (left_s := end_s - time.monotonic()) > 0:
            time.sleep(min(left_s, _POLL_S))
        if options.native_history:
            tracker.collector.save_history(options.bundle)
        result = tracker.stop_tracking()
        capture = _of_series(tracker, result) if result else _of_events(tracker)
        capture.interrupted = bool(received)
        if profile := getattr(result, "device_memory_profile_path", None):
            say(f"Device memory profile saved to {profile}")
        save(capture)


def _tracker(options: Namespace) -> Any:
    shared = {
        "sampling_interval": options.interval,
        "telemetry_sink_config": options.sink,
        **options.identity,
    }
    oom = {name: value for name, value in vars(options).items() if name.startswith("oom_")}
    oom["enable_oom_flight_recorder"] = oom.pop("oom_flight_recorder")
    series = {**shared, "alert_threshold_mb": options.threshold, "max_history": options.max_history}
    try:
        # Our own line tells of a fall back to the host, with the results.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            if options.tool == TENSORFLOW:
                return tf_tracker.MemoryTracker(device=options.device, **series)
        if options.tool == JAX:
            own = {
                "device_index": options.device or 0,
                "save_device_profile_on_stop": options.profile,
            }
            return jax_tracker.MemoryTracker(**own, **series, **oom)
        return _torch_tracker(options, shared, oom)
    except (ValueError, RuntimeError) as error:
        raise CommandError(str(error), USAGE) from None


def has_torch_accelerator(device: int | None) -> bool:
    found = is_installed("torch") and detect_torch_runtime_backend() != "cpu"
    if device and not found:
        raise CommandError(f"Unknown device {device}: {_UNSAMPLED}.", USAGE)
    return found


def _torch_tracker(options: Namespace, shared: dict[str, Any], oom: dict[str, Any]) -> Any:
    on_device = has_torch_accelerator(options.device)
    backend = detect_torch_runtime_backend() if on_device else "cpu"
    if options.native_history and backend not in ("cuda", "rocm"):
        raise CommandError(f"--native-history needs CUDA, and the backend is {backend}.", ERROR)
    if not on_device:
        for flag in ("watchdog", "oom_flight_recorder"):
            if getattr(options, flag):
                say(f"--{flag.replace('_', '-')} has nothing to act on: {_UNSAMPLED}.")
        return event_trackers.CPUMemoryTracker(**shared)
    tracker = event_trackers.MemoryTracker(
        "mps" if backend == "mps" and not options.device else options.device,
        enable_native_cuda_history=options.native_history,
        native_history_max_entries=options.native_history_max_entries,
        **shared,
        **oom,
    )
    tracker.set_threshold("memory_warning_percent", options.warning_threshold)
    tracker.set_threshold("memory_critical_percent", options.critical_threshold)
    tracker.add_alert_callback(lambda event: say(event.context))
    if options.watchdog:
        allocator = getattr(require("torch"), "mps" if backend == "mps" else "cuda")
        tracker.add_alert_callback(lambda event: (gc.collect(), allocator.empty_cache()))
    return tracker


def _of_series(tracker: Any, result: Any) -> Capture:
    statistics, scale = tracker.get_statistics(), 1 if hasattr(result, "alert_count") else MIB
    measured = bool(result.memory_usage)
    return Capture(
        session=tracker.get_session_summary(),
        events=as_events(tracker._telemetry_records()),
        times_s=result.timestamps,
        levels=[round(level * scale) for level in result.memory_usage],
        alerts=list(tracker._alerts),
        peak_bytes=round(statistics["peak_memory_mb"] * MIB) if measured else None,
        average_bytes=statistics["average_memory_mb"] * MIB if measured else None,
        facts={name: getattr(result, name) for name in Tracked.__dataclass_fields__},
    )


def _of_events(tracker: Any) -> Capture:
    statistics, samples = tracker.get_statistics(), tracker.get_events("sample")
    levels = [event.memory_allocated for event in samples]
    on_host = statistics["backend"] == "cpu"
    counts = ("history_retained_events", "history_dropped_events", "collector_failure_event_count")
    return Capture(
        session=tracker.get_session_summary(),
        events=as_events(tracker._telemetry_records()),
        times_s=[event.timestamp for event in samples],
        levels=levels,
        alerts=[] if on_host else [{"message": event.context} for event in tracker.get_alerts()],
        peak_bytes=statistics["peak_memory"] if levels else None,
        average_bytes=fmean(levels) if levels else None,
        facts={
            **{name: statistics[name] for name in (*counts, "memory_source")},
            "device_memory_available": not on_host,
            "device_memory_unavailable_reason": _UNSAMPLED if on_host else None,
        },
    )
