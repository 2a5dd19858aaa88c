"""The command lines of 0.4. This imports next to nothing, so that `--help` is quick."""

import math
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from stormlog._base.version import __version__
from stormlog._profilers.commands.console import USAGE, CommandError

TORCH, TENSORFLOW, JAX = "gpumemprof", "tfmemprof", "jaxmemprof"
FRAMEWORKS = {TORCH: "torch", TENSORFLOW: "tensorflow", JAX: "jax"}
PLOT_NAME = "memory_timeline.png"

_NOT_BUILT = {"--wandb": "Weights & Biases", "--mlflow": "MLflow"}
_DEVICES = {TORCH: "an index", TENSORFLOW: "/CPU:0 or /GPU:N", JAX: "an index, cpu, gpu or tpu"}
_WATCHING = (
    "Give --pid PID, or end the line with `-- COMMAND`. With neither, this measures its own idle"
    " process, and so watches nothing. The --wandb and --mlflow flags of 0.4 are refused."
)


def _number(kind: type, least: float, most: float = math.inf) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not (least <= value <= most and math.isfinite(value)):
            limit = f"at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ArgumentTypeError(f"must be {limit}, not {text}")
        return value

    return number


_SECONDS, _AMOUNT, _PERCENT = _number(float, 0.001), _number(float, 0), _number(float, 0, 100)
_COUNT, _INDEX = _number(int, 1, 2**40), _number(int, 0, 2**40)


def parse(tool: str, arguments: list[str]) -> tuple[ArgumentParser, Namespace]:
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
    defaults = vars(_parser(JAX).parse_args(["track", "--output", ""]))
    defaults |= vars(_parser(TORCH).parse_args(["track"])) | {"threshold": None}
    settings = {**defaults, "native_history": False, "native_history_max_entries": 1, **vars(given)}
    return parser, Namespace(**settings, tool=tool, job=[] if cut is None else arguments[cut + 1 :])


def _parser(tool: str) -> ArgumentParser:
    parser = ArgumentParser(tool, description="A command of Stormlog 0.4. See also: stormlog run.")
    parser.add_argument("--version", action="version", version=f"{tool} {__version__}")
    parser.add_argument("-v", "--verbose", action="store_true", help="log more")
    commands = parser.add_subparsers(dest="action")
    info = commands.add_parser("info", help="describe the machine and its devices")
    if tool == TORCH:
        info.add_argument("--device", type=_INDEX, help=_DEVICES[tool])
        info.add_argument("--detailed", action="store_true", help="add all that is known")
    for name, purpose, add_flags in (
        ("monitor", "sample memory, and save the series", _monitor),
        ("track", "sample memory with alerts, and save every event", _track),
        ("diagnose", "write a bundle for a bug report; exit 3 if memory is at risk", _diagnose),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=_WATCHING)
        command.add_argument("--pid", type=_COUNT, help="watch this process and its children")
        command.add_argument("--device", type=_INDEX if tool == TORCH else str, help=_DEVICES[tool])
        command.add_argument("--duration", type=_AMOUNT, metavar="SECONDS", help="stop after this")
        interval_s = 0.5 if name == "diagnose" else 0.1 if tool == TORCH else 1.0
        _add(command, "--interval", _SECONDS, interval_s, "seconds between samples")
        add_flags(command, tool)
    _analyze(commands.add_parser("analyze", help="say what a saved file or folder shows"), tool)
    return parser


def _add(parser: ArgumentParser, flag: str, kind: Any, default: Any, purpose: str) -> None:
    shown = "" if default is None else f" (default: {default})"
    parser.add_argument(flag, type=kind, default=default, help=purpose + shown)


def _monitor(parser: ArgumentParser, tool: str, *, tracks: bool = False) -> None:
    parser.add_argument("--output", required=tracks and tool != TORCH, help="the file to write")
    if tool == TORCH:
        formats = ("csv", "json")
        parser.add_argument("--format", choices=formats, default="csv", help="(default: csv)")
    else:
        _add(parser, "--threshold", _AMOUNT, 4000 if tracks else None, "alert above this many MB")
    if tool == JAX:
        _add(parser, "--max-history", _COUNT, 10000, "the samples to keep")


def _track(parser: ArgumentParser, tool: str) -> None:
    _monitor(parser, tool, tracks=True)
    _add(parser, "--job-id", str, None, "the distributed job's name")
    for flag, kind in (("--rank", _INDEX), ("--local-rank", _INDEX), ("--world-size", _COUNT)):
        _add(parser, flag, kind, None, "by default, the launcher's")
    _add(parser, "--telemetry-sink-dir", str, None, "append events to this folder as they come")
    _add(parser, "--telemetry-flush-seconds", _SECONDS, 2.0, "how soon they are written")
    _add(parser, "--telemetry-rollover-mb", _COUNT, 64, "the size of one segment")
    _add(parser, "--telemetry-retention-files", _COUNT, 8, "the segments to keep")
    _add(parser, "--telemetry-retention-total-mb", _COUNT, 512, "their size in all")
    if tool == TORCH:
        parser.add_argument("--watchdog", action="store_true", help="empty our cache at an alert")
        _add(parser, "--warning-threshold", _PERCENT, 80.0, "percent of the device")
        _add(parser, "--critical-threshold", _PERCENT, 95.0, "percent of the device")
    if tool == JAX:
        parser.add_argument("--profile", action="store_true", help="save JAX's own memory profile")
    if tool != TENSORFLOW:
        purpose = "write a bundle if memory runs out"
        parser.add_argument("--oom-flight-recorder", action="store_true", help=purpose)
        _add(parser, "--oom-dump-dir", str, "oom_dumps", "the folder for bundles")
        _add(parser, "--oom-buffer-size", _COUNT, None, "the events in one")
        _add(parser, "--oom-max-dumps", _COUNT, 5, "the bundles to keep")
        _add(parser, "--oom-max-total-mb", _COUNT, 256, "their size in all")


def _diagnose(parser: ArgumentParser, tool: str) -> None:
    parser.add_argument("--output", help="a new folder, or one in which to make the bundle")
    if tool == TORCH:
        parser.add_argument("--native-history", action="store_true", help="add CUDA's snapshot")
        _add(parser, "--native-history-max-entries", _COUNT, 100000, "the entries in it")


def _analyze(parser: ArgumentParser, tool: str) -> None:
    purpose = "any file, sink or bundle of Stormlog 0.4"
    _add(parser, "--session-id", str, None, "by default, the newest that completed")
    if tool == TORCH:
        parser.add_argument("input", help=purpose)
        parser.add_argument("--output", help="write the report to this file")
        formats = ("json", "txt")
        parser.add_argument("--format", choices=formats, default="json", help="(default: json)")
        parser.add_argument("--visualization", action="store_true", help="draw the timeline")
        _add(parser, "--plot-dir", str, "plots", "where to draw it")
        return
    parser.add_argument("--input", required=True, help=purpose)
    parser.add_argument("--detect-leaks", action="store_true", help="look for leaks")
    parser.add_argument("--optimize", action="store_true", help="give a score, and advice")
    parser.add_argument("--visualize", action="store_true", help=f"draw {PLOT_NAME}")
    parser.add_argument("--report", metavar="FILE", help="write the analysis as text")
    parser.set_defaults(output=None, plot=None)
    if tool == JAX:
        parser.add_argument("--output", metavar="DIR", help="a folder for analysis.json and plots")
        parser.add_argument("--plot", nargs="?", const="", help="draw the timeline here")
