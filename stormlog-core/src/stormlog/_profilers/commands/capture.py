"""What `monitor`, `track` and `diagnose` have sampled, whichever process it was."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from stormlog._model.records import Finding
from stormlog._profilers.formats.events import TelemetryEventV4
from stormlog._profilers.formats.sessions import SessionSummary
from stormlog._profilers.profiling.history import History

_STOPPING = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


@dataclass(kw_only=True)
class Capture:
    session: SessionSummary
    # The retained ones.
    events: list[TelemetryEventV4]
    history: History
    # The history's counts, the collector's failures, and where the figures come from.
    facts: dict[str, Any]
    # The engine's, if it was a job that was watched.
    findings: list[Finding] = field(default_factory=list)
    interrupted: bool = False

    @property
    def samples(self) -> list[TelemetryEventV4]:
        return [event for event in self.events if event.event_type == "sample"]

    @property
    def peak_bytes(self) -> int | None:
        # An idle device's 0 is a measurement.
        return self.history.peak or (0 if self.history.samples else None)

    @property
    def duration_s(self) -> float:
        return ((self.session.ended_at_ns or 0) - self.session.started_at_ns) / 1e9


@contextmanager
def on_stop(handler: Callable[[int, Any], object], *, keep_ignored: bool = False) -> Iterator[None]:
    """Handle the signals that ask us to stop, for the length of a block."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in _STOPPING if is_main}
    for number, earlier in before.items():
        # A script's background jobs start with Ctrl+C ignored, yet that is how it stops them.
        if earlier != signal.SIG_IGN or (number == signal.SIGINT and not keep_ignored):
            signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
