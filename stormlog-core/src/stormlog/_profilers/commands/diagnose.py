"""`diagnose`."""

import itertools
import os
import sys
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from stormlog._base.version import __version__
from stormlog._builtin.host.limits import device_of
from stormlog._model.redaction.commands import command_line
from stormlog._process.host.machine import Machine
from stormlog._profilers.analysis.gaps import FRAGMENTED, fragmentation_advice
from stormlog._profilers.analysis.report import described
from stormlog._profilers.commands.capture import Capture
from stormlog._profilers.commands.console import (
    ERROR,
    INTERRUPTED,
    RISK,
    CommandError,
    check_writable,
    say,
)
from stormlog._profilers.commands.info import environment
from stormlog._profilers.commands.sampling import sample
from stormlog._profilers.formats.files import new_folder, system_info, write_json
from stormlog._profilers.formats.sessions import session_fields

_DURATION_S = 5.0
_HIGH_UTILIZATION = 0.85
_RISKS = {
    "oom_occurred": "Memory ran out",
    "high_utilization": "Memory is nearly full",
    "fragmentation_warning": "The allocator's memory is fragmented",
}
_STATUSES = {0: "pass", RISK: "findings", INTERRUPTED: "interrupted"}
_ARTIFACTS = {
    "environment.json": "environment",
    "telemetry_timeline.json": "telemetry_timeline",
    "diagnostic_summary.json": "diagnose_summary",
}


def run(options: Namespace) -> int:
    if options.duration is None and not options.job:
        options.duration = _DURATION_S
    options.bundle = _new_bundle(options.output, options.tool.name)
    verdicts: list[int] = []
    try:
        code = sample(options, lambda capture: verdicts.append(_write(capture, options)))
    finally:
        # Only if nothing came of it.
        with suppress(OSError):
            options.bundle.rmdir()
    return verdicts[0] or code


def _new_bundle(output: str | None, tool: str) -> Path:
    root = Path(output or ".")
    is_new = not root.exists()
    check_writable(root, folder=True)
    name = f"{tool}-diagnose-{time.strftime('%Y%m%d-%H%M%S')}"
    attempts = (root / f"{name}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
    return root if is_new else new_folder(attempts)


def _write(capture: Capture, options: Namespace) -> int:
    if not capture.samples:
        raise CommandError("No memory could be measured, so there is no verdict.", ERROR)
    bundle, summary = options.bundle, _summary(capture, options)
    risks = [name for name, raised in summary["risk_flags"].items() if raised]
    code = INTERRUPTED if capture.interrupted else RISK if risks else 0
    verdict = "; ".join(map(_RISKS.__getitem__, risks)) or "No memory risk detected"
    samples = capture.samples if options.duration != 0 else []
    origin = {name: value for name, value in capture.facts.items() if "memory" in name}
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    # Importing a framework beside a job could take memory that the job needs.
    is_watching = options.job or options.pid
    files: dict[str, Any] = {
        "environment.json": {"system": system_info()} if is_watching else environment(options),
        "telemetry_timeline.json": {
            "timestamps": [event.timestamp_ns / 1e9 for event in samples],
            "allocated": [event.allocator_allocated_bytes for event in samples],
            "reserved": [event.allocator_reserved_bytes for event in samples],
            **origin,
        },
        "diagnostic_summary.json": summary | capture.facts,
    }
    files["report.json"] = {
        "schema_version": 1,
        "format": "stormlog.report",
        "report_kind": "diagnose",
        "generated_at_utc": now,
        "tool": {"name": options.tool.name, "command": "diagnose", "version": __version__},
        "verdict": {"status": _STATUSES[code], "exit_code": code, "summary": verdict},
        "findings": [_finding(risk) for risk in risks],
        "metrics": {
            name: summary[name] for name in summary if name.endswith(("_bytes", "_ratio", "_ooms"))
        },
        "artifacts": [{"kind": kind, "path": name} for name, kind in _ARTIFACTS.items()],
        "recommendations": summary["suggestions"],
        "session_id": capture.session.session_id,
        "run_id": None,
        "payload": {name: summary[name] for name in ("backend", "risk_flags", "unmeasured")},
    }
    files["manifest.json"] = {
        "schema_version": 2,
        "version": 2,
        "created_iso": now,
        "command_line": command_line(sys.argv),
        "native_history_enabled": options.native_history,
        "files": [*_ARTIFACTS, *os.listdir(bundle)],
        "exit_code": code,
        "risk_detected": bool(risks),
        **session_fields(capture.session),
    }
    for name, content in files.items():
        write_json(bundle / name, content)
    lines = f"Artifact: {bundle}", f"Status: {'MEMORY_RISK' if risks else 'OK'} (exit_code={code})"
    say(
        *lines,
        f"Findings: {verdict}",
        *summary["suggestions"],
        stream=sys.stderr if options.job else None,
    )
    return code


def _summary(capture: Capture, options: Namespace) -> dict[str, Any]:
    # The fullest moment, since a job's last sample shows it tearing down.
    top = max(capture.samples, key=lambda event: event.allocator_allocated_bytes or 0)
    allocated, reserved = top.allocator_allocated_bytes or 0, top.allocator_reserved_bytes
    on_host = capture.facts["memory_source"] == "process_rss"
    inactive = top.allocator_inactive_bytes
    unused = None if on_host or reserved is None else max(reserved - allocated, 0)
    total = top.device_total_bytes or (
        device_of(Machine(os.getpid())).capacity_bytes if on_host else None
    )
    used = max(capture.peak_bytes or allocated, top.device_used_bytes or 0)
    figures = {
        "allocated_bytes": allocated,
        "reserved_bytes": reserved,
        "peak_bytes": capture.peak_bytes,
        "total_bytes": total,
        "allocator_gap_bytes": unused,
        "utilization_ratio": used / total if total else None,
        "fragmentation_ratio": inactive / reserved if reserved and inactive is not None else None,
        "num_ooms": sum(finding.kind == "oom" for finding in capture.findings),
    }
    flags = {
        "oom_occurred": bool(figures["num_ooms"]),
        "high_utilization": (figures["utilization_ratio"] or 0) >= _HIGH_UTILIZATION,
        "fragmentation_warning": (figures["fragmentation_ratio"] or 0) >= FRAGMENTED,
    }
    advice = [f"{described(f)}. {f.advice}" for f in capture.findings if f.advice]
    if flags["high_utilization"]:
        advice.append("Lower the batch size or the precision, or see what else uses this memory.")
    if flags["fragmentation_warning"]:
        advice.append(fragmentation_advice(options.tool.framework))
    backend = top.metadata["memory_capabilities"]["backend"]
    return {
        "backend": "cpu" if on_host else {"tensorflow": "cuda"}.get(backend, backend),
        # 0.4's readers need numbers, so `unmeasured` names those that mean nothing.
        **{name: value or (0.0 if "ratio" in name else 0) for name, value in figures.items()},
        "unmeasured": [name for name, value in figures.items() if value is None],
        "risk_flags": flags,
        "suggestions": advice,
    }


def _finding(risk: str) -> dict[str, Any]:
    return {
        "id": f"diagnose.{risk}",
        "kind": risk,
        "severity": "critical" if risk == "oom_occurred" else "warning",
        "title": _RISKS[risk],
        "message": _RISKS[risk],
        "metrics": {},
        "evidence": [{"kind": "diagnose_summary", "path": "diagnostic_summary.json"}],
    }
