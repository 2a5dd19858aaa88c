"""A report as people read it: in full for `analyze`, and in short at the end of `run`."""

import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from rich.console import Group, RenderableType

from stormlog._analysis.devices import DeviceUse
from stormlog._analysis.peaks import PeakContents
from stormlog._analysis.ranks.names import ranks_named
from stormlog._analysis.report import Report
from stormlog._analysis.upkeep import WorkerPool
from stormlog._cli.console import console, table, text
from stormlog._cli.ledger import ledger_line, ledger_table
from stormlog._cli.programs import programs_table
from stormlog._inventory import role_bytes, table_lines
from stormlog._records import HOST, Finding, Location
from stormlog._text import counted, duration, size

T = TypeVar("T")

_FINDINGS_IN_SUMMARY = 3
_DEVICES_IN_SUMMARY = 3
_NOTES_IN_SUMMARY = 4
# Of each kind, accelerators and hosts. The JSON has them all.
_DEVICES_IN_REPORT = 8
_STYLES = {"critical": "bold red", "high": "bold red", "medium": "bold yellow"}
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
    "recompilation": "called at",
    "oom": "failed at",
    "holder": "made at",
}


def print_report(report: Report) -> None:
    parts = [_headline(report), text(f"  {report.command}", "dim"), ""]
    for finding in report.findings:
        parts += [*_finding(finding), ""]
    is_dump = report.file and report.file.dump
    shown = _fullest(report.devices, lambda use: use.name, _DEVICES_IN_REPORT)
    parts += (_dumped_device(use) if is_dump else _device(use, report) for use in shown)
    if more := len(report.devices) - len(shown):
        parts.append(text(f"  and {counted(more, 'less full device')}, which --format json lists"))
    parts += _pools(report.pools)
    if report.file and report.file.figures:
        parts.append(text(f"  In the file: {_figures(report.file.figures)}"))
    names = [account.device for account in report.ledger]
    for account in _fullest(report.ledger, lambda a: a.device, 1 if more else _DEVICES_IN_REPORT):
        parts += ["", ledger_table(account, is_ambiguous=names.count(account.device) > 1)]
    for peak in report.at_peak:
        parts += ["", *(text(f"  {line}") for line in table_lines(peak.contents, _when(peak)))]
    if report.phases:
        rows = [
            (
                "  " * (len(use.path) - 1) + use.path[-1],
                use.device,
                size(use.peak_bytes),
                "exact" if use.exact else "sampled",
                f"{use.count:,}" if use.count else "unfinished",
                duration(use.duration_s) if use.count else "",
            )
            for use in report.phases
        ]
        parts += ["", table(("Phase", "Device", ">Peak", "", ">Runs", ">Time"), rows).indented(2)]
    parts += programs_table(report.programs)
    if report.notes:
        parts += ["", _notes(report.notes)]
    console().print(Group(*parts))


def render_summary(report: Report, path: Path) -> str:
    worth_telling = [finding for finding in report.findings if finding.severity != "info"]
    # The out-of-memory finding tells those.
    worth_telling = [f for f in worth_telling if not f.evidence.get("led_to_oom")]
    parts = ["", _headline(report), ""]
    for finding in worth_telling[:_FINDINGS_IN_SUMMARY]:
        parts += [*_finding(finding), ""]
    if more := worth_telling[_FINDINGS_IN_SUMMARY:]:
        parts += [text(f"  and {counted(len(more), 'more finding')}"), ""]
    for use in report.devices[:_DEVICES_IN_SUMMARY]:
        parts.append(_device(use, report))
        if use is report.devices[0]:
            parts += ledger_line(report.ledger, use)
        parts += [_roles(p) for p in report.at_peak if _is_worth_a_line(p, use)]
    if report.notes:
        parts.append(_notes(report.notes[:_NOTES_IN_SUMMARY]))
    target = console(stderr=True)
    with target.capture() as captured:
        target.print(Group(*parts, ""))
        # Unwrapped, so that it can be copied.
        command = f"stormlog analyze {shlex.quote(_nearby(str(path)))}"
        target.print(text(f"  Full report: {command}", "dim"), soft_wrap=True)
    return captured.get()


def _fullest(ordered: list[T], name: Callable[[T], str], most: int) -> list[T]:
    hosts = [each for each in ordered if name(each) == HOST]
    return [*[each for each in ordered if name(each) != HOST][:most], *hosts[:most]]


def _nearby(path: str) -> str:
    try:
        return str(Path(path).relative_to(os.getcwd()))
    except (ValueError, OSError):
        return path


def _headline(report: Report) -> RenderableType:
    if report.file or not report.status:
        return text(f"Stormlog: {_file_headline(report)}", "bold")
    words = f"Stormlog: {_STATUS[report.status]} {duration(report.duration_s)}"
    if report.steps:
        words += f" and {counted(report.steps, 'step')}"
    if ranks := report.ranks:
        count = len({member.process.rank for member in ranks.members})
        words += f", on {counted(count, 'rank')}"
        words += f" and {len(ranks.hosts):,} hosts" if len(ranks.hosts) > 1 else ""
    if report.status == "failed" and report.exit_code is not None:
        words += f", with exit code {report.exit_code}"
    if report.status == "completed" and all(f.severity == "info" for f in report.findings):
        accepted = sum(finding.accepted for finding in report.findings)
        words += f". No memory problem found{f' but {accepted} accepted' if accepted else ''}"
    return text(words, "bold")


def _file_headline(report: Report) -> str:
    words = report.file.format if report.file else "recording"
    if report.file and report.file.partial:
        words += ", partial"
    if report.duration_s:
        words += f", covering {duration(report.duration_s)}"
    return f"out of memory ({words})" if report.status == "oom" else words


def _finding(finding: Finding) -> Iterator[RenderableType]:
    badge = text(
        f"{'ACCEPTED' if finding.accepted else finding.severity.upper():<8}",
        _STYLES.get(finding.severity, "dim"),
    )
    yield table(("", ""), [(badge, text(finding.title, "bold"))]).indented(2)
    process = finding.process
    notable = process and (process.role == "child" or process.rank is not None)
    workers = finding.evidence.get("workers")
    others = f", and {workers - 1:,} more like it" if isinstance(workers, int) else ""
    ranks = finding.evidence.get("ranks") if "ranks_bytes" in finding.evidence else None
    others += f", the worst of {ranks_named(ranks)}" if ranks and len(ranks) > 1 else ""
    details = [
        ("in", f"{process}{others}" if notable else None),
        ("held by", finding.holder),
        *_lines(finding),
        ("why", finding.why),
        ("fix", finding.advice),
        ("kept", ", ".join(finding.evidence.get("files", ())) if finding.kind == "oom" else None),
    ]
    if rows := [(text(f"{label:<9}", "dim"), value) for label, value in details if value]:
        yield table(("", ""), rows).indented(12)


def _lines(finding: Finding) -> Iterator[tuple[str, str]]:
    growth = finding.evidence.get("growth") if finding.kind == "oom" else None
    grows_at = Location(**growth["location"]) if growth and growth["location"] else None
    if grows_at:
        yield "grows at", _line(grows_at)
    # The kernel does not say where the process was when it killed it.
    label = "last at" if "oom_kills" in finding.evidence else _LOCATION_LABELS.get(finding.kind)
    if finding.location and finding.location != grows_at:
        yield label or "at", _line(finding.location)


def _line(location: Location) -> str:
    return f"{location}   {location.source or ''}"


def _device(use: DeviceUse, report: Report) -> RenderableType:
    where = f" ({use.host})" if use.host and report.ranks and len(report.ranks.hosts) > 1 else ""
    words = f"  {use.name}{where} at the peak: {size(use.peak_bytes)}"
    if use.capacity_bytes:
        words += f" of {size(use.capacity_bytes)}"
    if use.reserved_bytes:
        words += f" (its allocator reserved up to {size(use.reserved_bytes)})"
    return text(words)


def _pools(pools: list[WorkerPool]) -> Iterator[RenderableType]:
    if (workers := sum(pool.workers for pool in pools)) > 1:
        where = "one pool" if len(pools) == 1 else f"{len(pools):,} pools, one for each rank"
        peak = max(filter(None, (pool.peak_bytes for pool in pools)), default=None)
        words = f"  {workers:,} child processes in {where}, the largest at {size(peak)}"
        pooled = sum(pool.pooled for pool in pools)
        yield text(words + f". Of {pooled:,}, only this count is kept" * bool(pooled))


def _dumped_device(use: DeviceUse) -> RenderableType:
    levels = {"allocated": use.allocated_bytes, "reserved": use.reserved_bytes}
    known = [f"{size(level)} {name}" for name, level in levels.items() if level is not None]
    words = f"  {use.name}: {', '.join(known)}"
    if use.capacity_bytes:
        words += f" of {size(use.capacity_bytes)}"
    if use.peak_bytes != use.allocated_bytes:
        words += f" at the end, and {size(use.peak_bytes)} allocated at the peak"
    return text(words)


def _figures(figures: dict[str, int]) -> str:
    return " | ".join(
        f"{name.removesuffix('_bytes').replace('_', ' ')} "
        + (size(value) if name.endswith("_bytes") else f"{value:,}")
        for name, value in figures.items()
    )


def _when(peak: PeakContents) -> str:
    used, process = peak.contents.used_bytes, peak.process
    share = f"at {min(used / peak.peak_bytes, 1):.0%} of" if used and peak.peak_bytes else "near"
    notable = process and (process.role == "child" or process.rank is not None)
    return f"{share} the peak{f' of {process}' if notable else ''}"


def _is_worth_a_line(peak: PeakContents, use: DeviceUse) -> bool:
    in_arrays = sum(peak.contents.roles.values())
    return peak.contents.device == use.name and in_arrays >= 0.1 * (use.peak_bytes or 1)


def _roles(peak: PeakContents) -> RenderableType:
    roles = " | ".join(f"{role} {size(part)}" for role, part in role_bytes(peak.contents).items())
    return table(("",), [(f"{_when(peak)}: {roles}",)]).indented(12)


def _notes(notes: list[str]) -> RenderableType:
    return table(("",), [(text(note, "dim"),) for note in notes]).indented(2)
