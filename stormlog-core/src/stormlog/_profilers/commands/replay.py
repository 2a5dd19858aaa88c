"""Tell a job's recording as the events that a 0.4 tracker inside it would have written."""

import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from stormlog._analysis.report import Report
from stormlog._base.text import MIB
from stormlog._model.events import Ended, PluginFault
from stormlog._model.format import converter
from stormlog._model.recording import Recording
from stormlog._model.records import HOST, Finding
from stormlog._profilers.commands.arguments import FRAMEWORKS, TORCH
from stormlog._profilers.commands.capture import Capture
from stormlog._profilers.commands.console import say
from stormlog._profilers.commands.readings import LEVEL, Readings, on_host, readings_of
from stormlog._profilers.formats.events import COUNTERS, TelemetryEventV4, capabilities_of
from stormlog._profilers.formats.oom import OOMFlightRecorder, OOMFlightRecorderConfig
from stormlog._profilers.formats.sessions import SessionSummary, new_session
from stormlog._profilers.formats.sink import AppendOnlyTelemetrySink
from stormlog._profilers.formats.upgrade import as_tracking_record

_ALERTS = ("critical", "warning")


class Replay:
    """One session, told from a recording that may still be growing."""

    def __init__(self, options: Namespace, device: str | int | None) -> None:
        self._options, self._device = options, device
        self._session = new_session(f"{options.tool} {options.action}", **options.identity)
        self._sink = AppendOnlyTelemetrySink(options.sink) if options.sink else None
        self._told_s: float | None = None
        self._has_alerted = False

    def _teller(self, recording: Recording, until_s: float) -> "_Teller":
        options = self._options
        until_s = min(until_s, options.duration or math.inf)
        pid = recording.processes[0].pid if recording.processes else -1
        started_ns = int(recording.started_unix_s * 1e9) or self._session.started_at_ns
        self._session = replace(self._session, pid=pid, started_at_ns=started_ns)
        readings = readings_of(recording, self._device, options.interval, until_s)
        return _Teller(options, self._session, readings, until_s)

    def catch_up(self, recording: Recording, until_s: float) -> None:
        """Give the sink and the terminal what is new."""
        if recording.processes:
            self._tell(self._teller(recording, until_s))

    def _tell(self, teller: "_Teller") -> None:
        if self._told_s is None:
            self._told_s = -1.0
            if self._sink:
                self._sink.start_session(self._session)
                self._sink.append(vars(teller.start()))
        times_s = teller.readings.times_s
        for event in teller.ticks(int(times_s.searchsorted(self._told_s, side="right"))):
            # Each sample above a threshold is an alert, but the terminal hears only of the first.
            if event.event_type in _ALERTS and not self._has_alerted:
                self._has_alerted = True
                say(f"{self._options.tool}: {event.context}", stream=sys.stderr)
            if self._sink:
                self._sink.append(vars(event))
        self._told_s = float(times_s.max(initial=self._told_s))
        if self._sink:
            self._sink.flush()

    def finish(self, recording: Recording, report: Report) -> Capture:
        options, teller = self._options, self._teller(recording, recording.duration_s)
        self._tell(teller)
        readings, levels = teller.readings, teller.readings.levels
        # While a command runs on, its high-water mark may be from after --duration.
        mark = readings.use.peak_bytes if report.status != "running" else None
        peak = int(levels.max(initial=mark or 0)) or None
        story = {
            "recording": str(recording.path),
            "findings": converter.unstructure(report.findings),
            "job_status": report.status,
            "exit_code": report.exit_code,
        }
        oom = next((finding for finding in report.findings if finding.kind == "oom"), None)
        closing = list(teller.closing(peak, oom, story))
        status = "completed"
        if self._sink:
            for event in closing:
                self._sink.append(vars(event))
            status = (self._sink.close() or self._session).status
        self._session = replace(self._session, status=status, ended_at_ns=closing[-1].timestamp_ns)

        # Told afresh, since the job may have reached its accelerator only after the first events.
        dropped = max(len(levels) - options.max_history, 0)
        events = [teller.start(), *teller.ticks(dropped), *closing]
        events.sort(key=lambda event: event.timestamp_ns)
        if oom and options.oom_flight_recorder:
            self._dump(oom, events)
        alerts = [_as_alert(event) for event in events if event.event_type in _ALERTS]
        lost_alerts = int((levels[:dropped] > min(teller.limits.values(), default=math.inf)).sum())
        return Capture(
            session=self._session,
            events=events,
            times_s=[event.timestamp_ns / 1e9 for event in events if event.event_type == "sample"],
            levels=[int(level) for level in levels[dropped:]],
            alerts=alerts,
            peak_bytes=peak,
            average_bytes=float(levels.mean()) if len(levels) else None,
            facts={
                **self._origin(recording, readings),
                "history_window_limit": options.max_history,
                "history_retained_samples": len(levels) - dropped,
                "history_dropped_samples": dropped,
                "history_retained_events": len(events),
                "history_dropped_events": dropped + lost_alerts,
                "history_retained_alerts": len(alerts),
                "history_dropped_alerts": lost_alerts,
                **story,
            },
            findings=report.findings,
            interrupted=any(ended.interrupted for ended in recording.events(Ended)),
        )

    def _origin(self, recording: Recording, readings: Readings) -> dict[str, Any]:
        on_device, resident = readings.use.name != HOST, on_host(recording)
        which = "any accelerator" if self._device is None else f"accelerator {self._device}"
        reason = (
            "the CPU was asked for" if self._device == HOST else f"the job was not seen on {which}"
        )
        faults = [fault for fault in recording.events(PluginFault) if fault.reason]
        return {
            "memory_source": readings.source,
            "device_memory_available": on_device,
            "device_memory_unavailable_reason": None if on_device else reason,
            "process_memory_bytes": int(resident[0].last) if resident else None,
            "collector_failure_event_count": len(faults),
        }

    def _dump(self, oom: Finding, events: list[TelemetryEventV4]) -> None:
        options = self._options
        size = options.oom_buffer_size or options.max_history
        limits = size, options.oom_max_dumps, options.oom_max_total_mb
        recorder = OOMFlightRecorder(OOMFlightRecorderConfig(True, options.oom_dump_dir, *limits))
        backend = events[0].metadata["memory_capabilities"]["backend"]
        for event in events:
            recorder.record_event(as_tracking_record(event) | {"backend": backend})
        error = str(oom.evidence.get("error") or oom.title)
        path = recorder.dump(
            reason=oom.cause or "unknown",
            exception=MemoryError(error.removeprefix("MemoryError: ")),
            context=str(oom.location) if oom.location else None,
            backend=backend,
            session_summary=self._session,
        )
        say(f"OOM bundle saved to {path}", stream=sys.stderr)


class _Teller:
    """Makes the events of what has been recorded until `until_s`."""

    def __init__(
        self, options: Namespace, session: SessionSummary, readings: Readings, until_s: float
    ) -> None:
        self._options, self._session, self._until_s = options, session, until_s
        self.readings = readings
        # Each kind of alert, most severe first, and the bytes above which it is raised.
        self.limits = {"warning": options.threshold * MIB} if options.threshold else {}
        if options.tool == TORCH and (capacity := readings.use.capacity_bytes):
            self.limits = {k: capacity * getattr(options, f"{k}_threshold") / 100 for k in _ALERTS}

    def start(self) -> TelemetryEventV4:
        return self._event("start", 0.0, "Memory tracking started", {})

    def ticks(self, first: int) -> Iterator[TelemetryEventV4]:
        readings, capacity = self.readings, self.readings.use.capacity_bytes
        for tick in range(first, len(readings.times_s)):
            counters = {name: int(values[tick]) for name, values in readings.counters.items()}
            level, time_s = counters[LEVEL], float(readings.times_s[tick])
            counters["allocator_change_bytes"] = level - int(readings.levels[max(tick - 1, 0)])
            if capacity and counters.get("device_used_bytes", 0) <= capacity:
                counters["device_total_bytes"] = capacity
            yield self._event("sample", time_s, None, counters)
            if kind := next((kind for kind, limit in self.limits.items() if level > limit), None):
                limit_mb = self.limits[kind] / MIB
                words = f"Memory usage {level / MIB:.1f} MB exceeds threshold {limit_mb:.1f} MB"
                yield self._event(kind, time_s, words, counters, threshold_mb=limit_mb)

    def closing(
        self, peak: int | None, oom: Finding | None, story: dict[str, Any]
    ) -> Iterator[TelemetryEventV4]:
        levels, times_s = self.readings.levels, self.readings.times_s
        if peak and len(levels) and peak > levels.max():
            time_s, words = float(times_s[levels.argmax()]), "The high-water mark"
            yield self._event("peak", time_s, words, {LEVEL: peak}, between_samples=True)
        if oom:
            yield self._event("error", self._until_s, oom.title, {}, oom_reason=oom.cause)
        yield self._event("stop", self._until_s, "Memory tracking stopped", {}, **story)

    def _event(
        self, kind: str, time_s: float, context: str | None, counters: dict[str, int], **more: Any
    ) -> TelemetryEventV4:
        options, session = self._options, self._session
        backend, _, index = self.readings.use.name.replace(HOST, "cpu").partition(":")
        tracker = f"{FRAMEWORKS[options.tool]}.memory" if options.tool != TORCH else backend
        record: dict[str, Any] = dict.fromkeys(COUNTERS) | counters
        record["collector"] = f"stormlog.{tracker}_tracker"
        capabilities = capabilities_of({**record, **self.readings.counters}, backend)
        capabilities["sampling_source"] = self.readings.source
        return TelemetryEventV4(
            schema_version=4,
            session_id=session.session_id,
            timestamp_ns=session.started_at_ns + int(time_s * 1e9),
            event_type=kind,
            sampling_interval_ms=round(options.interval * 1000),
            pid=session.pid,
            host=session.host,
            device_id=int(index) if index.isdecimal() else -1,
            context=context,
            metadata={"memory_capabilities": capabilities, **more},
            **record,
            **options.identity,
        )


def _as_alert(event: TelemetryEventV4) -> dict[str, Any]:
    return {
        "timestamp": event.timestamp_ns / 1e9,
        "memory_mb": (event.allocator_allocated_bytes or 0) / MIB,
        "threshold_mb": event.metadata["threshold_mb"],
        "message": event.context,
    }
