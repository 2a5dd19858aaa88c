"""Find what grows while a function is called, by the searches that a recorded job gets."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import attrs

from stormlog._analysis.leak import explanations
from stormlog._analysis.leak.explanations import Explanation
from stormlog._capture.escalation.escalator import inspectors_of
from stormlog._census import naming
from stormlog._census.census import Surveyor
from stormlog._census.compare import Comparison
from stormlog._census.lines import LineWatch
from stormlog._census.naming import Group
from stormlog._census.placing import probes_for
from stormlog._census.tracing import tracing
from stormlog._model.observations import Gain, Search
from stormlog._model.records import Location
from stormlog._plugins.discovery import discover
from stormlog._process.threads import within

_TRACE_ALLOWANCE_S = 2.0
_LONGEST_TRACE_S = 600.0
# Where pytest keeps what a test logs and prints.
_CAPTURES = ("LogCaptureHandler", "CaptureIO", "TeeCaptureIO")


class Grower(NamedTuple):
    group: Group
    # Over `group.span_s` calls.
    gain: Gain
    # With an estimate for what a framework keeps beside each array. For judging, not for telling.
    weight_per_call: float
    # It stops at a length that it declares, or it is pytest's own record of the test.
    is_excused: bool

    @property
    def is_sure(self) -> bool:
        """Among the libraries' objects, something always happens to grow for a moment."""
        holder = self.gain.holder
        is_longer = self.group.members[0].is_lasting and self.gain.items > 0
        return holder.is_users or bool(holder.name and is_longer)


class HolderSearch:
    """Its clock is the number of calls, so every rate is for one call."""

    def __init__(self) -> None:
        # An object that a plugin fails on is left out, and still shows in the process's figures.
        inspectors = list(inspectors_of(discover()))
        self._surveyor = Surveyor(
            inspectors=inspectors, failed=lambda *fault: None, job_waits=True, seeks_garbage=False
        )
        self._comparison = Comparison()

    def count(self, calls: int) -> None:
        snapshot = self._surveyor.take(time.sleep, self._comparison.clues, is_wide=True)
        self._comparison.add(attrs.evolve(snapshot, time_s=calls))

    def growers(self, device: str) -> Iterator[Grower]:
        suspects = (s for s in self._comparison.suspects(device) if s.is_confirmed)
        groups = naming.grouped(suspects, device)
        logs = [g for g in groups if any(node.type in _CAPTURES for node in g.node.path)]
        for group in groups:
            gain = group.gain(device, group.span_s)
            # The log's StringIO keeps its lines in a list that no name leads to.
            are_lines = bool(logs) and not group.name and gain.holder.item_type == "str"
            is_pytests = group in logs or are_lines or gain.holder.item_type == "WarningMessage"
            yield Grower(group, gain, group.rate(device), is_pytests or gain.most_bytes is not None)

    def named(self, grower: Grower) -> Grower:
        """A container that none of the user's names reaches may be a library's global."""
        group, gain = grower.group, grower.gain
        if group.name or group.steps[0]:
            return grower
        path = self._surveyor.path_in_libraries(time.sleep, group.node.path[0].identity)
        name = naming.spell([*path, *group.steps[1:]]) if path else None
        return grower._replace(gain=attrs.evolve(gain, holder=attrs.evolve(gain.holder, name=name)))

    def lines(
        self, growers: Sequence[Grower], call: Callable[[], object], most_calls: int
    ) -> list[Location | None]:
        groups = [grower.group for grower in growers]
        if not groups:
            return []
        placed = probes_for(groups, self._comparison.is_lasting, self._surveyor, time.sleep)
        probes = {index: probe for index, probe in enumerate(placed) if probe}
        if not probes:
            return [None] * len(growers)
        watch = LineWatch(
            list(probes.values()), allowance_s=_TRACE_ALLOWANCE_S, longest_s=_LONGEST_TRACE_S
        )
        with ExitStack() as stack:
            # Before Python 3.12, it traces every thread but the one that starts it.
            traced = tracing(watch, self._surveyor.shield)
            within(_LONGEST_TRACE_S, lambda: stack.enter_context(traced))
            for _ in range(most_calls):
                if not watch.is_over:
                    call()
        found = dict(zip(probes, watch.locations(), strict=True))
        return [found.get(index) for index in range(len(growers))]

    def in_vain(self, device: str) -> Explanation:
        """What to say of growth that no holder explains."""
        latest, advice = self._comparison.latest, tuple(self._surveyor.native_advice())
        if latest and latest.lengths and not latest.is_cut:
            return explanations.of_native_code(Search(device=device, native_advice=advice))
        partial = Search(device=device, no_copy=latest.no_copy if latest else None)
        return explanations.of_unknown(partial, None, had_recorder=True)
