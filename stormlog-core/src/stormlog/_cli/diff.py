"""`stormlog diff`."""

import json
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from stormlog._analysis.report import analyze as analyze_recording
from stormlog._base.errors import StormlogError
from stormlog._cli.options import AcceptOption, ColumnsOption
from stormlog._cli.progress import progress
from stormlog._plugins.load import load


class DiffFormat(str, Enum):
    text = "text"
    json = "json"
    markdown = "markdown"


def diff(
    before: Annotated[
        Path,
        typer.Argument(
            metavar="BEFORE", help="A recording, or a file that a reader knows.", readable=False
        ),
    ],
    after: Annotated[
        Path, typer.Argument(metavar="AFTER", help="The run to compare with it.", readable=False)
    ],
    max_increase: Annotated[
        str | None,
        typer.Option(
            metavar="LIMIT",
            help="Exit 1 if the peak rose by more than this, such as 10% or 500MiB.",
        ),
    ] = None,
    output_format: Annotated[
        DiffFormat, typer.Option("--format", help="How to print the result.")
    ] = DiffFormat.text,
    accept: AcceptOption = None,
    columns: ColumnsOption = None,
) -> None:
    """Say what changed between two runs, and fail if the peak rose too much."""
    from stormlog._analysis.diff.comparison import compare
    from stormlog._analysis.diff.gate import parse_limit
    from stormlog._analysis.diff.run import Run
    from stormlog._reports.diff_text import print_diff
    from stormlog._reports.markdown import markdown
    from stormlog._reports.terminal import console

    limit = None if max_increase is None else parse_limit(max_increase)
    if str(before) == str(after) == "-":
        raise StormlogError("Only one of BEFORE and AFTER can be standard input.")
    runs = []
    for path in (before, after):
        with progress(f"Reading {path}"):
            recording = load(path, columns=columns)
            report = analyze_recording(recording, accept=accept or ())
        runs.append(Run(path=str(path), recording=recording, report=report))
    result = compare(runs[0], runs[1], limit)
    if output_format is DiffFormat.json:
        print(json.dumps(result.to_dict(), indent=2))
    elif output_format is DiffFormat.markdown:
        console().out(markdown(result))
    else:
        print_diff(result)
    if result.gate and result.gate.result == "undecided":
        raise StormlogError(f"Cannot hold AFTER to --max-increase. {result.gate.reason}")
    if result.gate and result.gate.result == "failed":
        raise typer.Exit(1)
