"""A session's latest samples and alerts, and its totals, which include those that were dropped."""

from collections import deque
from typing import Any, TypeVar

from stormlog._base.text import MIB

T = TypeVar("T")


class Recent(deque[T]):
    """Keeps the latest items, and counts them all."""

    total = 0

    def append(self, item: T) -> None:
        self.total += 1
        super().append(item)

    @property
    def dropped(self) -> int:
        return self.total - len(self)


class History:
    def __init__(self, limit: int) -> None:
        # Each one's Unix time and bytes.
        self.samples: Recent[tuple[float, int]] = Recent(maxlen=limit)
        self.alerts: Recent[Any] = Recent(maxlen=limit)
        self.peak = self.lowest = self._sum = 0

    def add_sample(self, time_s: float, level: int) -> None:
        self.lowest = min(self.lowest, level) if self.samples else level
        self.peak, self._sum = max(self.peak, level), self._sum + level
        self.samples.append((time_s, level))

    @property
    def average(self) -> float:
        return self._sum / max(self.samples.total, 1)

    @property
    def times_s(self) -> list[float]:
        return [time_s for time_s, _ in self.samples]

    @property
    def levels(self) -> list[int]:
        return [level for _, level in self.samples]

    def counts(self, retained_events: int, dropped_events: int) -> dict[str, Any]:
        return {
            "history_window_limit": self.samples.maxlen,
            "history_retained_samples": len(self.samples),
            "history_dropped_samples": self.samples.dropped,
            "history_retained_events": retained_events,
            "history_dropped_events": dropped_events,
            "history_retained_alerts": len(self.alerts),
            "history_dropped_alerts": self.alerts.dropped,
        }


def threshold_alert(time_s: float, level: int, limit_mb: float) -> dict[str, Any]:
    return {
        "timestamp": time_s,
        "memory_mb": level / MIB,
        "threshold_mb": limit_mb,
        "message": f"Memory usage {level / MIB:.1f} MB exceeds threshold {limit_mb:.1f} MB",
    }
