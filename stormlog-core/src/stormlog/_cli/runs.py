"""`stormlog runs` and `stormlog runs prune`."""

import re
import time
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer
from typer.core import TyperGroup

from stormlog._base.blocks import line, table
from stormlog._base.errors import StormlogError
from stormlog._base.sizes import parse_size
from stormlog._base.text import counted, duration, printable, shortened, size
from stormlog._cli.options import Format, FormatOption, print_result
from stormlog._storage.rendezvous.folder import DEFAULT_ROOT
from stormlog._storage.retention.listing import Listed, chosen, recordings_in, remove

_AGE = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", re.ASCII)
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LONGEST_COMMAND = 57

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


def _recordings(root: Path) -> list[Listed]:
    return [] if root == Path(DEFAULT_ROOT) and not root.exists() else recordings_in(root)


@runs.command("list")
def list_runs(root: Root = Path(DEFAULT_ROOT), output_format: FormatOption = Format.text) -> None:
    """List the recordings in a folder, oldest first. This is the default."""
    found = _recordings(root)
    headings = ("Recording", "Started", ">Length", "State", ">Size", "Command")
    total = size(sum(run.bytes for run in found))
    blocks = [table(headings, map(_row, found))] if found else []
    blocks.append(line(f"{counted(len(found), 'recording')} in {root}, {total} in all"))
    print_result(output_format, [attrs.asdict(run) for run in found], blocks)


def _row(run: Listed) -> tuple[str, ...]:
    if run.state == "unreadable":
        return run.path.name, "", "", run.state, "", ""
    program, _, arguments = (run.command or "").partition(" ")
    return (
        run.path.name,
        time.strftime("%Y-%m-%d %H:%M", time.localtime(run.started_unix_s)),
        duration(max(run.written_unix_s - run.started_unix_s, 0)),
        run.state if run.exit_code is None else f"exit {run.exit_code}",
        size(run.bytes),
        shortened(f"{Path(program).name} {arguments}", _LONGEST_COMMAND),
    )


@runs.command()
def prune(
    root: Root = Path(DEFAULT_ROOT),
    keep: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Remove all but the newest N.")
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Remove those last written before: 12h, 7d."),
    ] = None,
    max_total: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Remove the oldest until the rest fit.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove old recordings. Running jobs, links and files that are not Stormlog's stay."""
    if keep is None and older_than is None and max_total is None:
        raise StormlogError("Say which to remove, with --keep, --older-than or --max-total.")
    older_than_s = None if older_than is None else _age_s(older_than)
    most_bytes = None if max_total is None else parse_size(max_total)
    found = _recordings(root)
    unwanted = chosen(found, keep=keep, older_than_s=older_than_s, most_bytes=most_bytes)
    failures = []
    for run in unwanted:
        try:
            if not dry_run:
                remove(run.path)
        except OSError as error:
            failures.append(f"Cannot remove {error.filename or run.path}: {error.strerror}.")
            continue
        left = ", but not the other files in it" * (not dry_run and run.path.exists())
        what = f"{run.path} ({size(run.bytes)}){left}"
        print(printable(f"{'Would remove' if dry_run else 'Removed'} {what}"))
    if failures:
        raise StormlogError(" ".join(failures))
    running = sum(run.state == "running" for run in found)
    print(f"{counted(len(found) - len(unwanted), 'recording')} kept, {running} still running.")


def _age_s(text: str) -> float:
    if not (match := _AGE.fullmatch(text)):
        raise StormlogError(f"{text!r} is not an age. Give a number and s, m, h, d or w: 7d.")
    return float(match[1]) * _SECONDS[match[2]]
