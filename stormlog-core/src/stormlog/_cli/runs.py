"""`stormlog runs` and `stormlog runs prune`."""

import json
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import attrs
import typer
from typer.core import TyperGroup

from stormlog._base.errors import StormlogError
from stormlog._base.text import counted, duration, printable, size
from stormlog._cli.options import Format, FormatOption
from stormlog._storage.rendezvous.folder import DEFAULT_ROOT

if TYPE_CHECKING:
    from stormlog._storage.retention.listing import Shelved

_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", re.ASCII)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LONGEST_COMMAND = 60

Root = Annotated[
    Path,
    typer.Argument(metavar="DIR", help="The folder that holds the recordings.", readable=False),
]


class _ListsByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # While completing, the next word may yet be a command's name.
        is_named = args[0] in (*self.commands, "--help") if args else ctx.resilient_parsing
        return super().parse_args(ctx, args if is_named else ["list", *args])


runs = typer.Typer(cls=_ListsByDefault, help="List recordings, or prune them.")


def _shelf(root: Path) -> "list[Shelved]":
    from stormlog._storage.retention.listing import recordings_in  # `run` has no use for it

    return [] if root == Path(DEFAULT_ROOT) and not root.exists() else recordings_in(root)


@runs.command("list")
def list_runs(root: Root = Path(DEFAULT_ROOT), output_format: FormatOption = Format.text) -> None:
    """List the recordings in a folder, oldest first. This is the default."""
    from stormlog._reports.terminal import console, table, text

    shelf = _shelf(root)
    if output_format is Format.json:
        print(json.dumps([attrs.asdict(shelved) for shelved in shelf], indent=2, default=str))
        return
    if shelf:
        headers = ("Recording", "Started", ">Length", "State", ">Size", "Command")
        console().print(table(headers, map(_row, shelf)))
    total = size(sum(shelved.bytes for shelved in shelf))
    console().print(text(f"{counted(len(shelf), 'recording')} in {root}, {total} in all"))


def _row(shelved: "Shelved") -> tuple[str, ...]:
    if shelved.state == "unreadable":
        return shelved.path.name, "", "", shelved.state, "", ""
    program, _, arguments = (shelved.command or "").partition(" ")
    command = f"{Path(program).name} {arguments}"
    return (
        shelved.path.name,
        time.strftime("%Y-%m-%d %H:%M", time.localtime(shelved.started_unix_s)),
        duration(max(shelved.written_unix_s - shelved.started_unix_s, 0)),
        shelved.state if shelved.exit_code is None else f"exit {shelved.exit_code}",
        size(shelved.bytes),
        command if len(command) <= _LONGEST_COMMAND else f"{command[: _LONGEST_COMMAND - 3]}...",
    )


@runs.command()
def prune(
    root: Root = Path(DEFAULT_ROOT),
    keep: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Remove all but the newest N.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Remove those last written before: 12h, 7d.")
    ] = None,
    max_total: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the oldest until the rest fit.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove old recordings. Running jobs, links and files that are not Stormlog's stay."""
    from stormlog._base.sizes import parse_size
    from stormlog._storage.retention.listing import chosen, remove

    if keep is None and older_than is None and max_total is None:
        raise StormlogError("Say which to remove, with --keep, --older-than or --max-total.")
    older_than_s = None if older_than is None else _age_s(older_than)
    most_bytes = None if max_total is None else parse_size(max_total)
    shelf = _shelf(root)
    unwanted = chosen(shelf, keep=keep, older_than_s=older_than_s, most_bytes=most_bytes)
    failures = []
    for shelved in unwanted:
        try:
            if not dry_run:
                remove(shelved.path)
        except OSError as error:
            failures.append(f"Cannot remove {error.filename or shelved.path}: {error.strerror}.")
            continue
        left = ", but not the other files in it" * (not dry_run and shelved.path.exists())
        what = f"{shelved.path} ({size(shelved.bytes)}){left}"
        print(printable(f"{'Would remove' if dry_run else 'Removed'} {what}"))
    if failures:
        raise StormlogError(" ".join(failures))
    running = sum(shelved.state == "running" for shelved in shelf)
    print(f"{counted(len(shelf) - len(unwanted), 'recording')} kept, {running} still running.")


def _age_s(text: str) -> float:
    if not (match := _AGE.fullmatch(text)):
        raise StormlogError(f"{text!r} is not an age. Give a number and s, m, h, d or w: 7d.")
    return float(match[1]) * _SECONDS[match[2]]
