"""`stormlog export`."""

from pathlib import Path
from typing import Annotated

import typer

import stormlog
from stormlog._cli.options import ColumnsOption, RecordingArgument


def export(
    path: RecordingArgument,
    to: Annotated[str, typer.Option(metavar="FORMAT", help="csv, json, parquet, or a plugin's.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write.", readable=False)
    ],
    columns: ColumnsOption = None,
) -> None:
    """Write a recording as one file, for other tools."""
    stormlog.export(stormlog.load(path, columns=columns), output, to=to)
