"""Pair the events that enter and leave a phase, and say which phase a moment lies in."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from stormlog._profilers.formats.events import TelemetryEventV4


@dataclass
class Span:
    entered: TelemetryEventV4
    path: tuple[str, ...]
    # If the phase was never left, this is the last event of its session.
    end_ns: int
    left: bool = False

    @property
    def label(self) -> str:
        return " / ".join(self.path)


def scope_of(event: TelemetryEventV4) -> Mapping[str, Any]:
    scope = event.metadata.get("phase_scope")
    return scope if isinstance(scope, Mapping) else {}


def spans_of(events: Iterable[TelemetryEventV4]) -> list[Span]:
    spans: list[Span] = []
    entered: dict[tuple[str, int, str], Span] = {}
    last_ns: dict[tuple[str, int], int] = {}
    for event in sorted(events, key=lambda event: event.timestamp_ns):
        scope = scope_of(event)
        key = event.session_id, event.rank, str(scope.get("scope_id"))
        last_ns[key[:2]] = event.timestamp_ns
        if scope and event.event_type == "phase_enter":
            path = scope.get("path")
            names = path if path and isinstance(path, list) else [scope.get("name")]
            entered[key] = Span(event, tuple(map(str, names)), event.timestamp_ns)
            spans.append(entered[key])
        elif event.event_type == "phase_exit" and (span := entered.pop(key, None)):
            span.end_ns, span.left = event.timestamp_ns, True
    for key, span in entered.items():
        span.end_ns = last_ns[key[:2]]
    return spans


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

    def of(self, event: TelemetryEventV4, time_ns: int | None = None) -> PhaseAttribution | None:
        """That of the event's process, at `time_ns` or else at the event's own time."""
        time_ns, session_id, rank = time_ns or event.timestamp_ns, event.session_id, event.rank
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
