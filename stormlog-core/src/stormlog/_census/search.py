"""The search for what holds memory that keeps growing: censuses, wider if need be, and traces.

A recorder calls `advance`, which decides what to do next. `assert_no_leak` takes the steps itself.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import filterfalse, repeat, starmap

import attrs

from stormlog._base.errors import StoppedError
from stormlog._census import naming
from stormlog._census.census import GARBAGE, Snapshot, Surveyor
from stormlog._census.compare import Comparison, Suspect
from stormlog._census.holder_facts import HolderFacts
from stormlog._census.naming import Group
from stormlog._census.native.windows import Windows, idle_part_of
from stormlog._census.rises import EXPLAINED, Rise
from stormlog._census.safe_read import Rest
from stormlog._census.tree import weight
from stormlog._model.events import Event
from stormlog._model.observations import Search
from stormlog._model.records import HOST

# A share of a device's growth.
_WORTH_TRACING = 0.1
_MOST_GAINS = 6
_MOST_TRACED = 3
# Enough to tell a leak from temporaries, and the array that carries a graph from its neighbours.
_TO_SETTLE = 5
# One census notes the lengths, the next measures what got longer, and the third confirms that.
_WIDE_TO_COMPARE, _WIDE_TO_SETTLE = 2, 3
# Enough to find the small arrays that strand a heap.
_TO_FIND_SURVIVORS = 3
_TRACE_COST_S = 0.5
_LONGEST_WAIT_S = 60.0
_TRACE_POLL_S = 0.05


class Searcher:
    def __init__(
        self,
        surveyor: Surveyor,
        rest: Rest,
        emit: Callable[[Event], None],
        earlier: Sequence[Snapshot] = (),
    ) -> None:
        """`earlier` are censuses that the growth has had already, at its new highs."""
        self.surveyor, self._wait, self._emit = surveyor, rest, emit
        self.comparison = Comparison()
        for snapshot in earlier:
            self.comparison.add(snapshot)
        self.is_wide = False
        # Another thread sets it, and the work under way then ends.
        self.is_abandoned = False
        # Since the search began, or was widened.
        self._censuses = len(earlier)
        self.facts = HolderFacts(surveyor, self._rest, self.comparison.is_lasting)
        self.windows = Windows(surveyor.shield)
        # How long the last advance only waited for the job.
        self.waited_s = 0.0
        # More censuses would only bring the figures up to date.
        self.is_settled = False
        # Something large is new, and only another census can tell if it goes on.
        self.is_curious = False
        self._has_compared_all = False
        # The line of the host's growth is known.
        self.has_host_line = False

    def advance(self, rises: Mapping[str, Rise], *, interval_s: float) -> Snapshot:
        """Take the next census, report what it shows, and return it.

        Each result is reported as soon as it is known, since the job may die at any moment.
        """
        self.waited_s = 0.0
        snapshot = self.take()
        if self._censuses == 1:
            return snapshot
        # Not twice running, since a step's temporaries are new each time.
        has_newcomer = any(starmap(self._has_newcomer, rises.items()))
        self.is_curious = has_newcomer and not self.is_curious
        # Garbage has no length, so it takes two wide censuses to see it grow.
        enough = _WIDE_TO_SETTLE if has_newcomer else _WIDE_TO_COMPARE
        self._has_compared_all = snapshot.is_wide and self._censuses >= enough
        groups = {device: self._groups(device, rise) for device, rise in rises.items()}
        report = partial(self._report, groups, snapshot)
        report()
        notable = [
            group
            for device, found in groups.items()
            for group in found[:_MOST_TRACED]
            if _is_notable(group, device, rises[device], is_first=group is found[0])
        ]
        step_s = max(rise.step_s for rise in rises.values())
        longest_s = max(min(3 * interval_s, _LONGEST_WAIT_S), 2 * step_s)
        # To seek a name in the libraries takes a second, for which the largest must not wait.
        lesser = list(filter(self.facts.lacks_a_name, notable[1:]))
        first = [*notable[:1], *filterfalse(self.facts.lacks_a_name, notable[1:])]
        self._learn_about(first, longest_s, report)
        self._learn_about(lesser, longest_s, report)
        for group in groups.get(HOST, [])[:1]:
            is_placed = self.facts.has_line(group)
            self.has_host_line |= is_placed and self._may_explain(HOST, rises[HOST], True)
        if HOST in rises and self._needs_a_window(rises[HOST], groups[HOST], snapshot):
            self._trace_allocations(rises[HOST], snapshot)

        enough = _WIDE_TO_SETTLE if self.is_wide else _TO_SETTLE
        self.is_settled = self.windows.found_it_lost or self._censuses >= enough
        explained = all(
            rise.is_tentative or self._may_explain(device, rise, self.is_settled)
            for device, rise in rises.items()
        )
        if not (explained or self.is_curious or self.is_wide or snapshot.no_copy):
            self.is_wide, self._censuses, self.is_settled = True, 0, False
            self.take(only_lengths=True)
        return snapshot

    def _learn_about(
        self, groups: list[Group], longest_s: float, report: Callable[[], None]
    ) -> None:
        for group in groups:
            if self.facts.find_name(group):
                report()
        polls = repeat(partial(self._rest, _TRACE_POLL_S))
        self.waited_s += self.facts.find_lines(groups, polls, _TRACE_COST_S, longest_s, report)
        for group in groups:
            if self.facts.read_source(group):
                report()

    def _needs_a_window(self, rise: Rise, groups: list[Group], snapshot: Snapshot) -> bool:
        """Only once the censuses have failed, since a window is the deepest look into the job."""
        if self.windows.are_over or rise.only_fills or rise.is_tentative:
            return False
        found = sum(group.rate(HOST) for group in groups if group.is_placeable)
        found += max(self.comparison.model_bytes_per_s.get(HOST, 0), 0)
        filling = (g for g in groups if g.members[0].gained_items > 0 and g.steps[0] != GARBAGE)
        is_hidden = any(map(_hides_its_size, filling))
        if found >= EXPLAINED * rise.bytes_per_s or is_hidden:
            return False
        if self.is_wide:
            return self._has_compared_all
        is_stranded = rise.is_ownerless and not groups
        return self._censuses >= _TO_FIND_SURVIVORS and bool(is_stranded or snapshot.no_copy)

    def _trace_allocations(self, rise: Rise, snapshot: Snapshot) -> None:
        unfreed = self.windows.take(rise, self._rest, snapshot.no_copy)
        self._emit(unfreed)
        self.waited_s += idle_part_of(unfreed)
        if self.windows.cause:
            self.has_host_line = True
            # Nothing holds what is lost, so wide censuses have nothing left to find.
            self.is_wide &= not self.windows.found_it_lost
        elif origins := self.surveyor.origins():
            with suppress(StoppedError):
                origins.watch_lines(self.surveyor.shield, self._rest)

    def may_be_start_up(self, device: str, bytes_per_s: float, *, has_stepped: bool) -> bool:
        """Loading a model and its first step are steady growth too, for minutes if it is large."""
        model_bytes_per_s = self.comparison.model_bytes_per_s.get(device, 0)
        if not has_stepped and model_bytes_per_s >= _WORTH_TRACING * bytes_per_s:
            return True
        return not (self.is_settled or has_stepped)

    def _has_newcomer(self, device: str, rise: Rise) -> bool:
        least = _WORTH_TRACING * rise.bytes_per_s * self.comparison.span_s
        return any(weight(node.tally, device) >= least for node in self.comparison.newcomers)

    def _rest(self, seconds: float) -> None:
        if self.is_abandoned:
            raise StoppedError("another growth began")
        self._wait(seconds)

    def take(self, clock: float | None = None, *, only_lengths: bool = False) -> Snapshot:
        """With a `clock`, such as a count of calls, every rate is for its unit and not a second."""
        clues, is_wide = self.comparison.clues, self.is_wide and not only_lengths
        snapshot = self.surveyor.take(
            self._rest, clues, is_wide=is_wide, notes_lengths=only_lengths
        )
        self.comparison.add(snapshot if clock is None else attrs.evolve(snapshot, time_s=clock))
        self._censuses += 1
        return snapshot

    def _groups(self, device: str, rise: Rise, *, confirmed: bool = True) -> list[Group]:
        latest = self.comparison.latest
        if device != HOST and latest and latest.no_copy:
            # No array of a framework's was read, so whatever gains such objects is a candidate.
            return list(filter(_hides_its_size, self._groups(HOST, rise, confirmed=confirmed)))
        suspects = [
            suspect
            for suspect in self.comparison.suspects(device)
            if (suspect.is_confirmed or not confirmed) and not _is_too_fast(suspect, device, rise)
        ]
        if suspects:
            # What has gained nothing since the fastest began belongs to an earlier growth.
            span_s = max(suspects, key=lambda suspect: suspect.rate(device)).span_s
            suspects = [suspect for suspect in suspects if suspect.idle_s < span_s]
        return naming.grouped(suspects, device)[:_MOST_GAINS]

    def _may_explain(self, device: str, rise: Rise, only_confirmed: bool) -> bool:
        if device == HOST and self.windows.found_it_lost:
            return True
        groups = self._groups(device, rise, confirmed=only_confirmed)
        found = sum(group.rate(device) for group in groups) + rise.ownerless_per_s
        # A model that is being loaded, or takes its first step, grows under ever new names.
        found += max(self.comparison.model_bytes_per_s.get(device, 0), 0)
        return found >= EXPLAINED * rise.bytes_per_s or any(map(_hides_its_size, groups))

    def _report(self, groups: Mapping[str, list[Group]], snapshot: Snapshot) -> None:
        natives = [naming.holder(node, HOST) for node in snapshot.nodes if node.notes.native]
        for device, found in groups.items():
            span_s = found[0].span_s if found else self.comparison.span_s
            self._emit(
                Search(
                    device=device,
                    span_s=round(span_s, 3),
                    gains=tuple(self.facts.gain(group, device, span_s) for group in found),
                    natives=tuple(natives[:_MOST_GAINS]) if device == HOST else (),
                    is_wide=self._has_compared_all,
                    is_complete=not snapshot.is_cut,
                    no_copy=snapshot.no_copy,
                    python_blocks_per_s=round(self.comparison.python_blocks_per_s),
                )
            )


def _is_too_fast(suspect: Suspect, device: str, rise: Rise) -> bool:
    """What gains far more than the device did is a temporary."""
    most = 4 * max(rise.bytes_per_s, rise.recent_per_s)
    return not suspect.is_certain and suspect.rate(device) >= most


def _is_notable(group: Group, device: str, rise: Rise, *, is_first: bool) -> bool:
    strands_the_heap = is_first and rise.is_ownerless
    is_large = group.rate(device) >= _WORTH_TRACING * rise.bytes_per_s
    return is_large or strands_the_heap or _hides_its_size(group)


def _hides_its_size(group: Group) -> bool:
    gained = group.members[0].gained
    return any(gained.get((HOST, field), 0) > 0 for field in ("graph_nodes", "opaque_objects"))
