"""`stormlog estimate`."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from stormlog._base.errors import StormlogError
from stormlog._cli.dry_run.child import CRASH, OUTCOME, main
from stormlog._cli.options import Format, FormatOption, print_result
from stormlog._model.estimate import Estimate, estimate_blocks
from stormlog._model.source import is_user_file, locate

# It leaves no name behind in `__main__`, which is the script's.
_CHILD = f"__import__({main.__module__!r}, fromlist=['main']).main()"


class Device(str, Enum):
    cuda = "cuda"
    cpu = "cpu"


def estimate(
    job: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT | -m MODULE", help="The job, followed by its arguments."),
    ],
    device: Annotated[
        Device | None,
        typer.Option(
            help="Show the script a machine with a CUDA GPU, or with none. By default, this one."
        ),
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(
            min=1, max=2**20, metavar="N", help="Run it as the first of N ranks under torchrun."
        ),
    ] = None,
    output_format: FormatOption = Format.text,
) -> None:
    """Work out a training script's peak without training. It needs no GPU, and changes no files."""
    command = [device.value if device else "", *_python_arguments(job)]
    result = _dry_run(command, _as_under_torchrun(ranks) if ranks else {})
    print_result(output_format, result.to_dict(), estimate_blocks(result))


def _python_arguments(job: list[str]) -> list[str]:
    first, *rest = job[job[0] == "--" :] or [""]
    if first.startswith("-m"):
        if first == "-m" and not rest:
            raise StormlogError("Give a module's name after -m.")
        return ["-m", *filter(None, [first[2:]]), *rest]
    if not os.path.exists(first):
        raise StormlogError(
            f"The script {first} does not exist. Give a Python file or -m MODULE, and no launcher."
        )
    return [first, *rest]


def _as_under_torchrun(ranks: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "none",
    }


def _dry_run(arguments: list[str], variables: dict[str, str]) -> Estimate:
    for name in ("SIGTERM", "SIGHUP"):
        if number := getattr(signal, name, None):
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="stormlog-", ignore_cleanup_errors=True) as scratch:
        # In its own session it gets no Ctrl+C, on which many scripts save.
        child = subprocess.Popen(
            [sys.executable, "-u", "-c", _CHILD, os.path.realpath(scratch), *arguments],
            stdout=2,
            env=os.environ | variables,
            start_new_session=True,
        )
        try:
            code = child.wait()
        finally:
            with suppress(OSError, AttributeError):
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.wait()
        if not (path := Path(scratch, OUTCOME)).exists():
            raise _ended_early(code, Path(scratch, CRASH))
        outcome: Estimate | StormlogError = pickle.loads(path.read_bytes())
    if isinstance(outcome, StormlogError):
        raise outcome
    return outcome


def _ended_early(code: int, crash: Path) -> StormlogError:
    stack = crash.read_text(errors="replace") if crash.exists() else ""
    for file, line in re.findall(r'File "(.+)", line (\d+)', stack):
        if is_user_file(file):
            return StormlogError(
                f"Cannot estimate the job at {locate(file, int(line))}: it crashed with signal"
                f" {-code}, as native code does that reads a fake tensor."
            )
    how = f"by signal {-code}" if code < 0 else f"with status {code}"
    return StormlogError(f"Cannot estimate the job: its process ended {how}.")
