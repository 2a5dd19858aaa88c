"""The trials of one command, each of which uses what the earlier ones have shown."""

from collections.abc import Callable

import attrs

from stormlog._cli.fit.keeper import RunTrial
from stormlog._cli.fit.length import Length
from stormlog._cli.fit.run import Order, Run
from stormlog._cli.fit.search import Goal, Trial, best_of, is_flat, leaves_margin, next_value
from stormlog._model.records import HOST

CUT_SHORT = ("settled", "rising")
_WHOLE = ("ended", *CUT_SHORT)


class Trials:
    def __init__(self, goal: Goal, length: Length, on_host: bool | None, run: RunTrial) -> None:
        self._goal, self._length, self._on_host, self._run = goal, length, on_host, run
        self._redone: set[int] = set()
        self.made: list[Trial] = []
        self.runs: dict[int, Run] = {}

    def next_value(self) -> int | None:
        if value := next_value(self.made, self._goal):
            return value
        best = best_of(self.made)
        if best is None or best.value in self._redone or not self._was_too_short(best):
            return None
        self._redone.add(best.value)
        self.made.remove(best)
        return best.value

    def _was_too_short(self, trial: Trial) -> bool:
        """Another trial found more memory, at a point that this one did not reach."""
        run = self.runs[trial.value]
        others = (other.last_jump for other in self.runs.values() if other is not run)
        return run.end in CUT_SHORT and not all(map(run.reached.is_past, others))

    def make(self, value: int, command: list[str], show: Callable[[Run], object]) -> Trial:
        length = attrs.evolve(
            self._length,
            counts_steps=any(run.reached.steps for run in self.runs.values()),
            has_shown_growth=self._has_shown_growth(),
            jumps=tuple(run.last_jump for run in self.runs.values()),
        )
        limit_bytes, on_host = self._goal.limit_bytes, self._on_host
        order = Order(command=command, limit_bytes=limit_bytes, length=length, on_host=on_host)
        used = {run.taken.device for run in self.runs.values() if run.end in _WHOLE}
        if on_host is None and used - {HOST}:
            order = attrs.evolve(order, on_host=False)
        run = self._run(order, show)
        is_undecided = on_host is None and not used and run.has_accelerators
        if is_undecided and (run.end, run.taken.device) == ("limit", HOST):
            # It may have been loading what it was about to put on an accelerator.
            run = self._run(attrs.evolve(order, on_host=False), show)
        self.runs[value] = run
        self.made.append(trial := self._judged(value, run))
        return trial

    def _has_shown_growth(self) -> bool:
        ran = [trial for trial in self.made if not trial.error]
        is_level = is_flat(ran, self._goal) and all(trial.fits for trial in ran)
        return len(ran) > 1 and not is_level

    def _judged(self, value: int, run: Run) -> Trial:
        peak_bytes = run.taken.peak_bytes
        if run.end not in (*_WHOLE, "failed"):
            return Trial(value=value, peak_bytes=peak_bytes, is_lower_bound=True)
        if peak_bytes > self._goal.limit_bytes:
            return Trial(value=value, peak_bytes=peak_bytes, is_lower_bound=run.end == "failed")
        if run.end == "failed":
            code = f", with exit code {run.exit_code}" if run.exit_code else ""
            return Trial(value=value, error=f"failed{code}")
        trained = (
            r.taken.peak_bytes for v, r in self.runs.items() if v < value and r.reached.steps
        )
        if not run.reached.steps and peak_bytes < max(trained, default=0):
            # As when the batch is larger than the data set.
            return Trial(value=value, error="took no step")
        # An accelerator's allocator repeats itself, and the host's heap does not.
        fits = run.taken.device != HOST or leaves_margin(value, peak_bytes, self.made, self._goal)
        return Trial(value=value, fits=fits, peak_bytes=peak_bytes)
