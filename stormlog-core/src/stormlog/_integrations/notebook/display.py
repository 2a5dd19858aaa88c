"""Results as a notebook shows them."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from stormlog._analysis.report import Report
from stormlog._base.blocks import (
    Bar,
    Block,
    Line,
    Look,
    Table,
    Words,
    to_html,
    to_text,
)
from stormlog._base.display import Displayed
from stormlog._base.text import counted, size
from stormlog._capture.inspection import Inventory
from stormlog._model.estimate import Estimate, Part, largest_parts
from stormlog._model.inventory import (
    bound_sign,
    census_caveats,
    holder_name,
    holder_summary,
    role_bytes,
)
from stormlog._model.observations import DeviceContents
from stormlog._model.records import HOST, Finding, Location
from stormlog._reports import words

_MOST_FINDINGS, _MOST_DEVICES, _MOST_PHASES = 12, 9, 40
_BADGES: dict[str, Look] = {"critical": "alarm", "high": "alarm", "medium": "warning"}


@attrs.frozen(repr=False)
class CellReport(Displayed):
    """What `%%stormlog` says after the cell."""

    report: Report
    folder: Path
    changes: Sequence[str]


def changes(before: Mapping[str, float], after: Mapping[str, float]) -> list[str]:
    """A line for each device, accelerators first."""
    return [
        f"{device}: {size(before[device])} before, {size(after[device])} now"
        if device in before
        else f"{device}: {size(after[device])} now"
        for device in sorted(after, key=lambda name: (name == HOST, name))
    ]


def as_html(result: Displayed) -> str:
    return to_html(_blocks(result))


def as_text(result: Displayed) -> str:
    return to_text(_blocks(result))


def _blocks(result: Displayed) -> Iterator[Block]:
    match result:
        case Finding():
            yield from _finding(result)
        case Inventory():
            for contents in result.devices:
                yield from _contents(contents, "now")
            yield from (Line([Words(note)], starts_paragraph=True) for note in result.notes)
        case Estimate():
            yield from _estimate(result)
        case Report():
            yield from _report(result, [Words(result.command, "dim")])
        case CellReport():
            yield from _report(result.report, map(Words, result.changes))
            command = f"stormlog report {shlex.quote(_nearby(result.folder))}"
            yield Line([Words("The timeline:", "dim"), Words(command, "code")], True)


def _nearby(folder: Path) -> str:
    is_near = folder.is_relative_to(os.getcwd())
    return str(folder.relative_to(os.getcwd()) if is_near else folder)


def _title(text: str) -> Line:
    return Line([Words(text, "title")], starts_paragraph=True)


def _asides(sentences: Iterable[str]) -> Iterator[Line]:
    return (Line([Words(text, "dim")], not index) for index, text in enumerate(sentences))


def _more(things: Sequence[object], shown: int, noun: str) -> Iterator[Line]:
    if len(things) > shown:
        yield Line([Words(f"and {counted(len(things) - shown, f'more {noun}')}", "dim")])


def _report(report: Report, subtitles: Iterable[Words]) -> Iterator[Block]:
    yield _title(f"Stormlog: {words.headline(report)}")
    yield from (Line([subtitle]) for subtitle in subtitles)
    for finding in report.findings[:_MOST_FINDINGS]:
        yield from _finding(finding)
    yield from _more(report.findings, _MOST_FINDINGS, "finding")
    figures = [words.device_line(use, report) for use in report.devices[:_MOST_DEVICES]]
    yield from (Line([Words(text)], not index) for index, text in enumerate(figures))
    yield from _more(report.devices, _MOST_DEVICES, "device")
    yield from (Line([Words(text)]) for text in words.other_figures(report))
    for peak in report.at_peak[:_MOST_DEVICES]:
        yield from _contents(peak.contents, words.census_moment(peak))
    phases = [words.phase_row(use) for use in report.phases[:_MOST_PHASES]]
    yield from _listing(words.PHASE_HEADINGS, phases)
    yield from _more(report.phases, _MOST_PHASES, "phase")
    yield from _listing(words.PROGRAM_HEADINGS, words.program_rows(report.programs))
    yield from _asides(report.notes)


def _listing(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[Block]:
    if rows:
        looks: list[Look] = ["figure" if h.startswith(">") else "plain" for h in headings]
        first = [heading.lstrip(">") for heading in headings]
        yield Line([], starts_paragraph=True)
        yield Table([list(map(Words, row, looks)) for row in (first, *rows)], has_headings=True)


def _finding(finding: Finding) -> Iterator[Block]:
    badge = Words(words.badge(finding), _BADGES.get(finding.severity, "dim"))
    yield Line([badge, Words(finding.title, "title")], starts_paragraph=True)
    yield Table(
        [
            [Words(label, "dim"), Words(value, "code" if label == "held by" else "plain")]
            if isinstance(value, str)
            else [Words(label, "dim"), _source(value)]
            for label, value in words.details(finding)
        ]
    )


def _source(location: Location | None) -> Words:
    return Words(f"{location}   {location.source or ''}" if location else "", "code")


def _amount(count: int, whole: float, sign: str = "") -> tuple[Words, Bar]:
    return Words(f"{sign}{size(count)}", "figure"), Bar(count / max(whole, 1))


def _contents(contents: DeviceContents, when: str) -> Iterator[Block]:
    used = "" if contents.used_bytes is None else f": {size(contents.used_bytes)}"
    yield _title(f"{contents.device} {when}{used}")
    roles = role_bytes(contents)
    whole = max([sum(roles.values()), *(holder.bytes for holder in contents.holders)])
    yield Line([Words(" | ".join(f"{role} {size(part)}" for role, part in roles.items()))])
    yield Table(
        [
            [
                *_amount(holder.bytes, whole, bound_sign(holder)),
                Words(holder_name(holder), "code"),
                Words(holder_summary(holder), "dim"),
            ]
            for holder in contents.holders
        ]
    )
    yield from _asides(census_caveats(contents))


def _estimate(estimate: Estimate) -> Iterator[Block]:
    def table(parts: Iterable[Part]) -> Table:
        peak = estimate.peak_bytes
        return Table([[*_amount(p.bytes, peak), Words(p.name), _source(p.location)] for p in parts])

    yield _title(estimate._headline())
    yield table(Part(name=name, bytes=part) for name, part in estimate.categories.items() if part)
    for title, parts in estimate.sections():
        if shown := largest_parts(parts):
            yield _title(title)
            yield table(shown)
            yield from _more(parts, len(shown), "part")
    yield from _asides(estimate.notes)
