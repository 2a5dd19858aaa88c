"""How the commands that share a recording keep out of each other's way, with no lock or server.

All that it takes of a file system is that one creation of a name wins, and that only an empty
folder can be removed.
"""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path

import attrs

from stormlog._model.format import SAMPLES
from stormlog._storage.liveness import SILENCE_TO_START_ANEW_S, is_recent
from stormlog._storage.rendezvous.launch import Launch

MEMBERS_FOLDER = "members"

# Hosts start a job at about the same time, and a brief one can end before another has begun.
_GATHERING_S = 3.0
_OTHERS_END_S = 2.0


@attrs.frozen
class Seat:
    """One command's place in a shared recording. Taken twice, it shows that the job ran again."""

    members: Path
    launch: Launch
    name: str
    # By this host's clock, and by the file system's.
    taken_unix_s: float
    disk_unix_s: float

    @property
    def _running(self) -> Path:
        return _running(self.members, self.launch)

    def give_up(self) -> bool:
        """Leave no trace, and say whether anyone else has been here."""
        (self.members / self.name).unlink(missing_ok=True)
        self._leave()
        return not _removed(self.members)

    def leave(self, *, failed: bool) -> bool:
        """Say whether this command is the one to sum the job up.

        That is the first to fail, as the launcher will now kill the rest, or else the last to end.
        """
        is_last = self._leave()
        if not failed:
            return is_last and not self._is_joined_late() and self._claim_summary()
        if not self._claim_summary():
            return False
        wait_for(lambda: not self._running.exists(), _OTHERS_END_S)
        return True

    def leave_quietly(self) -> None:
        """For a recorded block, which sums nothing up and must not wait."""
        if self._leave():
            self._claim_summary()

    def _leave(self) -> bool:
        with suppress(OSError):
            (self._running / self.name).unlink()
        return _removed(self._running)

    def _is_joined_late(self) -> bool:
        left_s = self.taken_unix_s + _GATHERING_S - time.time()
        if left_s <= 0 or self.launch.size == 1:
            return False
        seats = len(list(self.members.glob(f"seat-{self.launch.restart}-*")))
        return seats != self.launch.size and wait_for(self._running.exists, left_s)

    def _claim_summary(self) -> bool:
        try:
            _create(self.members / f"summary-{self.launch.restart}")
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def take_seat(folder: Path, launch: Launch) -> Seat | None:
    """None if it is taken."""
    members = folder / MEMBERS_FOLDER
    members.mkdir(exist_ok=True)
    index = f"x{os.urandom(4).hex()}" if launch.index is None else launch.index
    name = "-".join(map(str, ("seat", launch.restart, index, *launch.other_indexes)))
    try:
        disk_unix_s = _create(members / name)
    except FileExistsError:
        return None
    seat = Seat(members, launch, name, time.time(), disk_unix_s)
    while True:
        # The last to leave removes the folder, and may do so between these two lines.
        with suppress(FileNotFoundError, FileExistsError):
            seat._running.mkdir()
        try:
            (seat._running / name).touch()
        except FileNotFoundError:
            if not members.exists():
                raise
        else:
            return seat


def seats_in(folder: Path) -> set[str]:
    return {seat.name for seat in (folder / MEMBERS_FOLDER).glob("seat-*")}


def is_over(folder: Path, launch: Launch) -> bool:
    """Whether all who recorded here have gone, and too long ago for this to be the same launch."""
    members = folder / MEMBERS_FOLDER
    if launch.restart or not members.exists():
        return False
    if (members / "summary-0").exists() and not _running(members, launch).exists():
        return True
    # A watcher that was killed never says that it has left.
    paths = chain([members], folder.glob(f"*/{SAMPLES.format('*')}"))
    with suppress(OSError):
        return not any(is_recent(path.stat().st_mtime, SILENCE_TO_START_ANEW_S) for path in paths)
    return False


def _running(members: Path, launch: Launch) -> Path:
    return members / f"running-{launch.restart}"


def _create(path: Path) -> float:
    with open(path, "xb", 0) as file:
        return os.fstat(file.fileno()).st_mtime


def _removed(folder: Path) -> bool:
    try:
        folder.rmdir()
    except OSError:
        return False
    return True


def wait_for(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline_s = time.monotonic() + timeout_s
    while not (met := condition()) and time.monotonic() < deadline_s:
        time.sleep(0.05)
    return met
