"""What TensorFlow's and JAX's trackers share: a series of levels, and one threshold."""

import time
from dataclasses import dataclass
from typing import Any

from stormlog._base.text import MIB
from stormlog._profilers.formats.sink import TelemetrySinkConfig
from stormlog._profilers.profiling.collectors import DeviceMemorySample, MeterCollector
from stormlog._profilers.profiling.history import threshold_alert
from stormlog._profilers.profiling.listener import log
from stormlog._profilers.profiling.meters import Meter
from stormlog._profilers.profiling.ticker import check_positive
from stormlog._profilers.profiling.tracker import Tracker

_RECENT_S = 10.0


@dataclass
class Timed:
    start_time: float
    end_time: float

    @property
    def duration(self) -> float:
        """In seconds."""
        return self.end_time - self.start_time

    def _rate(self, change: float) -> float:
        return change / self.duration if self.duration > 0 else 0.0


@dataclass(kw_only=True)
class Sourced:
    """Where the figures come from: "device_allocator", "process_rss" or "unavailable"."""

    memory_source: str = "unavailable"
    device_memory_available: bool = False
    device_memory_unavailable_reason: str | None = None


@dataclass(kw_only=True)
class Tracked(Sourced):
    process_memory_bytes: int | None = None
    session_status: str | None = None
    collector_failure_event_count: int = 0
    history_window_limit: int = 0
    history_retained_samples: int = 0
    history_dropped_samples: int = 0
    history_retained_events: int = 0
    history_dropped_events: int = 0
    history_retained_alerts: int = 0
    history_dropped_alerts: int = 0


class SeriesTracker(Tracker):
    def __init__(
        self,
        framework: str,
        meter: Meter,
        sampling_interval: float,
        alert_threshold_mb: float | None,
        enable_logging: bool,
        max_history: int,
        identity: tuple[str | None, int | None, int | None, int | None],
        sink: TelemetrySinkConfig | None,
    ) -> None:
        check_positive("max_history", max_history)
        self.set_alert_threshold(alert_threshold_mb)
        self.enable_logging, self.max_history = enable_logging, max_history
        collector = MeterCollector(meter, f"stormlog.{framework}.memory_tracker")
        source = f"stormlog.{framework}.tracker"
        super().__init__(collector, source, sampling_interval, max_history, identity, sink)

    def _observe(
        self, sample: DeviceMemorySample, highest: int | None, change: int | None
    ) -> list[dict[str, Any]]:
        level, limit_mb = highest or 0, self.alert_threshold_mb
        if not limit_mb or level / MIB <= limit_mb:
            return []
        alert = threshold_alert(time.time(), level, limit_mb)
        if self.enable_logging:
            log.warning(alert["message"])
        return [alert]

    @property
    def tracking(self) -> bool:
        """Whether a session is running."""
        return self.is_tracking

    def get_current_memory(self) -> float:
        """The memory in use now, in MB."""
        return self._meter.level(self._meter.read()) / MIB

    def set_alert_threshold(self, threshold_mb: float | None) -> None:
        """Raise an alert for each sample above this many MB. None raises none."""
        if threshold_mb is not None and not threshold_mb >= 0:
            raise ValueError(f"The alert threshold must be >= 0, not {threshold_mb}")
        self.alert_threshold_mb = threshold_mb

    def check_alerts(self) -> bool:
        """Whether there was an alert in the last ten seconds."""
        with self._lock:
            alerts = self._history.alerts
            return bool(alerts) and time.time() - alerts[-1]["timestamp"] < _RECENT_S

    def _result_fields(self) -> dict[str, Any]:
        (started, ended), times_s = self._span(), self._history.times_s
        return {"start_time": started, "end_time": ended, "timestamps": times_s, **self._facts()}

    def get_statistics(self) -> dict[str, Any]:
        with self._lock:
            now, history = self._last.allocated_bytes if self._last else None, self._history
            levels = {"peak": history.peak, "average": history.average, "min": history.lowest}
            return {
                **super().get_statistics(),
                "current_memory_mb": None if now is None else now / MIB,
                **{f"{name}_memory_mb": level / MIB for name, level in levels.items()},
                **self._meter.origin(bool(history.samples)),
            }
