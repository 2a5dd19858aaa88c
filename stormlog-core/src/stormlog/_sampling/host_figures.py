"""Let the writers of one host tell each other the figures that a forecast needs.

Eight workers that leak alike fill the host eight times as fast as one, and only the watcher reads
what is free on a GPU. A note is an empty file in the recording, so one listing reads them all.
"""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stormlog._model import series_names
from stormlog._model.format import NOTE, NOTES_FOLDER
from stormlog._model.interfaces import Readings
from stormlog._process.descriptors import open_aside
from stormlog._process.host.identity import host_name
from stormlog._process.originals import os, time
from stormlog._sampling.sampler import Sampler

# Topics, each followed by a cgroup's folder or a device's uuid.
RATE, ASKS, FREE = "rate ", "asks ", "free "

_LONGEST_PAUSE_S = 5.0
# For the wait until the next flush, on a busy machine.
_GRACE_S = 3.0


class Notes:
    """Only `sync` touches the file system, which may stall. It belongs on the writing thread."""

    def __init__(self, recording: Path, uuids: dict[str, str]) -> None:
        """`uuids` are by this process's names for its devices, which others may not share."""
        self.recording, self.uuids = recording, uuids
        self._folder = recording / NOTES_FOLDER
        self.own: Mapping[str, float] = {}
        self._posted: set[str] = set()
        self._read: dict[str, dict[str, int]] = {}
        self._since_s = self._due_s = 0.0

    def of_others(self, topic: str) -> list[int]:
        return list(self._read.get(_key(topic), {}).values())

    def sync(self, *, always_reads: bool = False) -> None:
        own, now_s = self.own, time.time()
        if not (own or self._posted or always_reads):
            self._read = {}
            return
        if not self._posted:
            self._since_s = now_s
        elif own and self._since_s <= now_s < self._due_s:
            return
        pause_s = min(abs(now_s - self._since_s) / 10, _LONGEST_PAUSE_S)
        self._due_s, until_s = now_s + pause_s, now_s + 2 * pause_s + _GRACE_S
        earlier = self._posted
        self._posted = {f"{_key(t)}-{os.getpid()}-{n:.0f}-{until_s:.0f}" for t, n in own.items()}
        read: dict[str, dict[str, int]] = {}
        with suppress(OSError):
            if own and not os.path.isdir(self._folder):
                os.mkdir(self._folder)
            # The new before the old are removed, so that no reader finds neither.
            for name in self._posted:
                os.close(open_aside(str(self._folder / name), os.O_CREAT | os.O_WRONLY))
            for note in filter(None, map(NOTE.fullmatch, os.listdir(self._folder))):
                if note[0] in self._posted:
                    continue
                # Another host's clock may differ, and its notes are not for us anyway.
                if note[0] in earlier or (_is_of_this_host(note[0]) and int(note["until"]) < now_s):
                    with suppress(OSError):
                        os.unlink(self._folder / note[0])
                else:
                    read.setdefault(note["key"], {})[note["pid"]] = int(note["figure"])
        self._read = read


def _key(topic: str) -> str:
    return f"{zlib.crc32(os.fsencode(host_name()))}-{zlib.crc32(os.fsencode(topic))}"


def _is_of_this_host(name: str) -> bool:
    return name.partition("-")[0] == _key("").partition("-")[0]


def answer_for_devices(sampler: Sampler, recording: Path) -> None:
    free = FreeMemory(Notes(recording, sampler.uuids))
    sampler.observers.append(free.observe)
    sampler.chores.append(free.answer)


class FreeMemory:
    """The watcher's side: it tells what is free on each device that a recorder asks about."""

    def __init__(self, notes: Notes) -> None:
        self._notes, self._uuids = notes, notes.uuids
        self._free: dict[str, float] = {}

    def observe(self, time_s: float, readings: Readings) -> None:
        if self._uuids:
            free = {s.device: value for s, value in readings.items() if s.name == series_names.FREE}
            named = {uuid: free.get(name) for name, uuid in self._uuids.copy().items()}
            self._free = self._free | {uuid: n for uuid, n in named.items() if n is not None}

    def answer(self) -> None:
        if free := self._free:
            asked = (uuid for uuid in free if self._notes.of_others(ASKS + uuid))
            self._notes.own = {FREE + uuid: free[uuid] for uuid in asked}
            self._notes.sync(always_reads=True)
