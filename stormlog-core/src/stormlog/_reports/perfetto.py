"""A recording in Chrome's JSON trace format, which Perfetto opens."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from stormlog._analysis.ledger.accounts import labels_of
from stormlog._analysis.report import Report
from stormlog._analysis.timelines.levels import Floats
from stormlog._base.text import printable
from stormlog._model.events import Compilation, PhaseRuns
from stormlog._model.format import Closed, SeriesDeclared
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import Finding, Process
from stormlog._reports import words
from stormlog._reports.charts import ledgers_to_draw
from stormlog._reports.spans import Span, compilation_span, phase_spans
from stormlog._reports.thinning import thinned

# Some 200 MB of JSON. A browser tab cannot hold many times that.
_MOST_READINGS = 2_000_000
_FEWEST_READINGS = 16
# Each event is stamped on its own, so edges that touch may cross by this much. They are trimmed.
_SLACK_US = 2_000
_NO_INSTANTS = (SeriesDeclared.kind, Closed.kind, PhaseRuns.kind, Compilation.kind)

Record = dict[str, Any]


@attrs.frozen(eq=False)
class _Counter:
    pid: int
    name: str
    times_s: Floats
    values: Floats


@attrs.frozen
class _Slice:
    path: tuple[str, ...]
    start_us: int
    end_us: int
    args: Record

    def goes_in(self, other: "_Slice") -> bool:
        is_inner = self.path[:-1][: len(other.path)] == other.path
        has_room = other.start_us - _SLACK_US <= self.start_us < other.end_us
        return is_inner and has_room and self.end_us <= other.end_us + _SLACK_US


def write_trace(recording: Recording, report: Report, path: Path) -> None:
    trace = _Trace(recording)
    counters = [*trace.ledgers(), *trace.series()]
    most = _allowance([len(counter.values) for counter in counters])
    about = {"command": recording.command, "verdict": words.headline(report)}
    about |= {"started_unix_s": str(recording.started_unix_s)}
    if any(len(counter.values) > most for counter in counters):
        about["thinned"] = f"to {most:,} readings a counter, with each window's low and peak"
    records = [*trace.slices(), *trace.instants(), *map(trace.finding, report.findings)]
    with open(path, "w", encoding="ascii") as file:
        file.write('{"traceEvents":[\n')
        file.write(",\n".join(json.dumps(_clean(record)) for record in (*trace.names, *records)))
        for counter in counters:
            file.writelines(_readings(counter, most))
        file.write(f'\n],"displayTimeUnit":"ms","metadata":{json.dumps(_clean(about))}}}\n')


def _us(time_s: float) -> int:
    return max(round(time_s * 1e6), 0)


def _clean(value: Any) -> Any:
    """Strict JSON has no NaN, and no half of a surrogate pair."""
    if isinstance(value, dict):
        return {_clean(key): _clean(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_clean, value))
    if isinstance(value, str):
        return "\n".join(map(printable, value.split("\n")))
    return None if isinstance(value, float) and not np.isfinite(value) else value


def _allowance(lengths: list[int]) -> int:
    """The readings that a counter may keep. Short ones leave their share to the others."""
    left = _MOST_READINGS
    for index, length in enumerate(sorted(lengths)):
        if length > (share := left // (len(lengths) - index)):
            return max(share, _FEWEST_READINGS)
        left -= length
    return _MOST_READINGS


def _readings(counter: _Counter, most: int) -> Iterator[str]:
    kept = thinned(counter.times_s, [counter.values, -counter.values], most)
    times_s, values = counter.times_s[kept], counter.values[kept]
    changed = np.diff(values, prepend=np.nan) != 0
    changed[-1] = True
    head = f'"ph":"C","name":{json.dumps(printable(counter.name))},"pid":{counter.pid}'
    for time_s, value in zip(times_s[changed].tolist(), values[changed].tolist(), strict=True):
        yield f',\n{{{head},"ts":{_us(time_s)},"args":{{"value":{value:.16g}}}}}'


class _Trace:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        # Hosts repeat each other's process ids, so processes and threads are numbered afresh.
        self._ids: dict[Hashable, int] = {}
        self.names: list[Record] = []
        self._job = self._id("job", "process_name", f"Stormlog: {recording.command}")

    def _id(self, key: Hashable, kind: str, name: str, pid: int | None = None) -> int:
        if key not in self._ids:
            number = self._ids[key] = len(self._ids) + 1
            ids = {"pid": pid, "tid": number} if pid else {"pid": number}
            self.names.append({"ph": "M", "name": kind, **ids, "args": {"name": name}})
        return self._ids[key]

    def _pid(self, process: Process | None, host: str = "") -> int:
        if process is None:
            return self._id(host, "process_name", f"devices of {host}" if host else "devices")
        where = f" on {process.host}" if process.host else ""
        return self._id(process, "process_name", f"{process}{where}")

    def _thread(self, pid: int, name: str, number: int = 0) -> Record:
        return {"pid": pid, "tid": self._id((pid, name, number), "thread_name", name, pid)}

    def ledgers(self) -> Iterator[_Counter]:
        for index, ledger in enumerate(ledgers_to_draw(self._recording)):
            where = f" on {ledger.hardware.host}" if ledger.hardware.host else ""
            pid = self._id(index, "process_name", f"breakdown of {ledger.device}{where}")
            for name, label in labels_of(ledger.at(0)).items():
                if (values := ledger.parts[name]) is not None:
                    yield _Counter(pid, f"{label} (bytes)", ledger.times_s, values)

    def series(self) -> Iterator[_Counter]:
        def track(timeline: Timeline) -> tuple[int, str]:
            series = timeline.series
            other = f" of pid {series.pid}" if series.pid and not timeline.process else ""
            name = f"{series.device} {series.name}{other}"
            return self._pid(timeline.process, timeline.host), name

        timelines = self._recording.timelines()
        uses = Counter(map(track, timelines))
        for timeline in timelines:
            pid, name = track(timeline)
            # Two frameworks in one process report the same series.
            name += f" ({timeline.plugin})" if uses[pid, name] > 1 else ""
            yield _Counter(pid, name, timeline.times_s, timeline.values)

    def slices(self) -> Iterator[Record]:
        def as_slice(path: tuple[str, ...], span: Span, args: Record) -> _Slice:
            return _Slice(path, _us(span.start_s), _us(span.end_s), args)

        for process in self._recording.processes:
            phases = [
                as_slice(span.runs.path, span, _phase_args(span.runs))
                for span in phase_spans(self._recording, process)
            ]
            compilations = [
                as_slice((f"compile {e.subject}",), compilation_span(e), _compilation_args(e))
                for e in self._recording.events(Compilation, process=process)
            ]
            for kind, some in (("phase", phases), ("compilation", compilations)):
                for number, each in _nested(some):
                    yield {
                        "ph": "X",
                        "cat": kind,
                        "name": each.path[-1],
                        **self._thread(self._pid(process), f"{kind}s", number),
                        "ts": each.start_us,
                        "dur": each.end_us - each.start_us,
                        "args": each.args,
                    }

    def instants(self) -> Iterator[Record]:
        for fields, source in self._recording._events:
            if fields["kind"] not in _NO_INSTANTS:
                thread = self._thread(self._pid(source.process, source.manifest.host), "events")
                args = {
                    key: value for key, value in fields.items() if key not in ("kind", "time_s")
                }
                yield _instant("event", fields["kind"], fields["time_s"], args) | thread

    def finding(self, finding: Finding) -> Record:
        times_s = map(finding.evidence.get, ("time_s", "start_s", "since_s", "first_s"))
        known_s = (time_s for time_s in times_s if isinstance(time_s, int | float))
        time_s = min(next(known_s, np.inf), self._recording.duration_s)
        args = {"kind": finding.kind, "severity": finding.severity}
        args |= {label: str(value) for label, value in words.details(finding)}
        return _instant("finding", finding.title, time_s, args) | self._thread(
            self._job, "findings"
        )


def _instant(category: str, name: str, time_s: float, args: Record) -> Record:
    return {"ph": "i", "s": "t", "cat": category, "name": name, "ts": _us(time_s), "args": args}


def _phase_args(runs: PhaseRuns) -> Record:
    args: Record = defaultdict(dict, path=" > ".join(runs.path))
    args |= (
        {"runs": runs.count, "duration_s": runs.duration_s} if runs.count else {"unfinished": True}
    )
    for peak in runs.peaks:
        args["peak_bytes"][peak.device] = peak.peak_bytes
    return args


def _compilation_args(event: Compilation) -> Record:
    def is_told(field: Any, value: Any) -> bool:
        return bool(value) and field.name not in ("time_s", "process")

    return attrs.asdict(event, filter=is_told)


def _nested(slices: Iterable[_Slice]) -> Iterator[tuple[int, _Slice]]:
    """Number a track for each. On one track, slices may overlap only by lying inside another."""
    stacks: list[list[_Slice]] = []
    for each in sorted(slices, key=lambda each: each.start_us + _SLACK_US * len(each.path)):
        for number, stack in enumerate([*stacks, []]):
            # A stack has the track's latest slice at each depth.
            depth = sum(1 for _ in takewhile(each.goes_in, stack))
            parent, before = stack[depth - 1 : depth], stack[depth : depth + 1]
            if all(other.end_us <= each.start_us + _SLACK_US for other in before):
                earliest = [*(p.start_us for p in parent), *(other.end_us for other in before)]
                start_us = max([each.start_us, *earliest])
                end_us = max(min([each.end_us, *(p.end_us for p in parent)]), start_us)
                stack[depth:] = [attrs.evolve(each, start_us=start_us, end_us=end_us)]
                stacks[number : number + 1] = [stack]
                yield number, stack[-1]
                break
