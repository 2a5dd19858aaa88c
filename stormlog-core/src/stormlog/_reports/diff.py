"""A comparison in words and rows, as both the terminal and Markdown show it."""

from collections.abc import Iterator
from typing import NamedTuple

import attrs

from stormlog._analysis.diff.comparison import Diff, Side
from stormlog._analysis.diff.figures import Change
from stormlog._analysis.ledger.ledger import LABELS
from stormlog._base.text import counted, duration, size
from stormlog._model.records import HOST, Finding

_MOST_ROWS = 10
_REST = "which --format json lists"


class Table(NamedTuple):
    # One that starts with ">" is over figures.
    headers: tuple[str, ...]
    rows: list[tuple[str, ...]]
    # The names in its first column are the user's own.
    is_users: bool
    footnote: str


def headline(diff: Diff) -> str:
    was, now, rise = diff.before, diff.after, diff.peak.change_bytes
    if rise is None:
        return f"the peak was {_peak(was)}, and is {_peak(now)}"
    if not rise:
        return f"the peak is unchanged at {_peak(now)}"
    how = "rose" if rise > 0 else "fell"
    figures = f"from {size(was.peak_bytes)} to {size(now.peak_bytes)}{_percent(diff.peak)}"
    return f"the peak on {now.device} {how} {figures}"


def _peak(side: Side) -> str:
    return f"{size(side.peak_bytes)} on {side.device}" if side.device else "unknown"


def _percent(change: Change) -> str:
    return "" if change.change_percent is None else f" ({change.change_percent:+,.1f}%)"


def course(side: Side) -> str:
    parts = (
        side.format,
        "out of memory" if side.status == "oom" else side.status,
        duration(side.duration_s) if side.duration_s else None,
        counted(side.steps, "step") if side.steps else None,
    )
    return ", ".join(filter(None, parts))


def verdict(diff: Diff) -> tuple[str, str] | None:
    if not (gate := diff.gate):
        return None
    doubt = gate.result == "passed" and not diff.comparable
    return gate.result.upper(), gate.reason + " But the runs are not comparable." * doubt


def finding_groups(diff: Diff) -> Iterator[tuple[str, list[Finding], str]]:
    """Each group's title, its most important findings, and a word on the rest."""
    found = diff.findings
    # A run that stopped early may just not have come to the fault.
    is_whole = diff.after.peak_bytes is not None and diff.after.status in (None, "completed")
    groups = {
        "New findings": found.new,
        "Resolved findings" if is_whole else "Findings not seen again": found.resolved,
        "Remaining findings": found.remaining,
    }
    for title, findings in groups.items():
        shown, rest = findings[:_MOST_ROWS], findings[_MOST_ROWS:]
        if shown:
            yield title, shown, f"And {len(rest):,} more, {_REST}." if rest else ""


def badge(finding: Finding) -> str:
    return "ACCEPTED" if finding.accepted else finding.severity.upper()


def details(finding: Finding, *, with_advice: bool) -> Iterator[tuple[str, str]]:
    if finding.holder:
        yield "held by", finding.holder
    if place := finding.location:
        yield "at", f"{place}   {place.source or ''}".rstrip()
    if with_advice and finding.advice:
        yield "fix", finding.advice


def tables(diff: Diff) -> Iterator[Table]:
    # On the host, the job's one part is the device's own row.
    ledger = [attrs.evolve(c, name=LABELS[c.name]) for c in diff.ledger if c.device != HOST]
    sections = (
        ("Device", diff.devices, "not seen", ""),
        ("Phase", diff.phases, "not seen", "sampled"),
        ("Ledger at the peak", ledger, "unknown", ""),
        ("Category", diff.roles, "not seen", "partly counted"),
        ("Holder", diff.holders, "not seen", "partly counted"),
    )
    for title, changes, absent, doubt in sections:
        shown, rest = changes[:_MOST_ROWS], changes[_MOST_ROWS:]
        has_device = changes is not diff.devices
        rows = [
            (c.name, *[c.device or ""] * has_device, *_figures(c, absent), doubt * c.approximate)
            for c in shown
        ]
        notes = [f"And {counted(len(rest), 'smaller change')}, {_REST}."] if rest else []
        if changes is diff.holders and any(c.change_bytes is None for c in shown):
            notes.append("Only a run's largest holders are counted, and in a small run none are.")
        if rows:
            headers = (title, *["Device"] * has_device, ">Before", ">After", ">Change", "")
            yield Table(headers, rows, title in ("Phase", "Holder"), " ".join(notes))


def _figures(change: Change, absent: str) -> Iterator[str]:
    for count in (change.before_bytes, change.after_bytes):
        yield absent if count is None else size(count)
    if rise := change.change_bytes:
        yield f"{'+' * (rise > 0)}{size(rise)}{_percent(change)}"
    else:
        yield "" if rise is None else "none"
