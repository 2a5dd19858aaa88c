"""Keep the censuses of the last new highs, since a job with slow steps may have few steps left."""

from stormlog._census.census import Snapshot
from stormlog._process.originals import time

# Closer censuses are of one step, and show only its temporaries.
_APART_S, _MOST = 1.0, 3


class RecentCensuses:
    def __init__(self) -> None:
        # One value, since another thread may read it.
        self._kept: tuple[Snapshot, ...] = ()

    def add(self, snapshot: Snapshot) -> None:
        if all(snapshot.time_s > each.time_s + _APART_S for each in self._kept):
            self._kept = (*self._kept, snapshot)[-_MOST:]

    def within(self, age_s: float) -> list[Snapshot]:
        """Those that a census taken now can be compared with."""
        now_s = time.monotonic()
        return [each for each in self._kept if _APART_S < now_s - each.time_s < age_s]
