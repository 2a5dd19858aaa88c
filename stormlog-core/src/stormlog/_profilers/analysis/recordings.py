"""Give the engine a 0.4 file as a recording."""

import os
from bisect import bisect_left, bisect_right
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import attrs
import numpy as np

from stormlog._analysis.oom_text.message import parse_oom
from stormlog._analysis.ranks.collectives import COLLECTIVE_NAME
from stormlog._base.errors import StormlogError
from stormlog._base.text import counted
from stormlog._model import series_names
from stormlog._model.events import (
    Collective,
    DeviceSeen,
    Event,
    Failure,
    PhasePeak,
    PhaseRuns,
    Raised,
)
from stormlog._model.recording import Recording
from stormlog._model.records import HOST, Device, Series
from stormlog._profilers.formats.events import TelemetryEventV4
from stormlog._profilers.formats.loading import choose, sessions_of_events
from stormlog._profilers.formats.markers import is_oom
from stormlog._profilers.formats.phases import spans_of
from stormlog._profilers.formats.recognition import FORMAT_NAME
from stormlog._profilers.formats.samples import Stream, measured, streams_of
from stormlog._profilers.formats.saved import Saved, open_saved, stated_in
from stormlog._profilers.formats.sessions import LoadedTelemetrySession
from stormlog._storage.foreign.input import Input
from stormlog._storage.read.draft import Draft

_ALLOCATED, _RESERVED = "allocator_allocated_bytes", "allocator_reserved_bytes"
_ENDINGS = ("completed", "failed", "oom", "killed", "interrupted")
_OF_PROCESS = {
    _RESERVED: series_names.RESERVED,
    "allocator_inactive_bytes": series_names.INACTIVE_SPLIT,
}


def read(source: Input) -> Recording:
    try:
        saved = open_saved(source)
    except ValueError as error:
        raise StormlogError(str(error)) from None
    return recording_of(source, saved, job_of(saved))


def job_of(saved: Saved, session_id: str | None = None) -> list[LoadedTelemetrySession]:
    """The chosen session, and then those of the job's other ranks that ran at the same time."""
    chosen = choose(saved.sessions, session_id)
    if chosen is None:
        return []
    ranks = {chosen.summary.rank: chosen}
    for other in saved.sessions if chosen.events and session_id is None else ():
        job = chosen.summary.job_id, chosen.summary.world_size
        if other.events and (other.summary.job_id, other.summary.world_size) == job:
            began_ns = max(one.events[0].timestamp_ns for one in (chosen, other))
            if began_ns <= min(one.events[-1].timestamp_ns for one in (chosen, other)):
                ranks.setdefault(other.summary.rank, other)
    return list(ranks.values())


def recording_of(source: Input, saved: Saved, sessions: list[LoadedTelemetrySession]) -> Recording:
    events = [event for session in sessions for event in session.events]
    draft, streams = Draft(source, f"{FORMAT_NAME} {saved.kind}"), streams_of(events)
    builder = _Builder(draft, min((event.timestamp_ns for event in events), default=0))
    for stream in streams:
        builder.add_samples(stream)
        builder.add_phases(stream)
    builder.add_failure(saved.failure, events)

    draft.figures = {"events": len(events), "samples": sum(len(s.samples) for s in streams)}
    for session in sessions:
        for warning in session.warnings:
            draft.partial(warning)
    stated = stated_in(saved, sessions)
    if stated.get("job_status") in _ENDINGS:
        draft.status = stated["job_status"]
    elif sessions:
        draft.status = sessions[0].summary.status
    if others := [one.summary for one in saved.sessions if all(one is not s for s in sessions)]:
        draft.note(
            f"This is session {sessions[0].summary.session_id}. The file has {len(others):,} more."
            f" To see one, run `gpumemprof analyze` with `--session-id {others[0].session_id}`."
        )
    if not streams:
        draft.note("This file has no measurement of memory. Any zeros in it are placeholders.")
    if failures := [e for e in events if e.event_type == "collector_degraded"]:
        reason = failures[-1].metadata.get("collector_last_error") or failures[-1].context
        draft.note(f"Reading the memory failed {counted(len(failures), 'time')}: {reason}")
    if path := stated.get("recording"):
        draft.note(f"The job's full recording has more detail: stormlog analyze {path}")
    for note in saved.notes:
        draft.note(note)
    return draft.finish()


class _Builder:
    def __init__(self, draft: Draft, started_ns: int) -> None:
        self._draft, self._started_ns = draft, started_ns
        self._pids: dict[tuple[str, int, int], int] = {}
        draft.started_unix_s = started_ns / 1e9

    def _time_s(self, time_ns: int) -> float:
        return (time_ns - self._started_ns) / 1e9

    def _pid(self, event: TelemetryEventV4) -> int:
        """Ranks stay apart even where a file gives them no process ids, or all the same one."""
        key = event.host, event.pid, event.rank
        if key not in self._pids:
            is_free = event.pid > 0 and all(key[:2] != other[:2] for other in self._pids)
            pid = self._pids[key] = event.pid if is_free else -len(self._pids)
            rank = event.rank if event.world_size > 1 else None
            self._draft.process(pid, host=event.host, rank=rank)
        return self._pids[key]

    def _add(self, event: Event, origin: TelemetryEventV4) -> None:
        self._draft.event(event, pid=self._pid(origin), host=origin.host)

    def add_samples(self, stream: Stream, live: str = _ALLOCATED) -> None:
        device, first = stream.device, stream.samples[0]

        def add(series: Series, counter: str) -> None:
            events = stream.peaks if series.kind == "peak" else stream.samples
            times_s = [self._time_s(event.timestamp_ns) for event in events]
            values = np.array([measured(event, counter) for event in events], float)
            self._draft.samples(series, times_s, values, pid=self._pid(first), host=first.host)

        if device == HOST:
            add(Series(series_names.RSS), _ALLOCATED)
            add(Series(series_names.RSS_PEAK, kind="peak"), _ALLOCATED)
            return
        self._add(DeviceSeen(device=Device(name=device, capacity_bytes=stream.total_bytes)), first)
        add(Series(series_names.ALLOCATED, device), live)
        add(Series(series_names.ALLOCATED_PEAK, device, kind="peak"), _ALLOCATED)
        # Where 0.4 could not read a counter, it copied the one before.
        allocated, used = stream.counter(_ALLOCATED), stream.counter("device_used_bytes")
        has_driver = used not in (allocated, stream.counter(_RESERVED))
        for counter, name in _OF_PROCESS.items():
            if has_driver or stream.counter(counter) != allocated:
                add(Series(name, device), counter)
        if has_driver:
            add(Series(series_names.DRIVER, device), "device_used_bytes")
            add(Series(series_names.FREE, device, scope="device"), "device_free_bytes")

    def add_phases(self, stream: Stream) -> None:
        times_ns, levels = [event.timestamp_ns for event in stream.samples], stream.levels
        for span in spans_of(stream.events):
            start_ns = span.entered.timestamp_ns
            inside = levels[bisect_left(times_ns, start_ns) : bisect_right(times_ns, span.end_ns)]
            top = max(filter(None, inside), default=0)
            peak = PhasePeak(device=stream.device, peak_bytes=top, exact=False)
            runs = PhaseRuns(
                time_s=self._time_s(span.end_ns),
                path=span.path,
                count=int(span.left),
                duration_s=(span.end_ns - start_ns) / 1e9,
                peaks=(peak,) if top else (),
            )
            self._add(runs, stream.samples[0])

    def add_collectives(self, stream: Stream) -> None:
        for event in stream.events:
            words = f"{event.event_type} {event.context} {list(event.metadata.values())}"
            if named := COLLECTIVE_NAME.search(words):
                self._add(Collective(time_s=self._time_s(event.timestamp_ns), what=named[0]), event)

    def add_failure(self, raised: Raised | None, events: list[TelemetryEventV4]) -> None:
        last = next(filter(is_oom, reversed(events)), None)
        if last and not raised:
            raised = Raised(type="OutOfMemoryError", message=last.context or "")
        if raised is None:
            return
        # 0.4 has already judged it to be one, whatever its words.
        if not parse_oom(f"{raised.type}: {raised.message}"):
            raised = attrs.evolve(raised, type="OutOfMemoryError")
        if origin := last or next(reversed(events), None):
            self._add(Failure(time_s=self._time_s(origin.timestamp_ns), chain=(raised,)), origin)
        else:
            self._draft.event(Failure(chain=(raised,)))


def recording_of_events(events: list[TelemetryEventV4]) -> Recording:
    saved = Saved("events", sessions_of_events(events, Path(os.devnull)))
    return recording_of(_no_file(), saved, job_of(saved))


def recording_of_stream(stream: Stream, started_ns: int) -> Recording:
    builder = _Builder(draft := Draft(_no_file(), FORMAT_NAME), started_ns)
    # A user's own collector may have a gap on the CPU, but the engine's host has no allocator.
    stream = replace(stream, device="cpu") if stream.device == HOST else stream
    # The engine knows an allocator by its live bytes, but a gap depends only on the reserved ones.
    # No report is made of this recording, so those can stand in.
    has_live = any(level is not None for level in stream.counter(_ALLOCATED))
    builder.add_samples(stream, _ALLOCATED if has_live else _RESERVED)
    builder.add_phases(stream)
    builder.add_collectives(stream)
    return draft.finish()


def _no_file() -> Input:
    with ExitStack() as stack:
        return Input(Path(os.devnull), stack)
