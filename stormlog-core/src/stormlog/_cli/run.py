"""`stormlog run` and `stormlog watch`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from stormlog._analysis.accept import rules
from stormlog._base.errors import StormlogError
from stormlog._base.text import size
from stormlog._capture.claiming import claim_in_time
from stormlog._capture.watcher import WatchOptions, run_job
from stormlog._cli.options import AcceptOption
from stormlog._cli.settings import plugins_without
from stormlog._cli.summary import conclude, stand_by, summarize
from stormlog._model.redaction.commands import command_line
from stormlog._process.notices import notice
from stormlog._sampling.prometheus.destinations import ENDPOINT_VARIABLE, TEXTFILE_VARIABLE, outputs
from stormlog._sampling.sampler import DEFAULT_INTERVAL_S, check_interval
from stormlog._storage.rendezvous.folder import claim
from stormlog._storage.rendezvous.launch import find_launch
from stormlog._storage.retention.cap import CAP_VARIABLE, DEFAULT_CAP_BYTES, cap_bytes

Output = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="DIR",
        help="Where to record: a new or empty folder. By default, one under stormlog-runs.",
        readable=False,
    ),
]
Interval = Annotated[float, typer.Option(metavar="SECONDS", help="The time between samples.")]
Disable = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="Switch off a plugin, the `trace` of the peak, or `escalation`, the search for the"
        " variables that hold memory. Can be repeated.",
    ),
]
MaxDisk = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        envvar=CAP_VARIABLE,
        help="Keep the recording under this size, by thinning old samples to their lows and peaks."
        f" By default, {size(DEFAULT_CAP_BYTES)}.",
    ),
]
Endpoint = Annotated[
    str | None,
    typer.Option(
        metavar="PORT | HOST:PORT",
        envvar=ENDPOINT_VARIABLE,
        help="Serve metrics for Prometheus, on localhost unless a host is given.",
    ),
]
Textfile = Annotated[
    str | None,
    typer.Option(
        metavar="PATH",
        envvar=TEXTFILE_VARIABLE,
        help="Write metrics for Prometheus to this *.prom file, or to a new one in this folder.",
    ),
]


class RunCommand(TyperCommand):
    """Ends our options at `-m` or `--`, and keeps that word, which the parser would drop."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            name
            for parameter in self.params
            for name in parameter.opts
            if not getattr(parameter, "is_flag", False)
        }
        index = 0
        while index < len(args) and args[index].startswith("-"):
            if args[index] == "--" or args[index].startswith("-m"):
                args = [*args[:index], "--", *args[index:]]
                break
            index += 2 if args[index] in takes_value else 1
        return super().parse_args(ctx, args)


def run(
    job: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT | -m MODULE | -- COMMAND", help="The job, followed by its arguments."
        ),
    ],
    output: Output = None,
    interval: Interval = DEFAULT_INTERVAL_S,
    disable: Disable = None,
    accept: AcceptOption = None,
    max_disk: MaxDisk = None,
    prometheus: Endpoint = None,
    prometheus_textfile: Textfile = None,
) -> None:
    """Run a job, record its memory, and say what happened. Exits with the job's exit code."""
    command, name = command_of(job)
    check_interval(interval)
    options = WatchOptions(cap_bytes(max_disk), outputs(prometheus, prometheus_textfile))
    plugins, accepted = plugins_without(disable or []), rules(accept or ())
    folder = claim_in_time(output, name, find_launch(command))
    standby = stand_by(folder, plugins, accepted)
    try:
        outcome = run_job(command, folder, interval, plugins, disable or [], options)
    except StormlogError:
        folder.abandon()
        raise
    raise typer.Exit(conclude(folder, outcome, plugins, accepted, standby))


def watch(
    pid: Annotated[int, typer.Argument(metavar="PID", help="The process, with its children.")],
    output: Output = None,
    interval: Interval = DEFAULT_INTERVAL_S,
    disable: Disable = None,
    max_disk: MaxDisk = None,
    prometheus: Endpoint = None,
    prometheus_textfile: Textfile = None,
) -> None:
    """Record a running process from outside, until it ends or you press Ctrl+C."""
    from stormlog._capture.attached import find_process, watch_process

    process = find_process(pid)
    check_interval(interval)
    options = WatchOptions(cap_bytes(max_disk), outputs(prometheus, prometheus_textfile))
    plugins, accepted = plugins_without(disable or []), rules(())
    folder = claim(output, f"pid{pid}")
    notice(f"watching process {pid}. Ctrl+C stops watching, and leaves it running.")
    outcome = watch_process(process, folder, interval, plugins, options)
    summarize(folder.path, outcome, plugins, accepted)


def name_of(command: list[str]) -> str:
    words = command_line(command).split()
    return Path(next((word for word in words if word.endswith(".py")), command[0])).stem


def command_of(job: list[str]) -> tuple[list[str], str]:
    """The command to start, and a name for its recording."""
    first, *rest = job
    if first == "--":
        if not rest:
            raise StormlogError("Give a command after --.")
        if not shutil.which(rest[0]):
            problem = "is not executable" if os.path.exists(rest[0]) else "was not found"
            if shutil.which(nearby := os.path.join(".", rest[0])):
                problem = f"is not on the PATH. Write {nearby}"
            raise StormlogError(f"The command {rest[0]} {problem}.")
        return rest, name_of(rest)
    if first.startswith("-m"):
        if job == ["-m"]:
            raise StormlogError("Give a module's name after -m.")
        return [sys.executable, *job], first[2:] or rest[0]
    if not os.path.exists(first):
        hint = (
            f" To run a command, write: stormlog run -- {first} ..." if shutil.which(first) else ""
        )
        raise StormlogError(f"The script {first} does not exist.{hint}")
    return [sys.executable, *job], Path(first).stem
