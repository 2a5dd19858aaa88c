"""A Stormlog analyzer that finds a peak which lasted only a moment."""

from collections.abc import Iterator

from stormlog.plugin import Finding, Recording, Timeline, hookimpl

MIB = 2**20
LEAST_BYTES = 100 * MIB
MOMENT_S = 1.0
FILLING_S = 3.0
# Each high-water mark, with the gauge that it follows: for the host, then for accelerators.
GAUGES = {"rss_peak_bytes": "rss_bytes", "allocated_peak_bytes": "allocated_bytes"}


@hookimpl
def stormlog_analyze(recording: Recording) -> Iterator[Finding]:
    # The watcher and the recorder both read a process's memory, so one spike may be seen twice.
    spikes = {}
    for mark_name, gauge_name in GAUGES.items():
        for mark in recording.timelines(mark_name):
            gauge = recording.timeline(gauge_name, device=mark.series.device, process=mark.process)
            if gauge and (spike := find_spike(mark, gauge)):
                spikes[spike.process, spike.device] = spike
    yield from spikes.values()


def find_spike(mark: Timeline, gauge: Timeline) -> Finding | None:
    # A mark holds what happened between two samples, which the gauge may never show.
    time_s = float(mark.times_s[(mark.values >= 0.9 * mark.peak).argmax()])
    before, after = gauge.at(time_s - MOMENT_S), gauge.at(time_s + MOMENT_S)
    # Without readings on both sides, nothing says that the peak was brief.
    if before is None or after is None or gauge.times_s[-1] < time_s + MOMENT_S:
        return None
    nearby = max(before, after)
    if mark.peak - nearby < max(nearby, LEAST_BYTES):
        return None
    # Memory takes a while to fill, so the reading before may already be on the way up.
    filling = (gauge.times_s >= time_s - FILLING_S) & (gauge.times_s < time_s)
    usual = max(gauge.values[filling].min(initial=before), after)
    extra = mark.peak - usual
    return Finding(
        kind="spike",
        severity="medium",
        title=f"A brief spike of {extra / MIB:.0f} MiB at {time_s:.1f} s sets the peak",
        advice="Do that piece of work in chunks, or in place.",
        process=mark.process,
        device=mark.series.device,
        bytes=int(extra),
        evidence={"time_s": time_s, "peak_bytes": int(mark.peak), "usual_bytes": int(usual)},
    )
