"""Who is writing, and what a job's processes inherit from `stormlog run`."""

import sys
from pathlib import Path
from typing import Literal

from stormlog._model.format import Manifest
from stormlog._model.redaction.commands import command_line
from stormlog._process.host.identity import birth_of, boot_id, host_name
from stormlog._process.originals import os, time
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
