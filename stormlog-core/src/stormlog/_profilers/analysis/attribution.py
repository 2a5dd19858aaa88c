"""Say which phase a moment lies in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stormlog._profilers.formats.events import TelemetryEventV4
from stormlog._profilers.formats.phases import spans_of


@dataclass(frozen=True)
class PhaseAttribution:
    """`unique` with a `phase_path`, or `ambiguous` if threads were in different phases."""

    phase_resolution: str
    phase_path: str | None
    phase_paths: list[str]


class Phases:
    """The phases that some events enter and leave, unless the caller has a `resolver`."""

    def __init__(self, events: Iterable[TelemetryEventV4], resolver: Any = None) -> None:
        self._spans, self._resolver = spans_of(events), resolver

    def of(self, event: TelemetryEventV4) -> PhaseAttribution | None:
        time_ns, session_id, rank = event.timestamp_ns, event.session_id, event.rank
        if self._resolver is not None:
            found: PhaseAttribution | None = self._resolver.resolve(
                timestamp_ns=time_ns, session_id=session_id, rank=rank
            )
            return found
        around = [
            span
            for span in self._spans
            if (span.entered.session_id, span.entered.rank) == (session_id, rank)
            and span.entered.timestamp_ns <= time_ns <= span.end_ns
        ]
        outer = {span.path[:depth] for span in around for depth in range(len(span.path))}
        labels = sorted({span.label for span in around if span.path not in outer})
        if len(labels) > 1:
            return PhaseAttribution("ambiguous", None, labels)
        return PhaseAttribution("unique", labels[0], labels) if labels else None
