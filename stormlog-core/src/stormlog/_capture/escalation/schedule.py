"""When the next census is due, and how often the job can afford one."""

import math
from collections.abc import Mapping

from stormlog._capture.escalation.follower import GrowthFollower
from stormlog._census.search import Searcher
from stormlog._model.growth import LEAST_BYTES, STEPS_OF_A_TREND, Growth
from stormlog._process.budget import Budget

LEAST_PAUSE_S = 0.3
_SETTLED_PAUSE_S = 2.0
_LONGEST_BREAK_S = 60.0
_QUICKER = 1.5
# Any less may be one jump, for which a search that has widened must not begin anew.
_LEAST_QUICKENING_S = 1.5


class Allowance:
    """It spaces censuses out once they have cost much. It never ends one, and runs up no debt."""

    def __init__(self, *, initial_s: float, share: float, least_cost_s: float) -> None:
        """`least_cost_s` is for the page faults that the job has after each copy."""
        self._budget = Budget(initial_s=initial_s, share=share)
        self._share, self._least_cost_s = share, least_cost_s

    def pause_after(self, cost_s: float) -> float:
        cost_s = max(cost_s, self._least_cost_s)
        self._budget.charge(cost_s)
        return max(min(cost_s, -self._budget.credit_s), 0) / self._share


class SearchSchedule:
    """Censuses follow each other ever more slowly as a growth ages, until another one begins."""

    def __init__(self, follower: GrowthFollower) -> None:
        self._follower = follower
        self._allowance = Allowance(initial_s=60.0, share=0.02, least_cost_s=1.0)
        self._allowed_s = self._due_s = self._expires_s = 0.0
        self.is_hastened = False
        # When the last search began, and the growth that it knew of.
        self.began_s = 0.0
        self._growing: Mapping[str, Growth] = {}
        # The pace that last counted as quickened. Noise then does so only a few times.
        self._quickest: dict[str, float] = {}
        # A growth counts as no older than this.
        self._restarted_s = -math.inf

    def is_due(self, now_s: float) -> bool:
        return now_s >= (self._allowed_s if self.is_hastened else self._due_s)

    def hasten(self) -> None:
        self.is_hastened = True

    def restart(self, now_s: float) -> None:
        self.is_hastened, self._restarted_s = True, now_s

    def postpone(self, until_s: float) -> None:
        self._allowed_s = self._due_s = until_s

    def expire(self, now_s: float) -> bool:
        """Call it while nothing grows. Says whether the last growth is now forgotten."""
        if now_s <= self._expires_s:
            return False
        self._growing, self._quickest = {}, {}
        return True

    def has_quickened(self, now_s: float, growing: Mapping[str, Growth]) -> bool:
        """Then something else has begun to grow, as when training follows a long start-up."""
        since_s = now_s - self.began_s
        if since_s < max(STEPS_OF_A_TREND * self._follower.step_s, _LEAST_QUICKENING_S):
            return False
        for device in growing.keys() & self._growing.keys():
            rate = self._follower.rate_since(device, self.began_s)
            known = max(self._growing[device].bytes_per_s, self._quickest.get(device, 0))
            if (rate - _QUICKER * known) * since_s > LEAST_BYTES / 2:
                self._quickest[device] = rate
                return True
        return False

    def begin(self, now_s: float, growing: Mapping[str, Growth]) -> None:
        self.began_s, self._growing, self.is_hastened = now_s, growing, False

    @property
    def usual_pause_s(self) -> float:
        age_s = max((each.duration_s for each in self._growing.values()), default=0)
        return max(min(age_s, self.began_s - self._restarted_s) / 4, self._least_pause_s)

    @property
    def _least_pause_s(self) -> float:
        """Within one step nothing would have gained, and the search would widen for nothing."""
        longest_s = math.inf if self._follower.is_regular else _LONGEST_BREAK_S
        return max(min(1.1 * self._follower.step_s, longest_s), LEAST_PAUSE_S)

    def end(self, now_s: float, searcher: Searcher) -> None:
        pause_s = self.usual_pause_s
        if searcher.is_curious:
            pause_s = self._least_pause_s
        elif searcher.is_settled:
            pause_s = max(4 * pause_s, _SETTLED_PAUSE_S)
        afforded_s = self._allowance.pause_after(now_s - self.began_s - searcher.waited_s)
        pause_s = max(pause_s, afforded_s)
        self._allowed_s = now_s + max(self._least_pause_s, afforded_s)
        self._due_s = now_s + pause_s
        self._expires_s = self._due_s + 3 * pause_s
