"""A job's environment can travel to another job, as it does through `sbatch`, and ours with it."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from stormlog._model.format import EVENTS, INBOX, Closed
from stormlog._storage.rendezvous.launch import JOB_VARIABLE, is_another_job
from stormlog._storage.write.identity import BOOT_FOLDER, RUN_VARIABLE


def leave_if_foreign(settings: dict[str, Any]) -> bool:
    """Say whether this process is no part of the run that `settings` describe.

    Our variables are then taken out. A scheduler's job gets the one that has it recorded by itself.
    """
    is_submitted = is_another_job(settings["scheduled"])
    if not (is_submitted or _is_over(Path(settings["folder"], settings["watcher"]))):
        return False
    env = os.environ
    del env[RUN_VARIABLE]
    if env.get(JOB_VARIABLE) == settings["job"]:
        env.pop(JOB_VARIABLE, None)
    if paths := [p for p in env.pop("PYTHONPATH", "").split(os.pathsep) if p and p != BOOT_FOLDER]:
        env["PYTHONPATH"] = os.pathsep.join(paths)
    if is_submitted:
        env.setdefault("STORMLOG_RECORD", "1")
    return True


def _is_over(watcher: Path) -> bool:
    """`at`, or a terminal multiplexer that the job started, may run programs days later."""
    if os.path.exists(watcher / INBOX):
        return False
    with suppress(OSError, ValueError), max(watcher.glob(EVENTS.format("*"))).open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 200, 0))
        return f'"kind":"{Closed.kind}"'.encode() in file.read()
    return False
