"""Who is writing, and what a job's processes inherit from `stormlog run`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

from stormlog._model.format import Manifest
from stormlog._model.redaction.commands import command_line
from stormlog._process.host.process import stat_fields
from stormlog._process.originals import open, os, time
from stormlog._storage.rendezvous.folder import RunFolder
from stormlog._storage.rendezvous.launch import placement
from stormlog._storage.write.writer import Writer

# JSON with the folder, the run's identity and the settings. sitecustomize.py looks for it.
RUN_VARIABLE = "_STORMLOG_RUN"
# It is put on PYTHONPATH.
BOOT_FOLDER = str(Path(__file__).parents[2] / "_capture" / "boot")


def new_writer(
    folder: RunFolder,
    kind: Literal["watcher", "recorder", "block"],
    interval_s: float,
    command: list[str] | None = None,
) -> Writer:
    place, seat = placement(), folder.seat
    manifest = Manifest(
        run_id=folder.run_id,
        writer=kind,
        host=host_name(),
        pid=os.getpid(),
        parent_pid=os.getppid(),
        birth=birth_of(os.getpid()),
        rank=place.rank if place else None,
        placement=place,
        command=command_line(sys.orig_argv if command is None else command),
        interval_s=interval_s,
        started_unix_s=time.time(),
        started_monotonic_s=time.monotonic(),
        boot_id=boot_id(),
        ahead_of_disk_s=round(seat.taken_unix_s - seat.disk_unix_s, 3) if seat else None,
    )
    return Writer(folder.path, manifest)


def host_name() -> str:
    return os.uname().nodename if hasattr(os, "uname") else os.environ.get("COMPUTERNAME", "host")


def birth_of(pid: int) -> int | None:
    """The kernel's tick at which a process was forked, which exec does not change."""
    with suppress(OSError, ValueError, IndexError):
        return int(stat_fields(pid)[19])
    return None


def boot_id() -> str | None:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()
    return None
