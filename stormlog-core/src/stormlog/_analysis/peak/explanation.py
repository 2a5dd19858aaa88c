"""Explain each device's peak, from the traces and censuses that came nearest to it."""

from collections.abc import Sequence
from itertools import chain

import attrs

from stormlog._analysis.oom_text.message import agree
from stormlog._analysis.peak.devices import DeviceUse
from stormlog._analysis.peak.native_leaks import with_native_leak
from stormlog._analysis.peak.occasion import step_of, why_then
from stormlog._analysis.peak.processes import before_a_spike, beside_the_first, fitted, trace_at
from stormlog._analysis.peak.traces import Trace, trace_of
from stormlog._analysis.timelines.hardware import Hardware, hardware_of
from stormlog._model import series_names
from stormlog._model.peak import Peak, PeakPart, PeakTraced
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import HOST, Finding

# Of the accelerators, and of the hosts.
_MOST_ACCELERATORS, _MOST_HOSTS = 4, 1
# A process with this share of the peak is all that there is to explain.
_NEARLY_ALL = 0.98
_ON_THE_HOST = series_names.RSS, series_names.RSS_PEAK
_ON_A_DEVICE = series_names.ALLOCATED, series_names.ALLOCATED_PEAK


def peaks_of(
    recording: Recording, uses: Sequence[DeviceUse], findings: Sequence[Finding]
) -> list[Peak | None]:
    """For the first few of `uses`, in their order. None for one that nothing explains."""
    hosts = [use for use in uses if use.name == HOST][:_MOST_HOSTS]
    chosen = [*[use for use in uses if use.name != HOST][:_MOST_ACCELERATORS], *hosts]
    peaks = (_explained(recording, use, findings) for use in chosen)
    return [peak and _with_failure(recording, peak, findings) for peak in peaks]


def _explained(recording: Recording, use: DeviceUse, findings: Sequence[Finding]) -> Peak | None:
    names, total = _ON_THE_HOST if use.name == HOST else _ON_A_DEVICE, use.peak_bytes or 0
    # Ranks may each call a different GPU "cuda:0".
    hardware = min(
        (
            h
            for h in hardware_of(recording)
            if (h.name, h.host or None) == (use.name, use.host or None)
        ),
        key=lambda h: abs(max((t.peak for t in h.timelines(*names)), default=0) - total),
        default=None,
    )
    highest = max(hardware.timelines(*names), key=_height, default=None) if hardware else None
    if not (hardware and highest and total):
        return None
    if (
        highest.peak >= _NEARLY_ALL * total
        or len({t.process for t in hardware.timelines(*names)}) < 2
    ):
        trace = trace_at(recording, highest.process, highest.series.device, total, None)
        if trace:
            trace = before_a_spike(recording, trace, total, _time_of(highest))
            trace = with_native_leak(recording, trace, findings)
        parts = fitted(trace, total) if trace else []
    else:
        trace, parts = _of_several(recording, hardware, names[0], findings)
    if trace is None:
        return None
    return Peak.of(
        use.name,
        parts,
        total,
        time_s=round(trace.time_s, 3),
        step=step_of(recording, trace),
        process=trace.process,
        location=trace.running and trace.running.location,
        activity=trace.running and trace.running.activity,
        why=why_then(recording, trace),
        request=trace.request,
    )


def _height(timeline: Timeline) -> tuple[float, bool]:
    return timeline.peak, timeline.series.kind == "peak"


def _time_of(timeline: Timeline) -> float:
    return float(timeline.times_s[timeline.values.argmax()])


def _of_several(
    recording: Recording, hardware: Hardware, name: str, findings: Sequence[Finding]
) -> tuple[Trace | None, list[PeakPart]]:
    """The trace of the largest process, and the parts of them all."""
    levels = hardware.timelines(name)
    whole = max(hardware.timelines(series_names.JOB) or levels, key=_height)
    time_s = _time_of(whole)
    sizes = {t.process: (t, int(t.at(time_s) or 0)) for t in levels if t.times_s[-1] >= time_s}
    # A fork shows its parent's pages as its own.
    order = sorted(filter(None, sizes), key=lambda p: (p.role != "main", -sizes[p][1]))
    traces = (
        trace_at(recording, process, sizes[process][0].series.device, sizes[process][1], time_s)
        for process in (order[:1] if hardware.name == HOST else order)
    )
    found = [with_native_leak(recording, trace, findings) for trace in traces if trace]
    parts = [part for trace in found for part in fitted(trace, sizes[trace.process][1])]
    if hardware.name == HOST:
        parts += beside_the_first(recording, order[1:], hardware.host, time_s)
    if not found:
        return None, []
    is_then = abs(found[0].time_s - time_s) < 1
    steps = recording.timeline(series_names.STEPS, process=found[0].process)
    step = int(steps.at(time_s) or 0) + 1 if steps else None
    return found[0] if is_then else attrs.evolve(
        found[0], time_s=time_s, step=step, running=None
    ), parts


def _with_failure(recording: Recording, peak: Peak, findings: Sequence[Finding]) -> Peak:
    """With the request that the job died of, or one that it caught at this very moment."""
    for finding in findings:
        wanted = finding.evidence.get("requested_bytes")
        is_here = finding.device == peak.device and finding.process in (None, peak.process)
        is_fatal = finding.severity == "critical"
        if finding.kind == "oom" and is_here and wanted:
            events = recording.events(PeakTraced, process=peak.process) if is_fatal else []
            failures = (e for e in reversed(events) if e.request and e.device == peak.device)
            traced = chain((trace_of(recording, e).request for e in failures), [peak.request])
            request = next((each for each in traced if each and agree(each.bytes, wanted)), None)
            if not (request or is_fatal):
                continue
            request = request or PeakPart(bytes=wanted, location=finding.location)
            return attrs.evolve(peak, request=request, short_by_bytes=_short_by(request, finding))
    return peak


def _short_by(request: PeakPart, finding: Finding) -> int | None:
    """An allocator's cache counts as room, unless it was enough and only in pieces."""
    free, reserved, live = map(
        finding.evidence.get, ("free_bytes", "reserved_bytes", "allocated_bytes")
    )
    if free is None or request.bytes <= free:
        return None
    cached = max(reserved - live, 0) if reserved and live else 0
    return int(request.bytes - free - (cached if request.bytes > free + cached else 0))
