"""The table of compiled programs in `stormlog analyze`."""

import os
from collections.abc import Iterator

from rich.console import RenderableType

from stormlog._analysis.programs import ProgramUse
from stormlog._cli.console import table, text
from stormlog._text import counted, duration, size

_ROWS_SHOWN = 30


def programs_table(programs: list[ProgramUse]) -> Iterator[RenderableType]:
    functions = [use for use in programs if not use.operation]
    rows = [
        (use.name, os.path.basename(use.defined_at or ""), *_figures([use]))
        for use in functions[:_ROWS_SHOWN]
    ]
    if rest := functions[_ROWS_SHOWN:]:
        rows.append((counted(len(rest), "more function"), "", *_figures(rest)))
    if operations := [use for use in programs if use.operation]:
        rows.append((counted(len(operations), "single operation"), "", *_figures(operations)))
    if rows:
        yield text("")
        headings = ("Compiled program", "", ">Compiled", ">Compile time", ">Temporaries")
        yield table(headings, rows).indented(2)


def _figures(uses: list[ProgramUse]) -> tuple[str, str, str]:
    times_s = [use.compile_time_s for use in uses if use.compile_time_s is not None]
    sizes = [use.temp_bytes for use in uses if use.temp_bytes is not None]
    return (
        counted(sum(use.compilations for use in uses), "time"),
        duration(sum(times_s)) if times_s else "unknown",
        size(max(sizes, default=None)),
    )
