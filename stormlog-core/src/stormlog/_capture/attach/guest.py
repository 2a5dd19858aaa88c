"""The recorder of `stormlog attach` inside the job, which leaves even if it is not told to."""

import sys
from _thread import allocate_lock, get_ident
from collections.abc import Iterable
from mmap import PAGESIZE
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stormlog._isolation import own_imports
from stormlog._process.garbage import FEW
from stormlog._process.host.identity import birth_of
from stormlog._process.host.process import read_memory, stat_fields
from stormlog._process.originals import os, time
from stormlog._process.threads import count_caller_as_own, own_threads, spawn

if TYPE_CHECKING:
    from stormlog._capture.recorder import Recorder
    from stormlog._model.peak import PeakPart

_POLL_S = 0.2
_MINOR_FAULTS = 7


class _OwnMemory:
    """Of the origins of the job's memory, we know only what we have brought."""

    bytes = 0

    def parts(self) -> "Iterable[PeakPart]":
        from stormlog._model.peak import PeakPart

        return [PeakPart(bytes=self.bytes, role="objects", holder="Stormlog")]

    def at(self, address: int, length: int) -> Iterable[tuple[Any, float]]:
        return [(None, 1)]

    def latest_in(self, activity: str) -> None:
        return None

    def watch_lines(self, shield: object, rest: object) -> None:
        """That takes a trace."""


# Our modules stay, and are still ours at the next attach.
_own = _OwnMemory()


def start(settings: dict[str, Any]) -> int:
    """Returns how many bytes Stormlog has added to the process."""
    count_caller_as_own()
    # As one of ours, this thread leaves no locked import behind in a fork.
    own_threads[get_ident()] = 0
    try:
        with own_imports():
            _import_threading()
            from stormlog._capture.recorder import Recorder
            from stormlog._storage.rendezvous.folder import RunFolder
            from stormlog._storage.retention.cap import Cap
    finally:
        # As one of the job's, it hooks the frameworks itself. The main thread, which would be asked
        # to, may be waiting for good, or be inside `torch.compile`, which would compile our code.
        del own_threads[get_ident()]
    if not _is_wanted(settings):
        raise RuntimeError("the job or the command has ended")
    recorder = Recorder(
        RunFolder(Path(settings["folder"]), settings["run_id"]),
        interval_s=settings["interval_s"],
        cap=Cap(**settings["cap"]),
        disable=settings["disable"],
        known_plugins=settings["plugins"],
        is_attached=True,
        origins=lambda: _own,
    )
    _own.bytes += _added_bytes(settings["resident_bytes"])
    try:
        recorder.start()
        spawn(lambda: _stay(recorder, settings), recorder.sampler.own_fault, FEW)
    except BaseException:
        recorder.stop()
        raise
    return _own.bytes


def _added_bytes(before: int) -> int:
    """The job may have grown too, and this thread may have touched pages that were there."""
    memory, faults = read_memory(os.getpid()), int(stat_fields("thread-self")[_MINOR_FAULTS])
    return max(min(memory.rss_bytes - before, faults * PAGESIZE), 0) if memory else 0


def _import_threading() -> None:
    """Before Python 3.13, it takes the thread that first imports it for the main one."""
    import threading

    main: Any = threading.main_thread()
    if main.ident == get_ident():
        # The threads are listed from the newest to the oldest.
        main_thread = list(sys._current_frames())[-1]
        active = threading._active  # type: ignore[attr-defined]
        active[main_thread] = active.pop(main.ident)
        main._ident, main._native_id, main._tstate_lock = main_thread, os.getpid(), allocate_lock()
        main._tstate_lock.acquire()


def _stay(recorder: "Recorder", settings: dict[str, Any]) -> None:
    try:
        while _is_wanted(settings) and not recorder.sampler.stopping.wait(_POLL_S):
            pass
    finally:
        recorder.stop()
        os.close(os.open(f"{settings['markers']}.left", os.O_CREAT | os.O_EXCL, 0o600))


def _is_wanted(settings: dict[str, Any]) -> bool:
    """A command that was killed, or is suspended, cannot tell us to go."""
    pid = settings["command"]
    try:
        is_alive = birth_of(pid) == settings["command_birth"] and stat_fields(pid)[0] != b"Z"
    except (OSError, IndexError):
        return False
    is_in_time = time.monotonic() < settings["until_monotonic_s"]
    return is_alive and is_in_time and os.path.exists(settings["wanted"])
