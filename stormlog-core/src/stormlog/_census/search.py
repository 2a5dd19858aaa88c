"""The search for what holds memory that keeps growing: censuses, wider if need be, and a trace.

A recorder calls `advance`, which decides what to do next. `assert_no_leak` takes the steps itself.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import repeat, starmap

import attrs

from stormlog._base.errors import StoppedError
from stormlog._census import naming
from stormlog._census.census import Snapshot, Surveyor
from stormlog._census.compare import Comparison, Suspect
from stormlog._census.layouts import Step
from stormlog._census.lines import LineWatch
from stormlog._census.naming import Group
from stormlog._census.probe_placement import probes_for
from stormlog._census.safe_read import Rest
from stormlog._census.tracing import tracing
from stormlog._census.tree import weight
from stormlog._model.events import Event
from stormlog._model.observations import Gain, Search
from stormlog._model.records import HOST, Location
from stormlog._process.originals import time
from stormlog._process.threads import within

# A share of a device's growth.
_EXPLAINED = 0.5
_WORTH_TRACING = 0.1
_MOST_GAINS = 6
_MOST_TRACED = 3
_MOST_TRACES = 3
# Enough to tell a leak from temporaries, and the array that carries a graph from its neighbours.
_TO_SETTLE = 5
# One census to note the lengths, and two to measure the containers that got longer.
_WIDE_TO_SETTLE = 3
_TRACE_COST_S = 0.5
_LONGEST_WAIT_S = 60.0
_TRACE_POLL_S = 0.05


@attrs.frozen(kw_only=True)
class Rise:
    bytes_per_s: float
    # The part with no holder to look for: freed memory that the allocator keeps, or first writes.
    ownerless_per_s: float = 0.0
    # Since the last census. It is higher if a leak has just joined a slower start-up.
    recent_per_s: float = 0.0


class _Known:
    """What the search has learnt of one holder."""

    traces: int = 0
    location: Location | None = None
    users_name: str | None = None
    # None until it has been looked for.
    library_path: Sequence[Step] | None = None


class Searcher:
    def __init__(self, surveyor: Surveyor, rest: Rest, emit: Callable[[Event], None]) -> None:
        self.surveyor, self._wait, self._emit = surveyor, rest, emit
        self.comparison = Comparison()
        self.is_wide = False
        # Another thread sets it, and the work under way then ends.
        self.is_abandoned = False
        # Since the search began, or was widened.
        self._censuses = 0
        # How long the last advance only waited for the job to reach a line.
        self.waited_s = 0.0
        self._known: dict[object, _Known] = defaultdict(_Known)
        # More censuses would only bring the figures up to date.
        self.is_settled = False
        # Something large is new, and only another census can tell if it goes on.
        self.is_curious = False

    def advance(self, rises: Mapping[str, Rise], *, interval_s: float) -> Snapshot:
        """Take the next census, report what it shows, and return it.

        Each result is reported as soon as it is known, since the job may die at any moment.
        """
        self.waited_s = 0.0
        snapshot = self.take()
        if self._censuses == 1:
            return snapshot
        # Not twice running, since a step's temporaries are new each time.
        self.is_curious = not self.is_curious and any(starmap(self._has_newcomer, rises.items()))
        groups = {device: self._groups(device, rise) for device, rise in rises.items()}
        self._report(groups, snapshot)
        notable = [
            group
            for device, found in groups.items()
            for group in found[:_MOST_TRACED]
            if _is_notable(group, device, rises[device], is_first=group is found[0])
        ]
        polls = repeat(partial(self._rest, _TRACE_POLL_S))
        if self.find_lines(notable, polls, _TRACE_COST_S, min(3 * interval_s, _LONGEST_WAIT_S)):
            self._report(groups, snapshot)
        for group in notable:
            if self.find_name(group):
                self._report(groups, snapshot)

        self.is_settled = self._censuses >= (_WIDE_TO_SETTLE if self.is_wide else _TO_SETTLE)
        explained = all(self._may_explain(d, rise, self.is_settled) for d, rise in rises.items())
        if not (explained or self.is_curious or self.is_wide or snapshot.no_copy):
            self.is_wide, self._censuses, self.is_settled = True, 0, False
            self.take()
        return snapshot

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

    def take(self, clock: float | None = None) -> Snapshot:
        """With a `clock`, such as a count of calls, every rate is for its unit and not a second."""
        snapshot = self.surveyor.take(self._rest, self.comparison.clues, is_wide=self.is_wide)
        self.comparison.add(snapshot if clock is None else attrs.evolve(snapshot, time_s=clock))
        self._censuses += 1
        return snapshot

    def find_name(self, group: Group) -> bool:
        """A container that none of the user's names reaches may be a library's global."""
        known, is_container = self._known[group.key], not group.name and not group.steps[0]
        if not is_container or known.library_path is not None:
            return False
        # It is tried once, even if it is stopped.
        known.library_path = ()
        path = self.surveyor.path_in_libraries(self._rest, group.node.path[0].identity)
        known.library_path = [*path, *group.steps[1:]] if path else ()
        return bool(path)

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
        groups = self._groups(device, rise, confirmed=only_confirmed)
        found = sum(group.rate(device) for group in groups) + rise.ownerless_per_s
        # A model that is being loaded, or takes its first step, grows under ever new names.
        found += max(self.comparison.model_bytes_per_s.get(device, 0), 0)
        return found >= _EXPLAINED * rise.bytes_per_s or any(map(_hides_its_size, groups))

    def find_lines(
        self,
        groups: Sequence[Group],
        turns: Iterable[Callable[[], object]],
        cost_s: float,
        longest_s: float,
    ) -> bool:
        """Trace the job, which runs during each of `turns`, and take at most `cost_s` from it."""
        unplaced = (group for group in groups if not self._known[group.key].location)
        groups = [group for group in unplaced if self._known[group.key].traces < _MOST_TRACES]
        if not groups:
            return False
        for group in groups:
            self._known[group.key].traces += 1
        placed = probes_for(groups, self.comparison.is_lasting, self.surveyor, self._rest)
        probes = {group.key: probe for group, probe in zip(groups, placed, strict=True) if probe}
        if not probes:
            return False
        watch = LineWatch(list(probes.values()), allowance_s=cost_s, longest_s=longest_s)
        started_s = time.monotonic()
        with ExitStack() as stack:
            start = partial(stack.enter_context, tracing(watch, self.surveyor.shield))
            # Before Python 3.12, it traces every thread but the one that starts it.
            if self.surveyor.job_waits:
                within(longest_s, start)
            else:
                start()
            for turn in turns:
                if watch.is_over or time.monotonic() >= started_s + longest_s:
                    break
                turn()
        self.waited_s = max(time.monotonic() - started_s - watch.spent_s, 0)
        found = {key: line for key, line in zip(probes, watch.locations(), strict=True) if line}
        for key, line in found.items():
            self._known[key].location = line
        return bool(found)

    def gain(self, group: Group, device: str, span_s: float) -> Gain:
        """With the name and the line that have been found for it."""
        gain = group.gain(device, span_s)
        holder, known = gain.holder, self._known[group.key]
        if path := known.library_path:
            holder = attrs.evolve(holder, name=naming.spell(path), is_users=naming.is_users(path))
        if holder.is_users:
            known.users_name = known.users_name or holder.name
        if known.users_name:
            holder = attrs.evolve(holder, name=known.users_name, is_users=True)
        return attrs.evolve(gain, holder=holder, location=known.location)

    def _report(self, groups: Mapping[str, list[Group]], snapshot: Snapshot) -> None:
        natives = [naming.holder(node, HOST) for node in snapshot.nodes if node.notes.native]
        is_wide = snapshot.lengths is not None and self._censuses >= _WIDE_TO_SETTLE
        for device, found in groups.items():
            span_s = found[0].span_s if found else self.comparison.span_s
            self._emit(
                Search(
                    device=device,
                    span_s=round(span_s, 3),
                    gains=tuple(self.gain(group, device, span_s) for group in found),
                    natives=tuple(natives[:_MOST_GAINS]) if device == HOST else (),
                    is_wide=is_wide,
                    is_complete=not snapshot.is_cut,
                    no_copy=snapshot.no_copy,
                    python_blocks_per_s=round(self.comparison.python_blocks_per_s),
                    native_advice=tuple(self.surveyor.native_advice()),
                )
            )


def _is_too_fast(suspect: Suspect, device: str, rise: Rise) -> bool:
    """What gains far more than the device did is a temporary."""
    most = 4 * max(rise.bytes_per_s, rise.recent_per_s)
    return not suspect.is_certain and suspect.rate(device) >= most


def _is_notable(group: Group, device: str, rise: Rise, *, is_first: bool) -> bool:
    strands_the_heap = is_first and rise.ownerless_per_s >= _EXPLAINED * rise.bytes_per_s
    is_large = group.rate(device) >= _WORTH_TRACING * rise.bytes_per_s
    return is_large or strands_the_heap or _hides_its_size(group)


def _hides_its_size(group: Group) -> bool:
    gained = group.members[0].gained
    return any(gained.get((HOST, field), 0) > 0 for field in ("graph_nodes", "opaque_objects"))
