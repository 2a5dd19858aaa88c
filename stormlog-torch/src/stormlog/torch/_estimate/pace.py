"""End each of a script's loops once its rounds repeat, so that what follows it is reached too.

Costs are counted in operations and not in seconds, so that each run goes the same way.
"""

import contextlib
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, MappingView, Sized
from typing import Any, NamedTuple, NoReturn

import attrs
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from stormlog.plugin import format_size, is_user_file, patched_for_thread, user_location
from stormlog.torch._estimate.batches import Batches
from stormlog.torch._estimate.operations import Operations

# A file, a line and a column.
Site = tuple[str, int, int]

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
    # The bytes allocated so far, and those that are alive on each device.
    volume: int
    held: dict[Any, int]


@attrs.define
class Period:
    """A test such as `step % 100 == 0`."""

    count: int
    seen: Mark
    was_due: bool = False
    # How many more counts until it is due, once it has been seen to count.
    distance: int | None = None
    # Whether it has been due since the optimizer's state has existed.
    is_done: bool = False


class Pace:
    endless = itertools.repeat(())

    def __init__(self, operations: Operations, stop: Callable[[str], NoReturn]) -> None:
        self.operations, self.batches, self._stop = operations, Batches(), stop
        self.products = self.backwards = self.steps = self.cuts = self._count = 0
        self.has_optimizer = self.has_evaluated = False
        self.loops: weakref.WeakSet[_Loop] = weakref.WeakSet()
        self.periods: dict[Site, Period] = {}
        self.shortened: dict[str, None] = {}
        self.warnings: dict[Site, str] = {}
        self.last_round: Mark | None = None
        self._thread = threading.get_ident()

    def mark(self) -> Mark:
        accounts = self.operations.ledger.accounts
        counts = self._count, self.products, self.backwards, self.steps, self.batches.count
        held = {device: account._used_bytes for device, account in accounts.items()}
        return Mark(*counts, self.cuts, self.operations.allocated_bytes, held)

    def _is_outermost(self) -> bool:
        """Within a model, a loader or a backward pass, every round is needed."""
        return (
            threading.get_ident() == self._thread
            and not (self.operations.roles.is_in_module() or self.batches.is_fetching)
            and torch._C._current_autograd_node() is None
        )

    def loop(self, site: Site, items: Any, only_accumulates: bool, needs_last: bool) -> Any:
        is_list = isinstance(items, list | tuple | dict | set | str | MappingView)
        if (is_list and len(items) <= _SHORT_LIST) or not self._is_outermost():
            return items
        return _Loop(self, site, items, only_accumulates, needs_last)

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
                is_closing and self.is_awaited(known)
            )
            is_early &= self._would_come(known.distance)
        else:
            is_early = False
        known.count, known.seen, known.was_due = count, now, is_early or natural == wanted
        known.is_done |= known.was_due and bool(self.steps)
        return wanted if known.was_due else natural

    def is_awaited(self, period: Period) -> bool:
        return not period.is_done and self._would_come(period.distance)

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

    def _on_step(self, *_: object) -> None:
        self.steps += 1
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
        self, pace: Pace, site: Site, items: Iterable[Any], only_accumulates: bool, needs_last: bool
    ) -> None:
        self._pace, self._site, self._only_accumulates = pace, site, only_accumulates
        self._marks, self._products, self._passes = [pace.mark()], pace.products, 0
        self._items, self.length = iter(items), None
        if isinstance(items, Sized):
            with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
                self.length = len(items)
        self._last = items[-1:] if needs_last and isinstance(items, range) else ()
        # How many rounds there must be before it may end.
        self._least_rounds = 2
        self._has_closed = self._has_ended = self.is_closing = False
        self._projected: Any = None
        pace.loops.add(self)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        pace = self._pace
        if pace.products != self._products and not self._has_ended:
            self._products = pace.products
            if self._has_repeated():
                self._cut()
        self._passes += 1
        count = pace.batches.count
        item = next(self._items)
        if pace.batches.count == count + 1 and self.length is None:
            left = pace.batches.left()
            self.length = None if left is None else self._passes + left
        return item

    def _cut(self) -> None:
        pace, (file, line, _) = self._pace, self._site
        self._has_ended, self._projected = True, None
        self._items = iter(self._last if self._marks[-1].steps > self._marks[0].steps else ())
        pace.cuts += 1
        where = f"{os.path.basename(file)}:{line}" if is_user_file(file) else user_location()
        pace.shortened[str(where)] = None

    def _has_repeated(self) -> bool:
        pace, marks = self._pace, self._marks
        before, now = marks[-1], pace.mark()
        pace.last_round, self.is_closing = now, False
        spent = now.operations - marks[0].operations
        is_accumulating = now.backwards > before.backwards and now.steps == before.steps
        if is_accumulating and not self._only_accumulates and spent < _UNSEEN:
            return False
        marks.append(now)
        left = None if self.length is None else self.length - self._passes
        if len(marks) <= self._least_rounds or left == 0:
            return False
        if self._projected is not None:
            return True
        is_fed, likely_left = now.batches > before.batches, left
        if left is None and now.batches == before.batches + 1 and spent < _CHEAP:
            likely_left = pace.batches.left()
        rest = math.inf if likely_left is None else likely_left * spent / self._passes
        if rest <= _CHEAP or (now.steps > before.steps and now.steps < 3):
            return False
        if is_fed and now.cuts == before.cuts and pace.batches.look_ahead(pace.batches.latest()):
            # A library may have fetched one batch ahead.
            self._least_rounds = len(marks) + 1
            return False
        is_patient = spent < _PATIENCE or len(marks) < 4
        if is_patient and not self._is_steady(is_fed or now.cuts > before.cuts):
            return False
        if not self._has_closed and any(
            period.seen.operations >= before.operations and pace.is_awaited(period)
            for period in pace.periods.values()
        ):
            self._has_closed = self.is_closing = True
            return False
        return self._may_end(left, rest, is_patient)

    def _volumes(self) -> list[int]:
        return [b.volume - a.volume for a, b in itertools.pairwise(self._marks)]

    def _is_steady(self, may_vary: bool) -> bool:
        *earlier, last = volumes = self._volumes()
        if last > max(earlier):
            return False
        kinds = {round(math.log(volume + 1, _SAME_VOLUME)) for volume in volumes[1:]}
        return may_vary or len(volumes) >= 2 * len(kinds)

    def _may_end(self, left: int | None, rest: float, is_patient: bool) -> bool:
        """Rounds that repeat may still each keep something, as predictions that are gathered."""
        pace, marks = self._pace, self._marks
        device = max(marks[-1].held, key=lambda d: (d.index is not None, marks[-1].held[d]))
        held = [mark.held.get(device, 0) for mark in marks[1:]]
        gains = [b - a for a, b in itertools.pairwise(held)]
        growth, trains = min(gains[-8:]), marks[-1].backwards > marks[0].backwards
        total = growth * (_GUESSED_LENGTH if left is None else left)
        matters = total > _SMALL_GROWTH * pace.operations.ledger.accounts[device].peak_bytes
        # The lines that follow may need all of the pieces.
        if growth > 0 and (matters or not trains) and rest <= _PATIENCE:
            return False
        if matters and is_patient and (left is None or len(gains) < 4):
            return False
        where = user_location()
        if matters and left is not None and not trains:
            with pace.operations.roles.calling("the rounds that were left out"):
                self._projected = torch.empty(total - growth, dtype=torch.uint8, device=device)
            pace.warnings[self._site] = (
                f"Each round at {where} keeps {format_size(growth)} more. The {left:,} that were"
                f" left out are counted as {format_size(total)}."
            )
            return False
        if matters or self._is_rising():
            kept = f"keeps {format_size(growth)}" if matters else "needs"
            pace.warnings[self._site] = (
                f"Each round at {where} {kept} more than the one before, and only"
                f" {len(marks) - 1:,} were run. The real peak is higher."
            )
        return True

    def _is_rising(self) -> bool:
        volumes = self._volumes()[-4:]
        return len(volumes) > 2 and all(a < b for a, b in itertools.pairwise(volumes))
