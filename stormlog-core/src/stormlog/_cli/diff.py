"""`stormlog diff`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from stormlog._analysis.diff.comparison import compare
from stormlog._analysis.diff.gate import parse_limit
from stormlog._analysis.diff.run import Run
from stormlog._base.errors import StormlogError
from stormlog._cli.analyze import analysed
from stormlog._cli.options import AcceptOption, ColumnsOption, print_result
from stormlog._reports.diff import diff_blocks
from stormlog._reports.markdown import to_markdown
from stormlog._reports.terminal import console


class DiffFormat(str, Enum):
    text = "text"
    json = "json"
    markdown = "markdown"


def diff(
    before: Annotated[
        Path,
        typer.Argument(
            metavar="BEFORE", help="A recording, or any file that `analyze` reads.", readable=False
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
    limit = None if max_increase is None else parse_limit(max_increase)
    if str(before) == str(after) == "-":
        raise StormlogError("Only one of BEFORE and AFTER can be standard input.")
    runs = []
    for path in (before, after):
        recording, report = analysed([path], columns, accept)
        runs.append(Run(path=str(path), recording=recording, report=report))
    result = compare(runs[0], runs[1], limit)
    if output_format is DiffFormat.markdown:
        console().out(to_markdown(diff_blocks(result, verdict_first=True)))
    else:
        print_result(output_format, result, diff_blocks(result, verdict_first=False))
    if result.gate and result.gate.result == "undecided":
        raise StormlogError(f"Cannot check --max-increase. {result.gate.reason}")
    if result.gate and result.gate.result == "failed":
        raise typer.Exit(1)
