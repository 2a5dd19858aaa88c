"""Run and record one trial of a command, and stop it once its peak is known."""

import os
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import attrs

from stormlog._analysis.oom_text.message import parse_oom
from stormlog._analysis.status import ending_of, figures_in
from stormlog._capture.watcher import WatchOptions, run_job
from stormlog._cli.fit.accelerators import Taken, fullest_accelerator
from stormlog._cli.fit.family import Family
from stormlog._cli.fit.length import Course, Length, Moment
from stormlog._model import series_names
from stormlog._model.events import Compilation, DeviceSeen, Ended, Failure
from stormlog._model.observations import OutOfMemory
from stormlog._model.recording import Recording
from stormlog._model.records import HOST
from stormlog._plugins.discovery import ESCALATION, TRACE, discover
from stormlog._process.host.headroom import Headroom
from stormlog._sampling.sampler import DEFAULT_INTERVAL_S
from stormlog._storage.read.reader import read_folder
from stormlog._storage.rendezvous.folder import claim

# They take memory and time, and say nothing of how high the peak is.
_COSTLY = (TRACE, ESCALATION)
_GUARD_S, _READ_S = 0.02, 0.25
# Where a look is slow, it is followed by a rest of so many times its length.
_GUARD_REST, _READ_REST = 2, 8
# Of the machine's memory. A trial is stopped before it takes this too.
_RESERVE_BYTES = 512 * 2**20
_OUTPUT_BYTES = 16384

# "full" is the machine, and "limit" is --memory.
End = Literal["ended", "settled", "rising", "limit", "full", "oom", "killed", "failed"]


@attrs.frozen(kw_only=True)
class Order:
    command: list[str]
    limit_bytes: int
    length: Length
    # Whether the limit is the host's. With None it is, until the job uses an accelerator.
    on_host: bool | None


@attrs.frozen(kw_only=True)
class Run:
    taken: Taken
    reached: Moment
    # None while it runs.
    end: End | None = None
    last_jump: Moment = attrs.field(factory=Moment)
    # Of the machine, whether or not the job used one.
    has_accelerators: bool = False
    exit_code: int | None = None
    output: str = ""


class Runner:
    """It needs the main thread of a process that has no other children."""

    def __init__(self, order: Order, tell: Callable[[Run], None], cancel: threading.Event) -> None:
        self._order, self._tell, self._cancel = order, tell, cancel
        self._family, self._course = Family(), Course(order.length)
        self._on_accelerator: Taken | None = None
        self._end: End | None = None
        self._over = threading.Event()
        self._started_s = time.monotonic()

    def run(self) -> Run:
        with tempfile.TemporaryDirectory(prefix="stormlog-fit-") as path:
            folder, plugins = claim(path, "trial"), discover(_COSTLY)
            options = WatchOptions(dies_with_us=True)
            with _output_kept() as output, ThreadPoolExecutor() as pool:
                looks = [pool.submit(self._guard), pool.submit(self._follow, folder.path)]
                for look in looks:
                    look.add_done_callback(lambda _: self._stop("failed"))
                try:
                    command = self._order.command
                    run_job(command, folder, DEFAULT_INTERVAL_S, plugins, _COSTLY, options)
                finally:
                    self._over.set()
                    pool.shutdown()
                    self._family.end()
            for look in looks:
                look.result()
            text = bytes(output).decode(errors="replace")
            return self._concluded(read_folder(folder.path), text)

    def _taken(self) -> Taken:
        on_host = Taken(self._family.peak_bytes, HOST)
        return on_host if self._order.on_host else self._on_accelerator or on_host

    def _stop(self, end: End) -> None:
        """Until the job is over, since it may not have started yet."""
        while not self._over.is_set():
            self._end = self._end or end
            self._family.kill()
            self._over.wait(_READ_S)

    def _rests(self, least_s: float, times: int) -> Iterator[None]:
        rest_s = least_s
        while not self._over.wait(rest_s):
            started_s = time.thread_time()
            yield
            rest_s = max(least_s, times * (time.thread_time() - started_s))

    def _guard(self) -> None:
        headroom = Headroom()
        at_start = headroom.shared()
        reserve_bytes = min(_RESERVE_BYTES, at_start.free_bytes / 4) if at_start else 0
        for _ in self._rests(_GUARD_S, _GUARD_REST):
            self._family.measure()
            taken, free = self._taken(), headroom.shared()
            is_bound = taken.device != HOST or self._order.on_host is not False
            if is_bound and taken.peak_bytes > self._order.limit_bytes:
                self._stop("limit")
            elif free and free.free_bytes < reserve_bytes:
                self._stop("full")
            elif self._cancel.is_set():
                self._stop("failed")

    def _follow(self, path: Path) -> None:
        for _ in self._rests(_READ_S, _READ_REST):
            self._see(read_folder(path))
            self._tell(Run(taken=self._taken(), reached=self._course.now))
            if self._course.is_far_enough:
                self._stop("rising" if self._course.is_rising else "settled")

    def _see(self, recording: Recording) -> None:
        self._on_accelerator = fullest_accelerator(recording)
        steps = max((t.last for t in recording.timelines(series_names.STEPS)), default=0)
        modules = max((t.peak for t in recording.timelines(series_names.MODULES)), default=0)
        compiled = {event.subject for event in recording.events(Compilation)}
        now = Moment(time.monotonic() - self._started_s, int(steps))
        # The host's use of its cores does not show whether an accelerator is at work.
        cpu_s = 0.0 if self._on_accelerator else self._family.cpu_s()
        self._course.see(now, self._taken().peak_bytes, cpu_s, (modules, len(compiled)))

    def _concluded(self, recording: Recording, output: str) -> Run:
        # These have the marks of processes that ended between two of our looks.
        marks = [int(timeline.peak) for timeline in recording.timelines(series_names.RSS_PEAK)]
        ends = recording.events(Ended)
        marks += (ended.peak_bytes or 0 for ended in ends)
        self._family.peak_bytes = max([self._family.peak_bytes, *marks])
        self._see(recording)
        end = self._end or _own_end(recording, output)
        # A job that catches the error may skip the batch, or go on with a smaller one.
        if any(figures_in(event.error) for event in recording.events(OutOfMemory)):
            end = "oom"
        return Run(
            taken=self._taken(),
            reached=self._course.now,
            end=end,
            last_jump=self._course.last_jump,
            has_accelerators=any(e.device.name != HOST for e in recording.events(DeviceSeen)),
            exit_code=ends[-1].exit_code if ends else None,
            output=output,
        )


def _own_end(recording: Recording, output: str) -> End:
    status = ending_of(recording).status
    # A shell script goes on after its program has failed.
    raised = any(f.process and f.process.role == "main" for f in recording.events(Failure))
    if status == "completed" and not raised:
        return "ended"
    if status == "oom" or parse_oom(output):
        return "oom"
    return "killed" if status == "killed" else "failed"


@contextmanager
def _output_kept() -> Iterator[deque[int]]:
    """The end of what is written to our standard output and error, which the job inherits."""
    kept: deque[int] = deque(maxlen=_OUTPUT_BYTES)
    reading, writing = os.pipe()

    def drain() -> None:
        with open(reading, "rb", 0) as pipe:
            while data := pipe.read(4 * _OUTPUT_BYTES):
                kept.extend(data[-_OUTPUT_BYTES:])

    (drainer := threading.Thread(target=drain, daemon=True)).start()
    originals = {number: os.dup(number) for number in (1, 2)}
    for number in originals:
        os.dup2(writing, number)
    os.close(writing)
    try:
        yield kept
    finally:
        for number, original in originals.items():
            os.dup2(original, number)
            os.close(original)
        drainer.join(1)
