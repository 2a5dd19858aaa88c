"""`stormlog run` and `stormlog watch`."""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from stormlog._analysis.accept import Rule, rules
from stormlog._capture.claiming import claim_in_time
from stormlog._capture.watcher import Extras, Outcome, run_job
from stormlog._cli.options import AcceptOption
from stormlog._cli.standby import Standby
from stormlog._errors import StormlogError, describe
from stormlog._metrics.outlets import ENDPOINT_VARIABLE, TEXTFILE_VARIABLE, outlets
from stormlog._plugins import ESCALATION, Plugin, disabled_names, discover
from stormlog._sampling.notice import notice
from stormlog._sampling.sampler import DEFAULT_INTERVAL_S, check_interval
from stormlog._storage.cap import CAP_VARIABLE, DEFAULT_CAP_BYTES, cap_bytes
from stormlog._storage.folder import RunFolder, claim
from stormlog._storage.launch import find_launch
from stormlog._text import size
from stormlog._threads import within

_SUMMARY_TIMEOUT_S = 6.0
_ANALYZER_TIMEOUT_S = 2.0

Output = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="DIR",
        help="A new or empty folder. By default, a new one under stormlog-runs.",
        readable=False,
    ),
]
Interval = Annotated[float, typer.Option(metavar="SECONDS", help="The time between samples.")]
Disable = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Switch a plugin, or `escalation`, off. Can be repeated."),
]
MaxDisk = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        envvar=CAP_VARIABLE,
        help=f"Roll old samples up to stay under this. By default, {size(DEFAULT_CAP_BYTES)}.",
    ),
]
Endpoint = Annotated[
    str | None,
    typer.Option(
        metavar="PORT | HOST:PORT",
        envvar=ENDPOINT_VARIABLE,
        help="Serve metrics, on loopback unless a host is given.",
    ),
]
Textfile = Annotated[
    str | None,
    typer.Option(
        metavar="PATH",
        envvar=TEXTFILE_VARIABLE,
        help="Keep metrics in a *.prom file, or in one of their own in a folder.",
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
    """Run a job, record its memory, and say what happened. Exits as the job did."""
    command, name = _command(job)
    check_interval(interval)
    extras = Extras(cap_bytes=cap_bytes(max_disk), outlets=outlets(prometheus, prometheus_textfile))
    plugins, accepted = _plugins(disable or []), rules(accept or ())
    folder = claim_in_time(output, name, find_launch(command))
    standby = None
    # Of the commands that share a recording, only one will have to sum it up.
    if not folder.seat and all(map(_analyzes_in_a_fork, plugins)):
        with suppress(OSError, RuntimeError):
            standby = Standby(lambda: _rehearsed(folder.path, plugins, accepted))
    try:
        outcome = run_job(command, folder, interval, plugins, disable or [], extras)
    except StormlogError:
        folder.abandon()
        raise
    raise typer.Exit(conclude(folder, outcome, plugins, accepted, standby))


def conclude(
    folder: RunFolder,
    outcome: Outcome,
    plugins: list[Plugin],
    accepted: list[Rule],
    standby: Standby | None = None,
) -> int:
    """Say what happened, and return the job's exit code."""
    if _is_ours_to_sum_up(folder, outcome):
        _summarize(folder.path, outcome, plugins, accepted, standby)
    return (outcome.ended and outcome.ended.exit_code) or 0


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
    extras = Extras(cap_bytes=cap_bytes(max_disk), outlets=outlets(prometheus, prometheus_textfile))
    plugins, accepted = _plugins(disable or []), rules(())
    folder = claim(output, f"pid{pid}")
    notice(f"watching process {pid}. Ctrl+C stops watching, and leaves it running.")
    outcome = watch_process(process, folder, interval, plugins, extras)
    _summarize(folder.path, outcome, plugins, accepted)


def _plugins(disable: list[str]) -> list[Plugin]:
    plugins = discover(disable)
    names = {ESCALATION, *(plugin.name for plugin in plugins)}
    for name in disabled_names(disable) - disabled_names() - names:
        raise StormlogError(f"Cannot disable {name!r}. There are: {', '.join(sorted(names))}.")
    return plugins


def name_of(command: list[str]) -> str:
    words = " ".join(command).split()
    return Path(next((word for word in words if word.endswith(".py")), command[0])).stem


def _command(job: list[str]) -> tuple[list[str], str]:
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


def _is_ours_to_sum_up(folder: RunFolder, outcome: Outcome) -> bool:
    """A job gets one summary, however many commands record it."""
    ended, seat = outcome.ended, folder.seat
    failed = bool(ended and ended.exit_code and not ended.interrupted)
    try:
        return not seat or within(_SUMMARY_TIMEOUT_S, lambda: seat.leave(failed=failed))
    except Exception:  # noqa: BLE001 - such as a file system that has stalled
        return True


def _analyzes_in_a_fork(plugin: Plugin) -> bool:
    """Someone else's analyzer may need threads that it has started, or its exit handlers."""
    is_ours = bool(plugin.entry_point and plugin.entry_point.module.startswith("stormlog."))
    return is_ours or "stormlog_analyze" not in plugin.hooks


def _rehearsed(path: Path, plugins: list[Plugin], accepted: list[Rule]) -> Callable[[], str]:
    """Most of a short job's summary is imports and generated code, which need not wait for it."""
    with suppress(Exception):
        _summary(path, list(map(copy, plugins)), accepted)
    return lambda: _summary(path, plugins, accepted)


def _summary(path: Path, plugins: list[Plugin], accepted: list[Rule]) -> str:
    # The analyzers do no linear algebra, so its threads would only take time to start.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from stormlog._analysis.report import build_report
    from stormlog._cli.render import render_summary
    from stormlog._load import load

    report = build_report(load(path), plugins, _ANALYZER_TIMEOUT_S, accepted=accepted)
    return render_summary(report, path)


def _summarize(
    path: Path,
    outcome: Outcome,
    plugins: list[Plugin],
    accepted: list[Rule],
    standby: Standby | None = None,
) -> None:
    """Whatever goes wrong here, the job's exit code stands."""
    code = outcome.ended and outcome.ended.exit_code
    ending = "the job is over" if code is None else f"the job exited with code {code}"
    if outcome.disk_error:
        notice(f"{ending}. What could be written is in {path}")
        return
    try:
        text = (standby and standby.result(_SUMMARY_TIMEOUT_S)) or within(
            _SUMMARY_TIMEOUT_S, lambda: _summary(path, plugins, accepted)
        )
    except Exception as error:  # noqa: BLE001
        notice(f"{ending}. No summary ({describe(error)}). Try: stormlog analyze {path}")
        return
    with suppress(OSError):
        os.write(2, text.encode(sys.stderr.encoding if sys.stderr else "utf-8", "backslashreplace"))
