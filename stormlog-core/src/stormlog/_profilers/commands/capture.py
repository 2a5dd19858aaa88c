"""What `monitor`, `track` and `diagnose` have sampled, whichever process it was."""

import signal
import threading
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stormlog._base.text import MIB
from stormlog._model.records import Finding
from stormlog._profilers.commands.console import USAGE, CommandError, check_writable
from stormlog._profilers.formats.events import TelemetryEventV4
from stormlog._profilers.formats.identity import IDENTITY, resolve_distributed_identity
from stormlog._profilers.formats.sessions import SessionSummary
from stormlog._profilers.formats.sink import TelemetrySinkConfig

_STOPPING = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


@dataclass(kw_only=True)
class Capture:
    session: SessionSummary
    # The retained history. The figures below include what it has dropped.
    events: list[TelemetryEventV4]
    times_s: list[float]
    levels: list[int]
    alerts: list[dict[str, Any]]
    peak_bytes: int | None
    average_bytes: float | None
    # The history's counts, the collector's failures, and where the figures come from.
    facts: dict[str, Any]
    # The engine's, if it was a job that was watched.
    findings: list[Finding] = field(default_factory=list)
    interrupted: bool = False

    @property
    def samples(self) -> list[TelemetryEventV4]:
        return [event for event in self.events if event.event_type == "sample"]

    @property
    def duration_s(self) -> float:
        return ((self.session.ended_at_ns or 0) - self.session.started_at_ns) / 1e9


def sample(options: Namespace, save: Callable[[Capture], object]) -> int:
    """Sample what the options name, hand it to `save`, and return the exit code of a command."""
    try:
        given = {name: getattr(options, name) for name in IDENTITY}
        options.identity, options.sink = resolve_distributed_identity(**given), _sink(options)
    except ValueError as error:
        raise CommandError(f"{error}.", USAGE) from None
    check_writable(options.telemetry_sink_dir, folder=True)
    if options.job or options.pid:
        from stormlog._profilers.commands.jobs import sample_job

        return sample_job(options, save)
    from stormlog._profilers.commands.own_process import sample_own_process

    sample_own_process(options, save)
    return 0


def _sink(options: Namespace) -> TelemetrySinkConfig | None:
    if options.telemetry_sink_dir is None:
        return None
    return TelemetrySinkConfig(
        Path(options.telemetry_sink_dir),
        flush_every_seconds=options.telemetry_flush_seconds,
        rollover_max_bytes=options.telemetry_rollover_mb * MIB,
        retention_max_files=options.telemetry_retention_files,
        retention_max_total_bytes=options.telemetry_retention_total_mb * MIB,
    )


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
