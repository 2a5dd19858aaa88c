"""Read one memory, the process's or some devices', and find the peak of a region in it."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from stormlog._base.errors import describe
from stormlog._model import series_names
from stormlog._model.events import DeviceSeen, Event, Unmeasured
from stormlog._model.interfaces import Collector, Readings
from stormlog._model.records import HOST, Series
from stormlog._plugins.kit.resets import before_each_reset
from stormlog._process.fork_warning import excuse_own_threads
from stormlog._process.host.levels import OwnLevels
from stormlog._process.signal_handlers import contained, is_from_signal_handler
from stormlog._profilers.profiling.listener import Listener, log
from stormlog._sampling.phases import OpenPhase, Phases

T = TypeVar("T")

RSS = Series(series_names.RSS)
VIRTUAL = Series("virtual_bytes")
_RSS_PEAK = Series(series_names.RSS_PEAK, kind="peak")
INACTIVE = series_names.INACTIVE_SPLIT
_GAUGES = (series_names.ALLOCATED, series_names.RESERVED, INACTIVE)
_MARKS = (series_names.ALLOCATED_PEAK, series_names.RESERVED_PEAK)
# JAX's collector gives nothing for the moment in which another thread lists the devices.
_ATTEMPTS = 20

excuse_own_threads()


class Meter:
    """The process's resident memory. `reason` says why it stands in for a device's."""

    source = "process_rss"
    on_device = False
    names: Sequence[str] = (HOST,)
    # The framework's own object for the device.
    device: object = None

    def __init__(self, backend: str = "cpu", device_id: int = -1, reason: str | None = None):
        self.backend, self.device_id, self.reason = backend, device_id, reason
        self._phases: dict[int, Phases] = {}
        self._levels = OwnLevels()
        # Waits for the work that the framework has queued.
        self.wait: Callable[[], object] | None = None

    def read(self) -> dict[Series, float | None]:
        if (levels := self._levels.read()) is None:
            raise RuntimeError("The system does not show this process's memory.")
        return {RSS: levels[0], _RSS_PEAK: levels[1], VIRTUAL: levels[2]}

    def level(self, readings: Readings) -> int:
        return resident(readings)

    def peak(self, phase: OpenPhase) -> int:
        """Of several devices, it is the sum of each one's own peak."""
        total = 0.0
        for name in self.names:
            total += phase.peaks[name][0]
        return int(total)

    def origin(self, has_measured: bool) -> dict[str, Any]:
        """Where a result's figures come from."""
        reason = self.reason or (None if has_measured else "nothing has been measured")
        return {
            "memory_source": self.source if has_measured else "unavailable",
            "device_memory_available": self.on_device and has_measured,
            "device_memory_unavailable_reason": reason,
        }

    @property
    def phases(self) -> Phases:
        # A fork has none of its parent's threads, so it needs its own.
        if (pid := os.getpid()) not in self._phases:
            # Whoever profiles a region has asked for its peak, so the search is never cut short.
            self._phases.setdefault(pid, Phases(self.read, lambda event: None, fast_share=1.0))
        return self._phases[pid]


def resident(readings: Readings) -> int:
    return int(readings[RSS] or 0)


class Source(Listener):
    """A plugin's collector, and what it has declared. Meters read it, so it needs no thread."""

    def __init__(self, collector: Collector) -> None:
        self.collector = collector
        self.capacities: dict[str, int | None] = {}
        self.unmeasured: dict[str, str] = {}
        super().__init__(collector)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=collector.sink.guard(collector.forked))

    def add_event(self, time_s: float, plugin: str | None, event: Event) -> None:
        if isinstance(event, DeviceSeen):
            self.capacities[event.device.name] = event.device.capacity_bytes
        elif isinstance(event, Unmeasured) and "memory on " in event.what:
            self.unmeasured[event.what.rpartition(" ")[2]] = event.reason


class DeviceMeter(Meter):
    """The sum over some of a framework's devices, as its plugin's collector reads them."""

    source = "device_allocator"
    on_device = True
    # Which of the allocator's figures the framework keeps.
    gauges: Collection[str] = _GAUGES

    def __init__(self, source: Source, names: Sequence[str], backend: str, device_id: int):
        super().__init__(backend, device_id)
        self._source, self.names = source, names
        self._series = {
            figure: [
                Series(figure, name, kind="peak" if figure in _MARKS else "gauge") for name in names
            ]
            for figure in (*_GAUGES, *_MARKS)
        }
        self._in_use: set[Series] = set()

    def _sample(self) -> Readings:
        return self._source.collector.sample()

    def read(self) -> dict[Series, float | None]:
        for _ in range(_ATTEMPTS):
            sample = self._sample()
            if self._in_use <= sample.keys():
                break
            time.sleep(0.001)
        readings = super().read() | dict(sample)
        for position, series in enumerate(self._series[series_names.ALLOCATED]):
            if readings.get(series) is not None:
                self._in_use.add(series)
                continue
            reasons = self._source.unmeasured
            reason = reasons.get(series.device) or reasons.get(series.device.partition(":")[0])
            if reason or series in self._in_use:
                reason = reason or "it no longer answers"
                raise RuntimeError(f"Cannot read the memory of {series.device}: {reason}.")
            # The allocator has not been used yet, so it holds nothing and never has.
            readings |= {self._series[name][position]: 0 for name in (*self.gauges, *_MARKS)}
        return readings

    def total(self, readings: Readings, figure: str) -> int | None:
        values = [readings.get(series) for series in self._series[figure]]
        return None if None in values else int(sum(filter(None, values)))

    def level(self, readings: Readings) -> int:
        return self.total(readings, series_names.ALLOCATED) or 0

    @property
    def capacity_bytes(self) -> int | None:
        capacities = [self._source.capacities.get(name) for name in self.names]
        return sum(filter(None, capacities)) if all(capacities) else None


class Span:
    """The peak since its first reading. Unlike a region, it takes no fast samples."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._phase = meter, OpenPhase((), 0.0)
        before_each_reset(self._keep_marks)

    def _keep_marks(self) -> None:
        self._phase.observe(self._meter.read())

    def peak_with(self, readings: Readings) -> int:
        self._phase.observe(readings)
        return self._meter.peak(self._phase)


class Region:
    """A block whose peak is wanted. It begins when it is made."""

    after: Readings
    duration_s: float
    peak_bytes: int
    # It set a new high-water mark. Otherwise the peak is the highest of the fast samples.
    exact: bool

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._phase = meter.phases.enter(())
        self.before = self._phase.at_entry
        self._started_s = time.perf_counter()

    def end(self, finish: Callable[..., T], *arguments: object) -> T | None:
        """Return `finish(self, *arguments)`, or None if the memory can no longer be read."""
        meter, phase = self._meter, self._phase
        try:
            try:
                if meter.wait:
                    # A failed computation is the job's to find, when it uses the result.
                    with contained():
                        meter.wait()
            finally:
                self.duration_s = time.perf_counter() - self._started_s
                self.after = meter.phases.exit(phase)
            if self.after:
                self.peak_bytes = meter.peak(phase)
                self.exact = len(meter.names) == 1 and phase.peaks[meter.names[0]][1]
                return finish(self, *arguments)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            log.warning("A profiled region has no result. %s", describe(error))
        return None
