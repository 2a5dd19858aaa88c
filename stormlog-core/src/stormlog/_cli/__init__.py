"""The `stormlog` command."""

import importlib
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from stormlog._base.errors import StormlogError
from stormlog._base.text import printable
from stormlog._base.version import __version__
from stormlog._cli.pipes import outlive_readers
from stormlog._cli.settings import settings
from stormlog._plugins.discovery import DISABLE_VARIABLE

# Each command, in the order of the help, and its module here, which has a function of that name.
_COMMANDS = {
    "run": "run",
    "watch": "run",
    "attach": "attach",
    "analyze": "analyze",
    "report": "report",
    "diff": "diff",
    "top": "top",
    "inspect": "inspect",
    "export": "export",
    "estimate": "estimate",
    "fit": "fit",
    "plugins": "plugins",
    "doctor": "doctor",
    "diagnose": "diagnose",
    "runs": "runs",
}


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        # From a pipe that was named as a file, such as `-o /dev/stdout`. Typer would exit 1.
        with suppress(BrokenPipeError):
            return super().invoke(ctx)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stormlog {__version__}")
        raise typer.Exit


def _stormlog(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Find out what holds a job's memory, which line made it and what to change."""
    name = context.invoked_subcommand or ""
    context.default_map = {name: _defaults(context.command.commands[name], settings())}  # type: ignore[attr-defined]


def _defaults(command: Any, found: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    """Each setting is the default of the option that has its name."""
    if isinstance(command, TyperGroup):
        return {name: _defaults(inner, found) for name, inner in command.commands.items()}
    names = {flag: parameter.name for parameter in command.params for flag in parameter.opts}
    if "disable" in found and "--disable" not in names:
        # Such a command starts no job, which would see the change.
        os.environ[DISABLE_VARIABLE] = ",".join(found["disable"]())
    return {names[f"--{key}"]: value for key, value in found.items() if f"--{key}" in names}


def build_app(names: Iterable[str] = _COMMANDS, *, completion: bool = True) -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        callback=_stormlog,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        add_completion=completion,
    )
    for name in names:
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name]}")
        command = getattr(module, name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        elif name in ("run", "estimate"):
            from stormlog._cli.run import RunCommand

            # What follows the script belongs to the script, even if it looks like an option.
            in_order = {"allow_interspersed_args": False}
            app.command(cls=RunCommand, context_settings=in_order)(command)
        else:
            app.command()(command)
    return app


def main() -> None:
    outlive_readers()
    first = next(iter(sys.argv[1:]), "")
    try:
        if first in ("query", "infer"):
            raise StormlogError(
                f"`stormlog {first}` of Stormlog 0.4 is not part of this release. To query"
                " samples, use `stormlog export`. To profile a server, use `stormlog watch`."
            )
        # The start of `run` is added to every job's time, so only what was asked for is loaded.
        app = build_app([first], completion=False) if first in _COMMANDS else build_app()
        app(prog_name="stormlog")
    except StormlogError as error:
        print(f"stormlog: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
