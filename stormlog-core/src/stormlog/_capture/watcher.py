"""The watcher: it samples a job from outside, and sees how it ends."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import attrs

from stormlog._base.errors import StormlogError
from stormlog._capture.signals import Relay, wait_alert
from stormlog._capture.tree import ProcessTree
from stormlog._model.events import Ended, PluginFault
from stormlog._model.format import NO_RECORDER_FILE
from stormlog._plugins.discovery import Plugin, disabled_names, search_places
from stormlog._process.host.listing import environment_of
from stormlog._process.host.process import read_memory
from stormlog._process.notices import recording_stopped
from stormlog._process.threads import within
from stormlog._sampling.host_figures import answer_for_devices
from stormlog._sampling.prometheus.destinations import Outputs
from stormlog._sampling.sampler import Sampler
from stormlog._sampling.shared_disks import interval_in
from stormlog._storage.rendezvous.folder import RunFolder
from stormlog._storage.rendezvous.launch import JOB_VARIABLE, scheduled_as
from stormlog._storage.retention.cap import Cap, Capped, cap_bytes
from stormlog._storage.write.identity import BOOT_FOLDER, RUN_VARIABLE, new_writer
from stormlog._storage.write.writer import Writer

if TYPE_CHECKING:
    from stormlog._sampling.prometheus.publisher import Publisher

_JOB_HOOKS = {
    f"stormlog_{name}" for name in ("collectors", "inspectors", "out_of_memory", "advice")
}
_READ_TIMEOUT_S = 1.0
_PR_SET_PDEATHSIG = 1


@attrs.frozen
class WatchOptions:
    cap_bytes: int = attrs.field(factory=cap_bytes)
    prometheus: Outputs | None = None
    # Whoever started us takes us for the job, so their SIGKILL must reach it.
    dies_with_us: bool = False


@attrs.frozen
class Outcome:
    ended: Ended | None
    disk_error: OSError | None


class Watcher:
    """Samples a process and its descendants, and publishes their figures if that is wanted."""

    def __init__(self, writer: Writer, plugins: list[Plugin], options: WatchOptions) -> None:
        self._writer, self._plugins, self._cap_bytes = writer, plugins, options.cap_bytes
        self.publisher: Publisher | None = None
        if options.prometheus:
            from stormlog._sampling.prometheus import publisher

            self.publisher = publisher.Publisher(options.prometheus)

    def recorder_settings(self, disable: Collection[str]) -> dict[str, Any]:
        """What a recorder needs, to write beside this watcher."""
        writer, plugins = self._writer, self._plugins
        # The job is spared the plugins that it has no use for, and those that failed to load here.
        wanted = {p.name: p.entry_point for p in plugins if _JOB_HOOKS & set(p.hooks)}
        return {
            "folder": str(writer.folder.parent),
            "run_id": writer.manifest.run_id,
            "interval_s": writer.manifest.interval_s,
            "disable": sorted({p.name for p in plugins} - set(wanted) | disabled_names(disable)),
            "plugins": {name: f"{e.module}:{e.attr or ''}" for name, e in wanted.items() if e},
            "cap": attrs.asdict(Cap.enforced_by(writer, self._cap_bytes)),
        }

    def start(self, pid: int) -> None:
        writer = self._writer
        self.sampler = sampler = Sampler(
            Capped(writer, self._cap_bytes),
            tree=ProcessTree(pid, excluding=os.getpid(), mark=writer.folder.name),
            on_disk_error=lambda error: recording_stopped(error, writer.manifest.run_id),
        )
        if self.publisher:
            self.publisher.start(sampler)
        sampler.add_collectors(self._plugins, ("watcher",))
        answer_for_devices(sampler, writer.folder.parent)
        # Without threads to spare there is no recording, but the job still gets waited for.
        with suppress(RuntimeError):
            sampler.start()

    def finish(self, ended: Ended | None) -> Outcome:
        if ended:
            self.sampler.emit(ended)
        self.sampler.stop()
        if self.publisher:
            self.publisher.stop(ended.exit_code if ended else None)
        return Outcome(ended, self.sampler.disk_error)


def run_job(
    command: list[str],
    folder: RunFolder,
    interval_s: float,
    plugins: list[Plugin],
    disable: Collection[str],
    options: WatchOptions,
) -> Outcome:
    writer = new_writer(folder, "watcher", interval_in(folder.path, interval_s), command)
    watcher = Watcher(writer, plugins, options)
    search_path = os.pathsep.join(filter(None, [BOOT_FOLDER, os.environ.get("PYTHONPATH")]))
    settings = watcher.recorder_settings(disable) | {
        "watcher": writer.folder.name,
        "watcher_pid": os.getpid(),
        "job": os.environ.get(JOB_VARIABLE),
        "scheduled": scheduled_as(),
        "interval_s": interval_s,
        "sees": search_places({"PYTHONPATH": search_path}),
        "is_watched": True,
        "figures_folder": watcher.publisher and watcher.publisher.folder,
    }
    environment = {**os.environ, RUN_VARIABLE: json.dumps(settings), "PYTHONPATH": search_path}
    _restore_locale(environment)

    if hasattr(signal, "SIGCHLD"):
        # If our parent left it ignored, the kernel would discard the job's exit code.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    relay = Relay(command)
    tie = _tie_to_us() if options.dies_with_us else None
    try:
        job = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=tie)
    except OSError as error:
        relay.detach()
        if watcher.publisher:
            watcher.publisher.stop(None)
        raise StormlogError(f"Cannot start {command[0]}: {error.strerror}.") from None
    own = read_memory(os.getpid())
    relay.attach(job.pid)
    watcher.start(job.pid)

    peak_bytes = None
    if hasattr(os, "wait4"):
        _, status, usage = wait_alert(job.pid)
        job.returncode = os.waitstatus_to_exitcode(status)
        mark = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        # The mark survives exec, so up to our own size it may be ours and not the job's.
        if own and mark > (own.peak_bytes or own.rss_bytes) * 1.05:
            peak_bytes = mark
    relay.detach()
    with suppress(OSError, RuntimeError):
        within(_READ_TIMEOUT_S, lambda: _note_missing_recorder(folder, watcher.sampler))
    ended = attrs.evolve(
        ended_with(job.wait()), interrupted=relay.interrupted, peak_bytes=peak_bytes
    )
    return watcher.finish(ended)


def _tie_to_us() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    try:
        import ctypes
    except ImportError:  # a Python that was built without libffi
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _note_missing_recorder(folder: RunFolder, sampler: Sampler) -> None:
    reason = (folder.path / NO_RECORDER_FILE).read_text("utf-8", "replace")
    sampler.emit(PluginFault(reason=f"it could not start inside the job's Python ({reason})"))
    (folder.path / NO_RECORDER_FILE).unlink()


def _restore_locale(environment: dict[str, str]) -> None:
    """In the C locale Python has set LC_CTYPE for itself, which would change other programs."""
    if environment.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        given = environment_of(os.getpid())
        del environment["LC_CTYPE"]
        if "LC_CTYPE" in given:
            environment["LC_CTYPE"] = given["LC_CTYPE"]


def ended_with(returncode: int) -> Ended:
    if returncode < 0:
        return Ended(exit_code=128 - returncode, signal=-returncode)
    return Ended(exit_code=returncode)
