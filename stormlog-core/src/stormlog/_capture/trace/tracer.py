"""Follow a process's size and stack on a thread of its own, and write down each new high."""

import math
from _thread import get_ident
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial

import attrs

from stormlog._base.text import MIB
from stormlog._capture.escalation.escalator import Escalator
from stormlog._capture.trace.accounts import Accounts
from stormlog._capture.trace.origins import Origins
from stormlog._capture.trace.pacing import Pacing
from stormlog._capture.trace.sites import IMPORTS, Site, Sites, Stack
from stormlog._capture.trace.workers import Starts, watch_multiprocessing
from stormlog._model.interfaces import Collector, Readings
from stormlog._model.origins import activities
from stormlog._model.peak import PeakPart, WorkersStarted, stage_of
from stormlog._model.records import HOST
from stormlog._process.garbage import FEW
from stormlog._process.host.levels import Resident, resident_now, rough_mark
from stormlog._process.originals import os, time
from stormlog._process.threads import Flag, despite_exhaustion, spawn, with_room
from stormlog._sampling.sampler import Sampler

_FIRST_RISE_BYTES, _LEAST_MOVE_BYTES = 6 * MIB, MIB // 4
# How far a level must be above the last that was stored, as a share and in bytes. A kill can come
# at any moment, so a climb is stored as it goes, and then once more at its top.
_WHILE_CLIMBING, _AT_THE_TOP = (0.03, 8 * MIB), (0.005, MIB)
# A later climb that was seen less closely must go clearly higher to replace a trace. One begins
# below this share of the trace's level, and is close while so much of the budget is left.
_OF_ONE_CLIMB, _ENOUGH_MEANS = 0.9, 0.1
_TOP_S = 0.1
# A stage's top is stored from this share of the peak on, and again when it is so much higher.
_RUNNER_UP_SHARE, _HIGHER_RUNNER_UP, _MOST_STAGES = 0.25, 0.05, 24
# A census is asked for when this share of the level has been made since the last.
_UNCOUNTED_SHARE = 0.15
# Imports that take more than this have made data.
_MOST_CODE_BYTES = 1024 * MIB
_STOP_TIMEOUT_S = 0.5

_UNRECORDED = Site(PeakPart(activity=activities.UNRECORDED))
_INHERITED = Site(PeakPart(role="baseline", activity=activities.INHERITED))


class Tracer(Collector):
    def __init__(
        self, sampler: Sampler, escalator: Callable[[], Escalator | None], steps: Callable[[], int]
    ) -> None:
        self._sampler, self._escalator, self._steps = sampler, escalator, steps
        self._accounts: Accounts | None = None
        # A fork has another, and `forked` is not called on it.
        self.main_thread = get_ident()

    def start(self) -> None:
        self._reset(_UNRECORDED if self._sampler.writer.manifest.writer == "block" else IMPORTS)
        self._accounts = Accounts(self._first_level, self._site)
        self.sink.when_imported("multiprocessing.process", watch_multiprocessing)

    def forked(self) -> None:
        self._reset(_INHERITED)

    def _reset(self, first: Site) -> None:
        self._site, self._pid = first, os.getpid()
        self._first_level = resident_now()
        self._sites, self._starts = Sites(self.main_thread), Starts()
        self._accounts = None
        self._ended: Flag | None = None
        self._risen_bytes, self._is_rough = 0, False
        self._risen_at, self._imported_bytes = IMPORTS, 0
        self._stored_bytes, self._moved_s = 0, 0.0
        self._tops: Counter[Hashable] = Counter()
        self._counted: Counter[Site] = Counter()
        self._workers_part: PeakPart | None = None
        self.every_s = 0.0

    def sample(self) -> Readings:
        """A fork that exits at once never gets here, and is spared the thread."""
        if not (self._ended or self._sampler.stopping.is_set):
            self._ended = spawn(despite_exhaustion(self._run), self._sampler.own_fault, FEW)
            self.every_s = math.inf
        return {}

    def stop(self) -> None:
        if self._ended:
            self._ended.wait(_STOP_TIMEOUT_S)

    def origins(self) -> Origins | None:
        # A copy has the job's pages, so the latest rises can be placed there.
        if self._accounts and os.getpid() != self._pid:
            self._accounts.catch_up(resident_now().own_bytes)
        return Origins(self._accounts) if self._accounts else None

    def _run(self) -> None:
        pacing, pause_s = Pacing(), 0.0
        accounts = self._accounts = self._accounts or with_room(
            partial(Accounts, self._first_level, self._site)
        )
        while not self._sampler.stopping.wait(pause_s):
            level, looks = accounts.level, accounts.looks
            with suppress(OSError):
                level = resident_now()
            steps = self._steps()
            trains = steps or activities.BACKWARD in accounts.busy
            explained_per_s = self._sampler.pace.explained_per_s
            pacing.see(level.bytes, rough_mark(), steps if trains else None, explained_per_s)
            self._is_rough |= bool(explained_per_s) and not pacing.is_eager
            # A small process is spared all this.
            has_begun = self._moved_s or level.bytes > accounts.level.bytes + _FIRST_RISE_BYTES
            has_moved = has_begun and level.distance_from(accounts.level) >= _LEAST_MOVE_BYTES
            if self._moved_s and self._is_above(accounts.level, _AT_THE_TOP):
                has_fallen = has_moved and level.bytes < accounts.level.bytes
                if has_fallen or time.monotonic() > self._moved_s + _TOP_S:
                    with_room(partial(self._store, accounts))
            if has_moved:
                with_room(partial(self._move, accounts, level, pacing))
            if stack := self._starts.latest():
                with_room(partial(self._note_workers, stack))
            has_looked = accounts.looks > looks
            pause_s = pacing.pause_s(has_looked=has_looked, is_importing=self._site is IMPORTS)
        if self._is_above(accounts.level, _AT_THE_TOP):
            with_room(partial(self._store, accounts))
        with_room(partial(self._note_runner_up, accounts, self._risen_at))

    def _note_workers(self, stack: Stack) -> None:
        if (part := self._sites.of(stack).part).location and part != self._workers_part:
            self._workers_part = part
            self.sink.emit(WorkersStarted(part=attrs.evolve(part, operation=None, module=None)))

    def _is_above(self, level: Resident, margin: tuple[float, int]) -> bool:
        share, least = _WHILE_CLIMBING if self._is_rough else margin
        return level.bytes - self._stored_bytes > max(share * self._stored_bytes, least)

    def _move(self, accounts: Accounts, level: Resident, pacing: Pacing) -> None:
        rise = level.bytes - accounts.level.bytes
        # With no look at the pages, a fall needs no stack.
        before, risen_at = self._site, self._risen_at
        site = before if rise < 0 and pacing.means <= 0 else self._sites.running(rise)
        self._site, self._risen_bytes = site, rise + self._risen_bytes * (site is before)
        # A trifle on a later line does not make that the line of the peak.
        if site is not IMPORTS and (self._risen_bytes >= MIB or self._risen_at is IMPORTS):
            self._risen_at = site
        if rise < 0 or stage_of(site.part) != stage_of(risen_at.part):
            self._note_runner_up(accounts, risen_at)
        accounts.move_to(level, site, pacing.means, self._sites.is_still_running)
        is_close = pacing.is_eager and pacing.means > _ENOUGH_MEANS
        self._is_rough |= level.bytes < _OF_ONE_CLIMB * self._stored_bytes and not is_close
        self._moved_s = time.monotonic()
        if self._is_above(level, _WHILE_CLIMBING) and site is not IMPORTS:
            self._store(accounts)
            self._ask_for_a_census(accounts)
        if not (escalator := self._escalator()):
            return
        if site is IMPORTS and level.bytes < _MOST_CODE_BYTES:
            # A fall may be of what the job had made before.
            escalator.excuse(change := max(rise, -self._imported_bytes))
            self._imported_bytes += change
        elif (
            level.bytes >= self._stored_bytes and rise > 0 and accounts.lines.is_wanted(site, rise)
        ):
            escalator.watch_lines(accounts.lines.watch)

    def _note_runner_up(self, accounts: Accounts, site: Site) -> None:
        # A program has many lines, and only its highest few matter.
        lowest = (
            sorted(self._tops.values())[-_MOST_STAGES] if len(self._tops) >= _MOST_STAGES else 0
        )
        least = (
            max(self._tops[stage_of(site.part)], lowest) + _HIGHER_RUNNER_UP * self._stored_bytes
        )
        is_high = accounts.level.bytes > max(least, _RUNNER_UP_SHARE * self._stored_bytes)
        if is_high and self._stored_bytes and site is not IMPORTS:
            self._emit(accounts, site, is_runner_up=True)

    def _store(self, accounts: Accounts) -> None:
        self._stored_bytes, self._is_rough = accounts.level.bytes, False
        self._emit(accounts, self._risen_at)
        self._sampler.write_now()

    def _emit(self, accounts: Accounts, site: Site, *, is_runner_up: bool = False) -> None:
        self._tops[stage_of(site.part)] = accounts.level.bytes
        events = self._sampler.traces.events(
            HOST,
            accounts.level.bytes,
            accounts.parts(),
            running=None if site is IMPORTS else site.part,
            ago_s=time.monotonic() - self._moved_s if self._moved_s else 0.0,
            is_runner_up=is_runner_up,
            freed_bytes=accounts.freed_bytes,
            largest_blocks_bytes=accounts.blocks.of_the_largest(),
        )
        for event in events:
            self.sink.emit(event)

    def _ask_for_a_census(self, accounts: Accounts) -> None:
        """Only a census tells what a site's memory is. One that saw half of it will do."""
        sizes = accounts.by_site()
        del sizes[IMPORTS], sizes[_INHERITED]
        uncounted = sum(max(size - 2 * self._counted[site], 0) for site, size in sizes.items())
        escalator = self._escalator()
        if (
            uncounted > _UNCOUNTED_SHARE * accounts.level.bytes
            and escalator
            and escalator.count(accounts.level)
        ):
            self._counted = sizes
