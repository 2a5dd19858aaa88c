"""The sampling engine that the watcher and the recorder share.

One thread calls the collectors. A second writes to disk and replaces the first if it hangs, so
neither a stuck plugin nor a slow disk holds up the other, or the job.
"""

import errno
import math
import mmap
import sys
from _thread import allocate_lock, get_ident
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from stormlog._base.errors import StormlogError
from stormlog._model.error_text import harmless_description
from stormlog._model.events import AllocatorSeen, DeviceSeen, Event, PluginFault
from stormlog._model.format import Closed, Manifest
from stormlog._model.interfaces import Collector, Readings
from stormlog._model.records import Series
from stormlog._plugins.discovery import Plugin
from stormlog._plugins.kit.resets import before_each_reset
from stormlog._process import import_hooks
from stormlog._process.garbage import FEW, is_postponed
from stormlog._process.originals import time
from stormlog._process.signal_handlers import is_from_signal_handler
from stormlog._process.threads import Flag, despite_exhaustion, own_threads, spawn
from stormlog._sampling.marks import Marks
from stormlog._sampling.pace import Pace
from stormlog._sampling.slot import Slot, Tree
from stormlog._sampling.traces import Traces

DEFAULT_INTERVAL_S = 0.1
FLUSH_S = 0.5
# Both threads keep to one clock, and a flush comes just after a sample. So it loses the least.
_FLUSH_LAG_S = 0.02
_LEAST_REST_S = 0.05
# Counted in flushes, not seconds: while the job holds the GIL both threads stand still.
_HUNG_AFTER_FLUSHES = 4
_MOST_OWN_FAULTS = 10
_STOP_TIMEOUT_S = 1.0
_SETTLE_S = 1.0
# Untouched address space. Giving it up lets us write down a MemoryError under `ulimit -v`.
_RESERVE_BYTES = 6 * 2**20
# How long samples go on without being written before the file system counts as stalled.
_STALLED_AFTER_S = 3.0
_STALLED_STOP_TIMEOUT_S = 0.25
_HUNG = "a collector hung"
_LONGEST_SAMPLE_S = 0.25
# The job has run out of these, or closed our file, and may well recover. The disk is not at fault.
_PASSING_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EBADF)


def check_interval(interval_s: float) -> float:
    if not (math.isfinite(interval_s) and interval_s >= 0.001):
        raise StormlogError(f"The interval must be at least 0.001 seconds, not {interval_s:g}.")
    return interval_s


def _next_beat(now_s: float, period_s: float) -> float:
    """The next multiple of the period, unless that is at hand.

    To skip a flush after a late one would put over a second at the mercy of a SIGKILL.
    """
    return math.ceil((now_s + min(period_s / 2, _LEAST_REST_S)) / period_s) * period_s


class Destination(Protocol):
    """Where samples and events go. For a recording, that is a `Writer`."""

    manifest: Manifest
    folder: Path

    def add_samples(
        self, time_s: float, plugin: str | None, readings: Readings, *, repeat: bool = False
    ) -> None: ...

    def add_event(self, time_s: float, plugin: str | None, event: Event) -> None: ...

    def flush(self, time_s: float) -> None: ...


class Sampler:
    def __init__(
        self,
        writer: Destination,
        *,
        tree: Tree | None = None,
        on_step: Callable[[Hashable], None] = lambda source: None,
        on_disk_error: Callable[[OSError], None] = lambda error: None,
        is_watched: bool = False,
    ) -> None:
        self.tree = tree
        self._is_watched = is_watched
        self.on_step = on_step
        # How many steps the job had finished, so many seconds ago.
        self.steps_before: Callable[[float], int] = lambda ago_s: 0
        self.on_error_class: Callable[[type[BaseException], str], None] = lambda cls, plugin: None
        self._on_disk_error = on_disk_error
        self._slots: list[Slot] = []
        self.capacities: dict[str, int] = {}
        self.seen: list[DeviceSeen | AllocatorSeen] = []
        self.uuids: dict[str, str] = {}
        self.pass_functions: set[str] = set()
        # Called with each sample on the sampling thread. What they return is stored with it.
        self.observers: list[Callable[[float, dict[Series, float | None]], Readings | None]] = []
        # Called before each flush, on the writing thread.
        self.chores: list[Callable[[], object]] = [import_hooks.catch_up]
        # A fork inherits this, so that a stall does not delay the exit of every worker.
        self._is_stalled = False
        self._reset(writer)

    def _reset(self, writer: Destination) -> None:
        self.writer = writer
        self.disk_error: OSError | None = None
        self.stopping = Flag()
        self._origin_s = writer.manifest.started_monotonic_s
        self._generation = 0
        is_usual = writer.manifest.interval_s == DEFAULT_INTERVAL_S and writer.manifest.rank is None
        self.pace = Pace(may_rest=self._is_watched and is_usual)
        self._calling: tuple[Slot, float] | None = None
        self._sampling_ended = self._writing_ended = Flag()
        self._has_sampled, self._has_written = Flag(), Flag()
        self._own_faults: set[str] = set()
        self._marks = Marks({})
        self.traces = Traces(lambda ago_s: self.steps_before(ago_s))
        self._writing_thread: int | None = None
        self._writing = allocate_lock()
        self._worth_keeping = False
        # A write is timed in samples, since a job that holds the GIL stops it too.
        self._samples_taken = 0
        self._write_began: int | None = None
        self._told_of_stall = False
        self._reserve: mmap.mmap | None = None

    def now_s(self) -> float:
        return time.monotonic() - self._origin_s

    def emit(self, event: Event, plugin: str | None = None) -> None:
        if isinstance(event, DeviceSeen | AllocatorSeen):
            self.seen.append(event)
        if isinstance(event, DeviceSeen) and event.device.capacity_bytes:
            self.capacities[event.device.name] = event.device.capacity_bytes
        if isinstance(event, DeviceSeen) and event.device.uuid:
            self.uuids[event.device.name] = event.device.uuid
        now_s = self.now_s()
        self.pace.see_event(now_s, event)
        self.writer.add_event(now_s, plugin, event)

    def health(self) -> dict[str, bool]:
        """For each plugin, whether all its collectors work."""
        failing = {slot.plugin for slot in self._slots if slot.failures}
        return {slot.plugin: slot.plugin not in failing for slot in self._slots}

    def add_collectors(
        self, plugins: Iterable[Plugin], places: Collection[str], *, tracing: bool = False
    ) -> None:
        for plugin in plugins:
            for collector in plugin.gather("stormlog_collectors", Collector):
                if collector.runs_in in places and (tracing or not collector.traces):
                    plugin.attempt(partial(self.add, plugin.name, collector))
            if reason := plugin.harmless_failure or plugin.failure:
                self.emit(PluginFault(reason=reason), plugin.name)
        # They were started on a thread of ours, which must not call back.
        import_hooks.catch_up()

    def add(self, plugin: str, collector: Collector) -> None:
        self._slots.append(slot := Slot(self, plugin, collector))
        # A job's collectors must be in place before its first line runs.
        if collector.runs_in == "job":
            slot.start()

    def start(self, *, delay_s: float = 0.0) -> None:
        if self.writer.manifest.writer == "block":
            self._marks = Marks(self.read_now())
        before_each_reset(self._keep_marks)
        with suppress(OSError):
            self._reserve = mmap.mmap(-1, _RESERVE_BYTES, access=mmap.ACCESS_COPY)
        self._sampling_ended = self._spawn(self._sample_until_stopped, 0, delay_s)
        self._writing_ended = self._spawn(self._write_until_stopped, delay_s)

    def _keep_marks(self) -> None:
        if not self.stopping.is_set:
            self._marks.keep(self.read_now())

    def settle(self) -> None:
        """Wait briefly for the first sample and write, so that neither meets the job's first lines.

        Those are where jobs close their descriptors, and read or tune the collector's threshold.
        """
        deadline_s = time.monotonic() + _SETTLE_S
        self._has_sampled.wait(_SETTLE_S)
        self._has_written.wait(deadline_s - time.monotonic())
        # The threads give the threshold back only as they fall asleep.
        while is_postponed() and time.monotonic() < deadline_s:
            time.sleep(0.0005)

    def _spawn(self, loop: Callable[..., None], *arguments: object) -> Flag:
        return spawn(despite_exhaustion(partial(loop, *arguments)), self.own_fault, FEW)

    def restart_in_child(self, writer: Destination) -> None:
        self._reset(writer)
        self.tree = None
        self._slots = [slot for slot in self._slots if slot.collector.runs_in == "job"]
        for slot in self._slots:
            slot.declared.clear()
            slot.due_s = 0.0
        self.tell(lambda collector: collector.forked())
        # Most forks exec or exit at once, and should leave no files.
        self.start(delay_s=writer.manifest.interval_s)
        # multiprocessing ends its forks without our exit handler, but it runs its own finalizers.
        if util := sys.modules.get("multiprocessing.util"):
            util.register_after_fork(
                self, lambda s: util.Finalize(None, s._leave, exitpriority=-99)
            )

    def _leave(self) -> None:
        if self._worth_keeping:
            self.stop()

    def tell(self, notify: Callable[[Collector], object]) -> None:
        """Call each working collector, and wait only so long for it."""
        self._reserve = None
        for slot in self._slots:
            if slot.hung or not slot.started:
                continue
            try:
                told = spawn(partial(slot.tell, notify), self.own_fault)
            except (RuntimeError, MemoryError):
                # No thread starts when memory is gone, nor while Python 3.12 exits.
                if get_ident() == self._writing_thread:
                    self._write()
                slot.tell(notify)
            else:
                if not told.wait_awake(_STOP_TIMEOUT_S):
                    slot.declare(PluginFault(reason=_HUNG))

    def keep_evidence(self) -> tuple[str, ...]:
        """The files that the collectors write of a failed request, relative to the recording."""
        folder, kept = self.writer.folder, []
        with suppress(OSError):
            folder.mkdir(exist_ok=True)
        until_s = time.monotonic() + _LONGEST_SAMPLE_S
        for slot in self._slots:
            # It counts as hung during every call, and may only be taking a sample.
            while slot.hung and time.monotonic() < until_s:
                time.sleep(0.005)
            if slot.started and not (slot.hung or self.disk_error):
                slot.tell(lambda collector: kept.append(collector.out_of_memory(folder)))
        return tuple(f"{folder.name}/{file.name}" for file in kept if file)

    def stop(self) -> None:
        """Take a last sample and write everything, but wait only so long for either."""
        self._reserve = None
        self.stopping.set()
        if not self._writing_ended.wait(_STALLED_STOP_TIMEOUT_S) and not self._is_stalled:
            self._writing_ended.wait(4 * _STOP_TIMEOUT_S)
        for slot in self._slots:
            slot.close()

    def own_fault(self, error: BaseException) -> None:
        reason = harmless_description(error)
        if reason not in self._own_faults and len(self._own_faults) < _MOST_OWN_FAULTS:
            self._own_faults.add(reason)
            self.emit(PluginFault(reason=reason))

    def read_now(self, quick: bool = False) -> dict[Series, float | None]:
        """Sample the inline collectors on the calling thread, and store nothing.

        `quick` is enough for a peak. Its marks must not be compared with those of a full reading.
        """
        self._worth_keeping = True
        readings: dict[Series, float | None] = {}
        for slot in self._slots:
            collector = slot.collector
            if collector.inline and slot.started and not (slot.failures or slot.hung):
                try:
                    readings.update(collector.quick_sample() if quick else collector.sample())
                except Exception as error:
                    # If it keeps failing, the sampling thread will say so.
                    if is_from_signal_handler(error):
                        raise
        return readings

    def _sample_until_stopped(self, generation: int, delay_s: float) -> None:
        interval_s = self.writer.manifest.interval_s
        due_s = self.now_s() + delay_s
        while generation == self._generation:
            last = self.stopping.wait(due_s - self.now_s())
            try:
                self._sample(generation, last)
            except Exception as error:  # noqa: BLE001 - such as a MemoryError that may pass
                self.own_fault(error)
            if last:
                return
            if not self._has_sampled.is_set:
                self._has_sampled.set()
            now_s = self.now_s()
            due_s = _next_beat(now_s, FLUSH_S if self.pace.is_calm(now_s) else interval_s)

    def _sample(self, generation: int, last: bool) -> None:
        if self.tree:
            for seen in self.tree.update():
                self.emit(seen)
        everything: dict[Series, float | None] = {}
        now_s = self.now_s()
        for slot in self._slots:
            if slot.hung or (now_s < slot.due_s and (slot.failures or not last)):
                continue
            now_s = self.now_s()
            self._calling = (slot, now_s)
            try:
                if not slot.started:
                    slot.collector.start()
                    slot.started = True
                readings = slot.collector.sample()
                if generation == self._generation:
                    if readings != {}:
                        own = self._marks.own(readings)
                        self.writer.add_samples(now_s, slot.plugin, own, repeat=last)
                        everything.update(readings)
                    slot.due_s = now_s + slot.collector.every_s if slot.samples else math.inf
                    if slot.failures:
                        slot.failures = 0
                        slot.report_health(None)
            except (Exception, SystemExit) as error:  # noqa: BLE001 - a plugin's code
                slot.fail(harmless_description(error))
            if generation != self._generation:
                slot.hung = False
                return
            self._calling = None
        now_s = self.now_s()
        if self._is_watched:
            self.pace.see_readings(now_s, everything)
        for observe in self.observers:
            if derived := observe(now_s, everything):
                self.writer.add_samples(now_s, None, derived, repeat=last)
                everything.update(derived)
        self._notice_stall()

    def _notice_stall(self) -> None:
        self._samples_taken += 1
        began = self._write_began
        if began is None or self._told_of_stall:
            return
        if (self._samples_taken - began - 1) * self.writer.manifest.interval_s >= _STALLED_AFTER_S:
            self._is_stalled = self._told_of_stall = True
            self.emit(PluginFault(reason="the file system stalled", collector="disk"))

    def _write_until_stopped(self, delay_s: float) -> None:
        self._writing_thread = get_ident()
        suspect, flushes = None, 0
        wait_s = FLUSH_S if delay_s else 0.0
        while not self.stopping.wait(wait_s):
            self._flush()
            if not self._has_written.is_set:
                self._has_written.set()
            now_s = self.now_s()
            wait_s = _next_beat(now_s, FLUSH_S) + _FLUSH_LAG_S - now_s
            calling = self._calling
            suspect, flushes = calling, flushes + 1 if calling is suspect else 0
            if calling and flushes >= _HUNG_AFTER_FLUSHES:
                self._replace_sampling_thread(calling[0])
        if not self._sampling_ended.wait(_STOP_TIMEOUT_S) and (calling := self._calling):
            self._replace_sampling_thread(calling[0])
            self._sampling_ended.wait(_STOP_TIMEOUT_S)
        self._flush()
        self.tell(lambda collector: collector.stop())
        for event in (*self._marks.caveats(), Closed()):
            self.emit(event)
        self._write()

    def _replace_sampling_thread(self, slot: Slot) -> None:
        slot.hung, self._calling = True, None
        slot.fail(_HUNG)
        generation = self._generation = self._generation + 1
        self._sampling_ended = Flag()
        with suppress(RuntimeError):
            self._sampling_ended = self._spawn(self._sample_until_stopped, generation, 0.0)

    def _flush(self) -> None:
        for chore in () if self.disk_error else self.chores:
            try:
                chore()
            except Exception as error:  # noqa: BLE001 - the samples must still be written
                self.own_fault(error)
        self._write()

    def write_now(self) -> None:
        """For one of our threads that cannot wait for the next flush. The job's never write."""
        is_free = not self.stopping.is_set and get_ident() in own_threads
        if is_free or get_ident() == self._writing_thread:
            self._write()

    def _write(self) -> None:
        with self._writing:
            self._write_alone()

    def _write_alone(self) -> None:
        if self.disk_error:
            return
        self._worth_keeping, self._write_began = True, self._samples_taken
        try:
            self.writer.flush(self.now_s())
        except OSError as error:
            if error.errno not in _PASSING_ERRORS or self.stopping.is_set:
                self.disk_error = error
                self.stopping.set()
                self._on_disk_error(error)
        except Exception as error:  # noqa: BLE001 - such as a MemoryError that may pass
            self.own_fault(error)
        self._write_began, self._is_stalled = None, False
        if self._told_of_stall:
            self._told_of_stall = False
            self.emit(PluginFault(reason=None, collector="disk"))
