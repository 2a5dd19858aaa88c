"""The search for what holds memory that keeps growing: censuses, ever further, and then a trace."""

import time
from collections.abc import Callable, Mapping, Sequence

import attrs

from stormlog._budget import Budget
from stormlog._escalation import naming
from stormlog._escalation.census import Reach, Snapshot, Surveyor
from stormlog._escalation.compare import Comparison
from stormlog._escalation.lines import LineWatch
from stormlog._escalation.naming import Group
from stormlog._escalation.probes import ProbeMaker
from stormlog._escalation.tracing import tracing
from stormlog._escalation.turns import Turns
from stormlog._events import Event
from stormlog._observations import Search
from stormlog._records import HOST, Location

# A share of a device's growth.
_EXPLAINED = 0.5
_WORTH_TRACING = 0.1
_MOST_GAINS = 6
_MOST_TRACED = 3
_MOST_TRACES = 3
# Enough to tell a leak from temporaries, and the array that carries a graph from its neighbours.
_CENSUSES_TO_SETTLE = 5
_LONGEST_TRACE_S = 0.5
_TRACE_POLL_S = 0.05


@attrs.frozen(kw_only=True)
class Rise:
    bytes_per_s: float
    # The part with no holder to look for: freed memory that the allocator keeps, or first writes.
    ownerless_per_s: float = 0.0


class Searcher:
    def __init__(
        self,
        surveyor: Surveyor,
        budget: Budget,
        rest: Callable[[float], None],
        emit: Callable[[Event], None],
    ) -> None:
        self._surveyor, self._budget, self._rest, self._emit = surveyor, budget, rest, emit
        self._comparison = Comparison()
        self._reach = Reach.NAMES
        self._censuses_at_reach = 0
        self._locations: dict[str | None, Location] = {}
        self._traces: dict[str | None, int] = {}
        # More censuses would only bring the figures up to date.
        self.is_settled = False
        # For devices whose growth is in a container of limited length, its size when full.
        self.most_bytes: dict[str, float] = {}

    def advance(
        self,
        rises: Mapping[str, Rise],
        *,
        interval_s: float,
        furthest: Reach,
        generations: Sequence[int],
    ) -> Snapshot:
        """Take the next census, report what it shows, and return it."""
        snapshot = self._take(generations)
        if self._censuses_at_reach == 1:
            return snapshot
        groups = {device: self._groups(device, rise) for device, rise in rises.items()}
        self._report(groups, snapshot)
        wanted = [
            group
            for device, found in groups.items()
            for group in found[:_MOST_TRACED]
            if self._is_worth_tracing(group, device, rises[device], group is found[0])
        ]
        if wanted:
            self._trace(wanted, interval_s)
            self._report(groups, snapshot)

        enough = self._censuses_at_reach >= _CENSUSES_TO_SETTLE
        lacking = [d for d, rise in rises.items() if not self._may_explain(d, rise, enough)]
        if lacking and self._reach < furthest:
            self._reach, self._censuses_at_reach = Reach(self._reach + 1), 0
            self.is_settled = False
            self._take(generations)
        else:
            deep = self._reach is Reach.EVERYTHING and self._censuses_at_reach >= 3
            self.is_settled = enough or deep
        return snapshot

    def _take(self, generations: Sequence[int]) -> Snapshot:
        snapshot = self._surveyor.take(
            Turns(self._surveyor.is_busy, self._rest),
            self._reach,
            carriers=self._comparison.carriers,
            generations=generations,
        )
        self._comparison.add(snapshot)
        self._censuses_at_reach += 1
        return snapshot

    def _groups(self, device: str, rise: Rise, *, confirmed: bool = True) -> list[Group]:
        suspects = [
            suspect
            for suspect in self._comparison.suspects(device)
            if (suspect.is_confirmed or not confirmed)
            # What gains far more than the device did is a temporary, caught at a bad moment.
            and (
                self._comparison.is_lasting(suspect.node)
                or suspect.rate(device) < 4 * rise.bytes_per_s
            )
        ]
        return naming.grouped(suspects, device)[:_MOST_GAINS]

    def _may_explain(self, device: str, rise: Rise, only_confirmed: bool) -> bool:
        groups = self._groups(device, rise, confirmed=only_confirmed)
        found = sum(group.rate(device) for group in groups) + rise.ownerless_per_s
        return found >= _EXPLAINED * rise.bytes_per_s or any(map(_hides_its_size, groups))

    def _is_worth_tracing(self, group: Group, device: str, rise: Rise, is_first: bool) -> bool:
        if group.name in self._locations or self._traces.get(group.name, 0) >= _MOST_TRACES:
            return False
        strands_the_heap = is_first and rise.ownerless_per_s >= _EXPLAINED * rise.bytes_per_s
        large = group.rate(device) >= _WORTH_TRACING * rise.bytes_per_s
        return large or strands_the_heap or _hides_its_size(group)

    def _trace(self, groups: list[Group], interval_s: float) -> None:
        with Turns(self._surveyor.is_busy, self._rest).taken():
            maker = ProbeMaker(self._comparison, self._surveyor.inspectors)
            probes = {group.name: probe for group in groups if (probe := maker.probe(group))}
        if not probes:
            return
        for name in probes:
            self._traces[name] = self._traces.get(name, 0) + 1
        allowance_s = min(self._budget.credit_s, _LONGEST_TRACE_S)
        longest_s = 3 * interval_s
        watch = LineWatch(list(probes.values()), allowance_s=allowance_s, longest_s=longest_s)
        deadline_s = time.monotonic() + longest_s
        try:
            with tracing(watch, self._surveyor.shield):
                while not watch.is_over and time.monotonic() < deadline_s:
                    self._rest(_TRACE_POLL_S)
        finally:
            self._budget.charge(watch.spent_s)
        for name, location in zip(probes, watch.locations(), strict=True):
            if location:
                self._locations[name] = location

    def _report(self, groups: Mapping[str, list[Group]], snapshot: Snapshot) -> None:
        natives = [naming.holder(node, HOST) for node in snapshot.nodes if node.notes.native]
        for device, found in groups.items():
            span_s = found[0].span_s if found else self._comparison.span_s
            gains = tuple(
                attrs.evolve(g.gain(device, span_s), location=self._locations.get(g.name))
                for g in found
            )
            self.most_bytes.pop(device, None)
            if gains and gains[0].most_bytes is not None:
                self.most_bytes[device] = gains[0].most_bytes
            self._emit(
                Search(
                    device=device,
                    span_s=round(span_s, 3),
                    gains=gains,
                    natives=tuple(natives[:_MOST_GAINS]) if device == HOST else (),
                    reach=snapshot.reach.name.lower(),
                    complete=not snapshot.is_cut,
                    python_blocks_per_s=round(self._comparison.python_blocks_per_s),
                    native_advice=tuple(self._surveyor.native_advice()),
                )
            )


def _hides_its_size(group: Group) -> bool:
    gained = group.members[0].gained
    return any(gained.get((HOST, field), 0) > 0 for field in ("graph_nodes", "opaque_objects"))
