"""Choose and claim the folder that a run is recorded in."""

import itertools
import json
import os
import re
import tempfile
import time
from pathlib import Path

import attrs

from stormlog._errors import StormlogError
from stormlog._storage.format import RUN_FILE, Header, converter

DEFAULT_ROOT = "stormlog-runs"


@attrs.frozen
class RunFolder:
    path: Path
    run_id: str

    def abandon(self) -> None:
        """Give the folder up before anything was recorded, so that it can be used again."""
        (self.path / RUN_FILE).unlink(missing_ok=True)


def claim(path: str | os.PathLike[str] | None, job_name: str) -> RunFolder:
    """Start a recording in `path`, which must be new or empty, or in a new folder by default."""
    if path is None:
        try:
            return _mark(_new_folder(Path(DEFAULT_ROOT).absolute(), job_name))
        except OSError:
            # A read-only working directory is no reason to keep a job from running.
            path = tempfile.mkdtemp(prefix="stormlog-")
    folder = Path(path).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / RUN_FILE).exists():
            raise StormlogError(f"{path} holds another run's recording. Choose a new folder.")
        if any(folder.iterdir()):
            raise StormlogError(f"{path} holds other files. Choose a new or empty folder.")
        return _mark(folder)
    except FileExistsError:
        raise StormlogError(f"{path} is already in use. Choose a new or empty folder.") from None
    except OSError as error:
        raise StormlogError(f"Cannot record in {path}: {error.strerror}.") from None


def _new_folder(root: Path, job_name: str) -> Path:
    label = re.sub(r"[^\w.-]+", "_", job_name)[:40].strip("_.-") or "job"
    name = f"{time.strftime('%Y%m%d-%H%M')}-{label}"
    root.mkdir(exist_ok=True)
    for attempt in itertools.count(1):
        folder = root / (name if attempt == 1 else f"{name}-{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def _mark(folder: Path) -> RunFolder:
    header = Header(run_id=os.urandom(8).hex())
    with open(folder / RUN_FILE, "x") as file:
        json.dump(converter.unstructure(header), file)
    return RunFolder(folder, header.run_id)
