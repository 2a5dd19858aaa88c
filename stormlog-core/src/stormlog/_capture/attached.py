"""Watch a process that something else has started."""

import signal
import time
from contextlib import suppress

import psutil

from stormlog._base.errors import StormlogError
from stormlog._capture.watcher import Outcome, Watcher, WatchOptions, ended_with
from stormlog._model.events import Ended
from stormlog._plugins.discovery import Plugin
from stormlog._process.host.process import status_number, unclaimed_returncode
from stormlog._storage.rendezvous.folder import RunFolder
from stormlog._storage.write.identity import new_writer


def find_process(pid: int) -> psutil.Process:
    """The id of a thread, as htop lists them, stands for its process."""
    try:
        process = psutil.Process(status_number(b"Tgid", pid) or pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            process.cmdline()
            process.memory_info()
            return process
    except psutil.AccessDenied:
        raise StormlogError(f"Process {pid} is another user's. Watch it as that user.") from None
    except (psutil.Error, ValueError, OverflowError):
        pass
    raise StormlogError(f"No process with id {pid} is running.")


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def start_watching(
    process: psutil.Process,
    folder: RunFolder,
    interval_s: float,
    plugins: list[Plugin],
    options: WatchOptions | None = None,
) -> Watcher:
    """From now on, SIGTERM is taken as Ctrl+C is."""
    command = []
    # It may have ended while the plugins were loading.
    with suppress(psutil.Error):
        command = process.cmdline()
    writer = new_writer(folder, "watcher", interval_s, command)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    watcher = Watcher(writer, plugins, options or WatchOptions())
    watcher.start(process.pid)
    return watcher


def stop_watching(watcher: Watcher, process: psutil.Process) -> Outcome:
    """Our leaving is not the job's end."""
    if is_alive(process):
        return watcher.finish(None)
    returncode = unclaimed_returncode(process.pid)
    return watcher.finish(Ended() if returncode is None else ended_with(returncode))


def watch_process(
    process: psutil.Process,
    folder: RunFolder,
    interval_s: float,
    plugins: list[Plugin],
    options: WatchOptions | None = None,
) -> Outcome:
    """Sample until the process ends, or until Ctrl+C, which the process never learns of."""
    watcher = start_watching(process, folder, interval_s, plugins, options)
    with suppress(KeyboardInterrupt):
        while is_alive(process):
            time.sleep(0.2)
    return stop_watching(watcher, process)
