"""The flags that the commands share. This imports next to nothing, so that `--help` is quick."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from stormlog._base.version import __version__
from stormlog._profilers.commands.console import USAGE, CommandError
from stormlog._profilers.commands.tool import Tool

PLOT_NAME = "memory_timeline.png"

_NOT_BUILT = {"--wandb": "Weights & Biases", "--mlflow": "MLflow"}
_WATCHING = (
    "Give --pid PID, or end the line with `-- COMMAND`. With neither, this measures its own idle"
    " process, and so watches nothing. The --wandb and --mlflow flags of 0.4 are refused."
)
# For the flags that a command does not have.
_ABSENT = {"max_history": 10000, "oom_flight_recorder": False, "native_history": False}


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not (least <= value <= most and math.isfinite(value)):
            limit = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ArgumentTypeError(f"must be {limit}, not {text}")
        return value

    return number


_SECONDS, _AMOUNT, PERCENT = _number(float, 0.001), _number(float, 0), _number(float, 0, 100)
COUNT, INDEX = _number(int, 1, 2**40), _number(int, 0, 2**40)


def parse(tool: Tool, arguments: list[str]) -> tuple[ArgumentParser, Namespace]:
    cut = arguments.index("--") if "--" in arguments and "analyze" not in arguments[:2] else None
    own = arguments[:cut]
    for argument in own:
        for flag, product in _NOT_BUILT.items():
            if argument.startswith(flag):
                raise CommandError(
                    f"{argument.partition('=')[0]} is not supported: this release does not export"
                    f" to {product}. Leave the {flag} flags out, and upload the output file.",
                    USAGE,
                )
    parser = _parser(tool)
    given = parser.parse_args(own)
    if cut is not None:
        if given.action not in ("monitor", "track", "diagnose") or not arguments[cut + 1 :]:
            parser.error("-- goes with monitor, track or diagnose, and needs a command after it")
        if given.pid is not None:
            parser.error("give --pid or a command, not both")
    # Each command sees every flag of `track`, at its default if it has no such flag.
    of_track = vars(parser.parse_args(["track", "--output", ""]))
    settings = _ABSENT | of_track | {"threshold": None, "output": None, "plot": None} | vars(given)
    return parser, Namespace(**settings, tool=tool, job=[] if cut is None else arguments[cut + 1 :])


def _parser(tool: Tool) -> ArgumentParser:
    about = "Sample memory, or analyze a saved file. See also: stormlog run."
    parser = ArgumentParser(tool.name, description=about)
    parser.add_argument("--version", action="version", version=f"{tool.name} {__version__}")
    parser.add_argument("-v", "--verbose", action="store_true", help="log more")
    commands = parser.add_subparsers(dest="action")
    commands.add_parser("info", help="describe the machine and its devices")
    for name, purpose in (
        ("monitor", "sample memory, and save the series"),
        ("track", "sample memory with alerts, and save every event"),
        ("diagnose", "write a bundle for a bug report; exit 3 if memory is at risk"),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=_WATCHING)
        _add_sampling_flags(command, name, tool)
    _add_track_flags(commands.choices["track"])
    analyze = commands.add_parser("analyze", help="say what a saved file or folder shows")
    _add_analyze_flags(analyze, tool)
    tool.add_flags(commands.choices)
    return parser


def add_option(parser: ArgumentParser, flag: str, kind: Any, default: Any, purpose: str) -> None:
    shown = "" if default is None else f" (default: {default})"
    parser.add_argument(flag, type=kind, default=default, help=purpose + shown)


def add_switch(parser: ArgumentParser, flag: str, purpose: str) -> None:
    parser.add_argument(flag, action="store_true", help=purpose)


def _add_sampling_flags(parser: ArgumentParser, action: str, tool: Tool) -> None:
    parser.add_argument("--pid", type=COUNT, help="watch this process and its children")
    parser.add_argument("--device", type=tool.device_type, help=tool.device_help)
    parser.add_argument("--duration", type=_AMOUNT, metavar="SECONDS", help="stop after this")
    interval_s = 0.5 if action == "diagnose" else tool.interval_s
    add_option(parser, "--interval", _SECONDS, interval_s, "seconds between samples")
    if action == "diagnose":
        parser.add_argument("--output", help="a new folder, or one in which to make the bundle")
    elif tool.saves_series:
        parser.add_argument("--output", required=action == "track", help="the file to write")
        limit_mb = 4000 if action == "track" else None
        add_option(parser, "--threshold", _AMOUNT, limit_mb, "alert above this many MB")
    else:
        parser.add_argument("--output", help="the file to write")
        formats = ("csv", "json")
        parser.add_argument("--format", choices=formats, default="csv", help="(default: csv)")


def _add_track_flags(parser: ArgumentParser) -> None:
    add_option(parser, "--job-id", str, None, "the distributed job's name")
    for flag, kind in (("--rank", INDEX), ("--local-rank", INDEX), ("--world-size", COUNT)):
        add_option(parser, flag, kind, None, "by default, the launcher's")
    add_option(
        parser, "--telemetry-sink-dir", str, None, "append events to this folder as they come"
    )
    add_option(parser, "--telemetry-flush-seconds", _SECONDS, 2.0, "how soon they are written")
    add_option(parser, "--telemetry-rollover-mb", COUNT, 64, "the size of one segment")
    add_option(parser, "--telemetry-retention-files", COUNT, 8, "the segments to keep")
    add_option(parser, "--telemetry-retention-total-mb", COUNT, 512, "their size in all")


def add_oom_flags(parser: ArgumentParser) -> None:
    add_switch(parser, "--oom-flight-recorder", "write a bundle if memory runs out")
    add_option(parser, "--oom-dump-dir", str, "oom_dumps", "the folder for bundles")
    add_option(parser, "--oom-buffer-size", COUNT, None, "the events in one")
    add_option(parser, "--oom-max-dumps", COUNT, 5, "the bundles to keep")
    add_option(parser, "--oom-max-total-mb", COUNT, 256, "their size in all")


def oom_settings(options: Namespace) -> dict[str, Any]:
    """Those flags, as a tracker's arguments."""
    settings = {name: value for name, value in vars(options).items() if name.startswith("oom_")}
    settings["enable_oom_flight_recorder"] = settings.pop("oom_flight_recorder")
    return settings


def _add_analyze_flags(parser: ArgumentParser, tool: Tool) -> None:
    purpose = "a file, sink or bundle that one of the commands or classes wrote"
    add_option(parser, "--session-id", str, None, "by default, the newest that completed")
    if not tool.saves_series:
        parser.add_argument("input", help=purpose)
        parser.add_argument("--output", help="write the report to this file")
        formats = ("json", "txt")
        parser.add_argument("--format", choices=formats, default="json", help="(default: json)")
        add_switch(parser, "--visualization", "draw the timeline")
        add_option(parser, "--plot-dir", str, "plots", "where to draw it")
        return
    parser.add_argument("--input", required=True, help=purpose)
    add_switch(parser, "--detect-leaks", "look for leaks")
    add_switch(parser, "--optimize", "give a score, and advice")
    add_switch(parser, "--visualize", f"draw {PLOT_NAME}")
    parser.add_argument("--report", metavar="FILE", help="write the analysis as text")
