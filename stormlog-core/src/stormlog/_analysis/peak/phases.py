"""The built-in `phases` analyzer: the peak of each named phase."""

import attrs

from stormlog._analysis.peak.phase_totals import phase_totals
from stormlog._base.text import size
from stormlog._model import series_names
from stormlog._model.recording import Recording
from stormlog._model.records import HOST, Finding, Process

# A process's mark creeps up by a few pages as it runs.
_MARK_TOLERANCE = 1.01


@attrs.frozen(kw_only=True)
class PhaseUse:
    """The highest memory in any run of a phase, in any one process."""

    path: tuple[str, ...]
    device: str
    peak_bytes: int
    # Read from a high-water mark. Otherwise it was sampled, and the true peak may be higher.
    exact: bool
    # The runs that ended, and their time in all.
    count: int
    duration_s: float


def phase_uses(recording: Recording) -> list[PhaseUse]:
    uses: dict[tuple[tuple[str, ...], str], PhaseUse] = {}
    last_runs_s: dict[tuple[str, ...], dict[Process | None, float]] = {}
    for runs in phase_totals(recording):
        last_s = last_runs_s.setdefault(runs.path, {})
        last_s[runs.process] = max(runs.time_s, last_s.get(runs.process, runs.time_s))
        for peak in runs.peaks:
            key, highest = (runs.path, peak.device), (peak.peak_bytes, peak.exact)
            earlier = uses.get(key)
            if earlier:
                highest = max(highest, (earlier.peak_bytes, earlier.exact))
            uses[key] = PhaseUse(
                path=runs.path,
                device=peak.device,
                peak_bytes=highest[0],
                exact=highest[1],
                count=runs.count + (earlier.count if earlier else 0),
                duration_s=round(runs.duration_s + (earlier.duration_s if earlier else 0), 6),
            )
    for key, use in uses.items():
        # A run that set no new high may still have gone as high as the mark of its time.
        if use.exact and use.count > 1:
            ceiling = _highest_mark(recording, use.device, last_runs_s[use.path])
            uses[key] = attrs.evolve(use, exact=ceiling <= use.peak_bytes * _MARK_TOLERANCE)
    # In order of appearance, with each phase's inner phases below it.
    order: dict[tuple[str, ...], int] = {}

    def position(use: PhaseUse) -> list[int]:
        return [order.setdefault(use.path[: n + 1], len(order)) for n in range(len(use.path))]

    return sorted(uses.values(), key=position)


def _highest_mark(recording: Recording, device: str, until_s: dict[Process | None, float]) -> float:
    name = series_names.RSS_PEAK if device == HOST else series_names.ALLOCATED_PEAK
    marks = (
        mark.values[: mark.times_s.searchsorted(until_s[mark.process], side="right") + 1].max()
        for mark in recording.timelines(name, device=device)
        if mark.process in until_s
    )
    return float(max(marks, default=0))


def findings_in(recording: Recording) -> list[Finding]:
    uses = phase_uses(recording)
    if not uses:
        return []
    # An outer phase shares its inner phase's peak, and the inner one says more.
    top = max(uses, key=lambda use: (use.device != HOST, use.peak_bytes, len(use.path)))
    name = " > ".join(top.path)
    at_least = "" if top.exact else "at least "
    finding = Finding(
        kind="phase_peak",
        severity="info",
        title=f"The highest phase on {top.device} is {name}, with {at_least}{size(top.peak_bytes)}",
        subject=name,
        device=top.device,
        bytes=top.peak_bytes,
        evidence={"exact": top.exact, "runs": top.count},
    )
    return [finding]
