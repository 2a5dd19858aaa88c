"""Turn a job's recording into the events that a tracker inside the job would have written."""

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
from stormlog._profilers.commands.capture import Capture
from stormlog._profilers.commands.console import say
from stormlog._profilers.commands.readings import LEVEL, on_host, readings_of
from stormlog._profilers.formats.events import COUNTERS, TelemetryEventV4, capabilities_of
from stormlog._profilers.formats.oom import OOMFlightRecorder, OOMFlightRecorderConfig
from stormlog._profilers.formats.sessions import new_session
from stormlog._profilers.formats.sink import AppendOnlyTelemetrySink
from stormlog._profilers.formats.upgrade import as_tracking_record
from stormlog._profilers.profiling.history import History, threshold_alert

# The most severe first.
_ALERTS = ("critical", "warning")


class Replay:
    """One session, made from a recording that may still be growing."""

    def __init__(self, options: Namespace, device: str | int | None) -> None:
        self._options, self._device = options, device
        self._session = new_session(f"{options.tool.name} {options.action}", **options.identity)
        self._sink = AppendOnlyTelemetrySink(options.sink) if options.sink else None
        # The time of the last sample that the sink and the terminal have been given.
        self._sent_s = -math.inf
        self._has_started = self._has_alerted = False

    def _read(self, recording: Recording, since_s: float, until_s: float) -> None:
        options = self._options
        # On a busy machine a short duration can be over before the first reading.
        first_s = [float(timeline.times_s[0]) for timeline in on_host(recording)]
        self._until_s = min(until_s, max([options.duration or math.inf, *first_s]))
        pid = recording.processes[0].pid if recording.processes else -1
        started_ns = int(recording.started_unix_s * 1e9) or self._session.started_at_ns
        self._session = replace(self._session, pid=pid, started_at_ns=started_ns)
        span_s = since_s, self._until_s
        self._readings = readings_of(recording, self._device, options.interval, *span_s)
        # Each kind of alert, and the MB above which it is raised.
        self._limits = {"warning": options.threshold} if options.threshold else {}
        if not options.tool.saves_series and (capacity := self._readings.use.capacity_bytes):
            percents = {kind: getattr(options, f"{kind}_threshold") for kind in _ALERTS}
            self._limits = {kind: capacity / MIB * p / 100 for kind, p in percents.items()}

    def catch_up(self, recording: Recording, until_s: float) -> None:
        """Give the sink and the terminal what is new."""
        if recording.processes:
            self._read(recording, self._sent_s, until_s)
            self._send()

    def _send(self) -> None:
        if self._sink and not self._has_started:
            self._has_started = True
            self._sink.start_session(self._session)
            self._sink.append(vars(self._start()))
        times_s = self._readings.times_s
        for event in self._samples(int(times_s.searchsorted(self._sent_s, side="right"))):
            # Each sample above a threshold is an alert, but the terminal shows only the first.
            if event.event_type in _ALERTS and not self._has_alerted:
                self._has_alerted = True
                say(f"{self._options.tool.name}: {event.context}", stream=sys.stderr)
            if self._sink:
                self._sink.append(vars(event))
        self._sent_s = float(times_s.max(initial=self._sent_s))
        if self._sink:
            self._sink.flush()

    def finish(self, recording: Recording, report: Report) -> Capture:
        self._read(recording, -math.inf, recording.duration_s)
        self._send()
        history = self._history()
        # While a command runs on, its high-water mark may be from after --duration.
        if report.status != "running":
            history.peak = max(history.peak, self._readings.use.peak_bytes or 0)
        outcome = {
            "recording": str(recording.path),
            "findings": converter.unstructure(report.findings),
            "job_status": report.status,
            "exit_code": report.exit_code,
        }
        oom = next((finding for finding in report.findings if finding.kind == "oom"), None)
        closing = list(self._closing(history.peak, oom, outcome))
        status = "completed"
        if self._sink:
            for event in closing:
                self._sink.append(vars(event))
            status = (self._sink.close() or self._session).status
        self._session = replace(self._session, status=status, ended_at_ns=closing[-1].timestamp_ns)

        # Made afresh, since the job may have reached its accelerator only after the first events.
        events = [self._start(), *self._samples(history.samples.dropped), *closing]
        events.sort(key=lambda event: event.timestamp_ns)
        if oom and self._options.oom_flight_recorder:
            self._dump(oom, events)
        counts = history.counts(len(events), history.samples.dropped + history.alerts.dropped)
        return Capture(
            session=self._session,
            events=events,
            history=history,
            facts={**self._origin(recording), **counts, **outcome},
            findings=report.findings,
            interrupted=any(ended.interrupted for ended in recording.events(Ended)),
        )

    def _history(self) -> History:
        history, started_s = History(self._options.max_history), self._session.started_at_ns / 1e9
        for time_s, level in zip(self._readings.times_s, self._readings.levels, strict=True):
            history.add_sample(time_s := started_s + float(time_s), level := int(level))
            if kind := self._alert_at(level):
                history.alerts.append(threshold_alert(time_s, level, self._limits[kind]))
        return history

    def _alert_at(self, level: int) -> str | None:
        return next((kind for kind, limit in self._limits.items() if level / MIB > limit), None)

    def _origin(self, recording: Recording) -> dict[str, Any]:
        on_device, resident = self._readings.use.name != HOST, on_host(recording)
        which = "any accelerator" if self._device is None else f"accelerator {self._device}"
        reason = (
            "the CPU was asked for" if self._device == HOST else f"the job was not seen on {which}"
        )
        faults = [fault for fault in recording.events(PluginFault) if fault.reason]
        return {
            "memory_source": self._readings.source,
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

    def _start(self) -> TelemetryEventV4:
        return self._event("start", 0.0, "Memory tracking started", {})

    def _samples(self, first: int) -> Iterator[TelemetryEventV4]:
        """Each sample from the one with this index on, followed by its alert."""
        readings, capacity = self._readings, self._readings.use.capacity_bytes
        for tick in range(first, len(readings.times_s)):
            counters = {name: int(values[tick]) for name, values in readings.counters.items()}
            level, time_s = counters[LEVEL], float(readings.times_s[tick])
            counters["allocator_change_bytes"] = level - int(readings.levels[max(tick - 1, 0)])
            if capacity and counters.get("device_used_bytes", 0) <= capacity:
                counters["device_total_bytes"] = capacity
            yield self._event("sample", time_s, None, counters)
            if kind := self._alert_at(level):
                words = threshold_alert(time_s, level, self._limits[kind])["message"]
                yield self._event(kind, time_s, words, counters, threshold_mb=self._limits[kind])

    def _closing(
        self, peak: int, oom: Finding | None, outcome: dict[str, Any]
    ) -> Iterator[TelemetryEventV4]:
        levels, times_s = self._readings.levels, self._readings.times_s
        if len(levels) and peak > levels.max():
            time_s, words = float(times_s[levels.argmax()]), "The high-water mark"
            yield self._event("peak", time_s, words, {LEVEL: peak}, between_samples=True)
        if oom:
            yield self._event("error", self._until_s, oom.title, {}, oom_reason=oom.cause)
        yield self._event("stop", self._until_s, "Memory tracking stopped", {}, **outcome)

    def _event(
        self, kind: str, time_s: float, context: str | None, counters: dict[str, int], **more: Any
    ) -> TelemetryEventV4:
        options, session = self._options, self._session
        backend, _, index = self._readings.use.name.replace(HOST, "cpu").partition(":")
        tracker = f"{options.tool.framework}.memory" if options.tool.saves_series else backend
        record: dict[str, Any] = dict.fromkeys(COUNTERS) | counters
        record["collector"] = f"stormlog.{tracker}_tracker"
        capabilities = capabilities_of({**record, **self._readings.counters}, backend)
        capabilities["sampling_source"] = self._readings.source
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
