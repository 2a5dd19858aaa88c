"""A comparison as the terminal shows it."""

from collections.abc import Iterator

from rich.console import Group, RenderableType

from stormlog._analysis.diff.comparison import Diff
from stormlog._reports import diff as wording
from stormlog._reports.terminal import console, table, text

_STYLES = {"PASSED": "bold green", "FAILED": "bold red", "UNDECIDED": "bold yellow"}


def print_diff(diff: Diff) -> None:
    console().print(Group(*_parts(diff)))


def _parts(diff: Diff) -> Iterator[RenderableType]:
    yield text(f"Stormlog: {wording.headline(diff)}", "bold")
    sides = [
        (text(label, "dim"), side.path, wording.course(side), text(side.command or "", "dim"))
        for label, side in (("before", diff.before), ("after", diff.after))
    ]
    yield table(("",) * 4, sides).indented(2)
    remarks = (("Not comparable", "bold yellow", diff.reasons), ("Notes", "bold", diff.notes))
    for title, style, sentences in remarks:
        if sentences:
            yield from ("", text(f"  {title}", style))
            yield table(("",), [(sentence,) for sentence in sentences]).indented(4)
    for title, findings, more in wording.finding_groups(diff):
        yield from ("", text(f"  {title}", "bold"))
        for finding in findings:
            yield table(("", ""), [(f"{wording.badge(finding):<8}", finding.title)]).indented(4)
            details = wording.details(finding, with_advice=finding in diff.findings.new)
            if rows := [(text(f"{label:<7}", "dim"), value) for label, value in details]:
                yield table(("", ""), rows).indented(14)
        if more:
            yield text(f"    {more}", "dim")
    if not any(wording.finding_groups(diff)):
        yield from ("", text("  Neither run has a finding."))
    for each in wording.tables(diff):
        yield from ("", table(each.headers, each.rows).indented(2))
        if each.footnote:
            yield text(f"  {each.footnote}", "dim")
    # Last, where a CI log is read from.
    if verdict := wording.verdict(diff):
        yield ""
        yield table(("", ""), [(text(verdict[0], _STYLES[verdict[0]]), verdict[1])]).indented(2)
