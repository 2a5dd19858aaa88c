"""Who is writing, and what a job's processes inherit from `stormlog run`."""

import os
import sys
import time
from contextlib import suppress
from typing import Literal

from stormlog._storage.folder import RunFolder
from stormlog._storage.format import Manifest
from stormlog._storage.secrets import command_line
from stormlog._storage.writer import Writer

# JSON with the folder, the run's identity and the settings. _boot/sitecustomize.py looks for it.
RUN_VARIABLE = "_STORMLOG_RUN"

# Under torchrun the scheduler's variables describe the launcher, so RANK comes first.
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


def new_writer(
    folder: RunFolder,
    kind: Literal["watcher", "recorder", "block"],
    interval_s: float,
    command: list[str] | None = None,
) -> Writer:
    ranks = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    manifest = Manifest(
        run_id=folder.run_id,
        writer=kind,
        host=host_name(),
        pid=os.getpid(),
        parent_pid=os.getppid(),
        rank=next((int(rank) for rank in ranks if rank.isdecimal()), None),
        command=command_line(sys.orig_argv if command is None else command),
        interval_s=interval_s,
        started_unix_s=time.time(),
        started_monotonic_s=time.monotonic(),
        boot_id=boot_id(),
    )
    return Writer(folder.path, manifest)


def host_name() -> str:
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "host")


def boot_id() -> str | None:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return None
