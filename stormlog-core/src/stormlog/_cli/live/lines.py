"""For a pipe or a log: the tables at the start and at the end, and a line for each update."""

from datetime import timedelta

from stormlog._analysis.live.follow import Follower, View
from stormlog._base.blocks import GAP, line
from stormlog._base.text import size
from stormlog._cli.live.tables import device_name, findings, heading, tables
from stormlog._cli.pipes import reader_has_left
from stormlog._model.records import HOST, Finding
from stormlog._reports.layout import finding_blocks
from stormlog._reports.terminal import console, print_blocks, text

_WIDTH = 100
_MOST_ROWS = 16


def print_view(view: View) -> None:
    target = console()
    width = min(target.width, _WIDTH)
    print_blocks(heading(view))
    for name, table in tables(view).items():
        if table:
            target.print()
            target.print(table.header(width), style="bold")
            for index in range(min(len(table), _MOST_ROWS)):
                target.print(table.line(index, width, ascii_only=target.options.ascii_only))
            if len(table) > _MOST_ROWS:
                target.print(text(f"and {len(table) - _MOST_ROWS:,} more {name}", "dim"))
    print_blocks([GAP, line("Findings", "title"), *findings(view), GAP])


def print_views(follower: Follower, refresh_s: float) -> None:
    print_view(follower.first)
    target, told = console(), set(map(_identity, follower.first.report.findings))
    views = follower.views(refresh_s)
    while not reader_has_left() and (view := next(views, None)):
        if not view.is_live:
            target.print()
            print_view(view)
            return
        target.print(text(_update(view)), soft_wrap=True)
        for finding in view.report.findings:
            if _identity(finding) not in told:
                told.add(_identity(finding))
                print_blocks(finding_blocks(finding))


def _identity(finding: Finding) -> object:
    """Its title and bytes change with each analysis. A holder or a line that is found is news."""
    what = finding.kind, finding.severity, finding.subject, finding.holder, finding.location
    return *what, finding.device, finding.process


def _update(view: View) -> str:
    """It has the fullest accelerator and the fullest host."""
    parts = [str(timedelta(seconds=round(view.report.duration_s)))]
    for on_host in (False, True):
        gauges = [g for g in view.devices if (g.name == HOST) == on_host and not g.state]
        if gauge := max(gauges, key=lambda g: (not g.is_whole, g.level.last), default=None):
            capacity = f" of {size(gauge.capacity_bytes)}" if gauge.capacity_bytes else ""
            parts.append(f"{device_name(gauge)} {size(gauge.level.last)}{capacity}")
    if view.report.steps:
        parts.append(f"step {view.report.steps:,}")
    return " | ".join(parts)
