"""A report as people read it: in full for `analyze`, and in short at the end of `run`."""

import os
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from rich.console import Group, RenderableType

from stormlog._analysis.peak.contents import PeakContents
from stormlog._analysis.peak.devices import DeviceUse
from stormlog._analysis.report import Report
from stormlog._base.text import counted, size
from stormlog._model.inventory import role_bytes, table_lines
from stormlog._model.records import HOST, Finding, Location
from stormlog._reports import words
from stormlog._reports.ledger import ledger_line, ledger_table
from stormlog._reports.terminal import console, table, text

T = TypeVar("T")

_FINDINGS_IN_SUMMARY = 3
_DEVICES_IN_SUMMARY = 3
_NOTES_IN_SUMMARY = 4
# Of each kind, accelerators and hosts. The JSON has them all.
_DEVICES_IN_REPORT = 8
_STYLES = {"critical": "bold red", "high": "bold red", "medium": "bold yellow"}


def print_report(report: Report) -> None:
    parts = [_headline(report), text(f"  {report.command}", "dim"), ""]
    for finding in report.findings:
        parts += [*finding_rows(finding), ""]
    shown = _fullest(report.devices, lambda use: use.name, _DEVICES_IN_REPORT)
    parts += (text(f"  {words.device_line(use, report)}") for use in shown)
    if more := len(report.devices) - len(shown):
        parts.append(text(f"  and {counted(more, 'less full device')}, which --format json lists"))
    parts += (text(f"  {line}") for line in words.other_figures(report))
    names = [account.device for account in report.ledger]
    for account in _fullest(report.ledger, lambda a: a.device, 1 if more else _DEVICES_IN_REPORT):
        parts += ["", ledger_table(account, is_ambiguous=names.count(account.device) > 1)]
    for peak in report.at_peak:
        lines = table_lines(peak.contents, words.census_moment(peak))
        parts += ["", *(text(f"  {line}") for line in lines)]
    if report.phases:
        parts += ["", table(words.PHASE_HEADINGS, map(words.phase_row, report.phases)).indented(2)]
    if programs := words.program_rows(report.programs):
        parts += ["", table(words.PROGRAM_HEADINGS, programs).indented(2)]
    if report.notes:
        parts += ["", _notes(report.notes)]
    console().print(Group(*parts))


def render_summary(report: Report, path: Path) -> str:
    worth_telling = [finding for finding in report.findings if finding.severity != "info"]
    # The out-of-memory finding tells those.
    worth_telling = [f for f in worth_telling if not f.evidence.get("led_to_oom")]
    parts = ["", _headline(report), ""]
    for finding in worth_telling[:_FINDINGS_IN_SUMMARY]:
        parts += [*finding_rows(finding), ""]
    if more := worth_telling[_FINDINGS_IN_SUMMARY:]:
        parts += [text(f"  and {counted(len(more), 'more finding')}"), ""]
    for use in report.devices[:_DEVICES_IN_SUMMARY]:
        parts.append(text(f"  {words.device_line(use, report)}"))
        if use is report.devices[0]:
            parts += ledger_line(report.ledger, use)
        parts += [_roles(p) for p in report.at_peak if _is_worth_a_line(p, use)]
    if report.notes:
        parts.append(_notes(report.notes[:_NOTES_IN_SUMMARY]))
    target = console(stderr=True)
    with target.capture() as captured:
        target.print(Group(*parts, ""))
        # Unwrapped, so that they can be copied.
        folder = shlex.quote(_nearby(str(path)))
        target.print(text(f"  Full report: stormlog analyze {folder}", "dim"), soft_wrap=True)
        target.print(text(f"  Next: stormlog report {folder}", "dim"), soft_wrap=True)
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
    return text(f"Stormlog: {words.headline(report)}", "bold")


def finding_rows(finding: Finding) -> Iterator[RenderableType]:
    badge = text(f"{words.badge(finding):<8}", _STYLES.get(finding.severity, "dim"))
    yield table(("", ""), [(badge, text(finding.title, "bold"))]).indented(2)
    rows = [(text(f"{label:<9}", "dim"), _line(value)) for label, value in words.details(finding)]
    if rows:
        yield table(("", ""), rows).indented(12)


def _line(value: str | Location) -> str:
    return f"{value}   {value.source or ''}" if isinstance(value, Location) else value


def _is_worth_a_line(peak: PeakContents, use: DeviceUse) -> bool:
    in_arrays = sum(peak.contents.roles.values())
    return peak.contents.device == use.name and in_arrays >= 0.1 * (use.peak_bytes or 1)


def _roles(peak: PeakContents) -> RenderableType:
    roles = " | ".join(f"{role} {size(part)}" for role, part in role_bytes(peak.contents).items())
    return table(("",), [(f"{words.census_moment(peak)}: {roles}",)]).indented(12)


def _notes(notes: list[str]) -> RenderableType:
    return table(("",), [(text(note, "dim"),) for note in notes]).indented(2)
