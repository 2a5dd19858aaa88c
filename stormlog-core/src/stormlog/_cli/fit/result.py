"""What `stormlog fit` prints, in both of its forms."""

from collections.abc import Iterator, Mapping, Sequence

import attrs

from stormlog._base.blocks import GAP, Block, line, table
from stormlog._base.text import size
from stormlog._cli.fit.search import Goal, Trial, best_of, is_flat


def _by_value(trials: Sequence[Trial]) -> Sequence[Trial]:
    return sorted(trials, key=lambda trial: trial.value)


@attrs.frozen(kw_only=True)
class Result:
    # The parameter, or the command's option.
    name: str
    goal: Goal
    trials: Sequence[Trial] = attrs.field(converter=_by_value)
    # What only one of the forms has: more of the JSON, of a trial's row, and of the text.
    fields: Mapping[str, object]
    trial_fields: Mapping[int, Mapping[str, object]] = attrs.field(factory=dict)
    remarks: Mapping[int, str] = attrs.field(factory=dict)
    details: Sequence[Block]
    # Said if nothing fits.
    reason: str = ""

    @property
    def best(self) -> Trial | None:
        return best_of(self.trials)

    def to_dict(self) -> dict[str, object]:
        return {
            "parameter": self.name,
            "memory_bytes": self.goal.limit_bytes,
            "largest": self.best and self.best.value,
            "trials": list(map(self._trial_as_dict, self.trials)),
            **self.fields,
        }

    def _trial_as_dict(self, trial: Trial) -> dict[str, object]:
        return {
            "value": trial.value,
            "peak_bytes": trial.peak_bytes,
            "fits": trial.fits,
            "error": trial.error,
            **self.trial_fields.get(trial.value, {}),
        }

    def blocks(self) -> Iterator[Block]:
        rows = [
            (
                f"{trial.value:,}",
                peak_of(trial),
                f"{trial.peak_bytes / self.goal.limit_bytes:.1%}" if trial.peak_bytes else "",
                self.remarks.get(trial.value)
                or trial.error
                or ("fits" if trial.fits else "too large"),
            )
            for trial in self.trials
        ]
        yield from (line(self._verdict(), "title"), GAP)
        yield from (table((f">{self.name}", ">Peak", ">Of memory", ""), rows, 2), GAP)
        yield from self.details

    def _verdict(self) -> str:
        limit, best = size(self.goal.limit_bytes), self.best
        if best is None:
            least = next(trial for trial in self.trials if not trial.error)
            return f"Even {self.name}={least.value} does not fit in {limit}: {self.reason}"
        setting = f"{self.name}={best.value}"
        larger = [trial for trial in self.trials if trial.value > best.value]
        if not larger:
            unused = f" The peak does not change with {self.name}: does the job use it?"
            is_unused = is_flat(self.trials, self.goal)
            return f"{setting}, the largest tried, fits in {limit}.{unused if is_unused else ''}"
        following = larger[0]
        if following.error:
            return (
                f"{setting} fits in {limit}, and the job fails at {following.value}, so larger"
                " values may fit too. If it takes only multiples of a number, add --step."
            )
        if not following.is_lower_bound and (following.peak_bytes or 0) <= self.goal.limit_bytes:
            return f"{setting} fits in {limit}, and {following.value} is too close to count on."
        if following.value > best.value + self.goal.step:
            return f"{setting} fits in {limit}, and {following.value} does not."
        return f"{setting} is the largest that fits in {limit}."


def peak_of(trial: Trial) -> str:
    if trial.peak_bytes is None:
        return ""
    return f"{'over ' if trial.is_lower_bound else ''}{size(trial.peak_bytes)}"
