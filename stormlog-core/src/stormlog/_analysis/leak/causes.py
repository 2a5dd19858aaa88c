"""Decide what a growth is due to, from what the escalation and the collectors observed."""

from collections import defaultdict
from collections.abc import Sequence

import attrs

from stormlog._analysis.compilation.compilations import storms
from stormlog._analysis.leak import explanations, holders, native
from stormlog._analysis.leak.explanations import Explanation
from stormlog._analysis.leak.traced_lines import with_a_line
from stormlog._analysis.leak.trend import is_kept, rise_of
from stormlog._model import series_names
from stormlog._model.events import Accumulation, Imported
from stormlog._model.growth import LEAST_BYTES, Growth, allocates_nothing, left_to_fill
from stormlog._model.observations import Census, Gain, Holder, Search, Unfreed
from stormlog._model.origins.stacks import ARRAY_LIBRARIES
from stormlog._model.recording import Recording, Timeline
from stormlog._model.records import HOST, Process

# Shares of the growth.
_EXPLAINED = 0.3
_MOSTLY = 0.6
_WORTH_A_FINDING = 0.1
_LEAST_ACCUMULATIONS = 4
_PYTHON_OBJECT_BYTES = 64
_OF_A_LOOP = ("TimerHandle", "Handle", "Future", "Task", "ReferenceType")


def explain(
    recording: Recording, process: Process, timeline: Timeline, growth: Growth
) -> list[Explanation]:
    """One explanation for each holder, the largest first. Without holders, there is just one."""
    found = _Diagnosis(recording, process, timeline, growth).explain()
    return [with_a_line(each, recording, timeline, growth) for each in found]


class _Diagnosis:
    def __init__(
        self, recording: Recording, process: Process, timeline: Timeline, growth: Growth
    ) -> None:
        self._recording, self._process, self._growth = recording, process, growth
        self._series, self._timeline = timeline.series, timeline
        searches = [
            search
            for search in recording.events(Search, process=process)
            if search.device == timeline.series.device and search.time_s >= growth.start_s
        ]
        self._stopped = next((s.stopped for s in reversed(searches) if s.stopped), None)
        # The latest that explains it. The very last may have caught the job as it tidied up.
        done = [search for search in reversed(searches) if not search.stopped]
        self._search = max(done, key=self._merit, default=None)
        traces = recording.events(Unfreed, process=process) if self._series.device == HOST else ()
        self._unfreed = [each for each in traces if each.time_s >= growth.start_s]

    def _merit(self, search: Search) -> tuple[bool, ...]:
        explains = self._share(search, *search.gains) >= _EXPLAINED
        has_line = any(gain.location for gain in search.gains)
        is_read = any(g.gathering or (g.keeper and g.keeper.is_read) for g in search.gains)
        is_in_time = search.time_s <= self._growth.end_s + 1
        # It rules Python's objects out, but only for the growth that it saw.
        level = self._timeline.at(search.time_s) or 0
        rules_out = search.is_wide and level >= self._growth.start_bytes + self._growth.bytes / 2
        return (
            explains,
            explains and self._stayed(search),
            explains and has_line,
            explains and is_read,
            is_in_time,
            explains or rules_out,
            has_line,
        )

    def _stayed(self, search: Search) -> bool:
        """What an evaluation gathers also grows for a while, but it is then given back."""
        start_s, end_s = search.time_s - search.span_s, self._growth.end_s
        first, last = self._timeline.times_s.searchsorted([start_s, search.time_s])
        if first == last or end_s <= search.time_s:
            return True
        seen = Growth(
            start_s=start_s,
            end_s=search.time_s,
            start_bytes=self._timeline.values[first:last].min(),
            bytes=sum(gain.bytes for gain in search.gains),
        )
        return is_kept(self._timeline, seen, search.time_s, end_s, throughout=True)

    def _share(self, search: Search, *gains: Gain) -> float:
        expected = (search.span_s or 1) * self._growth.bytes_per_s
        # The job may have been stopped between two censuses, or have done something else.
        start_s = search.time_s - search.span_s
        before, after = map(self._timeline.at, (start_s, search.time_s))
        is_within = self._growth.start_s <= start_s and search.time_s <= self._growth.end_s
        if is_within and before and after and LEAST_BYTES < after - before < expected / 2:
            expected = after - before
        return sum(gain.bytes for gain in gains) / expected

    def explain(self) -> list[Explanation]:
        search, on_host = self._search, self._series.device == HOST
        if on_host and self._is_copy_on_write():
            return [explanations.of_copy_on_write(self._longest_in_parent())]
        gains = _with_their_loop(search.gains) if search else []
        large = [g for g in gains if search and self._share(search, g) >= _WORTH_A_FINDING]
        retained = self._retained_bytes() if on_host else None
        traced = self._from_allocations(retained)
        framework = self._framework(traced) if on_host else None
        if framework:
            # What a framework piles up shows in its own objects too, which the user cannot change.
            large = [gain for gain in large if gain.holder.is_users and gain.holder.arrays]
        if search and self._share(search, *large) >= _EXPLAINED:
            is_nobodys = not (large[0].holder.name or large[0].location or large[0].holder.garbage)
            return [traced] if traced and is_nobodys else list(map(holders.of_gain, large))
        if framework:
            return [framework]
        for gain in gains if on_host else ():
            is_filling = gain.opaque_objects > 1 and gain.items > 0 and not gain.holder.garbage
            is_opaque = gain.opaque_objects > 0 and not retained and (is_filling or not traced)
            if holders.is_graph(gain) or is_opaque:
                return [holders.of_gain(gain)]
        if on_host and (untouched := self._untouched_bytes()) is not None:
            return [explanations.of_first_writes(self._growth.bytes + untouched)]
        survivor = next((gain for gain in gains if gain.arrays > 0), None) if retained else None
        if traced and not survivor:
            return [traced]
        if retained:
            return [explanations.of_retention(retained, survivor)]
        if search and self._saw_all() and not self._are_python_objects(search):
            untraced = next((each.stopped for each in self._unfreed if each.stopped), None)
            return [native.of_native_code(untraced)]
        if self._recording.events(Imported):
            return [explanations.of_a_file()]
        had_recorder = (
            self._recording.timeline(series_names.MODULES, process=self._process) is not None
        )
        stopped = self._stopped
        return [explanations.of_unknown(search, stopped, had_recorder=had_recorder, large=large)]

    def _saw_all(self) -> bool:
        return bool(self._search and self._search.is_wide and self._search.is_complete)

    def _from_allocations(self, retained: float | None) -> Explanation | None:
        rate, is_stranded = self._growth.bytes_per_s, bool(retained)
        found = (
            (each.cause_of(rate, is_stranded=is_stranded), each) for each in reversed(self._unfreed)
        )
        site, unfreed = next((pair for pair in found if pair[0]), (None, None))
        if not (site and unfreed):
            return None
        explanation = native.of_unfreed(site, unfreed, retained)
        if site.is_lost or native.cache_of(site):
            return explanation
        if retained:
            stranded = explanations.of_retention(retained, None)
            return attrs.evolve(stranded, location=site.location, library=site.library)
        if self._saw_all() and (site.calls or site.library):
            return explanation
        missing = explanations.what_is_missing(self._search, self._stopped)
        return explanation.as_a_candidate(f"what keeps them: {missing}")

    def _rise(self, name: str) -> float | None:
        timeline = self._recording.timeline(name, device=HOST, process=self._process)
        # The first quarter often holds the end of start-up, which says nothing about the cause.
        start_s = self._growth.start_s + self._growth.duration_s / 4
        return rise_of(timeline, start_s, self._growth.end_s) * 4 / 3 if timeline else None

    def _is_copy_on_write(self) -> bool:
        """Its private pages grow, while the pages that it has in all do not."""
        if self._series.name != series_names.PRIVATE or self._process.role != "child":
            return False
        rise = self._rise(series_names.ANONYMOUS)
        return rise is not None and rise < (1 - _MOSTLY) * self._growth.bytes

    def _longest_in_parent(self) -> Holder | None:
        holders = [
            contents.longest
            for census in self._recording.events(Census)
            for contents in census.devices
            if contents.longest
        ]
        return max(holders, key=lambda holder: holder.items or 0, default=None)

    def _retained_bytes(self) -> float | None:
        free = self._rise(series_names.HEAP_FREE)
        is_resident = self._series.name != series_names.HEAP_USED
        timeline = self._recording.timeline(series_names.HEAP_FREE, process=self._process)
        if not (free and timeline and is_resident) or free < _MOSTLY * self._growth.bytes:
            return None
        # With few readings of a heap that swings at each step, one of the two can rise by chance.
        if abs(self._rise(series_names.HEAP_USED) or 0) > (1 - _MOSTLY) * self._growth.bytes:
            return None
        return timeline.at(self._growth.end_s)

    def _untouched_bytes(self) -> float | None:
        """If memory only fills up, how much is allocated but not yet resident."""
        rises = self._rise(series_names.WRITABLE), self._rise(series_names.HEAP_USED)
        if not allocates_nothing(self._growth.bytes, *rises):
            return None
        end_s, process = self._growth.end_s, self._process
        heap = self._recording.timeline(series_names.HEAP_USED, process=process)
        censuses = [c for c in self._recording.events(Census, process=process) if c.time_s <= end_s]
        sizes = [census.host_array_bytes for census in censuses[-1:]]
        return left_to_fill(self._growth, max([*sizes, (heap and heap.at(end_s)) or 0]))

    def _framework(self, traced: Explanation | None) -> Explanation | None:
        start_s, end_s = self._growth.start_s, self._growth.end_s
        middle_s = (start_s + end_s) / 2

        def keeps_coming(times_s: list[float]) -> bool:
            inside = [time_s for time_s in times_s if start_s <= time_s <= end_s]
            return len(inside) >= _LEAST_ACCUMULATIONS and inside[0] < middle_s < inside[-1]

        made: dict[str, list[Accumulation]] = defaultdict(list)
        for event in self._recording.events(Accumulation, process=self._process):
            made[event.what].append(event)
        for events in made.values():
            if not events[0].fills_itself and keeps_coming([e.time_s for e in events]):
                during = [event for event in events if start_s <= event.time_s <= end_s]
                return explanations.of_accumulations(during, None)
        for storm in sorted(storms(self._recording, self._process), key=lambda s: not s.harmful):
            if keeps_coming([event.time_s for event in storm.compilations]):
                return explanations.of_compilations(storm.compilations)
        # Such a cache is blamed only once a search has found nothing else. It may hold any array.
        if traced and traced.location and traced.package not in ARRAY_LIBRARIES:
            return None
        for what, events in made.items():
            earlier = [e for e in events if e.fills_itself and e.time_s < middle_s]
            if (
                earlier
                and self._search
                and self._share(self._search, *self._search.gains) < _MOSTLY
            ):
                holder = next((h for h in self._search.natives if h.native == what), None)
                return explanations.of_accumulations(earlier, holder)
        return None

    def _are_python_objects(self, search: Search) -> bool:
        rate = _PYTHON_OBJECT_BYTES * search.python_blocks_per_s
        return self._series.device == HOST and rate >= _EXPLAINED * self._growth.bytes_per_s


def _with_their_loop(gains: Sequence[Gain]) -> list[Gain]:
    """Each task that waits has a timer or a future in the event loop, which is no second leak."""
    tasks = next((gain for gain in gains if gain.holder.waits_at and gain.items > 0), None)
    parts = [g for g in gains if tasks and g.holder.item_type in _OF_A_LOOP and g is not tasks]
    if not (tasks and parts):
        return list(gains)
    whole = attrs.evolve(tasks, bytes=sum(gain.bytes for gain in (tasks, *parts)))
    others = (gain for gain in gains if gain is not tasks and gain not in parts)
    return sorted([whole, *others], key=lambda gain: -gain.bytes)
