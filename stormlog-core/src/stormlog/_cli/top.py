"""`stormlog top`."""

import os
import sys
from functools import partial
from typing import Annotated

import typer

from stormlog._analysis.accept import rules
from stormlog._base.errors import StormlogError
from stormlog._base.lazy import check_installed
from stormlog._cli.options import AcceptOption, ColumnsOption, MoreRecordings, RecordingArgument
from stormlog._cli.progress import progress
from stormlog._plugins.discovery import discover
from stormlog._plugins.load import load as load_recording

_ON_SCREEN_S = 1.0
_IN_LINES_S = 5.0
_REFRESH_RANGE_S = 0.25, 3600.0


def top(
    path: RecordingArgument,
    more: MoreRecordings = None,
    once: Annotated[bool, typer.Option("--once", help="Print one view, and exit.")] = False,
    refresh: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help=f"The least time between updates. By default {_ON_SCREEN_S:g},"
            f" or {_IN_LINES_S:g} with no terminal.",
        ),
    ] = None,
    accept: AcceptOption = None,
    columns: ColumnsOption = None,
) -> None:
    """Follow a recording as it grows: devices, ranks, processes and findings."""
    least_s, most_s = _REFRESH_RANGE_S
    if refresh is not None and not least_s <= refresh <= most_s:
        raise StormlogError(f"--refresh takes {least_s:g} to {most_s:g} seconds, not {refresh:g}.")
    on_screen = not once and _has_terminal()
    if on_screen:
        try:
            check_installed("textual")
        except ModuleNotFoundError as error:
            raise StormlogError(f"{error} `stormlog top | cat` works without it.") from None
    # Its idle threads would spin on every core, for no linear algebra.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from stormlog._analysis.live.follow import Follower
    from stormlog._analysis.report import build_report
    from stormlog._cli.live.lines import print_view, print_views

    load = partial(load_recording, path, *(more or ()), columns=columns)
    analyze = partial(build_report, plugins=discover(), accepted=rules(accept or ()))
    with progress(f"Reading {path}"):
        follower = Follower([path, *(more or ())], load, analyze)
    if on_screen:
        from stormlog._cli.live.screen import show

        show(follower, refresh or _ON_SCREEN_S)
    elif once:
        print_view(follower.first)
    else:
        print_views(follower, refresh or _IN_LINES_S)


def _has_terminal() -> bool:
    is_dumb = os.environ.get("TERM", "").lower() in ("dumb", "unknown")
    return not is_dumb and all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout))
