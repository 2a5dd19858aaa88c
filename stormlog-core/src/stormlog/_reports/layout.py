"""A report as blocks: in full for `analyze` and notebooks, and in short at the end of `run`."""

import os
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import attrs

from stormlog._analysis.ledger.accounts import Account, labelled
from stormlog._analysis.peak.devices import DeviceUse
from stormlog._analysis.report import Report
from stormlog._base.blocks import GAP, Block, Cell, Look, line, listing, more, table
from stormlog._base.text import counted, duration, size
from stormlog._model.inventory import with_source
from stormlog._model.peak import Peak
from stormlog._model.peak_blocks import is_notable, peak_blocks
from stormlog._model.records import HOST, Finding, Location
from stormlog._reports import peaks, words

T = TypeVar("T")

_FINDINGS_IN_SUMMARY, _DEVICES_IN_SUMMARY, _NOTES_IN_SUMMARY = 3, 3, 4
_FINDINGS_IN_BRIEF, _PHASES_IN_BRIEF = 12, 40
# Of each kind, accelerators and hosts. The JSON has them all.
_DEVICES_IN_REPORT = 8
_MOMENTS = 4
# Lines of a peak.
_LINES_IN_REPORT, _LINES_AFTER_FAILURE, _LINES_IN_SUMMARY = 12, 6, 4
# A finding's details stand below its title, which follows the badge.
_BELOW_TITLE = 10
_BADGES: dict[str, Look] = {"critical": "alarm", "high": "alarm", "medium": "warning"}


def report_blocks(
    report: Report, subtitles: Iterable[str] | None = None, *, is_brief: bool = False
) -> Iterator[Block]:
    """The subtitle is the job's command, unless others are given."""
    yield headline(report)
    yield from (
        line(text, "dim", 2) for text in ([report.command] if subtitles is None else subtitles)
    )
    report, shown = peaks.without_repeats(report)
    leading = 1 if peaks.explains_the_end(report) else 0
    for peak in shown[:leading]:
        yield from (GAP, *whole_peak(peak, report))
    findings = report.findings[: _FINDINGS_IN_BRIEF if is_brief else None]
    for finding in findings:
        yield from (GAP, *finding_blocks(finding))
    yield from more(report.findings, len(findings), "more finding", 2)
    for peak in filter(is_notable, shown[leading:]):
        yield from (GAP, *whole_peak(peak, report))
    yield GAP
    devices = _fullest(report.devices, lambda use: use.name, _DEVICES_IN_REPORT)
    yield from (line(words.device_line(use, report), indent=2) for use in devices)
    if left_out := len(report.devices) - len(devices):
        rest = counted(left_out, "less full device")
        yield line(f"and {rest}, which `stormlog analyze --format json` lists", "dim", 2)
    yield from (line(text, indent=2) for text in words.other_figures(report))
    names = [account.device for account in report.ledger]
    most = 0 if is_brief else 1 if left_out else _DEVICES_IN_REPORT
    for account in _fullest(report.ledger, lambda account: account.device, most):
        yield from (GAP, _breakdown(account, is_ambiguous=names.count(account.device) > 1))
    if phases := report.phases[: _PHASES_IN_BRIEF if is_brief else None]:
        yield from (GAP, table(words.PHASE_HEADINGS, map(words.phase_row, phases), 2))
        yield from more(report.phases, len(phases), "more phase", 2)
    if programs := words.program_rows(report.programs):
        yield from (GAP, table(words.PROGRAM_HEADINGS, programs, 2))
    if report.notes:
        yield from (GAP, *(line(note, "dim", 2) for note in report.notes))


def summary_blocks(report: Report, folder: Path) -> Iterator[Block]:
    yield from (GAP, headline(report), GAP)
    report, shown = peaks.without_repeats(report)
    if is_leading := peaks.explains_the_end(report):
        title = peaks.title(shown[0], report)
        yield from (
            *peak_blocks(shown[0], title, rows=_LINES_AFTER_FAILURE, remedies=3, indent=2),
            GAP,
        )
    alarms = words.alarms(report)
    for finding in alarms[:_FINDINGS_IN_SUMMARY]:
        yield from (*finding_blocks(finding), GAP)
    for block in more(alarms, _FINDINGS_IN_SUMMARY, "more finding", 2):
        yield from (block, GAP)
    for use in report.devices[:_DEVICES_IN_SUMMARY]:
        yield line(words.device_line(use, report), indent=2)
        yield from (line(text, indent=2 + _BELOW_TITLE) for text in _owners(use, report))
    if shown and not is_leading and is_notable(shown[0]):
        brief, title = (
            attrs.evolve(shown[0], location=None),
            peaks.title(shown[0], report, is_brief=True),
        )
        # A job that has other trouble is not told how to save memory.
        remedies = 0 if alarms else 1
        yield GAP
        yield from peak_blocks(
            brief, title, rows=_LINES_IN_SUMMARY, pieces=2, remedies=remedies, indent=2
        )
        yield from [GAP] if report.notes else ()
    yield from (line(note, "dim", 2) for note in report.notes[:_NOTES_IN_SUMMARY])
    yield GAP
    yield line(f"Full report: stormlog analyze {as_argument(folder)}", "command", 2)
    yield line(f"Next: stormlog report {as_argument(folder)}", "command", 2)


def whole_peak(peak: Peak, report: Report) -> Iterator[Block]:
    return peak_blocks(peak, peaks.title(peak, report), rows=_LINES_IN_REPORT, pieces=5, indent=2)


def headline(report: Report) -> Block:
    return line(f"Stormlog: {words.headline(report)}", "title")


def finding_blocks(
    finding: Finding, indent: int = 2, *, without: Collection[str] = ()
) -> Iterator[Block]:
    """`without` has the labels of details to leave out."""
    badge = Cell(f"{words.badge(finding):<8}", _BADGES.get(finding.severity, "dim"))
    yield listing([(badge, Cell(finding.title, "title"))], indent)
    details = (_detail(*each) for each in words.details(finding) if each.label not in without)
    yield listing(details, indent + _BELOW_TITLE)


def _detail(label: str, value: str | Location) -> tuple[Cell, Cell]:
    if isinstance(value, Location):
        return Cell(f"{label:<9}", "dim"), Cell(with_source(value), "code")
    return Cell(f"{label:<9}", "dim"), Cell(value, "code" if label == "held by" else "plain")


def as_argument(folder: Path) -> str:
    with suppress(ValueError, OSError):
        folder = folder.relative_to(os.getcwd())
    return shlex.quote(str(folder))


def _fullest(ordered: list[T], name: Callable[[T], str], most: int) -> list[T]:
    hosts = [each for each in ordered if name(each) == HOST]
    return [*[each for each in ordered if name(each) != HOST][:most], *hosts[:most]]


def _owners(use: DeviceUse, report: Report) -> Iterator[str]:
    """A line for whose the fullest device's memory was."""
    # Ranks may each call a different GPU "cuda:0".
    account = min(
        (account for account in report.ledger if account.device == use.name),
        key=lambda account: abs(account.at_peak.in_use - (use.peak_bytes or 0)),
        default=None,
    )
    if account and use is report.devices[0]:
        total = f", of the device's {size(account.total_bytes)}"
        is_told = account.total_bytes in (None, use.capacity_bytes)
        parts = (f"{label} {size(part)}" for label, part in labelled(account.at_peak).items())
        yield " | ".join(parts) + ("" if is_told else total)


def _breakdown(account: Account, *, is_ambiguous: bool) -> Block:
    last = len(account.over_time) - 1
    indices = sorted({round(last * (column + 1) / _MOMENTS) for column in range(_MOMENTS)})
    moments = {duration(account.over_time[i].time_s): account.over_time[i] for i in indices if last}
    columns = [labelled(entry) for entry in (account.at_peak, *moments.values())]
    rows = [(f"  {label}", *(size(c[label]) for c in columns)) for label in columns[0]]
    rows.append(("  total", *(size(sum(column.values())) for column in columns)))
    where = f" ({account.uuid or account.host})" if is_ambiguous else ""
    times = (f">At {time}" for time in ("the peak", *moments))
    return table((f"Breakdown of {account.device}{where}", *times), rows, 2)
