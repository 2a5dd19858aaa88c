"""A session: one tracker's run, from its start to its stop."""

import os
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import cattrs

from stormlog._process.host.identity import host_name
from stormlog._profilers.formats.events import TelemetryEventV4

# In the order in which a reader prefers them.
STATUSES = ("completed", "interrupted", "incomplete", "running")


@dataclass(frozen=True)
class SessionSummary:
    """Who tracked, when, and whether it is running, completed, interrupted or incomplete."""

    session_id: str
    status: str
    started_at_ns: int
    ended_at_ns: int | None = None
    host: str = "unknown"
    pid: int = -1
    job_id: str | None = None
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    source: str = "unknown"

    def ended(self, status: str = "completed") -> "SessionSummary":
        return replace(self, status=status, ended_at_ns=time.time_ns())


@dataclass
class LoadedTelemetrySession:
    """A session's events in time order, the files that held them, and what was wrong with those."""

    summary: SessionSummary
    events: list[TelemetryEventV4]
    sources_loaded: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def new_session(source: str, **identity: Any) -> SessionSummary:
    """A running session of this process. `identity` is from `resolve_distributed_identity`."""
    fields = {"host": host_name(), "pid": os.getpid(), "source": source, **identity}
    return SessionSummary(str(uuid.uuid4()), "running", time.time_ns(), **fields)


def session_fields(session: SessionSummary | None) -> dict[str, Any]:
    """The three keys with which a file or a report names its session."""
    return {
        "session_id": session and session.session_id,
        "session_status": session and session.status,
        "session": session and dict(vars(session)),
    }


def session_from(stored: Any) -> SessionSummary | None:
    """What a manifest says of a session, unless that is damaged."""
    with suppress(cattrs.BaseValidationError, TypeError, AttributeError):
        known = {name: value for name, value in stored.items() if value is not None}
        summary = cattrs.structure(known, SessionSummary)
        return summary if summary.status in STATUSES else None
    return None
