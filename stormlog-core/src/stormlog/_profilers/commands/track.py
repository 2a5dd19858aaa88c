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
from stormlog._profilers.analysis.series import JAXAnalyzer, TensorFlowAnalyzer
from stormlog._profilers.commands.arguments import JAX, TORCH
from stormlog._profilers.commands.capture import Capture, sample
from stormlog._profilers.commands.console import check_writable, say
from stormlog._profilers.formats.events import telemetry_event_to_dict
from stormlog._profilers.formats.files import replacing, write_csv, write_events, write_json
from stormlog._profilers.formats.sessions import session_fields
from stormlog._profilers.plots.calls import MemoryVisualizer
from stormlog._profilers.profiling.call_profilers import MemorySnapshot
from stormlog._profilers.profiling.units import format_bytes
from stormlog._storage.write.user_files import stream_at, unused

_MONITOR_S = 10.0


def run(options: Namespace) -> int:
    check_writable(options.output)
    is_brief = (options.tool, options.action) == (TORCH, "monitor")
    if is_brief and options.duration is None and not (options.job or options.pid):
        options.duration = _MONITOR_S
    # For the two that run until Ctrl+C by default, 0.4 takes 0 to mean the same.
    options.duration = options.duration if is_brief else options.duration or None
    return sample(options, lambda capture: _save(capture, options))


def _save(capture: Capture, options: Namespace) -> None:
    # A command's output stays its own.
    stream = sys.stderr if options.job else sys.stdout
    say(*_summary(capture), stream=stream)
    if options.output is None:
        return
    if options.tool != TORCH:
        write_json(options.output, _results(capture, options))
    elif options.action == "track":
        write_events(options.output, capture.events, options.format)
    else:
        _write_snapshots(capture, Path(options.output), options.format)
    say(f"Results saved to {options.output}", stream=stream)
    if options.tool == TORCH and (options.format, Path(options.output).suffix) == ("csv", ".json"):
        say("That file is CSV, as in 0.4. For JSON, add --format json.", stream=stream)


def _summary(capture: Capture) -> Iterator[str]:
    facts = capture.facts
    yield f"Session status: {capture.session.status}"
    yield f"Duration: {capture.duration_s:.2f} seconds"
    yield f"Samples collected: {len(capture.levels)}"
    yield f"Total events: {len(capture.events)}"
    for name, level in (("Peak", capture.peak_bytes), ("Average", capture.average_bytes)):
        yield f"{name} memory: {'not measured' if level is None else format_bytes(level)}"
    if facts["memory_source"] == "process_rss":
        reason = facts["device_memory_unavailable_reason"]
        yield f"These are figures of resident memory on the host ({reason})."
    for label, count in (
        ("Alerts triggered", len(capture.alerts) + facts.get("history_dropped_alerts", 0)),
        ("Collector failures", facts.get("collector_failure_event_count")),
        ("Old events dropped from the history", facts.get("history_dropped_events")),
    ):
        if count:
            yield f"{label}: {count}"


def _results(capture: Capture, options: Namespace) -> dict[str, Any]:
    is_jax = options.tool == JAX
    analyzer = JAXAnalyzer() if is_jax else TensorFlowAnalyzer()
    alert_count = len(capture.alerts) + capture.facts.get("history_dropped_alerts", 0)
    results = {
        # 0.4's readers need numbers. With no samples, `memory_source` says "unavailable".
        "peak_memory": (capture.peak_bytes or 0) / MIB,
        "average_memory": (capture.average_bytes or 0) / MIB,
        "duration": capture.duration_s,
        "memory_usage": capture.levels if is_jax else [level / MIB for level in capture.levels],
        "timestamps": capture.times_s,
        "alerts": alert_count if is_jax else capture.alerts,
        **capture.facts,
        **session_fields(capture.session),
        **analyzer._sections(capture.events, analyzer.analyze_memory_gaps(capture.events)),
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
        known: dict[str, Any] = {name: value or 0 for name, value in figures.items()}
        yield MemorySnapshot(
            timestamp=event.timestamp_ns / 1e9,
            device_id=event.device_id,
            operation="monitor",
            unmeasured=tuple(name for name, value in figures.items() if value is None),
            **known,
        )
