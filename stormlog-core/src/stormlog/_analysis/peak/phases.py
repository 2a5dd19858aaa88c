"""The built-in `phases` analyzer: the peak of each named phase."""

from collections.abc import Iterator

import attrs
import cattrs

from stormlog._base.text import size
from stormlog._model import series_names
from stormlog._model.events import PhaseRuns
from stormlog._model.format import converter
from stormlog._model.recording import Recording, Source, grouped, per_recording
from stormlog._model.records import HOST, Finding
from stormlog._storage.segments import Fields
from stormlog._storage.totals import total_of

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


@per_recording
def phase_totals(recording: Recording) -> list[PhaseRuns]:
    """Each process's runs of each phase, added up. A long recording has millions of them.

    In order of appearance, each at the time of its last run. A phase may have several.
    """
    try:
        return list(_totals(recording))
    except (KeyError, TypeError, ArithmeticError, cattrs.BaseValidationError):
        # One by one, the damaged events are left out and counted.
        return recording.events(PhaseRuns)


def _totals(recording: Recording) -> Iterator[PhaseRuns]:
    def key(pair: tuple[Fields, Source]) -> object:
        fields, source = pair
        return id(source), tuple(fields["path"]), *[peak["device"] for peak in fields["peaks"]]

    for group in grouped(recording._by_kind.get(PhaseRuns.kind, ()), key).values():
        total = converter.structure(total_of([fields for fields, _ in group]), PhaseRuns)
        yield attrs.evolve(total, process=group[0][1].process)


def phase_uses(recording: Recording) -> list[PhaseUse]:
    uses = [
        _use(recording, runs, device)
        for runs in grouped(phase_totals(recording), lambda runs: runs.path).values()
        for device in dict.fromkeys(peak.device for each in runs for peak in each.peaks)
    ]
    # In order of appearance, with each phase's inner phases below it.
    order: dict[tuple[str, ...], int] = {}

    def position(use: PhaseUse) -> list[int]:
        return [order.setdefault(use.path[: n + 1], len(order)) for n in range(len(use.path))]

    return sorted(uses, key=position)


def _use(recording: Recording, runs: list[PhaseRuns], device: str) -> PhaseUse:
    """Of one phase's totals, in all processes."""
    there = [(each, peak) for each in runs for peak in each.peaks if peak.device == device]
    peak_bytes, exact = max((peak.peak_bytes, peak.exact) for _, peak in there)
    count = sum(each.count for each, _ in there)
    # A run that set no new high may still have gone as high as the mark of its time.
    if exact and count > 1:
        exact = _highest_mark(recording, device, runs) <= peak_bytes * _MARK_TOLERANCE
    return PhaseUse(
        path=runs[0].path,
        device=device,
        peak_bytes=peak_bytes,
        exact=exact,
        count=count,
        duration_s=round(sum(each.duration_s for each, _ in there), 6),
    )


def _highest_mark(recording: Recording, device: str, runs: list[PhaseRuns]) -> float:
    until_s = {each.process: each.time_s for each in sorted(runs, key=lambda each: each.time_s)}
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
