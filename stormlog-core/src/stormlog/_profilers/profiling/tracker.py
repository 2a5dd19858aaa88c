"""What every tracker does: its session, events, health and phases."""

import atexit
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from stormlog._base.text import MIB
from stormlog._process.signal_handlers import contained
from stormlog._process.threads import fork_safe_lock, within
from stormlog._profilers.formats.files import plain
from stormlog._profilers.formats.identity import IDENTITY, resolve_distributed_identity
from stormlog._profilers.formats.sessions import SessionSummary, new_session
from stormlog._profilers.formats.sink import COUNTS, AppendOnlyTelemetrySink, TelemetrySinkConfig
from stormlog._profilers.profiling.collectors import (
    COUNTERS,
    DeviceMemoryCollector,
    DeviceMemorySample,
    MeterCollector,
    checked,
    empty_sample,
    supported,
)
from stormlog._profilers.profiling.history import History, Recent
from stormlog._profilers.profiling.listener import call_each, log
from stormlog._profilers.profiling.meters import Meter, Span, resident
from stormlog._profilers.profiling.ticker import Ticker, check_positive
from stormlog._profilers.profiling.tracker_phases import PhaseHandle, PhaseStacks
from stormlog._profilers.profiling.units import format_bytes
from stormlog._sampling.slot import retry_delay_s

Self = TypeVar("Self", bound="Tracker")

# The kernel's mark and its current count are both approximate, so a smaller gap is no spike.
_LEAST_SPIKE_BYTES = MIB
_COLLECTOR_TIMEOUT_S = 2.0


@dataclass
class TrackingEvent:
    """Something that a tracker saw, with the counters at that time. None is not measured."""

    timestamp: float
    event_type: str
    memory_allocated: int | None
    memory_reserved: int | None
    memory_change: int | None
    device_id: int
    session_id: str | None = None
    context: str | None = None
    job_id: str | None = None
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    metadata: dict[str, Any] | None = None
    active_memory: int | None = None
    inactive_memory: int | None = None
    device_used: int | None = None
    device_free: int | None = None
    device_total: int | None = None
    backend: str = "cuda"


class Tracker:
    # Only with a collector of ours.
    _meter: Meter

    def __init__(
        self,
        collector: DeviceMemoryCollector,
        source: str,
        sampling_interval: float,
        history: int,
        identity: tuple[str | None, int | None, int | None, int | None],
        sink: TelemetrySinkConfig | None,
    ) -> None:
        check_positive("sampling_interval", sampling_interval)
        self.sampling_interval, self.session_source = sampling_interval, source
        self.distributed_identity = resolve_distributed_identity(
            **dict[str, Any](zip(IDENTITY, identity, strict=True))
        )
        self.collector, self.collector_capabilities = collector, collector.capabilities()
        self.backend = self.collector_capabilities.backend
        self.alert_callbacks: list[Callable[[Any], object]] = []
        self._counters = supported(self.collector_capabilities)
        self._built_in = collector if isinstance(collector, MeterCollector) else None
        self._device_id = 0
        if self._built_in:
            self._meter = self._built_in.meter
            self._device_id = self._meter.device_id
        self._sink = AppendOnlyTelemetrySink(sink) if sink else None
        self._limit = history
        # Never replaced, since a program may hold on to `events`.
        self._events: Recent[TrackingEvent] = Recent(maxlen=history)
        self._lock = fork_safe_lock()
        self._ticker: Ticker[tuple[DeviceMemorySample, int | None]] | None = None
        self._session: SessionSummary | None = None
        self._reset()

    def _reset(self) -> None:
        self._phases = PhaseStacks(self._record_phase)
        self._last: DeviceMemorySample | None = None
        self._missing: list[str] = []
        self._error: str | None = None
        # It may have a secret in it, so only the program is told.
        self._whole_error = ""
        self._failures = self._degradations = 0
        self._retry_epoch_s: float | None = None
        self._clear()

    def _clear(self) -> None:
        self._events.clear()
        self._events.total = 0
        self._history = History(self._limit)
        self._marks: Span | None = None

    @property
    def is_tracking(self) -> bool:
        """Whether a session is running."""
        return self._session is not None and self._session.status == "running"

    def start_tracking(self) -> None:
        """Begin a new session, with an empty history. It does nothing if one is running."""
        with self._lock:
            if self.is_tracking:
                return
            self._reset()
            self._session = new_session(self.session_source, **self.distributed_identity)
            if self._sink:
                self._sink.start_session(self._session)
            if self._built_in:
                with contained():
                    self._last = self._read()[0]
            self._record("start", "Memory tracking started")
            self._ticker = Ticker(self.sampling_interval, self._read, self._sampled, self._failed)
            self._ticker.begin()
            atexit.register(self._stop, "interrupted")

    def stop_tracking(self) -> Any:
        """Take a last sample and end the session."""
        self._stop("completed")

    def _stop(self, status: str) -> None:
        with self._lock:
            ticker, self._ticker = self._ticker, None
        # A fork must not end its parent's session.
        if not (ticker and self._session and self._session.pid == os.getpid()):
            return
        atexit.unregister(self._stop)
        try:
            ticker.halt()
        finally:
            with self._lock:
                self._record("stop", "Memory tracking stopped")
                ended = self._sink.close(status) if self._sink else None
                self._session = ended or self._session.ended(status)

    def __enter__(self: Self) -> Self:
        self.start_tracking()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop_tracking()

    def _read(self) -> tuple[DeviceMemorySample, int | None]:
        """A sample, and the highest level so far if high-water marks can tell it."""
        if (built_in := self._built_in) is None:
            return checked(self.collector.sample(), self._counters), None
        marks = self._marks = self._marks or Span(self._meter)
        highest = marks.peak_with(readings := self._meter.read())
        sample = built_in.sample_of(readings)
        # The process's own size needs no checking, but a framework may say anything.
        if self._meter.on_device:
            sample = checked(sample, self._counters)
        return sample, highest

    def _read_now(self) -> DeviceMemorySample:
        """The counters as they are now. A user's collector is waited for only so long."""
        if not self._failures:
            with contained():
                if self._built_in:
                    return self._read()[0]
                return within(_COLLECTOR_TIMEOUT_S, self._read)[0]
        return empty_sample(self._device_id)

    def _sampled(self, reading: tuple[DeviceMemorySample, int | None]) -> None:
        sample, highest = reading
        with self._lock:
            if not self.is_tracking:
                return
            previous, self._last, self._device_id = self._last, sample, sample.device_id
            # Our own collectors leave out only what this device never has.
            if self._failures or not self._built_in:
                expected = () if self._built_in else self._counters
                missing = [COUNTERS[name] for name in expected if getattr(sample, name) is None]
                error = f"no value for {', '.join(missing)}" if missing else None
                self._set_health(0, error, missing)
            level, change = sample.allocated_bytes, None
            if level is not None and previous and previous.allocated_bytes is not None:
                change = level - previous.allocated_bytes
            if highest and highest > max(self._history.peak, level or 0) + _LEAST_SPIKE_BYTES:
                self._record_spike(highest)
                level = highest
            alerts = self._observe(sample, level, change)
            for alert in alerts:
                self._history.alerts.append(alert)
            self._history.add_sample(time.time(), sample.allocated_bytes or 0)
            self._record("sample", "Collected telemetry sample.", change=change)
        for alert in alerts:
            call_each(self.alert_callbacks, alert)

    def _record_spike(self, highest: int) -> None:
        self._history.peak = highest
        sample = replace(empty_sample(self._device_id), allocated_bytes=highest)
        context = f"New peak memory: {format_bytes(highest)}"
        self._record("peak", context, {"between_samples": True}, sample=sample)

    def _observe(
        self, sample: DeviceMemorySample, highest: int | None, change: int | None
    ) -> list[Any]:
        """Note a sample, and return its alerts. `highest` includes a spike that came before it."""
        raise NotImplementedError

    def _failed(self, reason: str, whole: str) -> None:
        with self._lock:
            if self.is_tracking:
                self._whole_error = whole
                self._retry_epoch_s = time.time() + retry_delay_s(self._failures)
                self._last = None
                self._set_health(self._failures + 1, reason, [])

    @property
    def _status(self) -> str:
        return "unhealthy" if self._failures else "degraded" if self._missing else "healthy"

    def _set_health(self, failures: int, error: str | None, missing: list[str]) -> None:
        was, earlier_error = self._status, self._error
        self._failures, self._error, self._missing = failures, error, missing
        if self._status == was:
            return
        if error:
            self._degradations += 1
            log.warning("The memory collector is %s: %s", self._status, error)
            change = "degraded"
            details = {"collector_degraded_from": was, "collector_degradation_reason": error}
        else:
            change = "recovered"
            details = {"collector_recovered_from": was, "collector_previous_error": earlier_error}  # type: ignore[dict-item]
        context = f"Collector {change}: {error}" if error else "Collector recovered."
        self._record(f"collector_{change}", context, {"collector_transition": change, **details})
        # No sample may follow for a long time, and it is samples that make the sink flush.
        if self._sink:
            self._sink.flush()

    def _health(self) -> dict[str, Any]:
        return {
            "collector_health_status": self._status,
            "telemetry_partial": self._error is not None,
            "collector_partial_fields": list(self._missing),
            "collector_last_error": self._error,
            "collector_consecutive_failures": self._failures,
            "collector_next_retry_epoch_s": self._retry_epoch_s if self._failures else None,
        }

    def _record(
        self,
        event_type: str,
        context: str,
        metadata: Mapping[str, Any] | None = None,
        *,
        change: int | None = 0,
        sample: DeviceMemorySample | None = None,
    ) -> TrackingEvent:
        with self._lock:
            sample = sample or self._last or empty_sample(self._device_id)
            session = self._session
            identity = self.distributed_identity
            # By position, since keywords would double the cost of a sample's events.
            event = TrackingEvent(
                time.time(),
                event_type,
                sample.allocated_bytes,
                sample.reserved_bytes,
                None if sample.allocated_bytes is None else change,
                sample.device_id,
                session.session_id if session else None,
                context,
                identity["job_id"],
                identity["rank"],
                identity["local_rank"],
                identity["world_size"],
                {**metadata, **self._health()} if metadata else self._health(),
                sample.active_bytes,
                sample.inactive_bytes,
                sample.used_bytes,
                sample.free_bytes,
                sample.total_bytes,
                self.backend,
            )
            self._keep(event)
            if self._sink and session and self.is_tracking and session.pid == os.getpid():
                self._sink.append(self._as_record(event, session))
            return event

    def _keep(self, event: TrackingEvent) -> None:
        self._events.append(event)

    def _as_record(self, event: TrackingEvent, session: SessionSummary) -> dict[str, Any]:
        capabilities = dict(vars(self.collector_capabilities))
        described = {name: capabilities[name] for name in ("backend", "sampling_source")}
        return {
            "schema_version": 4,
            "session_id": session.session_id,
            "timestamp_ns": int(event.timestamp * 1e9),
            "event_type": event.event_type,
            "collector": capabilities["telemetry_collector"],
            "sampling_interval_ms": round(self.sampling_interval * 1000),
            "pid": session.pid,
            "host": session.host,
            **self.distributed_identity,
            "device_id": event.device_id,
            "allocator_allocated_bytes": event.memory_allocated,
            "allocator_reserved_bytes": event.memory_reserved,
            "allocator_active_bytes": event.active_memory,
            "allocator_inactive_bytes": event.inactive_memory,
            "allocator_change_bytes": event.memory_change,
            "device_used_bytes": event.device_used,
            "device_free_bytes": event.device_free,
            "device_total_bytes": event.device_total,
            "context": event.context,
            "metadata": {
                **(event.metadata or {}),
                **described,
                "memory_capabilities": capabilities,
            },
        }

    def _telemetry_records(self) -> list[dict[str, Any]]:
        with self._lock:
            events = list(self._events)
            session = self._session or new_session(self.session_source)
        return [self._as_record(event, session) for event in events]

    def add_alert_callback(self, callback: Callable[[Any], object]) -> None:
        """Call `callback` with each alert, on the sampling thread. Its errors are logged."""
        self.alert_callbacks.append(callback)

    def remove_alert_callback(self, callback: Callable[[Any], object]) -> None:
        """Stop calling `callback`."""
        if callback in self.alert_callbacks:
            self.alert_callbacks.remove(callback)

    def enter_phase(self, name: str, *, metadata: Mapping[str, Any] | None = None) -> PhaseHandle:
        """Begin a named phase, which its handle's `close()` ends. Each thread nests its own."""
        with self._lock:
            if not (self._session and self.is_tracking):
                raise RuntimeError("A phase needs a running session. Call start_tracking() first.")
            phases, session_id = self._phases, self._session.session_id
        return phases.enter(session_id, name, plain(metadata) if metadata else {})

    @contextmanager
    def phase(
        self, name: str, *, metadata: Mapping[str, Any] | None = None
    ) -> Iterator[PhaseHandle]:
        """Mark a block as a named phase."""
        with self.enter_phase(name, metadata=metadata) as handle:
            yield handle

    def _record_phase(self, phases: PhaseStacks, context: str, scope: dict[str, Any]) -> None:
        # A user's collector may be slow, so the job's thread does not call it for each phase.
        sample = self._read_now() if self._built_in else None
        with self._lock:
            if self.is_tracking and phases is self._phases:
                kind = f"phase_{scope['action']}"
                self._record(kind, context, {"phase_scope": scope}, sample=sample)

    def get_session_summary(self) -> SessionSummary | None:
        """The running session or the last one, or None before the first."""
        return self._session

    def _span(self) -> tuple[float, float]:
        if (session := self._session) is None:
            return (now := time.time()), now
        return session.started_at_ns / 1e9, (session.ended_at_ns or time.time_ns()) / 1e9

    def _facts(self) -> dict[str, Any]:
        """Where the figures come from, and how complete they are."""
        return {
            **self._meter.origin(bool(self._history.samples)),
            "process_memory_bytes": resident(Meter().read()),
            "session_status": self._session and self._session.status,
            "collector_failure_event_count": self._degradations,
            **self._history.counts(len(self._events), self._events.dropped),
        }

    def get_statistics(self) -> dict[str, Any]:
        """The session, the history's counts, the collector's health, and the memory so far."""
        with self._lock:
            session, (started, ended) = self._session, self._span()
            return {
                "session_id": session and session.session_id,
                "session_status": session and session.status,
                "backend": self.backend,
                "memory_source": self.collector_capabilities.sampling_source,
                "total_events": len(self._events),
                "tracking_duration_seconds": ended - started,
                **self._history.counts(len(self._events), self._events.dropped),
                "history_window_limit_events": self._limit,
                "collector_failure_event_count": self._degradations,
                **self._health(),
                "collector_last_error": self._whole_error if self._failures else self._error,
                **(self._sink.get_diagnostics() if self._sink else dict.fromkeys(COUNTS, 0)),
            }
