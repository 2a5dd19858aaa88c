"""TensorFlow's tracker."""

from dataclasses import dataclass, field
from typing import Any

from stormlog._profilers.formats.sink import TelemetrySinkConfig
from stormlog._profilers.profiling import MIB
from stormlog._profilers.profiling.series_tracker import SeriesTracker, Timed, Tracked
from stormlog.tensorflow._profilers.device import tf_meter

__all__ = ["MemoryTracker", "TrackingResult"]


@dataclass
class TrackingResult(Timed, Tracked):
    """A session, with memory in MB. The peak, average and minimum include dropped samples."""

    memory_usage: list[float] = field(default_factory=list)
    timestamps: list[float] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    alerts_triggered: list[dict[str, Any]] = field(default_factory=list)
    peak_memory: float = 0.0
    average_memory: float = 0.0
    min_memory: float = 0.0

    @property
    def memory_growth_rate(self) -> float:
        """From the first retained sample to the last, in MB/s."""
        usage, times = self.memory_usage, self.timestamps
        if len(usage) < 2:
            return 0.0
        window = Timed(times[0], times[-1]) if self.history_dropped_samples else self
        return window._rate(usage[-1] - usage[0])


class MemoryTracker(SeriesTracker):
    """Samples one of TensorFlow's devices. On the CPU it reads the process's resident memory."""

    def __init__(
        self,
        sampling_interval: float = 1.0,
        alert_threshold_mb: float | None = None,
        device: str | None = None,
        enable_logging: bool = True,
        max_history: int = 10000,
        job_id: str | None = None,
        rank: int | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        telemetry_sink_config: TelemetrySinkConfig | None = None,
    ) -> None:
        self.device, meter = tf_meter(device)
        identity = (job_id, rank, local_rank, world_size)
        settings = (sampling_interval, alert_threshold_mb, enable_logging, max_history)
        super().__init__("tensorflow", meter, *settings, identity, telemetry_sink_config)

    def stop_tracking(self) -> TrackingResult:
        """Take a last sample, end the session and return it."""
        super().stop_tracking()
        return self.get_tracking_results()

    def get_tracking_results(self) -> TrackingResult:
        """The session so far."""
        with self._lock:
            history = self._history
            return TrackingResult(
                memory_usage=[level / MIB for level in history.levels],
                events=self._telemetry_records(),
                alerts_triggered=list(history.alerts),
                peak_memory=history.peak / MIB,
                average_memory=history.average / MIB,
                min_memory=history.lowest / MIB,
                **self._result_fields(),
            )
