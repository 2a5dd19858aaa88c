"""Arguments that several commands share."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer


class Format(str, Enum):
    text = "text"
    json = "json"


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
AcceptOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN",
        help="A known finding's holder, kind, cause or subject. Can be repeated.",
    ),
]
RecordingArgument = Annotated[
    Path,
    typer.Argument(
        metavar="PATH",
        help="A recording's folder, a file that a reader knows, or - for standard input.",
        readable=False,
    ),
]
MoreRecordings = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[FOLDER]...",
        help="The recordings that the job's other hosts made.",
        readable=False,
        show_default=False,
    ),
]
ColumnsOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAMES",
        help="The columns of an nvidia-smi log with no header, as given to --query-gpu.",
    ),
]
