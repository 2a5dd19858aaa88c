"""Start the recorder in a process of `stormlog run`'s job, before the job's first line."""

import json
import os
from pathlib import Path

from stormlog._capture import api  # noqa: F401 - loaded now, before the job can shadow its imports
from stormlog._capture.recorder import Recorder
from stormlog._storage.folder import RunFolder
from stormlog._storage.identity import RUN_VARIABLE


def start() -> None:
    settings = json.loads(os.environ[RUN_VARIABLE])
    folder = RunFolder(Path(settings["folder"]), settings["run_id"])
    Recorder(folder, interval_s=settings["interval_s"], disable=settings["disable"]).start()
