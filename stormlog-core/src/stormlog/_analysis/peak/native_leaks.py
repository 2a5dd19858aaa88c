"""Give what a native leak has added to its own line. Samples land on whichever line is slowest."""

from collections import Counter
from collections.abc import Iterable, Sequence

import attrs

from stormlog._analysis.peak.labels import is_ownerless
from stormlog._analysis.peak.traces import Trace, trace_of
from stormlog._model.peak import PeakPart, PeakTraced
from stormlog._model.recording import Recording
from stormlog._model.records import Finding, Location


def with_native_leak(recording: Recording, trace: Trace, findings: Sequence[Finding]) -> Trace:
    """The total stays as it was measured."""
    here = (f for f in findings if (f.process, f.device) == (trace.process, trace.device))
    if not (leak := next(filter(_has_a_windows_line, here), None)):
        return trace
    start_s, end_s = leak.evidence["start_s"], min(leak.evidence["end_s"], trace.time_s)
    events = recording.events(PeakTraced, process=trace.process)
    earlier = [e for e in events if e.device == trace.device and e.time_s - e.ago_s <= start_s]
    before = trace_of(recording, max(earlier, key=lambda e: e.bytes)).parts if earlier else ()
    unowned = _by_line(filter(_may_be_leaked, trace.parts))
    gained = (_by_line(trace.parts) - _by_line(before)) & unowned
    share = min(leak.evidence["bytes_per_s"] * (end_s - start_s) / max(gained.total(), 1), 1)
    if share <= 0:
        return trace

    def leaked(part: PeakPart) -> int:
        line = part.location
        return int(share * part.bytes * gained[line] / unowned[line]) if _may_be_leaked(part) else 0

    rest = [attrs.evolve(part, bytes=part.bytes - leaked(part)) for part in trace.parts]
    whole = PeakPart(
        bytes=sum(map(leaked, trace.parts)),
        role="native",
        location=leak.location,
        library=leak.library,
        operation=leak.subject,
        sampled=True,
        stack=tuple(filter(None, [leak.location])),
    )
    return attrs.evolve(trace, parts=tuple(part for part in (whole, *rest) if part.bytes))


def _has_a_windows_line(finding: Finding) -> bool:
    is_traced = "traced_s" in finding.evidence and "line_from" not in finding.evidence
    return finding.cause == "native" and is_traced and finding.location is not None


def _may_be_leaked(part: PeakPart) -> bool:
    return part.sampled and part.bytes > 0 and is_ownerless(part)


def _by_line(parts: Iterable[PeakPart]) -> Counter[Location | None]:
    sizes: Counter[Location | None] = Counter()
    for part in parts:
        sizes[part.location] += part.bytes
    return sizes
