"""Pair the events that enter and leave a phase."""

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
