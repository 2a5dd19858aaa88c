"""End each of a script's loops once its rounds repeat, so that what follows it is reached too.

Costs are counted in operations and not in seconds, so that each run goes the same way.
"""

import contextlib
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, MappingView
from typing import Any, NamedTuple, NoReturn

import attrs
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stormlog.plugin import format_size, is_user_file, patched_for_thread, user_location
from stormlog.torch._estimate import gpu
from stormlog.torch._estimate.batches import Batches
from stormlog.torch._estimate.operations import Operations

# A file, a line and a column.
Site = tuple[str, int, int]
# Each gives something that a loop's variable is compared with.
Awaited = tuple[Callable[[], object], ...]

# A loop is left to finish if that takes no more than the first. One whose rounds differ or keep
# memory gets the second. A library's own loop, which only a stop can end, gets the third.
_CHEAP, _PATIENCE, _UNSEEN = 6_000, 30_000, 200_000
_UNSEEN_STEPS = 6
# A short list holds phases or models, and not batches.
_SHORT_LIST = 8
_SHORT_ACCUMULATION = 4
_SAME_VOLUME, _SMALL_GROWTH = 1.02, 0.01
_GUESSED_LENGTH = 1000
_COMPUTING = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution", "_cdist_forward")


class Mark(NamedTuple):
    """The script's totals at the end of a round."""

    operations: int
    products: int
    backwards: int
    steps: int
    batches: int
    cuts: int
    # The bytes allocated so far, and on each device those alive, their peak and a count.
    volume: int
    held: dict[Any, int]
    peaks: dict[Any, int]
    blocks: dict[Any, int]


@attrs.define
class Period:
    """A test such as `step % 100 == 0`."""

    count: int
    seen: Mark
    was_due: bool = False
    # How many more counts until it is due, once it has been seen to count.
    distance: int | None = None
    # The era in which it was last due.
    done_in: int | None = None


class Unpaced:
    """What a recompiled function finds once it has been pickled and sent to another process."""

    endless = itertools.repeat(())

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Unpaced, ()

    def loop(self, site: Site, items: Any, only_accumulates: bool, awaited: Awaited) -> Any:
        return items

    def remainder(self, site: Site, count: Any, period: Any, wanted: Any) -> Any:
        return count % period


class Pace(Unpaced):
    def __init__(self, operations: Operations, stop: Callable[[str], NoReturn]) -> None:
        self.operations, self.batches, self._stop = operations, Batches(), stop
        self.products = self.backwards = self.steps = self.cuts = self._count = 0
        # Each optimizer's first step begins an era, since its state adds to all that follows.
        # This is that step's number.
        self.era = 0
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_optimizer = self.has_evaluated = False
        self.loops: weakref.WeakSet[_Loop] = weakref.WeakSet()
        self.periods: dict[Site, Period] = {}
        # The largest round of each loop that has been seen to repeat and to keep nothing.
        self.settled: dict[Site, int] = {}
        self.shortened: dict[str, None] = {}
        self.warnings: dict[Site, str] = {}
        self.last_round: Mark | None = None
        self._thread = threading.get_ident()

    def mark(self) -> Mark:
        accounts = self.operations.ledger.accounts
        counts = self._count, self.products, self.backwards, self.steps, self.batches.count
        held = {device: account._used_bytes for device, account in accounts.items()}
        peaks = {device: account.peak_bytes for device, account in accounts.items()}
        blocks = {device: len(account.blocks) for device, account in accounts.items()}
        return Mark(*counts, self.cuts, self.operations.allocated_bytes, held, peaks, blocks)

    def _is_outermost(self) -> bool:
        """Within a model, a loader or a backward pass, every round is needed."""
        return (
            threading.get_ident() == self._thread
            and not (self.operations.roles.is_in_module() or self.batches.is_fetching)
            and torch._C._current_autograd_node() is None
        )

    def loop(self, site: Site, items: Any, only_accumulates: bool, awaited: Awaited) -> Any:
        is_list = isinstance(items, list | tuple | dict | set | str | MappingView)
        if (is_list and len(items) <= _SHORT_LIST) or not self._is_outermost():
            return items
        return _Loop(self, site, items, only_accumulates, awaited)

    def remainder(self, site: Site, count: Any, period: Any, wanted: Any) -> Any:
        """`count % period`, or `wanted` if the work that waits for that should be done now."""
        natural = count % period
        if not (type(count) is type(period) is type(wanted) is int and self._is_outermost()):
            return natural
        if not 0 <= wanted < period or not self.loops:
            return natural
        known = self.periods.get(site)
        if known and known.count == count:
            return wanted if known.was_due else natural
        now, is_closing = self.mark(), any(loop.is_closing for loop in self.loops)
        if not known:
            known, is_early = self.periods.setdefault(site, Period(count, now)), is_closing
        elif count > known.count and now.products > known.seen.products:
            known.distance = (wanted - natural) % period
            # Two batches show all that an accumulation over many would.
            accumulates = now.backwards > known.seen.backwards and now.steps == known.seen.steps
            is_early = (accumulates and period > _SHORT_ACCUMULATION and not known.was_due) or (
                is_closing and self._is_awaited(known)
            )
            is_early &= self._would_come(known.distance)
        else:
            is_early = False
        known.count, known.seen, known.was_due = count, now, is_early or natural == wanted
        known.done_in = self.era if known.was_due else known.done_in
        return wanted if known.was_due else natural

    def awaits_work_seen_since(self, mark: Mark) -> bool:
        seen = (each for each in self.periods.values() if each.seen.operations >= mark.operations)
        return any(map(self._is_awaited, seen))

    def _is_awaited(self, period: Period) -> bool:
        return period.done_in != self.era and self._would_come(period.distance)

    def _would_come(self, distance: int | None) -> bool:
        rounds = math.prod(math.inf if loop.length is None else loop.length for loop in self.loops)
        return distance is not None and distance < rounds

    def _on_operation(self, func: Any) -> None:
        self._count += 1
        if func.overloadpacket.__name__ in _COMPUTING:
            self.products += 1
            self.has_evaluated |= not torch.is_grad_enabled() and self._is_forward()
            if self.products == 1:
                self.last_round = self.mark()
            if self.last_round and self._count - self.last_round.operations > _UNSEEN:
                self._stop(f"after {self._count:,} operations, in a loop that could not be ended")

    def _is_forward(self) -> bool:
        return self.operations.roles.now()[0] == "activations"

    def _on_step(self, optimizer: Any, *_: object) -> None:
        self.steps += 1
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self.era = self.steps
            self.settled.clear()
        unseen = self.steps - (self.last_round.steps if self.last_round else 0)
        if min(unseen // 2, self.operations.roles.most_steps) > _UNSEEN_STEPS:
            self._stop("in a loop that could not be ended")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def backward(*args: Any, **kwargs: Any) -> Any:
            self.backwards += 1
            # A script that updates its weights by hand has no other sign of a step.
            if not self.has_optimizer:
                self.steps += 1
            return run_backward(*args, **kwargs)

        def optimizer(*args: Any, **kwargs: Any) -> None:
            self.has_optimizer = True
            make_optimizer(*args, **kwargs)

        self.operations.on_operation = self._on_operation
        with (
            patched_for_thread(torch.autograd, "_engine_run_backward", backward) as run_backward,
            patched_for_thread(torch.optim.Optimizer, "__init__", optimizer) as make_optimizer,
            register_optimizer_step_post_hook(self._on_step),
            self.batches.watched(),
        ):
            yield

    def notes(self) -> Iterator[str]:
        if self.shortened:
            yield (
                f"The loops at {', '.join(self.shortened)} were cut short once their rounds"
                " repeated. What only a later round would do was not reached."
            )
        yield from self.warnings.values()
        yield from self.batches.notes()


class _Loop:
    """One run of a loop. A round ends with the first pass that computes, or that takes a step."""

    def __init__(
        self, pace: Pace, site: Site, items: Iterable[Any], only_accumulates: bool, awaited: Awaited
    ) -> None:
        self._pace, self._site, self._only_accumulates = pace, site, only_accumulates
        self._marks, self._products, self._passes = [pace.mark()], pace.products, 0
        self._items, self.length = iter(items), _length(items)
        self._awaited = awaited
        self._range = items if awaited and isinstance(items, range) else range(0)
        # It goes on for at least so many rounds.
        self._least_rounds = 1
        self._closed_in: int | None = None
        self._has_ended = self.is_closing = self.is_costly = False
        self._projected: Any = None
        pace.loops.add(self)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        pace = self._pace
        if pace.products != self._products:
            self._products, pace.last_round = pace.products, pace.mark()
            if not self._has_ended and self._has_repeated(pace.last_round):
                self._cut()
        self._passes += 1
        count = pace.batches.count
        item = next(self._items)
        if pace.batches.count > count and self.length is None:
            left = pace.batches.left()
            self.length = (
                None if left is None else self._passes + left + pace.batches.count - count - 1
            )
        return item

    def _cut(self) -> None:
        pace, (file, line, _) = self._pace, self._site
        self._has_ended, self._projected = True, None
        self._items = iter(self._turns() if self._marks[-1].steps > self._marks[0].steps else ())
        pace.cuts += 1
        where = f"{os.path.basename(file)}:{line}" if is_user_file(file) else user_location()
        pace.shortened[str(where)] = None

    def _turns(self) -> list[int]:
        """The rounds that may differ, as with `if epoch == 3` or `if epoch > 5`."""
        rest = self._range[self._passes :]
        turns = set(rest[-1:])
        for awaited in self._awaited:
            with contextlib.suppress(Exception):
                if type(value := awaited()) is int and value in rest:
                    turns.add(value)
        return sorted(turns, key=rest.index)

    def _has_repeated(self, now: Mark) -> bool:
        pace, marks, before = self._pace, self._marks, self._marks[-1]
        spent = now.operations - marks[0].operations
        is_accumulating = now.backwards > before.backwards and now.steps == before.steps
        if is_accumulating and not self._only_accumulates and spent < _UNSEEN:
            return False
        marks.append(now)
        self.is_closing = False
        left = None if self.length is None else self.length - self._passes
        if self._projected is not None:
            return True
        # The optimizer's state is there from the second step, and the third shows what is kept.
        if len(marks) <= self._least_rounds or before.steps < now.steps < pace.era + 2:
            return False
        likely_left = left
        if left is None and now.batches == before.batches + 1 and spent < _CHEAP:
            likely_left = pace.batches.left()
        rest = math.inf if likely_left is None else likely_left * spent / self._passes
        trains = now.backwards > before.backwards
        self.is_costly = rest > _CHEAP or (trains and any(loop.is_costly for loop in pace.loops))
        if not self.is_costly or left == 0:
            return False
        volumes, is_fed = self._volumes(), now.batches > before.batches
        is_settled = max(volumes) <= pace.settled.get(self._site, -1)
        if is_fed and pace.batches.look_ahead():
            # A library may have fetched one batch ahead.
            self._least_rounds = len(marks) + (now.batches == before.batches + 1)
            return False
        if len(volumes) < 2 and not is_settled:
            return False
        is_patient = spent < _PATIENCE or len(volumes) < 3
        # The rounds of a loader vary with its batches, of which the largest has now been seen.
        if is_patient and not (
            is_settled or is_fed or self._is_steady(now.cuts > before.cuts, left)
        ):
            return False
        if self._closed_in != pace.era and pace.awaits_work_seen_since(before):
            self._closed_in, self.is_closing = pace.era, True
            return False
        return is_settled or self._may_end(left, rest, is_patient)

    def _volumes(self) -> list[int]:
        return [b.volume - a.volume for a, b in itertools.pairwise(self._marks)]

    def _is_steady(self, may_vary: bool, left: int | None) -> bool:
        *earlier, last = volumes = self._volumes()
        if last > max(earlier):
            # What is only gathered can be counted without running it.
            is_gathering = self._rise() <= self._copied(self._device()) <= self._kept()
            return self._rise() > 0 and (is_gathering or not self._could_pass_the_peak(left))
        kinds = {round(math.log(volume + 1, _SAME_VOLUME)) for volume in volumes[1:]}
        return may_vary or len(volumes) >= 2 * len(kinds)

    def _rise(self) -> int:
        """By how much each round allocates more than the last, as in text generation."""
        rises = [b - a for a, b in itertools.pairwise(self._volumes()[-4:])]
        return max(rises) if len(rises) == 3 and min(rises) > 0 else 0

    def _could_pass_the_peak(self, left: int | None) -> bool:
        """No round can need more than what is held and all that it allocates."""
        now, device = self._marks[-1], self._device()
        most = self._volumes()[-1] + self._rise() * (math.inf if left is None else left)
        return now.held[device] + most > now.peaks[device]

    def _device(self) -> Any:
        held = self._marks[-1].held
        return max(held, key=lambda device: (gpu.is_gpu(device), held[device]))

    def _kept(self) -> int:
        """The least that any of the latest rounds added to what is alive."""
        held = [mark.held.get(self._device(), 0) for mark in self._marks[1:][-9:]]
        return min(b - a for a, b in itertools.pairwise(held))

    def _copied(self, device: Any) -> int:
        """The most that any one allocation grew by: a concatenation holds its pieces twice."""
        blocks = self._pace.operations.ledger.accounts[device].blocks
        first, middle, end = (mark.blocks.get(device, 0) for mark in self._marks[-3:])
        pairs = zip(blocks[first:middle], blocks[middle:end], strict=False)
        is_alike = end - middle == middle - first
        return max((b.size_bytes - a.size_bytes for a, b in pairs if is_alike), default=0)

    def _may_end(self, left: int | None, rest: float, is_patient: bool) -> bool:
        """Rounds that repeat may still each keep something, as predictions that are gathered."""
        pace, device, marks = self._pace, self._device(), self._marks[1:][-9:]
        kept = self._kept()
        growth = kept + max(0, min(kept, self._copied(device)))
        trains = marks[-1].backwards > marks[0].backwards
        total = growth * (_GUESSED_LENGTH if left is None else left)
        matters = total > _SMALL_GROWTH * marks[-1].peaks[device]
        # The lines that follow may need all of the pieces.
        if growth > 0 and (matters or not trains) and rest <= _PATIENCE:
            return False
        if matters and is_patient and (left is None or len(marks) < 5):
            return False
        each = f"Each round at {user_location()} needs {format_size(growth)} more than the last"
        only = f"and only {len(self._marks) - 1:,} were run. The real peak may be higher."
        if matters and left is not None and not trains:
            with pace.operations.roles.calling("the rounds that were left out"):
                self._projected = torch.empty(total - growth, dtype=torch.uint8, device=device)
            pace.warnings[self._site] = (
                f"{each}. The {left:,} that were left out are counted as {format_size(total)}."
            )
            return False
        if matters:
            pace.warnings[self._site] = f"{each}, {only}"
        elif self._rise() and self._could_pass_the_peak(left):
            pace.warnings[self._site] = f"The rounds at {user_location()} keep growing, {only}"
        else:
            pace.settled[self._site] = max(self._volumes())
        return True


def _length(items: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
        if type(items) is enumerate:
            inner: Any = items.__reduce__()[1]
            # Only the built-in iterators know how much they have left.
            return int(inner[0].__length_hint__()) if hasattr(inner[0], "__length_hint__") else None
        return len(items)
    return None
