"""The cap on a recording's size, and each writer's part in keeping to it.

One process of a job's tree enforces it: the watcher, if there is one. The others only tell it
when they have begun a segment, so the work stays out of the job and nobody needs a lock.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import attrs

from stormlog._base.errors import StormlogError, describe
from stormlog._base.text import MIB, size
from stormlog._isolation import own_imports
from stormlog._model.events import Event, PluginFault, ProcessSeen
from stormlog._model.format import INBOX, Closed
from stormlog._process.descriptors import open_aside
from stormlog._process.host.process import stat_fields
from stormlog._process.originals import os
from stormlog._storage.write.writer import Writer

if TYPE_CHECKING:
    from stormlog._storage.retention.enforcer import Enforcer

CAP_VARIABLE = "STORMLOG_MAX_DISK"
DEFAULT_CAP_BYTES = 64 * MIB
_LEAST_CAP_BYTES = 10**6
# An open segment cannot be rolled up, and each live process has two.
_SEGMENTS_IN_CAP = 512
_SHORTEST_SEGMENT_BYTES = 7 * 1024
_LONGEST_SEGMENT_BYTES = 2 * MIB
_SEGMENTS_WITHOUT_INBOX = 8
_LONGEST_REST_S = 10.0


def cap_bytes(given: int | str | None = None) -> int:
    """What was asked for, or else what the environment says, or else the default."""
    wanted = os.environ.get(CAP_VARIABLE) or DEFAULT_CAP_BYTES if given is None else given
    if isinstance(wanted, str):
        from stormlog._base.sizes import parse_size

        wanted = parse_size(wanted)
    if not wanted >= _LEAST_CAP_BYTES:
        raise StormlogError(f"The limit on disk use must be at least 1 MB, not {size(wanted)}.")
    return int(wanted)


@attrs.frozen(kw_only=True)
class Cap:
    """A cap, and the process that enforces it."""

    bytes: int
    enforcer_folder: str
    enforcer_pid: int
    pid_space: str

    @classmethod
    def enforced_by(cls, writer: Writer, cap_bytes: int) -> "Cap":
        return cls(
            bytes=cap_bytes,
            enforcer_folder=writer.folder.name,
            enforcer_pid=os.getpid(),
            pid_space=_pid_space(writer),
        )

    def is_enforced_for(self, writer: Writer) -> bool:
        if self.pid_space != _pid_space(writer):
            return False
        with suppress(OSError, IndexError):
            return stat_fields(self.enforcer_pid)[0] != b"Z"
        # Elsewhere, signal 0 is no mere question.
        if os.name == "posix":
            try:
                os.kill(self.enforcer_pid, 0)
            except OSError as error:
                return isinstance(error, PermissionError)
        return True


def _pid_space(writer: Writer) -> str:
    """The enforcer can tell that a process has ended only if they mean the same by its id."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return f"{writer.manifest.host} {writer.manifest.boot_id} {namespace}"


class Capped:
    """A writer under a cap. If no live process on its host enforces the cap, it does so itself."""

    def __init__(self, writer: Writer, cap: Cap | int) -> None:
        """Given only a size, it is the enforcer."""
        cap = Cap.enforced_by(writer, cap) if isinstance(cap, int) else cap
        self.manifest, self.folder = writer.manifest, writer.folder
        self.add_samples = writer.add_samples
        self.cap = cap
        self._writer = writer
        self._announced = -1
        self._faulty = False
        self._due_s = -math.inf
        self._enforcer: Enforcer | None = None
        share = cap.bytes // _SEGMENTS_IN_CAP
        writer.segment_bytes = min(max(share, _SHORTEST_SEGMENT_BYTES), _LONGEST_SEGMENT_BYTES)
        if cap.enforcer_folder == self.folder.name or not cap.is_enforced_for(writer):
            self._become_enforcer()

    def _become_enforcer(self) -> None:
        with own_imports():
            # Not at the top: most of a job's processes never need it.
            from stormlog._storage.retention.enforcer import Enforcer

        self.cap = Cap.enforced_by(self._writer, self.cap.bytes)
        self._enforcer = Enforcer(self._writer, self.cap.bytes)

    def add_event(self, time_s: float, plugin: str | None, event: Event) -> None:
        if isinstance(event, ProcessSeen) and self._enforcer:
            self._enforcer.see(time_s, event)
        elif isinstance(event, Closed):
            self._check(time_s, last=True)
        self._writer.add_event(time_s, plugin, event)

    def flush(self, time_s: float) -> None:
        self._writer.flush(time_s)
        self._check(time_s, last=False)

    def _check(self, time_s: float, *, last: bool) -> None:
        reason = None
        try:
            if self._enforcer and (last or time_s >= self._due_s):
                # It lists a folder, which a longer interval must make rarer too.
                self._due_s = time_s + min(self.manifest.interval_s - 0.5, _LONGEST_REST_S)
                self._enforcer.enforce(time_s, last)
            elif self._enforcer:
                return
            elif self._announced != self._writer.segments_begun:
                self._announce()
        except Exception as error:  # noqa: BLE001 - the samples must still be written
            reason = f"the recording could not be kept under its size limit ({describe(error)})"
        if self._faulty != bool(reason):
            self._faulty = bool(reason)
            self._writer.add_event(time_s, None, PluginFault(reason=reason, collector="cap"))

    def _announce(self) -> None:
        if not self.cap.is_enforced_for(self._writer):
            self._become_enforcer()
            return
        note = Path(self.folder.parent, self.cap.enforcer_folder, INBOX, self.folder.name)
        try:
            os.close(open_aside(str(note), os.O_CREAT | os.O_WRONLY))
        except FileNotFoundError:
            # At first the job may be ahead of its watcher. Later, it has outlived a recorded block.
            if self._writer.segments_begun > _SEGMENTS_WITHOUT_INBOX:
                self._become_enforcer()
        else:
            self._announced = self._writer.segments_begun
