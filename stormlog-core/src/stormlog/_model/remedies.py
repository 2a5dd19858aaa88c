"""What a rule for remedies is given, and what it returns. `_plugins.remedies` prices that."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TypeVar

import attrs

from stormlog._model.events import Compilation, Event, Settings
from stormlog._model.origins.activities import BACKWARD, FORWARD, OPTIMIZER
from stormlog._model.peak import Moment, PeakPart, SideEffect
from stormlog._model.recording import Recording
from stormlog._model.records import Location, Process

E = TypeVar("E", bound=Event)
Replay = Callable[[Moment], Iterable[PeakPart]]

# What a step makes and drops again. The C allocator's "native" is what those have left behind.
_PASSING = ("activations", "temporaries")


@attrs.frozen(kw_only=True)
class Change:
    """One thing that the user could change."""

    # A few words, by which it is named beside others.
    name: str
    advice: str
    location: Location | None = None
    # The parts that a moment would have with the change. None if that cannot be computed.
    replay: Replay | None = None
    # The peak of the job's steps that ran as the change would make all of them run.
    measured_bytes: int | None = None
    changes: SideEffect | None = None
    # It takes much work, time or hardware, so it ranks below others that save as much.
    is_drastic: bool = False


@attrs.frozen(kw_only=True, slots=False)
class Situation:
    """All that is known of a peak, from a recording or an estimate."""

    device: str
    # The highest first. The others are the tops of other activities, which a change may uncover.
    moments: tuple[Moment, ...]
    # The most that there was room for, if the job ran out of memory.
    room_bytes: int | None = None
    # It ended at this peak, and might have gone higher.
    has_died: bool = False
    # The names of `Technique`s that the job uses already.
    techniques: frozenset[str] = frozenset()
    settings: tuple[Settings, ...] = ()
    # The frameworks that it has imported.
    packages: frozenset[str] = frozenset()
    steps: int = 0
    ranks: int = 1
    # Neither is there for an estimate.
    recording: Recording | None = None
    process: Process | None = None

    @property
    def peak(self) -> Moment:
        return self.moments[0]

    @property
    def is_short(self) -> bool:
        """A job that was killed at its limit does not show how far it would have gone."""
        return self.room_bytes is not None and self.peak.bytes > self.room_bytes

    def events(self, cls: type[E]) -> list[E]:
        return self.recording.events(cls, process=self.process) if self.recording else []

    def settings_of(self, of: str) -> list[Settings]:
        return [each for each in self.settings if each.of == of]

    def parts(self, chosen: Callable[[PeakPart], object], least: float = 0.0) -> list[PeakPart]:
        """The peak's, largest first. None of them, unless together they are that share of it."""
        found = sorted(filter(chosen, self.peak.parts), key=lambda part: -part.bytes)
        return found if total(found) >= least * self.peak.bytes else []

    def most(self, role: str) -> int:
        """The bytes of this role, in the moment that has most of them."""
        return max(total(p for p in each.parts if p.role == role) for each in self.moments)

    @cached_property
    def block_counts(self) -> list[int]:
        """The lengths of the model's lists of like modules, shortest first."""
        return sorted(each.values["repeats"] for each in self.settings_of("blocks"))

    @cached_property
    def trains(self) -> bool:
        doing = {part.activity for each in self.moments for part in each.parts}
        # JAX marks a forward pass only where it takes its gradient.
        is_jax = any(each.plugin == "jax" for each in self.events(Compilation))
        return bool(self.steps or doing & {BACKWARD, OPTIMIZER} or (is_jax and FORWARD in doing))

    def after(self, changes: Iterable[Change]) -> int:
        """The peak with all of these, which is that of whichever moment is then the highest."""
        moments = self.moments
        for change in changes:
            if change.measured_bytes is not None:
                moments = tuple(_capped(each, change.measured_bytes) for each in moments)
            elif change.replay:
                moments = tuple(with_parts(each, change.replay(each)) for each in moments)
        return max(each.bytes for each in moments)


def total(parts: Iterable[PeakPart]) -> int:
    return sum(part.bytes for part in parts)


def with_parts(moment: Moment, parts: Iterable[PeakPart]) -> Moment:
    kept = tuple(part for part in parts if part.bytes > 0)
    return attrs.evolve(moment, parts=kept, bytes=total(kept))


def scaled(moment: Moment, share: Callable[[PeakPart], float]) -> Iterator[PeakPart]:
    """Its parts, each with the share of its bytes that `share` gives."""
    for part in moment.parts:
        kept = share(part)
        yield part if kept == 1 else attrs.evolve(part, bytes=int(part.bytes * kept))


def keeping(share: float, chosen: Callable[[PeakPart], object]) -> Replay:
    """The replay in which the chosen parts shrink to this share, at every moment."""
    return lambda moment: scaled(moment, lambda part: share if chosen(part) else 1)


def is_passing(part: PeakPart) -> bool:
    is_left_behind = part.role == "native" and part.activity in (FORWARD, BACKWARD, OPTIMIZER)
    return part.role in _PASSING or is_left_behind


def _capped(moment: Moment, most_bytes: int) -> Moment:
    passing = total(filter(is_passing, moment.parts))
    kept = min(max(1 - (moment.bytes - most_bytes) / max(passing, 1), 0), 1)
    parts = list(keeping(kept, is_passing)(moment))
    # Memory of unknown kind may have come and gone too.
    share = min(most_bytes / max(total(parts), 1), 1)
    return with_parts(moment, scaled(with_parts(moment, parts), lambda part: share))
