"""Decide when a trial has run far enough to have shown its peak."""

import math
from collections.abc import Hashable
from typing import NamedTuple

import attrs

from stormlog._cli.fit.search import NOISE

# A rise of this much is a new part of the job, which the other trials must also reach.
_JUMP = 1.1
_FIRST_STEPS_S = 1.0
# The step that sets a high is followed by two that do not.
_STEPS_AFTER_HIGH = 2
# The rest are multiples of `quiet_s`. With no steps, a slow start looks much like the job itself.
_AT_THE_START = 4
_WHILE_RISING = 6
_WITHOUT_A_STEP = 120
# Of one core. A job that uses less is waiting, and its time counts for a third.
_BUSY_SHARE, _IDLE_WEIGHT = 0.1, 1 / 3


class Moment(NamedTuple):
    seconds: float = 0.0
    steps: int = 0

    def is_past(self, other: "Moment") -> bool:
        """The end of an epoch comes in fewer steps with a larger batch, so time counts too."""
        is_later = self.seconds > other.seconds * (4 if other.steps else 1.2)
        return is_later or self.steps > other.steps * 1.5


@attrs.frozen(kw_only=True)
class Length:
    steps: int = 5
    # For how long the peak must have stood.
    quiet_s: float = 5.0
    # The rest is what earlier trials have shown.
    counts_steps: bool = False
    has_shown_growth: bool = False
    jumps: tuple[Moment, ...] = ()


class Course:
    """Follows one trial."""

    def __init__(self, length: Length) -> None:
        self._length = length
        self.now = self.last_jump = self._last_high = self._last_step = Moment()
        self._first_step_s = self._enough_steps_s = math.inf
        self._high_bytes = self._jump_bytes = 0
        self._setup: Hashable = None
        self._cpu_s = self._worked_s = 0.0

    def see(self, now: Moment, peak_bytes: int, cpu_s: float, setup: Hashable) -> None:
        """`setup` changes while the job imports or compiles."""
        passed_s = now.seconds - self.now.seconds
        is_busy = cpu_s - self._cpu_s > _BUSY_SHARE * passed_s
        self._worked_s += passed_s * (1 if is_busy else _IDLE_WEIGHT)
        if peak_bytes > self._jump_bytes * _JUMP:
            # What comes with the first steps is reached by any trial that takes a step.
            is_first = now.seconds < self._first_step_s + _FIRST_STEPS_S
            self.last_jump = now._replace(steps=0) if is_first else now
            self._jump_bytes = peak_bytes
        if peak_bytes > self._high_bytes * (1 + NOISE) or (setup != self._setup and not now.steps):
            self._last_high, self._high_bytes, self._worked_s = now, peak_bytes, 0.0
        if now.steps > self.now.steps:
            self._last_step, self._first_step_s = now, min(self._first_step_s, now.seconds)
        if now.steps >= self._length.steps:
            self._enough_steps_s = min(self._enough_steps_s, now.seconds)
        self.now, self._cpu_s, self._setup = now, cpu_s, setup

    @property
    def is_rising(self) -> bool:
        return self.now.seconds - self._last_high.seconds < self._length.quiet_s

    @property
    def is_far_enough(self) -> bool:
        length, now, high = self._length, self.now, self._last_high
        if not all(map(now.is_past, length.jumps)):
            return False
        if now.steps >= length.steps:
            if now.seconds - self._enough_steps_s > _WHILE_RISING * length.quiet_s:
                return True
            return not self.is_rising and now.steps >= high.steps + _STEPS_AFTER_HIGH
        if now.steps or length.counts_steps:
            since_s = max(high.seconds, self._last_step.seconds)
            return now.seconds - since_s > _WITHOUT_A_STEP * length.quiet_s
        if length.has_shown_growth:
            return not self.is_rising
        # A job that took long to get here may take as long to go on.
        return self._worked_s > _AT_THE_START * length.quiet_s and now.seconds > 2 * high.seconds
