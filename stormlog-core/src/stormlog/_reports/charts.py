"""What the timeline of each device shows. The page and the pictures both draw this."""

from collections.abc import Iterator
from typing import Literal

import attrs
import numpy as np

from stormlog._analysis.ledger.accounts import labels_of
from stormlog._analysis.ledger.ledger import Entry, Ledger, ledgers_of
from stormlog._analysis.peak.devices import DeviceUse, device_use
from stormlog._analysis.ranks.names import ranks_named
from stormlog._analysis.report import Report
from stormlog._analysis.timelines.hardware import Hardware, hardware_of
from stormlog._analysis.timelines.levels import Floats, held, moments
from stormlog._base.text import counted, duration, size
from stormlog._model import series_names
from stormlog._model.events import Compilation, PhaseRuns
from stormlog._model.observations import Forecast
from stormlog._model.recording import Recording, grouped
from stormlog._model.records import HOST, Finding, Process
from stormlog._reports.scales import COLORS
from stormlog._reports.spans import Span, compilation_span, joined, phase_spans
from stormlog._reports.thinning import SPIKE_FACTOR, spikes_in, thinned

_MOST_ACCELERATORS, _MOST_HOSTS = 16, 8
# The figures in all charts together, and the moments in one. They bound the page's size and time.
_MOST_FIGURES, _MOST_MOMENTS = 60_000, 6_000
_MOST_PHASES, _MOST_GROWTHS, _MOST_FAILURES = 8, 2, 20
_MOST_SPIKES = 100
_SPANS_PER_FIGURE = 0.01
# A chart opens on the job's own memory, and takes in what is at most this many times higher.
_REACH = 3
_NEARLY_FULL = 0.9
_NOT_THE_JOBS = ("other_processes", "driver", "unexplained")


@attrs.frozen(kw_only=True, eq=False)
class Layer:
    label: str
    color: str
    values: Floats
    # It is not the job's, and would fill the chart up to its top until that is zoomed out.
    is_off_scale: bool


@attrs.frozen
class Point:
    time_s: float
    bytes: float


@attrs.frozen
class Mark:
    """A level or a moment, with its name."""

    label: str
    at: float


@attrs.frozen
class Lane:
    kind: Literal["finding", "compilation", "phase"]
    label: str
    spans: list[Span]


@attrs.frozen
class Projection:
    label: str
    start: Point
    end: Point


@attrs.frozen
class Share:
    label: str
    # None for what is free.
    color: str | None
    bytes: int


@attrs.frozen(kw_only=True, eq=False)
class Chart:
    title: str
    is_host: bool
    times_s: Floats
    # From the bottom up. Each value holds until the next.
    layers: list[Layer]
    peak: Point
    at_peak: list[Share]
    # Highs between two samples.
    spikes: list[Point]
    limits: list[Mark]
    failures: list[Mark]
    forecast: Projection | None
    lanes: list[Lane]
    # The highest level to show at first. A small job on a large host would be a flat line.
    ceiling_bytes: float

    @property
    def has_timeline(self) -> bool:
        return len(self.times_s) > 1


@attrs.frozen(kw_only=True)
class Charts:
    shown: list[Chart]
    left_out: int
    # Where the time axis ends, which is after the run if a forecast comes true soon.
    end_s: float


def charts_of(recording: Recording, report: Report) -> Charts:
    """The devices that a finding names come first, and then the fullest."""
    alarms = [finding for finding in report.findings if finding.severity != "info"]
    devices = [_Device(recording, ledger, alarms) for ledger in _ledgers(recording)]
    devices.sort(key=lambda device: (not device.findings, device.is_host, -device.highest))
    accelerators = [device for device in devices if not device.is_host][:_MOST_ACCELERATORS]
    hosts = [device for device in devices if device.is_host][:_MOST_HOSTS]
    chosen = [device for device in devices if device in accelerators or device in hosts]
    has_hosts = len({device.ledger.hardware.host for device in devices}) > 1
    shown = [device.chart(_MOST_FIGURES // len(chosen), has_hosts) for device in chosen]
    ends_s = [chart.forecast.end.time_s for chart in shown if chart.forecast]
    soon_s = [end_s for end_s in ends_s if end_s <= 2 * recording.duration_s]
    return Charts(
        shown=shown, left_out=len(devices) - len(shown), end_s=max([recording.duration_s, *soon_s])
    )


def ledgers_to_draw(recording: Recording) -> Iterator[Ledger]:
    for ledger in ledgers_of(recording):
        # With no total to fill, no part can hide free memory, and none is to be named for it.
        parts = {k: v for k, v in ledger.parts.items() if k != "free" or ledger.total_bytes}
        yield attrs.evolve(ledger, parts=parts)


def _ledgers(recording: Recording) -> Iterator[Ledger]:
    ledgers = list(ledgers_to_draw(recording))
    yield from (ledger for ledger in ledgers if not ledger.is_unused)
    done = {ledger.hardware.host for ledger in ledgers if ledger.device == HOST}
    for hardware in hardware_of(recording):
        if hardware.name == HOST and hardware.host not in done:
            yield from _resident(hardware)


def _resident(hardware: Hardware) -> Iterator[Ledger]:
    """Other tools' files have each process's resident memory, and no figure for the job."""
    if timelines := hardware.timelines(series_names.RSS) or hardware.timelines(
        series_names.ANONYMOUS
    ):
        times_s = moments(timelines)
        total = np.zeros_like(times_s)
        for timeline in timelines:
            total += held(timeline, times_s) * (times_s <= timeline.times_s[-1])
        yield Ledger(
            hardware=hardware, total_bytes=None, usages=[], times_s=times_s, parts={"job": total}
        )


class _Device:
    def __init__(self, recording: Recording, ledger: Ledger, alarms: list[Finding]) -> None:
        self.ledger, self._recording = ledger, recording
        self.is_host = ledger.device == HOST
        timelines = ledger.hardware.devices
        self._names = {(t.process, t.series.device) for t in timelines}
        self._processes = list(dict.fromkeys(t.process for t in timelines if t.process))
        if self.is_host:
            self._processes = [p for p in recording.processes if p.host == ledger.hardware.host]
        self.findings = [f for f in alarms if self._is_meant(f.device, f.process)]
        self._parts = {name: values for name, values in ledger.parts.items() if values is not None}
        self._parts.pop("free", None)
        if len(self._parts) > 1 and "free" in ledger.parts and ledger.parts["free"] is None:
            # It holds the free memory too.
            self._parts.pop("unexplained", None)
        self._use = next(iter(self._parts.values()))
        self.highest = float(self._use.max())

    def _is_meant(self, device: str | None, process: Process | None) -> bool:
        # Each rank's "cuda:0" may be another GPU.
        if process is None or not process.pid:
            return any(device == name for _, name in self._names)
        if self.is_host:
            return device == HOST and process.host == self.ledger.hardware.host
        return (process, device) in self._names

    def chart(self, figures: int, has_hosts: bool) -> Chart:
        ledger, use = self.ledger, device_use(self._recording, self.ledger.hardware)
        top = np.sum(list(self._parts.values()), axis=0)
        own = top - sum(self._parts.get(name, 0.0) for name in _NOT_THE_JOBS)
        most = min(figures // (len(self._parts) + 1), _MOST_MOMENTS)
        kept = thinned(ledger.times_s, [self._use, -self._use, own, top], most)
        kept = np.union1d(kept, spikes_in(self._use, most // 3))

        is_own_figure = use and (ledger.usages or self.is_host)
        entry = ledger.at_peak(use.peak_bytes if use and is_own_figure else None)
        labels, spikes, limits = labels_of(entry), self._spikes(), self._limits(use)
        peak = self._peak(use, spikes)
        ceiling = _ceiling(max(own.max(), peak.bytes), top.max(), limits, self.is_host)
        is_cut = bool(top.max() > ceiling)
        return Chart(
            title=self._title(has_hosts),
            is_host=self.is_host,
            times_s=ledger.times_s[kept],
            layers=[
                Layer(
                    label=labels[name],
                    color=self._color(name),
                    values=values[kept],
                    is_off_scale=is_cut and name in _NOT_THE_JOBS and values is not self._use,
                )
                for name, values in self._parts.items()
                if values.any() or values is self._use
            ],
            peak=peak,
            at_peak=self._shares(entry),
            spikes=[spike for spike in spikes if spike != peak],
            limits=limits,
            failures=self._failures(),
            forecast=self._forecast(own),
            lanes=list(
                self._lanes(gap_s=self._recording.duration_s / (figures * _SPANS_PER_FIGURE))
            ),
            ceiling_bytes=ceiling,
        )

    def _title(self, has_hosts: bool) -> str:
        title = self.ledger.device
        if has_hosts:
            title += f"{'' if self.is_host else ' on'} {self.ledger.hardware.host}"
        ranks = [process.rank for process in self._processes if process.rank is not None]
        return f"{title}, {ranks_named(ranks)}" if ranks else title

    def _color(self, name: str) -> str:
        if self._parts[name] is self._use:
            return COLORS["live"]
        return COLORS["rest_of_job" if name == "job" else name]

    def _shares(self, entry: Entry) -> list[Share]:
        return [
            Share(label, self._color(name) if name in self._parts else None, entry.known(name))
            for name, label in labels_of(entry).items()
        ]

    def _spikes(self) -> list[Point]:
        found = [np.empty((2, 0))]
        marks = series_names.RSS_PEAK if self.is_host else series_names.ALLOCATED_PEAK
        for mark in self.ledger.hardware.timelines(marks):
            changed = np.diff(mark.values, prepend=0) != 0
            times_s, values = mark.times_s[changed], mark.values[changed]
            around = self.ledger.times_s.searchsorted(times_s) + np.arange(-2, 3)[:, None]
            missed = values > SPIKE_FACTOR * self._use.take(around, mode="clip").max(axis=0)
            found.append(np.stack([times_s[missed], values[missed]]))
        points = np.concatenate(found, axis=1)
        points = points[:, points[0].argsort()]
        kept = thinned(points[0], [points[1]], _MOST_SPIKES)
        return [Point(*point) for point in points[:, kept].T.tolist()]

    def _peak(self, use: DeviceUse | None, spikes: list[Point]) -> Point:
        """The report's figure, at the time of the highest thing that was seen."""
        points = [Point(float(self.ledger.times_s[self._use.argmax()]), self.highest), *spikes]
        for process in self._processes:
            points += (
                Point(runs.time_s - (runs.ended_ago_s or 0.0), peak.peak_bytes)
                for runs in self._recording.events(PhaseRuns, process=process)
                for peak in runs.peaks
                if self._is_meant(peak.device, process)
                and peak.peak_bytes > SPIKE_FACTOR * points[0].bytes
            )
        highest = max(points, key=lambda point: point.bytes)
        return Point(highest.time_s, (use and use.peak_bytes) or highest.bytes)

    def _limits(self, use: DeviceUse | None) -> list[Mark]:
        total, allowed = self.ledger.total_bytes, use and use.capacity_bytes
        names = {allowed: "allocator's limit" if total else "limit", total: "limit"}
        return [Mark(f"{name} {size(level)}", level) for level, name in names.items() if level]

    def _failures(self) -> list[Mark]:
        return [
            Mark(
                "caught out of memory" if finding.evidence.get("caught") else "out of memory",
                min(finding.evidence.get("time_s") or np.inf, self._recording.duration_s),
            )
            for finding in self.findings
            if finding.kind == "oom"
        ][:_MOST_FAILURES]

    def _forecast(self, own: Floats) -> Projection | None:
        events = self._recording.events(Forecast)
        mine = (event for event in events if self._is_meant(event.device, event.process))
        if not (event := min(mine, key=lambda event: event.time_s + event.full_in_s, default=None)):
            return None
        level = np.interp(event.time_s, self.ledger.times_s, own)
        full = min(float(level) + event.free_bytes, self.ledger.total_bytes or np.inf)
        step = f", near step {event.step:,}" if event.step else ""
        return Projection(
            f"forecast at {duration(event.time_s)}: {event.limit} is full in about"
            f" {duration(event.full_in_s)}{step}",
            Point(event.time_s, max(full - event.free_bytes, 0)),
            Point(event.time_s + event.full_in_s, full),
        )

    def _lanes(self, gap_s: float) -> Iterator[Lane]:
        recording = self._recording
        for finding in [f for f in self.findings if f.kind == "leak"][:_MOST_GROWTHS]:
            if (start_s := finding.evidence.get("start_s")) is not None:
                span = Span(start_s, finding.evidence.get("end_s", recording.duration_s))
                yield Lane("finding", f"growth of {finding.holder or size(finding.bytes)}", [span])
        compiled = [e for p in self._processes for e in recording.events(Compilation, process=p)]
        if compiled:
            spans = joined(map(compilation_span, compiled), gap_s)
            yield Lane("compilation", counted(len(compiled), "compilation"), spans)
        phases = [span for process in self._processes for span in phase_spans(recording, process)]
        by_path = grouped(sorted(phases, key=lambda span: span.start_s), lambda s: s.runs.path)
        outermost = sorted(by_path, key=len)[:_MOST_PHASES]
        for path in [path for path in by_path if path in outermost]:
            yield Lane("phase", " > ".join(path), joined(by_path.pop(path), gap_s))
        if by_path:
            spans = joined((span for rest in by_path.values() for span in rest), gap_s)
            yield Lane("phase", counted(len(by_path), "more phase"), spans)


def _ceiling(own_bytes: float, top_bytes: float, limits: list[Mark], is_host: bool) -> float:
    # A host's other processes come and go, and matter only next to its limit.
    levels = [own_bytes, 0 if is_host else top_bytes, *(limit.at for limit in limits)]
    is_tight = any(top_bytes >= _NEARLY_FULL * limit.at for limit in limits)
    return float(max(1, *(level for level in levels if is_tight or level <= _REACH * own_bytes)))
