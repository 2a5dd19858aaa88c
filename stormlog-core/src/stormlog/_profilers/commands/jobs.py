"""Record a process or a command with the engine, and follow that recording as it grows."""

import _thread
import glob
import math
import re
import shutil
import signal
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from stormlog._analysis.live.tail import Tail
from stormlog._analysis.report import build_report
from stormlog._base.errors import StormlogError
from stormlog._capture.attached import find_process, watch_process
from stormlog._capture.watcher import WatchOptions, run_job
from stormlog._model.format import MANIFEST_FILE
from stormlog._model.records import HOST, Device
from stormlog._plugins.discovery import Plugin, discover
from stormlog._profilers.commands.capture import Capture, on_stop
from stormlog._profilers.commands.console import USAGE, CommandError, check_writable, say
from stormlog._profilers.commands.readings import SERIES, on_host
from stormlog._profilers.commands.replay import Replay
from stormlog._reports.layout import summary_blocks
from stormlog._reports.terminal import for_stderr
from stormlog._storage.read.reader import read_folder
from stormlog._storage.rendezvous.folder import RunFolder, claim

_DEVICE = re.compile(r"/?(?:device:)?(?:(cpu)(?::0)?|(?:gpu|tpu|metal)(?::(\d+))?|(\d+)|all)")
# The recording's writers are this far behind at most.
_LAG_S = 0.7
_POLL_S = 0.05
# The follower thins older samples, which the sink has long had.
_EXACT_S = 60.0


def sample_job(options: Namespace, save: Callable[[Capture], object]) -> int:
    for name in options.tool.own_process_flags:
        if getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            raise CommandError(f"{flag} cannot act on another process. Leave it out.", USAGE)
    if options.job and not shutil.which(options.job[0]):
        raise CommandError(f"The command {options.job[0]} was not found, or cannot be run.", USAGE)
    if options.oom_flight_recorder:
        check_writable(options.oom_dump_dir, folder=True)
    process, plugins = find_process(options.pid) if options.pid else None, discover()
    replay = Replay(options, _wanted_device(options.device, plugins))
    scripts = [word for word in options.job if word.endswith(".py")] or options.job
    folder = claim(None, Path(scripts[0]).stem if scripts else f"pid{options.pid}")
    tail = Tail([folder.path], SERIES, exact_s=_EXACT_S)
    over, unstarted = threading.Event(), threading.Event()

    def follow() -> None:
        is_over = _keep_up(replay, tail, folder, options, over)
        if unstarted.is_set():
            folder.abandon()
            return
        recording = read_folder(folder.path)
        report = build_report(recording, discover())
        save(replay.finish(recording, report))
        say(*for_stderr(summary_blocks(report, folder.path)).splitlines(), stream=sys.stderr)
        if not is_over:
            say("--duration is over, and the job goes on to its end.", stream=sys.stderr)

    # Once the recording is over, no signal may cut the saving short. A command must still
    # inherit the signals that are ignored.
    with on_stop(lambda number, frame: None, keep_ignored=True), ThreadPoolExecutor(1) as pool:
        followed, code = pool.submit(follow), 0
        try:
            if process:
                _watch(process, folder, options, plugins)
            else:
                outcome = run_job(
                    options.job, folder, options.interval, plugins, (), WatchOptions()
                )
                if (ended := outcome.ended) and not ended.interrupted:
                    code = ended.exit_code or 0
        except StormlogError:
            unstarted.set()
            raise
        finally:
            over.set()
        followed.result()
    return code


def _keep_up(
    replay: Replay, tail: Tail, folder: RunFolder, options: Namespace, over: threading.Event
) -> bool:
    """Feed the sink and the alerts. Returns whether the recording is over, or goes on."""
    while not (any(folder.path.glob(f"*/{MANIFEST_FILE}")) or over.wait(_POLL_S)):
        pass
    lasts_s = math.inf if options.duration is None else max(options.duration, _POLL_S)
    end_s = time.monotonic() + lasts_s + (_LAG_S if options.job else 0)
    pause_s = min(max(options.telemetry_flush_seconds, _POLL_S), 1.0)
    while not over.wait(min(pause_s, max(end_s - time.monotonic(), _POLL_S))):
        # On a busy machine a command's first reading can come later than that.
        if time.monotonic() >= end_s and (not options.job or _has_a_reading(tail)):
            if options.job:
                return False
            _thread.interrupt_main()
            return over.wait()
        if options.action == "track" or options.threshold:
            # If the folder cannot be read just now, the next turn makes up for it.
            with suppress(StormlogError):
                recording = tail.read()
                replay.catch_up(recording, recording.duration_s - _LAG_S)
    return True


def _has_a_reading(tail: Tail) -> bool:
    with suppress(StormlogError):
        return bool(on_host(tail.read()))
    return False


def _watch(
    process: psutil.Process, folder: RunFolder, options: Namespace, plugins: list[Plugin]
) -> None:
    with suppress(KeyboardInterrupt), on_stop(signal.default_int_handler):
        say(f"Watching process {process.pid}. Press Ctrl+C to stop, which leaves it running.")
        watch_process(process, folder, options.interval, plugins)


def _wanted_device(device: str | int | None, plugins: list[Plugin]) -> str | int | None:
    """The host, an accelerator's index, or None for the fullest. No framework is asked, since
    that could take a device from the job."""
    if device is None:
        return None
    named = _DEVICE.fullmatch(str(device).strip().lower())
    if named is None:
        raise CommandError(f"Unknown device {device!r}. Give the CPU, or a GPU's index.", USAGE)
    if named[1] or not (digits := named[2] or named[3]):
        return HOST if named[1] else None
    # Of the other makers' devices, all that shows from here is that there are some.
    if int(digits) and not (
        glob.glob("/dev/accel*") or glob.glob("/dev/vfio/?") or glob.glob("/dev/kfd")
    ):
        gpus = [
            d for p in plugins if p.name == "cuda" for d in p.gather("stormlog_devices", Device)
        ]
        if int(digits) >= len(gpus):
            raise CommandError(f"Unknown device {device!r}: {len(gpus)} GPUs are visible.", USAGE)
    return int(digits)
