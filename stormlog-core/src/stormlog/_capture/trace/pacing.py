"""Trace closely while memory climbs to a new high, and keep to a budget."""

from stormlog._base.text import MIB
from stormlog._process.budget import Budget
from stormlog._process.originals import time
from stormlog._sampling.highs import lifted

_FASTEST_S, _IMPORTING_S, _SLOWEST_S = 0.001, 0.025, 0.05
# Once there has been no new high for so long.
_RESTING_S, _BESIDE_A_LEAK_S, _REST_AFTER_S = 0.1, 0.5, 20.0
_INITIAL_S, _SHARE = 2.0, 0.001
# A climb would use up what is left of the budget in about this long.
_SPREAD_S = 10.0
# How long it stays close after a new high.
_EAGER_S, _LONGEST_STEPS_S = 1.5, 60.0
_LEAST_RISE_BYTES, _LEAST_RISE_SHARE = 4 * MIB, 0.01


class Pacing:
    def __init__(self) -> None:
        self._budget = Budget(initial_s=_INITIAL_S, share=_SHARE)
        self._highs, self._high_s, self._high_step = [0.0, 0.0], 0.0, 0
        self._used_s, self._cost_s = time.thread_time(), 0.0
        self._seen_s, self._resting_s = time.monotonic(), _RESTING_S
        self.is_eager = True
        # The share of the budget that may be spent.
        self.means = 1.0

    def see(
        self, level_bytes: int, mark_bytes: int, steps: int | None, explained_per_s: float = 0
    ) -> None:
        """A mark that has risen tells of a peak between two samples, which may come again.

        `steps` is None for a job that does not train. A rise at the pace of `explained_per_s` is a
        known leak's, which makes a new high at every moment and has nothing more to show.
        """
        before_s = self._seen_s
        self._seen_s = now_s = time.monotonic()
        self._resting_s = _BESIDE_A_LEAK_S if explained_per_s else _RESTING_S
        explained_bytes = explained_per_s * (now_s - before_s)
        for index, figure in enumerate((level_bytes, mark_bytes)):
            self._highs[index] = lifted(self._highs[index], figure, explained_bytes)
            if figure > self._highs[index] * (1 + _LEAST_RISE_SHARE) + _LEAST_RISE_BYTES:
                self._highs[index], self._high_s, self._high_step = figure, now_s, steps or 0
        # The step after a new high may go higher still, however slow it is.
        is_next = steps is not None and steps <= self._high_step + 1
        self.is_eager = now_s < self._high_s + (_LONGEST_STEPS_S if is_next else _EAGER_S)
        # Steady work leaves half of the budget for a higher peak.
        self.means = self._budget.credit_s / _INITIAL_S - (0 if self.is_eager else 0.5)

    def pause_s(self, *, has_looked: bool, is_importing: bool) -> float:
        """The slowest pace is always kept up, so only what goes beyond it is charged."""
        before_s, self._used_s = self._used_s, time.thread_time()
        if has_looked or (self.is_eager and self.means > 0):
            self._budget.charge(self._used_s - before_s)
        if not (self.is_eager and self.means > 0):
            return (
                self._resting_s if time.monotonic() > self._high_s + _REST_AFTER_S else _SLOWEST_S
            )
        self._cost_s += (min(self._used_s - before_s, _FASTEST_S) - self._cost_s) / 16
        afforded_s = self._cost_s * _SPREAD_S / max(self._budget.credit_s, 1e-9)
        return min(max(_IMPORTING_S if is_importing else _FASTEST_S, afforded_s), _SLOWEST_S)
