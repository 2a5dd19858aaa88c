"""Measure the peak of each named region of the job."""

from _thread import get_ident
from collections.abc import Callable

import attrs

from stormlog._model import series_names
from stormlog._model.events import Event, PhasePeak, PhaseRuns
from stormlog._model.interfaces import Readings
from stormlog._model.records import HOST, Series
from stormlog._model.redaction.text import without_given
from stormlog._plugins.kit.resets import before_each_reset
from stormlog._process.budget import Budget
from stormlog._process.host.levels import OwnLevels
from stormlog._process.originals import time
from stormlog._process.signal_handlers import contained
from stormlog._process.threads import Flag, fork_safe_lock, on_waking, spawn

_IS_MARK = {
    series_names.RSS: False,
    series_names.ALLOCATED: False,
    series_names.RSS_PEAK: True,
    series_names.ALLOCATED_PEAK: True,
}
_RSS = Series(series_names.RSS)
_NO_PEAK = (-1, False)
_FAST_INTERVAL_S = 0.002
_FAST_LINGER_S = 0.02


@attrs.define(eq=False)
class OpenPhase:
    path: tuple[str, ...]
    started_s: float
    at_entry: Readings = attrs.field(factory=dict)
    first_marks: dict[str, float] = attrs.field(factory=dict)
    peaks: dict[str, tuple[float, bool]] = attrs.field(factory=dict)
    changed: bool = True

    def observe(self, readings: Readings) -> None:
        for series, value in readings.items():
            exact = _IS_MARK.get(series.name)
            if exact is None or value is None or series.pid is not None:
                continue
            # A mark that falls was reset by the job within this phase, so it is ours too.
            if exact and value == self.first_marks.setdefault(series.device, value):
                continue
            if (value, exact) > self.peaks.get(series.device, _NO_PEAK):
                self.peaks[series.device], self.changed = (value, exact), True


@attrs.define
class _Totals:
    began_s: float
    ended_s: float | None = None
    count: int = 0
    duration_s: float = 0.0
    peaks: dict[str, tuple[float, bool]] = attrs.field(factory=dict)

    def include(self, phase: OpenPhase) -> None:
        for device, peak in phase.peaks.copy().items():
            if peak > self.peaks.get(device, _NO_PEAK):
                self.peaks[device] = peak


class Phases:
    """Runs of one phase are summed between flushes, so a phase per step costs no disk."""

    def __init__(
        self, read: Callable[[], Readings], emit: Callable[[Event], None], fast_share: float = 0.002
    ) -> None:
        """`fast_share` is how much of a core may go to looking for spikes, in the long run."""
        self._read, self._emit = read, emit
        self._lock = fork_safe_lock()
        self._open: set[OpenPhase] = set()
        self._totals: dict[tuple[str, ...], _Totals] = {}
        self._budget = Budget(initial_s=0.25, share=fast_share)
        self._fast_ended: Flag | None = None
        self._fast_thread: int | None = None
        self._levels = OwnLevels()
        self._wanted_s = 0.0
        self._closing = Flag()
        before_each_reset(self.observe_now)

    def enter(self, path: tuple[str, ...]) -> OpenPhase:
        earlier = list(self._open)
        phase = OpenPhase(path, time.monotonic(), self._read())
        # No phase's peak may be lower than that of one inside it.
        for observer in earlier:
            observer.observe(phase.at_entry)
        phase.observe(phase.at_entry)
        self._open.add(phase)
        self._wanted_s = phase.started_s
        self._keep_looking()
        return phase

    def exit(self, phase: OpenPhase) -> Readings:
        """End the phase, and return its last readings."""
        if phase not in self._open:  # it began before a fork
            return {}
        try:
            return self.observe_now()
        finally:
            if phase.path:
                self._add_to_totals(phase)
            else:  # whoever opens a phase with no name reads its peaks from it
                self._open.discard(phase)

    def _add_to_totals(self, phase: OpenPhase) -> None:
        with self._lock:
            self._open.discard(phase)
            if (totals := self._totals.get(phase.path)) is None:
                totals = self._totals[phase.path] = _Totals(phase.started_s)
            totals.count += 1
            totals.ended_s = time.monotonic()
            totals.duration_s += totals.ended_s - phase.started_s
            totals.include(phase)

    def observe_now(self) -> Readings:
        # A phase that opens during the reading must not be given figures from before it.
        phases = list(self._open)
        readings = self._read() if phases else {}
        for phase in phases:
            phase.observe(readings)
        return readings

    def _look_in_passing(self) -> None:
        """After a long call the job yields the GIL once, to any one thread, and may then free.

        Only the host is read, since a collector that hung would stop a thread with other work.
        """
        if get_ident() == self._fast_thread or not (phases := list(self._open)):
            return
        # A new high is left to the mark, which is exact.
        if (levels := self._levels.read()) and levels[0] != levels[1]:
            for phase in phases:
                if HOST in phase.peaks:
                    phase.observe({_RSS: levels[0]})

    def _keep_looking(self) -> None:
        ended = self._fast_ended
        if (ended is None or ended.is_set) and self._budget.credit_s > 0.01:
            with contained():
                self._start_fast_thread()

    def _start_fast_thread(self) -> None:
        # Beforehand, since another of our threads may get its turn before the new one has begun.
        on_waking.add(self._look_in_passing)
        try:
            self._fast_ended = spawn(self._sample_fast, lambda error: None)
        except BaseException:
            on_waking.discard(self._look_in_passing)
            raise

    def _sample_fast(self) -> None:
        self._fast_thread = get_ident()
        try:
            self._look_often()
        finally:
            self._fast_thread = None
            on_waking.discard(self._look_in_passing)
        self._fast_ended = None
        # A phase that opened as this thread was leaving has counted on it.
        if self._open and not self._closing.is_set:
            self._keep_looking()

    def _look_often(self) -> None:
        """A spike below the high-water mark leaves no trace in it, so look often while we can."""
        charged_s = 0.0
        while self._budget.credit_s > 0 and not self._closing.is_set:
            if self._open:
                self._wanted_s = time.monotonic()
                self.observe_now()
            elif time.monotonic() - self._wanted_s > _FAST_LINGER_S:
                return
            spent_s = time.thread_time()
            self._budget.charge(spent_s - charged_s)
            charged_s = spent_s
            self._closing.wait(_FAST_INTERVAL_S)

    def flush(self) -> None:
        with self._lock:
            totals, self._totals = self._totals, {}
            # The job may be killed before these end.
            for phase in list(self._open):
                if phase.changed:
                    phase.changed = False
                    totals.setdefault(phase.path, _Totals(phase.started_s)).include(phase)
        for path, total in totals.items():
            peaks = tuple(
                PhasePeak(device=device, peak_bytes=int(value), exact=exact)
                for device, (value, exact) in total.peaks.items()
            )
            now_s = time.monotonic()
            runs = PhaseRuns(
                path=tuple(map(without_given, path)),
                count=total.count,
                duration_s=round(total.duration_s, 6),
                peaks=peaks,
                began_ago_s=round(now_s - total.began_s, 6),
                ended_ago_s=total.ended_s and round(now_s - total.ended_s, 6),
            )
            self._emit(runs)

    def close(self) -> None:
        self._closing.set()
        if ended := self._fast_ended:
            ended.wait(0.5)
