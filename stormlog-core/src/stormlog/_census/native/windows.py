"""The windows of allocations that one growth gets: how many, how long, and what they found."""

from stormlog._base.errors import StoppedError
from stormlog._base.text import MIB
from stormlog._census.native.unfreed import AllocationTracer
from stormlog._census.rises import Rise
from stormlog._census.safe_read import Rest
from stormlog._census.tracing import Shield
from stormlog._model.observations import Unfreed, UnfreedSite

# A window lasts at least so long, for so many steps, and for so much growth.
_LEAST_S, _LEAST_STEPS, _LEAST_BYTES = 1.5, 4, 2 * MIB
_MOST, _LONGER, _LONGEST_S = 3, 3, 60.0
_COST_S = 1.0


class Windows:
    def __init__(self, shield: Shield) -> None:
        self._tracer, self._taken = AllocationTracer(shield), 0
        self.cause: UnfreedSite | None = None

    @property
    def are_over(self) -> bool:
        return self.cause is not None or self._taken >= _MOST

    @property
    def found_it_lost(self) -> bool:
        return self.cause is not None and self.cause.is_lost

    def take(self, rise: Rise, rest: Rest, no_copy: str | None) -> Unfreed:
        seconds = max(_LEAST_S, _LEAST_STEPS * rise.step_s, _LEAST_BYTES / rise.bytes_per_s)
        # A loop whose steps are not counted may be slow too.
        seconds = min(seconds * _LONGER**self._taken, _LONGEST_S)
        self._taken += 1
        try:
            unfreed = Unfreed(stopped=no_copy) if no_copy else self._tracer.trace(seconds, rest)
        except StoppedError as error:
            # If it is the job's end that has stopped it, this raises again.
            rest(0)
            unfreed = Unfreed(stopped=str(error))
        self.cause = unfreed.cause_of(rise.bytes_per_s, is_stranded=rise.is_ownerless)
        return unfreed


def idle_part_of(window: Unfreed) -> float:
    """However long it is open, it ends before it has taken more than `_COST_S` from the job."""
    return max(2 * window.span_s - _COST_S, 0)
