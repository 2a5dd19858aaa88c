"""`monitor` and `track`."""

import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from stormlog._base.text import MIB
from stormlog._profilers.commands.capture import Capture
from stormlog._profilers.commands.console import check_writable, say
from stormlog._profilers.commands.sampling import sample
from stormlog._profilers.formats.events import telemetry_event_to_dict
from stormlog._profilers.formats.files import replacing, write_csv, write_events, write_json
from stormlog._profilers.formats.sessions import session_fields
from stormlog._profilers.plots.calls import MemoryVisualizer
from stormlog._profilers.profiling.call_profilers import MemorySnapshot, snapshot_of
from stormlog._profilers.profiling.units import format_bytes
from stormlog._storage.write.user_files import stream_at, unused

_MONITOR_S = 10.0


def run(options: Namespace) -> int:
    check_writable(options.output)
    is_brief = options.action == "monitor" and not options.tool.saves_series
    if is_brief and options.duration is None and not (options.job or options.pid):
        options.duration = _MONITOR_S
    # Where the default is to run until Ctrl+C, 0 means the same.
    options.duration = options.duration if is_brief else options.duration or None
    return sample(options, lambda capture: _save(capture, options))


def _save(capture: Capture, options: Namespace) -> None:
    # A command's output stays its own.
    stream = sys.stderr if options.job else sys.stdout
    say(*_summary(capture), stream=stream)
    if options.output is None:
        return
    if options.tool.saves_series:
        write_json(options.output, _results(capture, options))
    elif options.action == "track":
        write_events(options.output, capture.events, options.format)
    else:
        _write_snapshots(capture, Path(options.output), options.format)
    say(f"Results saved to {options.output}", stream=stream)
    if getattr(options, "format", None) == "csv" and Path(options.output).suffix == ".json":
        say("That file holds CSV, despite its name. For JSON, add --format json.", stream=stream)


def _summary(capture: Capture) -> Iterator[str]:
    facts, history = capture.facts, capture.history
    yield f"Session status: {capture.session.status}"
    yield f"Duration: {capture.duration_s:.2f} seconds"
    yield f"Samples collected: {len(history.samples)}"
    yield f"Total events: {len(capture.events)}"
    average = history.average if history.samples else None
    for name, level in (("Peak", capture.peak_bytes), ("Average", average)):
        yield f"{name} memory: {'not measured' if level is None else format_bytes(level)}"
    if facts["memory_source"] == "process_rss":
        reason = facts["device_memory_unavailable_reason"]
        yield f"These are figures of resident memory on the host ({reason})."
    for label, count in (
        ("Alerts triggered", history.alerts.total),
        ("Collector failures", facts.get("collector_failure_event_count")),
        ("Old events dropped from the history", facts.get("history_dropped_events")),
    ):
        if count:
            yield f"{label}: {count}"


def _results(capture: Capture, options: Namespace) -> dict[str, Any]:
    history, analyzer, in_bytes = capture.history, options.tool.analyzer(), options.tool.saves_bytes
    results = {
        # 0.4's readers need numbers. With no samples, `memory_source` says "unavailable".
        "peak_memory": history.peak / MIB,
        "average_memory": history.average / MIB,
        "duration": capture.duration_s,
        "memory_usage": history.levels if in_bytes else [level / MIB for level in history.levels],
        "timestamps": history.times_s,
        "alerts": history.alerts.total if in_bytes else list(history.alerts),
        **capture.facts,
        **session_fields(capture.session),
        **analyzer._sections(capture.events),
    }
    if options.action == "track":
        results["events"] = list(map(telemetry_event_to_dict, capture.events))
    return results


def _write_snapshots(capture: Capture, output: Path, format: str) -> None:
    """Under the name that was asked for, and as 0.4 does, under another in the current folder."""
    if not capture.samples and format == "csv":
        write_csv(output, ("timestamp", "allocated_memory"), ())
        return
    with TemporaryDirectory() as folder:
        stem = Path(folder, output.stem)
        stamped = MemoryVisualizer().export_data([], list(_snapshots(capture)), format, stem)
        with open(stamped, encoding="utf-8", newline="") as source, replacing(output) as target:
            shutil.copyfileobj(source, target)
        # The results are safe, so a folder that takes no copy is no failure.
        with suppress(OSError):
            if stream_at(output) is None and not output.is_symlink():
                shutil.copyfile(stamped, unused(Path(stamped).name))


def _snapshots(capture: Capture) -> Iterator[MemorySnapshot]:
    highest = 0
    for event in capture.events:
        highest = max(highest, event.allocator_allocated_bytes or 0)
        if event.event_type != "sample":
            continue
        figures = {
            "allocated_memory": event.allocator_allocated_bytes,
            "reserved_memory": event.allocator_reserved_bytes,
            "max_memory_allocated": highest,
            "max_memory_reserved": None,
            "active_memory": event.allocator_active_bytes,
            "inactive_memory": event.allocator_inactive_bytes,
            "cpu_memory": event.allocator_allocated_bytes if event.device_id < 0 else None,
        }
        time_s = event.timestamp_ns / 1e9
        yield snapshot_of(time_s, figures, device_id=event.device_id, operation="monitor")
