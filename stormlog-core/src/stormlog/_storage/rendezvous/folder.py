"""Choose and claim the folder that a run is recorded in."""

import itertools
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import attrs

from stormlog._base.errors import StormlogError
from stormlog._model.format import RUN_FILE, Header, converter, read_header
from stormlog._storage.rendezvous.claims import Seat, is_over, take_seat, wait_for
from stormlog._storage.rendezvous.launch import JOB_VARIABLE, Launch

DEFAULT_ROOT = "stormlog-runs"
# Another host may have created the header, and not yet written it.
_HEADER_TIMEOUT_S = 5.0


@attrs.frozen
class RunFolder:
    path: Path
    run_id: str
    # If other commands may record here too.
    seat: Seat | None = None

    def abandon(self) -> None:
        """Give the folder up before anything was recorded, so that it can be used again."""
        if not (self.seat and self.seat.give_up()):
            (self.path / RUN_FILE).unlink(missing_ok=True)


class _Taken(StormlogError):
    pass


def claim(
    path: str | os.PathLike[str] | None,
    job_name: str,
    launch: Launch | None = None,
    *,
    root: Path = Path(DEFAULT_ROOT),
) -> RunFolder:
    """Start a recording in `path`, which must be new or empty, or in a new folder by default.

    The commands of one `launch` share the recording, whichever of them comes first.
    """
    if path is None:
        try:
            return _default(root.absolute(), job_name, launch)
        except OSError:
            # A read-only working directory is no reason to keep a job from running.
            path = spare_folder()
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
        # Without a number of its own, a command cannot tell a second run by its seat.
        return _enter(Path(path), launch, only_live=bool(launch and launch.index is None))
    except FileExistsError:
        raise StormlogError(f"{path} is already in use. Choose a new or empty folder.") from None
    except OSError as error:
        raise StormlogError(f"Cannot record in {path}: {error.strerror}.") from None


def spare_folder() -> str:
    import tempfile  # with what it imports, a megabyte in each of the job's processes

    return tempfile.mkdtemp(prefix="stormlog-")


def _default(root: Path, job_name: str, launch: Launch | None) -> RunFolder:
    label = re.sub(r"[^\w.-]+", "_", job_name)[:40].strip("_.-") or "job"
    # Hosts agree neither on the minute nor, always, on the script.
    name = launch.name if launch else f"{time.strftime('%Y%m%d-%H%M')}-{label}"
    root.mkdir(parents=True, exist_ok=True)
    attempts = itertools.count(1)
    while True:
        attempt = next(attempts)
        folder = root / (name if attempt == 1 else f"{name}-{attempt}")
        with suppress(FileExistsError, _Taken):
            folder.mkdir(exist_ok=launch is not None)
            return _enter(folder, launch, only_live=True)


def _enter(folder: Path, launch: Launch | None, *, only_live: bool) -> RunFolder:
    unique = os.urandom(8).hex()
    header = Header(
        run_id=f"{launch.name}+{unique}" if launch else unique,
        job=launch.name if launch and launch.is_unique else None,
    )
    is_ours = _mark(folder, header)
    if launch and not is_ours and (found := _header_in(folder)):
        header, is_ours = found, found.launch_name == launch.name
        if is_ours and only_live and (launch.index is None or not launch.is_unique):
            is_ours = not is_over(folder, launch)
    seat = take_seat(folder.absolute(), launch) if launch and is_ours else None
    if not is_ours or (launch and not seat):
        raise _Taken(
            f"{folder} holds another run's recording. Choose a new folder, or if both are part of"
            f" one job, give each the same {JOB_VARIABLE}."
        )
    return RunFolder(folder.absolute(), header.run_id, seat)


def _mark(folder: Path, header: Header) -> bool:
    """False if it is a recording already."""
    marker = folder / RUN_FILE
    if marker.exists():
        return False
    # The marker is always a recording's first file, so it is looked for again after the others.
    if any(folder.iterdir()) and not marker.exists():
        raise _Taken(f"{folder} holds other files. Choose a new or empty folder.")
    try:
        with open(marker, "x") as file:
            json.dump(converter.unstructure(header), file)
    except FileExistsError:
        return False
    return True


def _header_in(folder: Path) -> Header | None:
    marker = folder / RUN_FILE
    wait_for(lambda: bool(marker.read_bytes()), _HEADER_TIMEOUT_S)
    try:
        return read_header(marker, Header)
    except (ValueError, StormlogError):
        return None
