"""The `stormlog` command."""

import os
import sys
from typing import Annotated

import typer

from stormlog._cli import analyze, diagnose, doctor, export, fit, inspect, plugins, run, runs
from stormlog._errors import StormlogError
from stormlog._text import printable
from stormlog._version import __version__

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, add_completion=False)
# What follows the script belongs to the script, even if it looks like one of our options.
app.command(cls=run.RunCommand, context_settings={"allow_interspersed_args": False})(run.run)
app.command()(run.watch)
app.command()(analyze.analyze)
app.command()(inspect.inspect)
app.command()(export.export)
app.command()(fit.fit)
app.add_typer(runs.app, name="runs")
app.command()(plugins.plugins)
app.command()(doctor.doctor)
app.command()(diagnose.diagnose)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stormlog {__version__}")
        raise typer.Exit


@app.callback()
def _stormlog(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Find out what holds a job's memory, which line made it and what to change."""


def main() -> None:
    try:
        if sys.argv[1:2] in (["query"], ["infer"]):
            raise StormlogError(
                f"`stormlog {sys.argv[1]}` of Stormlog 0.4 is not part of this release. To query"
                " samples, use `stormlog export`. To profile a server, use `stormlog watch`."
            )
        app(prog_name="stormlog")
    except StormlogError as error:
        print(f"stormlog: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
