"""Arguments and options that several commands share."""

import json
import sys
from collections.abc import Iterable
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stormlog._base.errors import StormlogError
from stormlog._base.text import printable

if TYPE_CHECKING:
    from stormlog._base.blocks import Block


def _or_latest(context: typer.Context, path: Path | None) -> Path | None:
    if path is not None or context.resilient_parsing:
        return path
    from stormlog._storage.rendezvous.folder import DEFAULT_ROOT
    from stormlog._storage.retention.listing import latest_in

    if not (latest := latest_in(Path(DEFAULT_ROOT))):
        raise StormlogError(
            f"There is no recording in ./{DEFAULT_ROOT}. Give a PATH, or make one with"
            " `stormlog run train.py`."
        )
    print(printable(f"stormlog: reading the latest recording, {latest}"), file=sys.stderr)
    return latest


class Format(str, Enum):
    text = "text"
    json = "json"


def print_result(output_format: str, data: object, blocks: "Iterable[Block]") -> None:
    if output_format == "json":
        print(json.dumps(data, indent=2, default=_as_json))
    else:
        from stormlog._reports.terminal import print_blocks

        print_blocks(blocks)


def _as_json(result: Any) -> object:
    return str(result) if isinstance(result, Path) else result.to_dict()


FormatOption = Annotated[Format, typer.Option("--format", help="How to print the result.")]
AcceptOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN",
        help="Treat a finding as expected. Name its variable, kind, cause or function, such as"
        " self.cache or leak. Can be repeated.",
    ),
]
# It may be left out, though the parameter has no default: the command then gets the latest one.
RecordingArgument = Annotated[
    Path,
    typer.Argument(
        metavar="PATH",
        help="A recording's folder, a log, a memory snapshot or a profile, or - for standard"
        " input. By default, the latest recording in stormlog-runs.",
        default_factory=lambda: None,
        callback=_or_latest,
        show_default=False,
        readable=False,
    ),
]
MoreRecordings = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="FOLDER",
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
