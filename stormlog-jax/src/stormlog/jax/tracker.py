"""JAX's tracker and watchdog."""

import gc
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stormlog._profilers.formats.files import StrPath
from stormlog._profilers.formats.sessions import SessionSummary
from stormlog._profilers.formats.sink import TelemetrySinkConfig
from stormlog._profilers.profiling import MIB, describe, require, unused
from stormlog._profilers.profiling.listener import call_each, log
from stormlog._profilers.profiling.oom_capture import CapturesOOM
from stormlog._profilers.profiling.series_tracker import SeriesTracker, Timed, Tracked
from stormlog._profilers.profiling.ticker import Ticker, check_positive
from stormlog.jax._profilers.device import jax_meter, resolve_devices

__all__ = ["MemoryTracker", "MemoryWatchdog", "TrackingResult"]


class InMegabytes:
    peak_memory_bytes: int
    average_memory_bytes: int
    min_memory_bytes: int

    @property
    def peak_memory_mb(self) -> float:
        return self.peak_memory_bytes / MIB

    @property
    def average_memory_mb(self) -> float:
        return self.average_memory_bytes / MIB

    @property
    def min_memory_mb(self) -> float:
        return self.min_memory_bytes / MIB


@dataclass
class TrackingResult(Timed, Tracked, InMegabytes):
    """A session, with `memory_usage` in bytes. The totals include dropped samples."""

    samples_collected: int
    peak_memory_bytes: int
    min_memory_bytes: int
    average_memory_bytes: int
    alert_count: int
    session_summary: SessionSummary | None = None
    telemetry_events: list[dict[str, Any]] = field(default_factory=list)
    memory_usage: list[int] = field(default_factory=list)
    timestamps: list[float] = field(default_factory=list)
    device_memory_profile_path: str | None = None


class MemoryTracker(SeriesTracker, CapturesOOM):
    """Samples the sum over some of JAX's devices, chosen as for `JAXMemoryProfiler`."""

    def __init__(
        self,
        sampling_interval: float = 1.0,
        alert_threshold_mb: float | None = None,
        device_index: Any = 0,
        enable_logging: bool = True,
        max_history: int = 10000,
        job_id: str | None = None,
        rank: int | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        telemetry_sink_config: TelemetrySinkConfig | None = None,
        save_device_profile_on_stop: bool = False,
        enable_oom_flight_recorder: bool = False,
        oom_dump_dir: str = "oom_dumps",
        oom_buffer_size: int | None = None,
        oom_max_dumps: int = 5,
        oom_max_total_mb: int = 256,
    ) -> None:
        self.device_index = device_index
        self.save_device_profile_on_stop = save_device_profile_on_stop
        self._profile_path: str | None = None
        super().__init__(
            "jax",
            jax_meter(resolve_devices(device_index)),
            sampling_interval,
            alert_threshold_mb,
            enable_logging,
            max_history,
            (job_id, rank, local_rank, world_size),
            telemetry_sink_config,
        )
        self._set_up_flight_recorder(
            enable_oom_flight_recorder,
            oom_dump_dir,
            oom_buffer_size,
            oom_max_dumps,
            oom_max_total_mb,
        )

    def stop_tracking(self) -> TrackingResult:
        """Take a last sample, end the session and return it."""
        was_tracking = self.is_tracking
        super().stop_tracking()
        if was_tracking and self.save_device_profile_on_stop:
            name = f"jax-device-memory-{time.strftime('%Y%m%d_%H%M%S')}-{os.getpid()}.prof"
            path = str(unused(name))
            self._profile_path = path if self.save_device_memory_profile(path) else None
        return self.get_tracking_results()

    def get_tracking_results(self) -> TrackingResult:
        """The session so far."""
        with self._lock:
            history = self._history
            return TrackingResult(
                samples_collected=history.samples.total,
                peak_memory_bytes=history.peak,
                min_memory_bytes=history.lowest,
                average_memory_bytes=round(history.average),
                alert_count=history.alerts.total,
                session_summary=self._session,
                telemetry_events=self._telemetry_records(),
                memory_usage=history.levels,
                device_memory_profile_path=None if self.is_tracking else self._profile_path,
                **self._result_fields(),
            )

    def save_device_memory_profile(self, output_path: StrPath) -> bool:
        """Write JAX's own profile of its live arrays, for pprof. Returns whether that worked."""
        try:
            Path(output_path).parent.mkdir(parents=True, exist_ok=True)
            require("jax").profiler.save_device_memory_profile(os.fspath(output_path))
        except (OSError, RuntimeError) as error:
            log.warning("Cannot save the memory profile. %s", describe(error))
            return False
        return True


class MemoryWatchdog:
    """Cleans up above `cleanup_threshold_mb`, and aggressively above `max_memory_mb`."""

    def __init__(
        self,
        max_memory_mb: float = 8000,
        cleanup_threshold_mb: float = 6000,
        check_interval: float = 5.0,
        device_index: Any = 0,
    ) -> None:
        check_positive("check_interval", check_interval)
        self.max_memory_mb, self.cleanup_threshold_mb = max_memory_mb, cleanup_threshold_mb
        self.check_interval = check_interval
        self.cleanup_callbacks: list[Callable[[], object]] = []
        self._meter = jax_meter(resolve_devices(device_index))
        self._ticker: Ticker[Any] | None = None

    @property
    def active(self) -> bool:
        """Whether it is watching."""
        return self._ticker is not None

    def start(self) -> None:
        """Check the memory every `check_interval` seconds."""
        if self._ticker is None:
            self._ticker = Ticker(self.check_interval, self._meter.read, self._check)
            self._ticker.begin()

    def stop(self) -> None:
        """Stop checking."""
        ticker, self._ticker = self._ticker, None
        if ticker:
            ticker.halt()

    def add_cleanup_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback()` at each cleanup, to drop what only your program can."""
        self.cleanup_callbacks.append(callback)

    def force_cleanup(self, aggressive: bool = False) -> None:
        """Run the callbacks and the garbage collector. `aggressive` drops compiled code too."""
        call_each(self.cleanup_callbacks)
        if aggressive:
            require("jax").clear_caches()
        gc.collect()

    def _check(self, readings: Any) -> None:
        memory_mb = self._meter.level(readings) / MIB
        if self.active and memory_mb > min(self.cleanup_threshold_mb, self.max_memory_mb):
            self.force_cleanup(aggressive=memory_mb > self.max_memory_mb)
