"""Start the looks inside the job: for growth, at a new high, at a failure and on request."""

from _thread import allocate_lock
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import FrameType

import attrs

from stormlog._base.errors import StoppedError
from stormlog._base.text import MIB
from stormlog._capture.escalation import requests
from stormlog._capture.escalation.answers import answer
from stormlog._capture.escalation.follower import GrowthFollower
from stormlog._capture.escalation.forecast import Forecaster
from stormlog._capture.escalation.recent import RecentCensuses
from stormlog._capture.escalation.schedule import LEAST_PAUSE_S, Allowance, SearchSchedule
from stormlog._census import naming
from stormlog._census.census import Snapshot, Surveyor
from stormlog._census.parts import Origins
from stormlog._census.rises import Rise
from stormlog._census.search import Searcher
from stormlog._census.tracing import Shield
from stormlog._model import series_names
from stormlog._model.events import INSPECTOR, Event, PluginFault, TechniqueSeen
from stormlog._model.growth import Growth
from stormlog._model.inspectors import Inspector
from stormlog._model.interfaces import Readings
from stormlog._model.observations import Census, DeviceContents, Search
from stormlog._model.records import HOST
from stormlog._plugins.discovery import Plugin
from stormlog._process.host.headroom import Headroom
from stormlog._process.host.levels import Resident
from stormlog._process.originals import os, time
from stormlog._process.threads import Flag, spawn
from stormlog._sampling.host_figures import Notes
from stormlog._sampling.levels import levels_in
from stormlog._sampling.sampler import Sampler

_LEAST_NEW_HIGH_BYTES = 48 * MIB
# A job may have dozens of workers, each with all of its parent's objects to count.
_LEAST_NEW_HIGH_IN_A_FORK_BYTES = 256 * MIB
_LEAST_FILLED_BYTES, _MOST_UNHELD = 4 * MIB, 0.15
_MOST_SETTINGS = 64
_PAUSE_AFTER_A_FAULT_S, _SOON_S = 75.0, 1.0

# `record()` under `stormlog run` makes two escalators, which must not both hold the job up.
_working = [allocate_lock()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _working.__setitem__(0, allocate_lock()))


@contextmanager
def only_census(timeout_s: float) -> Iterator[None]:
    lock = _working[0]
    if not lock.acquire(timeout=max(timeout_s, 0)):
        raise StoppedError("an earlier search of the job's objects was still running")
    try:
        yield
    finally:
        lock.release()


def inspectors_of(plugins: Sequence[Plugin]) -> dict[Inspector, str]:
    """Each inspector, with its plugin's name."""
    return {i: p.name for p in plugins for i in p.gather("stormlog_inspectors", Inspector)}


class Escalator:
    def __init__(
        self,
        sampler: Sampler,
        inspectors: Mapping[Inspector, str],
        folder: Path,
        origins: Callable[[], Origins | None],
        *,
        forked: bool,
        is_attached: bool = False,
    ) -> None:
        self._sampler, self._plugins = sampler, inspectors
        self._least_rise = _LEAST_NEW_HIGH_IN_A_FORK_BYTES if forked else _LEAST_NEW_HIGH_BYTES
        self._surveyor = Surveyor(
            seeks_unused=True,
            inspectors=list(inspectors),
            failed=self._inspector_failed,
            origins=origins,
        )
        self._for_peaks = Allowance(initial_s=5.0, share=0.005, least_cost_s=0.25)
        self._notes = Notes(folder, sampler.uuids)
        forecaster = Forecaster(
            sampler.emit, sampler.capacities, Headroom(), self._notes, sampler.seen
        )
        self._follower = GrowthFollower(forecaster, is_attached=is_attached)
        self._module_counts: set[int] = set()
        self._imported_s = 0.0
        # The last search could not be made.
        self._is_stopped = False
        self._host_growth: Growth | None = None
        self._searcher: Searcher | None = None
        self._schedule = SearchSchedule(self._follower)
        self._peak_due_s = self._peak_afforded_s = 0.0
        self._counted_levels: dict[str, float] = {}
        self._futile_censuses = 0
        self._at_highs = RecentCensuses()
        # The host's level at a census that found its largest array still in a library's hands.
        self._filling_level = 0.0
        self._said: set[object] = set()
        self._ended: Flag | None = None

    def observe(self, now_s: float, readings: Readings, *, steps: int, modules: int) -> None:
        """Runs with each sample, so it only keeps count and starts work on another thread."""
        # Not every change, since some jobs load and drop the same modules again and again.
        importing = modules not in self._module_counts
        self._module_counts.add(modules)
        if not self._counted_levels:
            self._counted_levels[HOST] = levels_in(readings).get(HOST, 0)
        if importing:
            self._imported_s = now_s
        follower, was_warm = self._follower, self._follower.is_warm
        own = levels_in(readings, series_names.ANONYMOUS)
        growing = follower.observe(now_s, readings, own, steps=steps, importing=importing)
        self._host_growth = growing.get(HOST)
        if follower.is_warm and not was_warm:
            self._begin_anew(now_s)
        elif self._schedule.has_quickened(now_s, growing):
            self._schedule.hasten()
        # It widened for the earlier growth, and each wide census takes many times as long.
        if self._schedule.is_hastened and self._searcher and self._searcher.is_wide:
            self._begin_anew(now_s)
        pace, searcher, growth = self._sampler.pace, self._searcher, self._host_growth
        is_explained = searcher and searcher.is_settled and searcher.has_host_line
        pace.explained_per_s = growth.bytes_per_s if growth and is_explained else 0.0
        if growing and not pace.explained_per_s:
            pace.hurry(now_s)
        follower.forecast(now_s, readings, growing, self._searcher, is_stopped=self._is_stopped)

        if self._ended and not self._ended.is_set:
            return
        if growing and self._schedule.is_due(now_s):
            self._searcher = self._searcher or self._new_searcher(now_s, growing)
            # Here, since each sample changes the histories that these are read from.
            last_s = self._schedule.began_s
            rises = {d: follower.rise(d, growth, last_s) for d, growth in growing.items()}
            self._start(partial(self._search, self._searcher, growing, rises))
        elif not growing and self._searcher and self._schedule.expire(now_s):
            self._searcher = None
        elif now_s >= max(self._peak_due_s, self._imported_s + LEAST_PAUSE_S) and not growing:
            levels = levels_in(readings)
            if self._is_new_high(levels):
                self._start(self._count_peak)

    def _new_searcher(self, now_s: float, growing: Mapping[str, Growth]) -> Searcher:
        age_s = now_s - max(growth.start_s for growth in growing.values())
        return Searcher(self._surveyor, self._rest, self._emit, self._at_highs.within(age_s))

    def count(self, level: Resident) -> bool:
        """Start a census at once, if it is a new high and one can be afforded."""
        now_s = self._sampler.now_s()
        is_new = now_s >= self._peak_afforded_s and self._is_new_high({HOST: level.bytes})
        return is_new and not self._is_searched(now_s, level) and self._start(self._count_peak)

    def _is_searched(self, now_s: float, level: Resident) -> bool:
        """Steady growth is left to its search, since a brief job may not outlast both."""
        if not ((growth := self._host_growth) and self._schedule.is_due(now_s + _SOON_S)):
            return False
        steady_bytes = growth.start_bytes + growth.bytes_per_s * (now_s - growth.start_s)
        return level.own_bytes < steady_bytes + _LEAST_NEW_HIGH_BYTES

    def excuse(self, rise_bytes: int) -> None:
        """The host's memory rose by an import, of which a census has nothing to tell."""
        if HOST in self._counted_levels:
            self._counted_levels[HOST] += rise_bytes

    def watch_lines(self, watch: Callable[[Shield, Callable[[float], None]], object]) -> None:
        """Start `watch` with the means to trace the job. The loop may not outlast a census."""

        def work() -> None:
            with suppress(StoppedError):
                watch(self._surveyor.shield, self._rest)

        # A search may be about to trace the job itself.
        with suppress(RuntimeError):  # no thread to spare
            if self._searcher is None:
                spawn(work, self._failed)

    def serve(self) -> None:
        """Answer `stormlog inspect`, if it is waiting, and exchange the forecast's notes."""
        self._notes.sync()
        if (not self._ended or self._ended.is_set) and (request := requests.pending()):
            self._start(lambda: self._answer(request))

    def at_failure(
        self, unwound: Sequence[FrameType], longest_s: float
    ) -> tuple[DeviceContents, ...]:
        """A census while the thread that failed stands by."""
        levels, surveyor = self._levels(), attrs.evolve(self._surveyor, job_waits=True)
        snapshot = surveyor.take(time.sleep, unwound=unwound, longest_s=longest_s)
        return self._store(snapshot, levels).devices

    def wait(self, timeout_s: float) -> None:
        if self._ended:
            self._ended.wait(timeout_s)

    def _start(self, work: Callable[[], None]) -> bool:
        lock = _working[0]

        def run() -> None:
            try:
                work()
            finally:
                lock.release()

        if not lock.acquire(blocking=False):
            return False
        try:
            self._ended = spawn(run, self._failed)
        except RuntimeError:  # no thread to spare
            lock.release()
            return False
        return True

    def _rest(self, seconds: float) -> None:
        if self._sampler.stopping.wait(seconds):
            raise StoppedError("the job ended")

    def _begin_anew(self, now_s: float) -> None:
        if self._searcher:
            self._searcher.is_abandoned = True
        self._searcher = None
        self._at_highs = RecentCensuses()
        self._schedule.restart(now_s)

    def _search(
        self, searcher: Searcher, growing: Mapping[str, Growth], rises: Mapping[str, Rise]
    ) -> None:
        self._schedule.begin(self._sampler.now_s(), growing)
        try:
            levels = self._levels()
            snapshot = searcher.advance(rises, interval_s=self._schedule.usual_pause_s)
            if self._is_new_high(levels):
                self._store_high(snapshot, levels)
            self._is_stopped = False
        except StoppedError as error:
            self._is_stopped = not searcher.is_abandoned
            for device in growing if self._is_stopped else ():
                if (device, str(error)) not in self._said and not self._sampler.stopping.is_set:
                    self._said.add((device, str(error)))
                    self._emit(Search(device=device, stopped=str(error)))
        finally:
            self._schedule.end(self._sampler.now_s(), searcher)

    def _levels(self) -> dict[str, float]:
        return levels_in(self._sampler.read_now())

    def _is_new_high(self, levels: Mapping[str, float]) -> bool:
        counted = self._counted_levels
        return any(
            level > max(1.05 * counted.get(device, 0), counted.get(device, 0) + self._least_rise)
            for device, level in levels.items()
        )

    def _count_peak(self) -> None:
        started_s = time.monotonic()
        # Just before the copy is made and just after, since the job may move on at any moment.
        readings = [self._levels()]

        def rest(seconds: float) -> None:
            if len(readings) == 1:
                readings.append(self._levels())
            self._rest(seconds)

        try:
            self._futile_censuses += 1
            snapshot = self._surveyor.take(rest)
            rest(0)
            levels = {d: min(level, readings[0].get(d, 0)) for d, level in readings[1].items()}
            if self._is_new_high(levels):
                self._futile_censuses = 0
                self._at_highs.add(snapshot)
                self._store_high(snapshot, levels)
        except StoppedError:
            pass
        finally:
            now_s, cost_s = self._sampler.now_s(), time.monotonic() - started_s
            self._peak_afforded_s = now_s + self._for_peaks.pause_after(cost_s)
            pause_s = LEAST_PAUSE_S * 2 ** min(self._futile_censuses, 16)
            self._peak_due_s = max(now_s + pause_s, self._peak_afforded_s)

    def _store_high(self, snapshot: Snapshot, levels: dict[str, float]) -> None:
        """What is still being filled may not have reached its holder, so it is counted again."""
        counted, level = self._counted_levels.get(HOST, 0), levels.get(HOST, 0)
        host = self._store(snapshot, levels).devices[-1]
        outside_steps = (part for part in host.parts if not (part.holder or part.activity))
        unheld = sum(part.bytes for part in outside_steps if part.role != "baseline")
        is_held = all(h.is_users for h in host.holders[:1]) and unheld < _MOST_UNHELD * level
        if level > self._filling_level + _LEAST_FILLED_BYTES and not is_held:
            self._counted_levels[HOST], self._filling_level = counted, level

    def _store(self, snapshot: Snapshot, levels: dict[str, float]) -> Census:
        for device, level in levels.items():
            self._counted_levels[device] = max(level, self._counted_levels.get(device, 0))
        ago_s = round(time.monotonic() - snapshot.time_s, 3)
        shapes = {naming.spell(path) or "": shape for path, shape in snapshot.shapes.items()}
        census = Census(devices=naming.contents(snapshot, levels), ago_s=ago_s, shapes=shapes)
        self._emit(census)
        techniques = (TechniqueSeen(name=name) for name in snapshot.techniques)
        for event in (*techniques, *snapshot.settings[:_MOST_SETTINGS], *snapshot.unused):
            if event not in self._said:
                self._said.add(event)
                self._emit(event)
        return census

    def _emit(self, event: Event) -> None:
        self._follower.note(event)
        self._sampler.emit(event)

    def _answer(self, request: requests.Request) -> None:
        request.accept()
        try:
            store = partial(self._store, levels=self._levels())
            request.answer(answer(request.question(), self._surveyor, self._rest, store))
        except StoppedError as error:
            request.answer(str(error))

    def _inspector_failed(self, inspector: Inspector, reason: str) -> None:
        if inspector not in self._said:
            self._said.add(inspector)
            fault = PluginFault(reason=reason, collector=INSPECTOR)
            self._sampler.emit(fault, self._plugins[inspector])

    def _failed(self, error: BaseException) -> None:
        self._searcher, due_s = None, self._sampler.now_s() + _PAUSE_AFTER_A_FAULT_S
        self._peak_due_s = self._peak_afforded_s = due_s
        self._schedule.postpone(due_s)
        self._sampler.own_fault(error)
