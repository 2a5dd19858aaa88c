"""Tell a job's recording as the events that a 0.4 tracker inside it would have written."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stormlog import _series
from stormlog._analysis.devices import DeviceUse, device_uses
from stormlog._analysis.hardware import hardware_of
from stormlog._analysis.levels import Floats, held
from stormlog._analysis.report import Report
from stormlog._events import Ended, PluginFault
from stormlog._legacy.commands.arguments import FRAMEWORKS, TORCH
from stormlog._legacy.commands.capture import Capture
from stormlog._legacy.commands.console import say
from stormlog._legacy.formats.events import (
    COUNTERS,
    TelemetryEventV4,
    capabilities_of,
    telemetry_event_to_dict,
)
from stormlog._legacy.formats.oom import OOMFlightRecorder, OOMFlightRecorderConfig
from stormlog._legacy.formats.sessions import new_session
from stormlog._legacy.formats.sink import AppendOnlyTelemetrySink
from stormlog._legacy.formats.upgrade import as_tracking_record
from stormlog._records import HOST, Finding
from stormlog._storage.format import converter
from stormlog._storage.recording import Recording, Timeline
from stormlog._text import MIB

_LEVEL = "allocator_allocated_bytes"
# A live writer repeats an unchanged value about every second.
_SILENT_S = 2.0


@dataclass
class _Readings:
    """One device's counters at each interval. The recording stores only their changes."""

    use: DeviceUse
    source: str
    times_s: Floats
    counters: dict[str, Floats]

    @property
    def levels(self) -> Floats:
        return self.counters[_LEVEL]


class Replay:
    def __init__(self, options: Namespace, device: str | int | None) -> None:
        self._options, self._device = options, device
        self._session = new_session(f"{options.tool} {options.action}", **options.identity)
        self._sink = AppendOnlyTelemetrySink(options.sink) if options.sink else None
        self._told_s, self._alerting = -1.0, False
        self.is_live = options.action == "track" or options.threshold is not None
        self.abandoned = False

    def catch_up(self, recording: Recording, until_s: float) -> None:
        """Give the sink and the terminal what is new."""
        if (readings := self._read(recording, until_s)) is None:
            return
        events = list(self._events(recording, readings, readings.times_s > self._told_s))
        if self._told_s < 0 and self._sink:
            self._sink.start_session(self._session)
            events.insert(0, self._mark(events[0], "start", "Memory tracking started"))
        self._told_s = max(self._told_s, float(readings.times_s[-1]))
        # Each sample above a threshold is an alert, but the terminal hears only of the first.
        if (alerts := [e for e in events if "threshold_mb" in e.metadata]) and not self._alerting:
            say(f"{self._options.tool}: {alerts[0].context}", stream=sys.stderr)
        self._alerting = bool(alerts) if events else self._alerting
        self._append(events)

    def finish(self, recording: Recording, report: Report) -> Capture:
        options = self._options
        until_s = min(recording.duration_s, options.duration or np.inf)
        self.catch_up(recording, until_s)
        readings = self._read(recording, until_s)
        if readings is None:
            session = self._session.ended("incomplete")
            nothing: Any = {"events": [], "times_s": [], "levels": [], "alerts": []}
            facts = {"memory_source": "unavailable", "device_memory_available": False}
            return Capture(
                session=session, peak_bytes=None, average_bytes=None, facts=facts, **nothing
            )

        limit, levels = options.max_history, readings.levels
        kept = np.arange(len(levels)) >= len(levels) - limit
        events = list(self._events(recording, readings, kept))
        # A high-water mark of the whole job may be from after --duration.
        whole = not options.job or until_s == recording.duration_s
        peak = int(max(levels.max(), (whole and readings.use.peak_bytes) or 0))
        story = {
            "recording": str(recording.path),
            "findings": converter.unstructure(report.findings),
            "job_status": report.status,
            "exit_code": report.exit_code,
        }
        oom = next((finding for finding in report.findings if finding.kind == "oom"), None)
        closing = [self._peak(events, peak)] if peak > levels.max() else []
        if oom:
            closing.append(self._mark(events[-1], "error", oom.title, oom_reason=oom.cause))
        closing.append(self._mark(events[-1], "stop", "Memory tracking stopped", **story))
        self._append(closing)
        self._session = (self._sink and self._sink.close()) or self._session.ended()
        events = [self._mark(events[0], "start", "Memory tracking started"), *events, *closing]
        events.sort(key=lambda event: event.timestamp_ns)
        if oom and options.oom_flight_recorder:
            self._dump(oom, events)

        alerts = [_as_alert(event) for event in events if "threshold_mb" in event.metadata]
        lowest_limit = min(self._limits(readings).values(), default=np.inf)
        dropped, dropped_alerts = int((~kept).sum()), int((levels[~kept] > lowest_limit).sum())
        on_host, resident = readings.use.name == HOST, _on_host(recording)
        samples = [event for event in events if event.event_type == "sample"]
        return Capture(
            session=self._session,
            events=events,
            times_s=[event.timestamp_ns / 1e9 for event in samples],
            levels=[int(level) for level in levels[kept]],
            alerts=alerts,
            peak_bytes=peak,
            average_bytes=float(levels.mean()),
            facts={
                "memory_source": readings.source,
                "device_memory_available": not on_host,
                "device_memory_unavailable_reason": self._why_host() if on_host else None,
                "process_memory_bytes": int(resident[0].last) if resident else None,
                "collector_failure_event_count": sum(
                    bool(f.reason) for f in recording.events(PluginFault)
                ),
                "history_window_limit": limit,
                "history_retained_samples": len(samples),
                "history_dropped_samples": dropped,
                "history_retained_events": len(events),
                "history_dropped_events": dropped + dropped_alerts,
                "history_retained_alerts": len(alerts),
                "history_dropped_alerts": dropped_alerts,
                **story,
            },
            findings=report.findings,
            interrupted=any(ended.interrupted for ended in recording.events(Ended)),
        )

    def _why_host(self) -> str:
        if self._device == HOST:
            return "the CPU was asked for"
        which = "any accelerator" if self._device is None else f"accelerator {self._device}"
        return f"the job was not seen on {which}"

    def _read(self, recording: Recording, until_s: float) -> _Readings | None:
        until_s = min(until_s, self._options.duration or np.inf)
        uses = device_uses(recording)
        ending = self._device if self._device == HOST else f":{self._device}"
        chosen = [u for u in uses if self._device is None or u.name.endswith(ending)]
        use = next(iter(chosen or [u for u in uses if u.name == HOST]), None)
        if use is None:
            return None
        source, parts = _timelines(recording, use.name)
        if not parts[_LEVEL]:
            return None
        start_s = min(timeline.times_s[0] for timeline in parts[_LEVEL])
        end_s = min(until_s, max(timeline.times_s[-1] for timeline in parts[_LEVEL]))
        interval_s = self._options.interval
        # Half an interval on, so that each moment falls between two readings and not on one.
        times_s = np.arange(start_s + interval_s / 2, end_s + interval_s / 2 + 1e-6, interval_s)
        counters = {
            counter: np.sum(
                [
                    held(t, times_s) * (times_s <= t.times_s[-1] + _SILENT_S + interval_s)
                    for t in own
                ],
                axis=0,
            )
            for counter, own in parts.items()
            if own
        }
        return _Readings(use, source, times_s - interval_s / 2, counters) if len(times_s) else None

    def _limits(self, readings: _Readings) -> dict[str, float]:
        """Each kind of alert, most severe first, and the bytes above which it is raised."""
        options, capacity = self._options, readings.use.capacity_bytes
        if options.tool != TORCH:
            return {"warning": options.threshold * MIB} if options.threshold else {}
        shares = {"critical": options.critical_threshold, "warning": options.warning_threshold}
        return {kind: capacity * percent / 100 for kind, percent in shares.items() if capacity}

    def _events(
        self, recording: Recording, readings: _Readings, chosen: Any
    ) -> Iterator[TelemetryEventV4]:
        options, use, limits = self._options, readings.use, self._limits(readings)
        kind, _, index = use.name.partition(":")
        backend = "cpu" if use.name == HOST else kind
        collector = f"stormlog.{FRAMEWORKS[options.tool]}.memory_tracker"
        pid = recording.processes[0].pid if recording.processes else -1
        self._session = replace(self._session, pid=pid)
        changes = np.diff(readings.levels, prepend=readings.levels[0])
        for tick in np.flatnonzero(chosen).tolist():
            record: dict[str, Any] = dict.fromkeys(COUNTERS)
            record |= {name: int(values[tick]) for name, values in readings.counters.items()}
            record["allocator_change_bytes"] = int(changes[tick])
            if (record["device_used_bytes"] or 0) <= (use.capacity_bytes or -1):
                record["device_total_bytes"] = use.capacity_bytes
            record["collector"] = (
                f"stormlog.{backend}_tracker" if options.tool == TORCH else collector
            )
            stated = capabilities_of(record, backend) | {"sampling_source": readings.source}
            event = TelemetryEventV4(
                schema_version=4,
                session_id=self._session.session_id,
                timestamp_ns=int((recording.started_unix_s + readings.times_s[tick]) * 1e9),
                event_type="sample",
                sampling_interval_ms=round(options.interval * 1000),
                pid=pid,
                host=self._session.host,
                device_id=int(index) if index.isdecimal() else -1,
                context=None,
                metadata={"memory_capabilities": stated},
                **record,
                **options.identity,
            )
            yield event
            level = record[_LEVEL]
            for alert in [name for name, limit in limits.items() if level > limit][:1]:
                limit_mb = limits[alert] / MIB
                words = f"Memory usage {level / MIB:.1f} MB exceeds threshold {limit_mb:.1f} MB"
                yield self._mark(event, alert, words, threshold_mb=limit_mb)

    @staticmethod
    def _mark(at: TelemetryEventV4, kind: str, context: str, **more: Any) -> TelemetryEventV4:
        metadata = {"memory_capabilities": at.metadata["memory_capabilities"], **more}
        return replace(at, event_type=kind, context=context, metadata=metadata)

    def _peak(self, events: list[TelemetryEventV4], peak: int) -> TelemetryEventV4:
        highest = max(events, key=lambda event: event.allocator_allocated_bytes or 0)
        marked = self._mark(highest, "peak", "The high-water mark", between_samples=True)
        return replace(marked, **dict.fromkeys(COUNTERS) | {_LEVEL: peak})  # type: ignore[arg-type]

    def _append(self, events: list[TelemetryEventV4]) -> None:
        if self._sink:
            for event in events:
                self._sink.append(telemetry_event_to_dict(event))
            self._sink.flush()

    def _dump(self, oom: Finding, events: list[TelemetryEventV4]) -> None:
        options = self._options
        size = options.oom_buffer_size or options.max_history
        limits = size, options.oom_max_dumps, options.oom_max_total_mb
        recorder = OOMFlightRecorder(OOMFlightRecorderConfig(True, options.oom_dump_dir, *limits))
        backend = events[0].metadata["memory_capabilities"]["backend"]
        for event in events:
            recorder.record_event(as_tracking_record(event) | {"backend": backend})
        path = recorder.dump(
            reason=oom.cause or "unknown",
            exception=MemoryError(oom.evidence.get("error") or oom.title),
            context=oom.location and str(oom.location),
            backend=backend,
            session_summary=self._session,
        )
        say(f"OOM bundle saved to {path}", stream=sys.stderr)


def _as_alert(event: TelemetryEventV4) -> dict[str, Any]:
    return {
        "timestamp": event.timestamp_ns / 1e9,
        "memory_mb": (event.allocator_allocated_bytes or 0) / MIB,
        "threshold_mb": event.metadata["threshold_mb"],
        "message": event.context,
    }


def _on_host(recording: Recording) -> list[Timeline]:
    """The total of the job's processes with shared pages counted once, or else its first's."""
    return recording.timelines(_series.JOB)[:1] or recording.timelines(_series.RSS)[:1]


def _timelines(recording: Recording, device: str) -> tuple[str, dict[str, list[Timeline]]]:
    """Where the level comes from, and for each counter the timelines that add up to it."""
    if device == HOST:
        copies = (_LEVEL, "allocator_reserved_bytes", "device_used_bytes")
        return "process_rss", dict.fromkeys(copies, _on_host(recording))
    hardware = next(each for each in hardware_of(recording) if each.name == device)
    allocated, driver = hardware.timelines(_series.ALLOCATED), hardware.timelines(_series.DRIVER)
    return "device_allocator" if allocated else "device_driver", {
        _LEVEL: allocated or driver,
        "allocator_reserved_bytes": hardware.timelines(_series.RESERVED),
        "allocator_inactive_bytes": hardware.timelines(_series.INACTIVE_SPLIT),
        # The job's share and not the whole device, so that no neighbour shows as its gap.
        "device_used_bytes": driver,
    }
