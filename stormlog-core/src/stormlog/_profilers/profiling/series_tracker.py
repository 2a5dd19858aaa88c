"""What TensorFlow's and JAX's trackers share: a series of levels, and one threshold."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from stormlog._base.text import MIB
from stormlog._profilers.formats.sink import TelemetrySinkConfig
from stormlog._profilers.profiling.collectors import DeviceMemorySample, MeterCollector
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


def sourced(meter: Meter, measured: bool) -> dict[str, Any]:
    if not measured:
        return {"device_memory_unavailable_reason": meter.reason or "nothing has been measured"}
    return {
        "memory_source": meter.source,
        "device_memory_available": meter.on_device,
        "device_memory_unavailable_reason": meter.reason,
    }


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
        self._meter, self.enable_logging, self.max_history = meter, enable_logging, max_history
        collector = MeterCollector(meter, f"stormlog.{framework}.memory_tracker")
        source = f"stormlog.{framework}.tracker"
        super().__init__(collector, source, sampling_interval, max_history, identity, sink)

    @property
    def tracking(self) -> bool:
        """Whether a session is running."""
        return self.is_tracking

    def _clear(self) -> None:
        super()._clear()
        self._times: deque[float] = deque(maxlen=self.max_history)
        self._levels: deque[int] = deque(maxlen=self.max_history)
        self._alerts: deque[dict[str, Any]] = deque(maxlen=self.max_history)
        self._sample_count = self._alert_count = self._sum = self._lowest = 0

    def _observe(
        self, sample: DeviceMemorySample, highest: int | None, change: int | None
    ) -> list[dict[str, Any]]:
        now, level = time.time(), sample.allocated_bytes or 0
        self._times.append(now)
        self._levels.append(level)
        self._lowest = min(self._lowest, level) if self._sample_count else level
        self._sample_count, self._sum = self._sample_count + 1, self._sum + level
        memory_mb, limit_mb = (highest or 0) / MIB, self.alert_threshold_mb
        if not limit_mb or memory_mb <= limit_mb:
            return []
        message = f"Memory usage {memory_mb:.1f} MB exceeds threshold {limit_mb:.1f} MB"
        if self.enable_logging:
            log.warning(message)
        alert = {"timestamp": now, "memory_mb": memory_mb, "threshold_mb": limit_mb}
        self._alerts.append(alert | {"message": message})
        self._alert_count += 1
        return [self._alerts[-1]]

    @property
    def _average(self) -> float:
        return self._sum / max(self._sample_count, 1)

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
            return bool(self._alerts) and time.time() - self._alerts[-1]["timestamp"] < _RECENT_S

    def _history(self) -> dict[str, Any]:
        counts: dict[str, Any] = {"history_window_limit": self.max_history}
        for name, kept, total in (
            ("samples", len(self._levels), self._sample_count),
            ("events", len(self._events), self._recorded),
            ("alerts", len(self._alerts), self._alert_count),
        ):
            counts |= {f"history_retained_{name}": kept, f"history_dropped_{name}": total - kept}
        return counts

    def _result_fields(self) -> dict[str, Any]:
        (started, ended), process = self._span(), Meter()
        return {
            "start_time": started,
            "end_time": ended,
            "timestamps": list(self._times),
            "process_memory_bytes": process.level(process.read()),
            "session_status": self._session and self._session.status,
            "collector_failure_event_count": self._degradations,
            **sourced(self._meter, bool(self._sample_count)),
            **self._history(),
        }

    def get_statistics(self) -> dict[str, Any]:
        with self._lock:
            now = self._last.allocated_bytes if self._last else None
            levels = {"peak": self._peak, "average": self._average, "min": self._lowest}
            return {
                **super().get_statistics(),
                "current_memory_mb": None if now is None else now / MIB,
                **{f"{name}_memory_mb": level / MIB for name, level in levels.items()},
                **vars(Sourced(**sourced(self._meter, bool(self._sample_count)))),
                **self._history(),
            }
