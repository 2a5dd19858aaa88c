"""The trackers whose history is a list of events: the CPU's, and that of one device."""

import math
import time
from collections import Counter, deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from stormlog._base.text import MIB
from stormlog._process.signal_handlers import contained
from stormlog._profilers.formats.files import StrPath, write_events
from stormlog._profilers.formats.sink import TelemetrySinkConfig
from stormlog._profilers.profiling.collectors import (
    DeviceMemoryCollector,
    DeviceMemorySample,
    MeterCollector,
)
from stormlog._profilers.profiling.listener import call_each, log
from stormlog._profilers.profiling.meters import Meter
from stormlog._profilers.profiling.oom_capture import CapturesOOM
from stormlog._profilers.profiling.ticker import check_positive
from stormlog._profilers.profiling.tracker import Tracker, TrackingEvent
from stormlog._profilers.profiling.units import format_bytes
from stormlog._storage.write.user_files import unused

_ALERTS = ("warning", "critical", "error")


class _EventTracker(Tracker):
    # Each list of the timeline, and the events' field that fills it.
    _TIMELINE: ClassVar = {"allocated": "memory_allocated", "reserved": "memory_reserved"}

    @property
    def events(self) -> deque[TrackingEvent]:
        """The retained events, oldest first. While tracking, use `get_events`."""
        return self._events

    @property
    def stats(self) -> dict[str, Any]:
        """The same as `get_statistics()`."""
        return self.get_statistics()

    @property
    def _has_always_failed(self) -> bool:
        """The collector has failed from the start, so that a peak of 0 would be no measurement."""
        return bool(self._failures) and not self._history.samples

    def _clear(self) -> None:
        super()._clear()
        self._totals: Counter[str] = Counter()

    def _observe(
        self, sample: DeviceMemorySample, highest: int | None, change: int | None
    ) -> list[TrackingEvent]:
        if highest and highest > self._history.peak:
            self._record("peak", f"New peak memory: {format_bytes(highest)}", change=change)
        if change:
            kind, verb = ("allocation", "allocated") if change > 0 else ("deallocation", "freed")
            self._totals[f"total_{kind}s"] += 1
            self._totals[f"total_{kind}_bytes"] += abs(change)
            self._record(kind, f"Memory {verb}: {format_bytes(abs(change))}", change=change)
        return []

    def get_events(
        self, event_type: str | None = None, last_n: int | None = None, since: float | None = None
    ) -> list[TrackingEvent]:
        """The retained events of a type, from the Unix time `since` on, or the last few of them."""
        with self._lock:
            events = list(self._events)
        kept = [e for e in events if event_type in (None, e.event_type)]
        return _last([event for event in kept if event.timestamp >= (since or 0)], last_n)

    def clear_events(self) -> None:
        """Forget the events, the peak and the totals."""
        with self._lock:
            self._clear()

    def export_events(self, filename: StrPath, format: str = "csv") -> None:
        """Write the retained events as version 4 telemetry, in "csv" or "json"."""
        write_events(filename, self._telemetry_records(), format)

    def get_memory_timeline(self, interval: float = 1.0) -> dict[str, list[Any]]:
        """Lists of one length, with the last sample of each `interval` seconds."""
        check_positive("interval", interval)
        samples = self.get_events("sample")
        start = samples[0].timestamp if samples else 0.0
        latest = {(event.timestamp - start) // interval: event for event in samples}
        return {"timestamps": [start + step * interval for step in latest]} | {
            name: [getattr(event, field) for event in latest.values()]
            for name, field in self._TIMELINE.items()
        }

    def _statistics(self, now: DeviceMemorySample) -> dict[str, Any]:
        kinds = ("allocation", "deallocation")
        names = [f"total_{kind}{ending}" for kind in kinds for ending in ("s", "_bytes")]
        return {name: self._totals[name] for name in names} | {
            "alert_count": self._history.alerts.total,
            "peak_memory": None if self._has_always_failed else self._history.peak,
            "current_memory_allocated": now.allocated_bytes,
        }

    def get_statistics(self) -> dict[str, Any]:
        return super().get_statistics() | self._statistics(self._read_now())


def _last(events: list[TrackingEvent], count: int | None) -> list[TrackingEvent]:
    return events[-count:] if count else events


class CPUMemoryTracker(_EventTracker):
    """Samples the process's resident memory in the background. It needs no framework."""

    def __init__(
        self,
        sampling_interval: float = 0.5,
        max_events: int = 10000,
        enable_alerts: bool = True,
        job_id: str | None = None,
        rank: int | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        telemetry_sink_config: TelemetrySinkConfig | None = None,
    ) -> None:
        check_positive("max_events", max_events)
        self.max_events, self.enable_alerts = max_events, enable_alerts
        super().__init__(
            MeterCollector(Meter(), "stormlog.cpu_tracker"),
            "stormlog.cpu_profiler",
            sampling_interval,
            max_events,
            (job_id, rank, local_rank, world_size),
            telemetry_sink_config,
        )

    def export_events_with_timestamp(self, directory: StrPath, format: str) -> str:
        """Export into `directory` under a name with the time in it, and return the path."""
        path = unused(Path(directory, f"cpu_tracker_{time.strftime('%Y%m%d_%H%M%S')}.{format}"))
        self.export_events(path, format)
        return str(path)

    def _statistics(self, now: DeviceMemorySample) -> dict[str, Any]:
        return super()._statistics(now) | {"mode": "cpu"}


class DeviceTracker(_EventTracker, CapturesOOM):
    """Samples a collector, and raises alerts."""

    _TIMELINE: ClassVar = {
        **_EventTracker._TIMELINE,
        **{name: name for name in ("device_used", "device_free", "device_total")},
    }

    def __init__(
        self,
        device: Any = None,
        sampling_interval: float = 0.1,
        max_events: int = 10000,
        enable_alerts: bool = True,
        enable_oom_flight_recorder: bool = False,
        oom_dump_dir: str = "oom_dumps",
        oom_buffer_size: int | None = None,
        oom_max_dumps: int = 5,
        oom_max_total_mb: int = 256,
        job_id: str | None = None,
        rank: int | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        enable_native_cuda_history: bool = False,
        native_history_max_entries: int = 100000,
        telemetry_sink_config: TelemetrySinkConfig | None = None,
        collector: DeviceMemoryCollector | None = None,
    ) -> None:
        check_positive("sampling_interval", sampling_interval)
        check_positive("max_events", max_events)
        check_positive("native_history_max_entries", native_history_max_entries)
        if collector is None:
            collector = self._collector_of(device)
        elif device is not None:
            raise ValueError("Give a device or a collector, not both.")
        elif not collector.is_available():
            raise RuntimeError(f"The collector {collector.name()!r} is not available.")
        self.max_events, self.enable_alerts = max_events, enable_alerts
        self.enable_native_cuda_history = enable_native_cuda_history
        self.native_history_max_entries = native_history_max_entries
        self.thresholds: dict[str, float] = {
            "memory_warning_percent": 80.0,
            "memory_critical_percent": 95.0,
            "memory_leak_threshold": 100.0 * MIB,
            "fragmentation_threshold": 0.3,
        }
        identity = (job_id, rank, local_rank, world_size)
        super().__init__(
            collector,
            "stormlog.tracker",
            sampling_interval,
            max_events,
            identity,
            telemetry_sink_config,
        )
        self.device = self._built_in and self._meter.device
        capabilities = self.collector_capabilities
        has_history = self._built_in and capabilities.supports_native_allocator_history
        # The collector, if it is to keep its allocator's own history.
        self._allocator: Any = collector if enable_native_cuda_history and has_history else None
        if enable_native_cuda_history and not has_history:
            log.warning("Only CUDA's native allocator keeps a history, so none is recorded.")
        self._set_up_flight_recorder(
            enable_oom_flight_recorder,
            oom_dump_dir,
            oom_buffer_size,
            oom_max_dumps,
            oom_max_total_mb,
        )

    def _collector_of(self, device: Any) -> DeviceMemoryCollector:
        raise NotImplementedError

    def start_tracking(self) -> None:
        if self._allocator and not self.is_tracking:
            self._allocator.start_history(self.native_history_max_entries)
        super().start_tracking()

    def stop_tracking(self) -> None:
        super().stop_tracking()
        if self._allocator:
            self._allocator.stop_history()

    def handle_exception(
        self,
        exc: BaseException,
        context: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> str | None:
        path = super().handle_exception(exc, context, metadata)
        if path and self._allocator:
            with contained():
                self._allocator.save_history(Path(path))
        return path

    def set_threshold(self, threshold_name: str, value: float) -> None:
        """Change one of `thresholds`. `memory_leak_threshold` is one sample's rise, in bytes."""
        if threshold_name not in self.thresholds:
            known = ", ".join(self.thresholds)
            raise ValueError(f"Unknown threshold {threshold_name!r}. Use one of {known}.")
        if not value >= 0:
            raise ValueError(f"{threshold_name} must be >= 0, not {value}")
        self.thresholds[threshold_name] = value

    def get_alerts(self, last_n: int | None = None) -> list[TrackingEvent]:
        """The retained warning, critical and error events."""
        return _last([event for event in self.get_events() if event.event_type in _ALERTS], last_n)

    def _observe(
        self, sample: DeviceMemorySample, highest: int | None, change: int | None
    ) -> list[TrackingEvent]:
        super()._observe(sample, highest, change)
        self._totals["used"] = max(self._totals["used"], sample.used_bytes or 0)
        if not self.enable_alerts:
            return []
        limits, found = self.thresholds, list[tuple[str, str, dict[str, Any]]]()
        percent = _percent(sample.used_bytes if highest is None else highest, sample)
        for kind in ("critical", "warning"):
            if percent is not None and percent >= limits[f"memory_{kind}_percent"]:
                context = f"{kind.upper()}: Memory usage at {percent:.1f}%"
                found.append((kind, context, {"usage_percent": percent}))
                break
        if change and change > limits["memory_leak_threshold"]:
            context = f"Large allocation detected: {format_bytes(change)}"
            found.append(("warning", context, {"large_allocation": True}))
        if self.collector_capabilities.supports_fragmentation_analysis and sample.reserved_bytes:
            share = (sample.inactive_bytes or 0) / sample.reserved_bytes
            if share > limits["fragmentation_threshold"]:
                found.append(
                    ("warning", f"High fragmentation: {share:.1%}", {"fragmentation": share})
                )
        return [self._record(*alert, change=change) for alert in found]

    def _out_of_memory(self, event: TrackingEvent) -> None:
        self._history.alerts.append(event)
        call_each(self.alert_callbacks, event)

    def _activity(self) -> dict[str, Any]:
        totals, (started, ended) = self._totals, self._span()
        seconds, last = (ended - started) or math.inf, self.get_events("sample", last_n=1)
        sizes = {
            f"average_{kind}_size": totals[f"total_{kind}_bytes"] / (totals[f"total_{kind}s"] or 1)
            for kind in ("allocation", "deallocation")
        }
        return sizes | {
            "allocations_per_second": totals["total_allocations"] / seconds,
            "bytes_allocated_per_second": totals["total_allocation_bytes"] / seconds,
            "events_last_hour": len(self.get_events(since=time.time() - 3600)),
            "tracking_start_time": self._session and started,
            "last_memory_check": last[0].timestamp if last else None,
        }

    def _statistics(self, now: DeviceMemorySample) -> dict[str, Any]:
        capabilities = self.collector_capabilities
        used = now.allocated_bytes if now.used_bytes is None else now.used_bytes
        has_peak = capabilities.supports_allocator_allocated and not self._has_always_failed
        has_used = capabilities.supports_device_used and not self._has_always_failed
        return super()._statistics(now) | {
            **self._activity(),
            "peak_memory": self._history.peak if has_peak else None,
            "peak_device_used": self._totals["used"] if has_used else None,
            "current_memory_reserved": now.reserved_bytes,
            "current_device_used": now.used_bytes,
            "current_device_free": now.free_bytes,
            "device_total": now.total_bytes,
            "memory_utilization_percent": _percent(used, now),
            "memory_capabilities": dict(vars(capabilities)),
        }


def _percent(part: int | None, sample: DeviceMemorySample) -> float | None:
    return 100 * part / sample.total_bytes if part is not None and sample.total_bytes else None
