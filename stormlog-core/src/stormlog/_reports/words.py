"""A report's sentences and table rows, which the terminal and the page share."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from stormlog._analysis.compilation.programs import ProgramUse
from stormlog._analysis.peak.devices import DeviceUse
from stormlog._analysis.peak.phases import PhaseUse
from stormlog._analysis.ranks.names import ranks_named
from stormlog._analysis.report import Report, fatal_peak
from stormlog._analysis.retention import WorkerPool
from stormlog._base.text import counted, duration, size
from stormlog._model.origins.packages import path_in_package
from stormlog._model.records import HOST, Finding, Library, Location, Process
from stormlog._reports import peaks

# A heading that starts with ">" is that of a column of figures.
PHASE_HEADINGS = ("Phase", "Device", ">Peak", "Peak is", ">Runs", ">Time")
PROGRAM_HEADINGS = ("Compiled program", "Defined at", ">Compiled", ">Compile time", ">Temporaries")

ALL_CLEAR = "No memory problem found"

_PROGRAMS_SHOWN, _CALLS_SHOWN = 30, 5
_STATUS = {
    "completed": "completed in",
    "failed": "failed after",
    "oom": "out of memory after",
    "killed": "killed after",
    "interrupted": "interrupted after",
    "running": "still running after",
    "incomplete": "the recording ends after",
}
_LOCATION_LABELS = {
    "leak": "grows at",
    "loading": "grows at",
    "recompilation": "called at",
    "oom": "failed at",
    "holder": "made at",
}


class Detail(NamedTuple):
    label: str
    value: str | Location


def headline(report: Report) -> str:
    if report.file or not report.status:
        return _file_headline(report) + _shortfall(report)
    status, fatal = _STATUS[report.status], fatal_peak(report)
    if fatal and report.status == "oom":
        status = f"out of memory on {'the host' if fatal.device == HOST else fatal.device} after"
    moment = peaks.moment(peaks.at_the_failure(fatal), report) if fatal else []
    words = ", ".join([f"{status} {duration(report.duration_s)}", *moment])
    if report.steps and not moment:
        words += f" and {counted(report.steps, 'step')}"
    if ranks := report.ranks:
        count = len({member.process.rank for member in ranks.members})
        words += f", on {counted(count, 'rank')}"
        words += f" and {len(ranks.hosts):,} hosts" if len(ranks.hosts) > 1 else ""
    if report.status == "failed" and report.exit_code is not None:
        words += f", with exit code {report.exit_code}"
    if report.status == "completed" and all(f.severity == "info" for f in report.findings):
        accepted = sum(finding.accepted for finding in report.findings)
        words += f". {ALL_CLEAR}{f', apart from {accepted} that you accepted' if accepted else ''}"
    return words + _shortfall(report)


def _shortfall(report: Report) -> str:
    fatal = fatal_peak(report)
    return f": {size(fatal.short_by_bytes)} too little" if fatal and fatal.short_by_bytes else ""


def _file_headline(report: Report) -> str:
    words = report.file.format if report.file else "recording"
    if report.file and report.file.partial:
        words += ", read in part"
    if report.duration_s:
        words += f", covering {duration(report.duration_s)}"
    return f"out of memory ({words})" if report.status == "oom" else words


def alarms(report: Report) -> list[Finding]:
    """The out-of-memory finding tells of the growth that led to it."""
    return [f for f in report.findings if f.severity != "info" and not f.evidence.get("led_to_oom")]


def badge(finding: Finding) -> str:
    return "ACCEPTED" if finding.accepted else finding.severity.upper()


def details(finding: Finding) -> list[Detail]:
    """What is told below a finding's title."""
    workers = finding.evidence.get("workers")
    others = f", and {workers - 1:,} more like it" if isinstance(workers, int) else ""
    ranks = finding.evidence.get("ranks") if "ranks_bytes" in finding.evidence else None
    others += f", the worst of {ranks_named(ranks)}" if ranks and len(ranks) > 1 else ""
    rows: list[tuple[str, str | Location | None]] = [
        ("in", f"{finding.process}{others}" if _is_notable(finding.process) else None),
        ("candidate" if "missing" in finding.evidence else "held by", finding.holder),
        *_lines(finding),
        ("library", _library(finding)),
        ("calls", " < ".join(finding.evidence.get("native_calls", ())[:_CALLS_SHOWN])),
        ("request", finding.evidence.get("requested_for") if finding.kind == "oom" else None),
        ("why", finding.why),
        ("not known", finding.evidence.get("missing")),
        ("fix", finding.advice),
        ("saved", ", ".join(finding.evidence.get("files", ())) if finding.kind == "oom" else None),
    ]
    return [Detail(label, value) for label, value in rows if value]


def _library(finding: Finding) -> str | None:
    keeper = finding.evidence.get("keeper") or finding.evidence.get("growth", {}).get("keeper")
    if keeper:
        within = f" in {keeper['function']}" if keeper["function"] else ""
        return f"kept by {_with_its_place(Library(**keeper['library']))}{within}"
    # Who made the items says little about a container of the user's.
    maker = None if finding.holder else finding.library
    return f"made by {_with_its_place(maker)}" if maker else None


def _with_its_place(library: Library) -> str:
    place = f", {path_in_package(library.file)}" if library.file else ""
    return f"{library}{place}" + (f":{library.line}" if library.line else "")


def _is_notable(process: Process | None) -> bool:
    return process is not None and (process.role == "child" or process.rank is not None)


def _lines(finding: Finding) -> Iterator[Detail]:
    growth = finding.evidence.get("growth") if finding.kind == "oom" else None
    grows_at = Location(**growth["location"]) if growth and growth["location"] else None
    if grows_at:
        yield Detail("grows at", grows_at)
    # The kernel does not say where the process was when it killed it.
    label = "last at" if "oom_kills" in finding.evidence else _LOCATION_LABELS.get(finding.kind)
    if finding.location and finding.location != grows_at:
        yield Detail(label or "at", finding.location)


def device_line(use: DeviceUse, report: Report) -> str:
    if report.file and report.file.dump and use.allocated_bytes is not None:
        return _dumped_device(use)
    hosts = (
        report.ranks.hosts if report.ranks else {each.host for each in report.devices if each.host}
    )
    where = f" ({use.host})" if use.host and len(hosts) > 1 else ""
    words = f"{use.name}{where} at the peak: {size(use.peak_bytes)}"
    if use.capacity_bytes:
        words += f" of {size(use.capacity_bytes)}"
    if use.reserved_bytes:
        words += f" (its allocator reserved up to {size(use.reserved_bytes)})"
    return words


def _dumped_device(use: DeviceUse) -> str:
    levels = {"allocated": use.allocated_bytes, "reserved": use.reserved_bytes}
    known = [f"{size(level)} {name}" for name, level in levels.items() if level is not None]
    words = f"{use.name}: {', '.join(known)}"
    if use.capacity_bytes:
        words += f" of {size(use.capacity_bytes)}"
    if use.peak_bytes != use.allocated_bytes:
        words += f" at the end, and {size(use.peak_bytes)} allocated at the peak"
    return words


def other_figures(report: Report) -> Iterator[str]:
    """The lines that follow the devices'."""
    yield from _pools(report.pools)
    if report.file and report.file.figures:
        yield f"In the file: {_figures(report.file.figures)}"


def _pools(pools: list[WorkerPool]) -> Iterator[str]:
    if (workers := sum(pool.workers for pool in pools)) > 1:
        where = "one pool" if len(pools) == 1 else f"{len(pools):,} pools, one for each rank"
        peak = max(filter(None, (pool.peak_bytes for pool in pools)), default=None)
        words = f"{workers:,} child processes in {where}, the largest at {size(peak)}"
        pooled = sum(pool.pooled for pool in pools)
        yield words + f". To save room, {pooled:,} of them are only counted" * bool(pooled)


def _figures(figures: dict[str, int | None]) -> str:
    return " | ".join(
        f"{name.removesuffix('_bytes').replace('_', ' ')} "
        + (size(value) if value is None or name.endswith("_bytes") else f"{value:,}")
        for name, value in figures.items()
    )


def phase_row(use: PhaseUse) -> tuple[str, ...]:
    return (
        "  " * (len(use.path) - 1) + use.path[-1],
        use.device,
        size(use.peak_bytes),
        "exact" if use.exact else "sampled",
        f"{use.count:,}" if use.count else "unfinished",
        duration(use.duration_s) if use.count else "",
    )


def program_rows(programs: list[ProgramUse]) -> list[tuple[str, ...]]:
    functions = [use for use in programs if not use.operation]
    rows: list[tuple[str, ...]] = [
        (use.name, os.path.basename(use.defined_at or ""), *_program_figures([use]))
        for use in functions[:_PROGRAMS_SHOWN]
    ]
    if rest := functions[_PROGRAMS_SHOWN:]:
        rows.append((counted(len(rest), "more function"), "", *_program_figures(rest)))
    if operations := [use for use in programs if use.operation]:
        name = counted(len(operations), "single operation")
        rows.append((name, "", *_program_figures(operations)))
    return rows


def _program_figures(uses: list[ProgramUse]) -> tuple[str, str, str]:
    times_s = [use.compile_time_s for use in uses if use.compile_time_s is not None]
    sizes = [use.temp_bytes for use in uses if use.temp_bytes is not None]
    return (
        counted(sum(use.compilations for use in uses), "time"),
        duration(sum(times_s)) if times_s else "unknown",
        size(max(sizes, default=None)),
    )
