"""A sink's rollups.json: its sessions summed up, in all, by rank and by the minute."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]

ROLLUPS_FORMAT = "stormlog.telemetry_rollups"
_WINDOW_NS = 60 * 10**9
_PEAKS = ("allocator_allocated_bytes", "allocator_reserved_bytes", "device_used_bytes")
_ALERTS = {"warning": "warning", "critical": "critical", "error": "critical"}
_TRANSITIONS = ("collector_degraded", "collector_recovered")


class _Tally:
    def __init__(self) -> None:
        self.types: Counter[str] = Counter()
        self.ranks: set[int] = set()
        self.peaks: dict[str, Record] = {}
        self.first: Record = {}
        self.last: Record = {}
        self.ooms = 0
        # The first, the latest and the highest gap, each with its time.
        self.gaps: list[tuple[int, int]] = []

    def add(self, event: Record) -> None:
        self.first, self.last = self.first or event, event
        self.types[event["event_type"]] += 1
        self.ranks.add(event["rank"])
        self.ooms += "oom_reason" in event["metadata"]
        where = {name: event[name] for name in ("timestamp_ns", "rank", "device_id")}
        for name in _PEAKS:
            if (
                event[name] is not None
                and event[name] > self.peaks.get(name, {"value": -1})["value"]
            ):
                self.peaks[name] = {"value": event[name], **where}
        used, reserved = event["device_used_bytes"], event["allocator_reserved_bytes"]
        if event["event_type"] == "sample" and None not in (used, reserved):
            gap = used - reserved, event["timestamp_ns"]
            self.gaps = [self.gaps[0], gap, max(self.gaps[2], gap)] if self.gaps else [gap] * 3

    def count(self, types: Iterable[str]) -> int:
        return sum(self.types[name] for name in types)

    def totals(self) -> Record:
        empty = dict.fromkeys(("value", "timestamp_ns", "rank", "device_id"))
        counters = {name: self.peaks.get(name, empty) for name in _PEAKS}
        return {
            "event_count": self.types.total(),
            "sample_count": self.types["sample"],
            "counters": counters,
        }

    def span(self) -> Record:
        ends = {"first_timestamp_ns": self.first, "last_timestamp_ns": self.last}
        return self.totals() | {name: event.get("timestamp_ns") for name, event in ends.items()}

    def as_rank(self) -> Record:
        names = (
            "first_bytes",
            "latest_bytes",
            "peak_bytes",
            "delta_bytes",
            "drift_bytes_per_second",
        )
        figures: list[float | None] = [None] * len(names)
        if self.gaps:
            (first, first_ns), (latest, latest_ns), (peak, _) = self.gaps
            rate = (latest - first) * 1e9 / (latest_ns - first_ns) if latest_ns > first_ns else None
            figures = [first, latest, peak, latest - first, rate]
        identity = {name: self.first[name] for name in ("rank", "local_rank", "world_size")}
        return (
            self.span()
            | identity
            | {f"hidden_gap_{n}": v for n, v in zip(names, figures, strict=True)}
        )

    def as_window(self, index: int, origin_ns: int) -> Record:
        return self.totals() | {
            "index": index,
            "start_ns": origin_ns + index * _WINDOW_NS,
            "end_ns": origin_ns + (index + 1) * _WINDOW_NS,
            "rank_count": len(self.ranks),
            "alert_count": self.count(_ALERTS),
            "collector_transition_count": self.count(_TRANSITIONS),
            "oom_count": self.ooms,
        }


def rollups(root: Path, manifest: Record) -> Record:
    segments, sessions = manifest["segments"], []
    for session in manifest["sessions"]:
        own = [s["filename"] for s in segments if s.get("session_id") == session["session_id"]]
        # What another release wrote may lack fields, and this file is only a convenience.
        with suppress(KeyError, TypeError):
            sessions.append(_of_session(session, [root / name for name in own]))
    return {
        "schema_version": 1,
        "format": ROLLUPS_FORMAT,
        "generated_at_ns": time.time_ns(),
        "source_manifest": "manifest.json",
        "source_manifest_schema_version": manifest["schema_version"],
        "window_duration_ns": _WINDOW_NS,
        "coverage": {
            "retained_segment_filenames": [segment["filename"] for segment in segments],
            "retained_segment_count": len(segments),
            "retained_event_count": sum(segment.get("event_count", 0) for segment in segments),
            "retained_bytes": sum(segment.get("size_bytes", 0) for segment in segments),
            "pruned_segment_count": None,
            "pruned_bytes": None,
        },
        "sessions": sessions,
    }


def _events(paths: list[Path]) -> Iterator[Record]:
    # Line by line, since this runs inside the job.
    for path in paths:
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    yield json.loads(line)


def _of_session(session: Record, paths: list[Path]) -> Record:
    whole, origin_ns = _Tally(), session["started_at_ns"]
    ranks: dict[int, _Tally] = defaultdict(_Tally)
    windows: dict[int, _Tally] = defaultdict(_Tally)
    degraded_ns, is_degraded = 0, False
    for event in _events(paths):
        time_ns = event["timestamp_ns"]
        degraded_ns += time_ns - whole.last["timestamp_ns"] if is_degraded else 0
        if event["event_type"] in _TRANSITIONS:
            is_degraded = event["event_type"] == "collector_degraded"
        for tally in (
            whole,
            ranks[event["rank"]],
            windows[max(time_ns - origin_ns, 0) // _WINDOW_NS],
        ):
            tally.add(event)
    alerts = {name: whole.types[name] for name in _ALERTS if whole.types[name]}
    return whole.span() | {
        "session": session,
        "source_count": len(paths),
        "sources_loaded": list(map(str, paths)),
        "warnings": [],
        "alerts": {
            "total_count": whole.count(_ALERTS),
            "event_type_counts": alerts,
            "severity_counts": sum(
                (Counter({_ALERTS[k]: n}) for k, n in alerts.items()), Counter[str]()
            ),
        },
        "collector_health": {
            "transition_count": whole.count(_TRANSITIONS),
            "degraded_count": whole.types["collector_degraded"],
            "recovered_count": whole.types["collector_recovered"],
            "degraded_time_ns": degraded_ns,
            "last_status": whole.last.get("metadata", {}).get("collector_health_status"),
        },
        "oom": {"event_count": whole.ooms, "marker_count": whole.ooms, "bundle_path_count": 0},
        "ranks": [tally.as_rank() for _, tally in sorted(ranks.items())],
        "windows": [tally.as_window(index, origin_ns) for index, tally in sorted(windows.items())],
    }
