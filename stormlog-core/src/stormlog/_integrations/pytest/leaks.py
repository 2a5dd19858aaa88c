"""Assert that a function does not leak.

The process's figures are read after each call, which is cheap. Only if they keep rising are there
censuses, which find the holder or clear the function.
"""

import gc
import inspect
import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from stormlog._analysis.advice import Advisor
from stormlog._analysis.leak.explanations import Explanation
from stormlog._analysis.leak.holders import of_gain
from stormlog._base.errors import StormlogError
from stormlog._base.sizes import parse_size
from stormlog._base.text import MIB, counted, printable, size
from stormlog._base.wrapping import is_not_yet_run
from stormlog._capture.escalation.escalator import only_census
from stormlog._capture.gauge import read_now
from stormlog._census.naming import Group
from stormlog._census.search import Searcher
from stormlog._integrations.pytest.holders import (
    growing_holders,
    is_sure,
    new_searcher,
    without_holder,
)
from stormlog._model import series_names
from stormlog._model.growth import LEAST_BYTES, allocates_nothing, find_growth
from stormlog._model.records import HOST, Series
from stormlog._process.free_threading import IS_FREE_THREADED
from stormlog._process.host.headroom import Headroom
from stormlog._process.host.heap import read_heap, release_free_heap
from stormlog._sampling.levels import levels_in

_LEAST_CALLS = 10
# A test must fail, and not be killed, however fast the leak.
_MOST_GROWTH_BYTES = 2**30
_ROUNDS = 4
_MOST_TOLD = 3
# With no holder to show for it, less than this may be the doing of a library or another thread.
_LEAST_OWNERLESS_BYTES = MIB
# Python's own allocator only counts its blocks, each of which has at most this size.
_BLOCKS, _LARGEST_BLOCK_BYTES = "python_blocks", 512
_CENSUS_TIMEOUT_S = 120.0
_TRACE_COST_S, _LONGEST_TRACE_S = 2.0, 600.0
_MOST_POINTS = 200

# By device and series.
_Key = tuple[str, str]
_Levels = dict[_Key, float]


class _Leak(NamedTuple):
    device: str
    bytes_per_call: float
    explanation: Explanation


def assert_no_leak(
    function: Callable[[], object],
    *,
    calls: int = 200,
    warm_up: int = 5,
    tolerance: int | str = 256,
) -> None:
    """Call `function` again and again, and raise AssertionError if memory never stops growing.

    The error names the holder and its line. Growth that ends within `warm_up + calls` calls is no
    leak, and nor is up to `tolerance` a call, in bytes or as "4KiB". If memory is still growing by
    then, it makes up to three quarters as many calls again, to find out why.
    """
    __tracebackhide__ = True
    if not callable(function):
        raise StormlogError("Give assert_no_leak the function itself: assert_no_leak(step).")
    for name, count, least in (("calls", calls, _LEAST_CALLS), ("warm_up", warm_up, 0)):
        if type(count) is not int or count < least:
            raise StormlogError(f"{name} must be a whole number from {least} up, not {count!r}.")
    trial = _Trial(function, 0 if tolerance == 0 else parse_size(str(tolerance)))
    if leaks := _OUTSIDE["assert_no_leak"](function, lambda: trial.run(warm_up, calls)):
        name = getattr(function, "__name__", type(function).__name__)
        raise AssertionError("\n".join(map(printable, _message(name, trial.calls, leaks))))


# A census skips the frames of our files, and this one may be all that refers to `Trainer().step`.
_OUTSIDE: dict[str, Any] = {}
exec(compile("def assert_no_leak(function, run): return run()", "<stormlog>", "exec"), _OUTSIDE)


class _Trial:
    def __init__(self, function: Callable[[], object], tolerance: int) -> None:
        self._function, self._tolerance = function, tolerance
        self.calls = 0
        # The first reading loads the plugins. Their garbage would hide a small leak when it goes.
        read_now(every_plugin=True)
        room = Headroom().on_host()
        self._most_bytes = min(_MOST_GROWTH_BYTES, room.free_bytes // 4 if room else sys.maxsize)

    def run(self, warm_up: int, calls: int) -> list[_Leak]:
        __tracebackhide__ = True
        for _ in range(warm_up):
            self._call()
        # It goes round again only if what stopped the watch was one large, late set-up.
        while (left := warm_up + calls - self.calls) > 0:
            started, first = self.calls, self._settled_levels()
            series, is_cut = self._watch(left, first)
            count = self.calls - started
            if not (rising := {k: v for k, v in series.items() if is_cut or _keeps_rising(v)}):
                break
            last, least = self._settled_levels(), self._tolerance * count / 2
            devices = {k[0] for k in rising if last.get(k, 0) - first.get(k, 0) > least}
            if not devices:
                break
            batch = max(count // (2 * _ROUNDS), 1)
            with only_census(_CENSUS_TIMEOUT_S):
                searcher = new_searcher()
                rates = self._count_rounds(searcher, batch)
                steady = {d: _steady_rate(d, rising, rates, is_cut=is_cut) for d in devices}
                leaks = self._blame(searcher, steady, batch)
            if leaks or max(steady.values()) * count > self._most_bytes / 2:
                return leaks
        return []

    def _call(self) -> None:
        __tracebackhide__ = True
        result = self._function()
        self.calls += 1
        if is_not_yet_run(result):
            # Python would warn of it.
            if inspect.iscoroutine(result):
                result.close()
            raise StormlogError(
                f"The function returned a {type(result).__name__} that nothing runs. Give one that"
                " does the work, such as lambda: asyncio.run(step()) or lambda: list(steps())."
            )

    def _levels(self) -> _Levels:
        readings = read_now(every_plugin=True)
        found = levels_in(readings, series_names.ANONYMOUS)
        levels = {
            (d, series_names.RSS if d == HOST else series_names.ALLOCATED): v
            for d, v in found.items()
        }
        levels[HOST, _BLOCKS] = sys.getallocatedblocks() * _LARGEST_BLOCK_BYTES
        if writable := readings.get(Series(series_names.WRITABLE)):
            levels[HOST, series_names.WRITABLE] = writable
        if heap := read_heap():
            levels[HOST, series_names.HEAP_USED] = heap.used_bytes
        return levels

    def _settled_levels(self, generation: int = 2) -> _Levels:
        gc.collect(generation)
        release_free_heap()
        return self._levels()

    def _watch(self, calls: int, first: _Levels) -> tuple[dict[_Key, Sequence[float]], bool]:
        """The levels after each call, and whether they grew so much that it had to stop."""
        __tracebackhide__ = True

        def is_too_much(levels: _Levels) -> bool:
            rises = (v - first.get(k, 0) for k, v in levels.items() if k[1] != _BLOCKS)
            return max(rises) > self._most_bytes

        series: dict[_Key, array[float]] = defaultdict(lambda: array("d"))
        is_cut, end = False, self.calls + calls
        while self.calls < end and not is_cut:
            self._call()
            if is_too_much(levels := self._levels()):
                is_cut = is_too_much(levels := self._settled_levels())
            for key, level in levels.items():
                series[key].append(level)
        return dict(series), is_cut

    def _count_rounds(self, searcher: Searcher, batch: int) -> _Levels:
        """Take a census after each of a few batches of calls, and return what a call added."""
        __tracebackhide__ = True
        self._take_census(searcher)
        rates: _Levels = defaultdict(float)
        for _ in range(_ROUNDS):
            # Each round is read by itself, since a census takes memory too.
            before = self._settled_levels(generation=1)
            for _ in range(batch):
                self._call()
            for key, level in self._settled_levels().items():
                rates[key] += (level - before.get(key, level)) / (batch * _ROUNDS)
            self._take_census(searcher)
        return rates

    def _take_census(self, searcher: Searcher) -> None:
        # Without any, the process's figures decide alone.
        if not IS_FREE_THREADED:
            searcher.take(clock=self.calls)

    def _blame(self, searcher: Searcher, steady: dict[str, float], batch: int) -> list[_Leak]:
        __tracebackhide__ = True
        least_ownerless = max(self._tolerance, _LEAST_OWNERLESS_BYTES / (2 * _ROUNDS * batch))
        blamed: dict[object, tuple[str, Group]] = {}
        leaks = []
        # The host is last, where the objects that stand for an accelerator's arrays grow too.
        for device in sorted(steady, key=lambda name: (name == HOST, name)):
            leaking, harmless = growing_holders(searcher, device)
            unexplained = steady[device] - 2 * _rate(leaking + harmless, device)
            if _rate(leaking, device) > self._tolerance:
                leaking = [
                    group
                    for group in leaking[:_MOST_TOLD]
                    if is_sure(searcher, group, device) or group.rate(device) > least_ownerless
                ]
            if (rate := _rate(leaking, device)) > self._tolerance:
                for group in leaking:
                    if group.rate(device) >= 0.1 * rate:
                        blamed.setdefault(group.key, (device, group))
            elif not blamed and unexplained > least_ownerless:
                leaks.append(_Leak(device, steady[device], without_holder(searcher, device)))
        groups = [group for _, group in blamed.values()]
        calls = repeat(self._call, 2 * batch)
        searcher.facts.find_lines(groups, calls, _TRACE_COST_S, _LONGEST_TRACE_S)
        for device, group in blamed.values():
            searcher.facts.read_source(group)
            gain = searcher.facts.gain(group, device, group.span_s)
            leaks.append(_Leak(device, gain.bytes / group.span_s, of_gain(gain)))
        return leaks


def _rate(groups: list[Group], device: str) -> float:
    """With an estimate for what a framework keeps beside each array. It is not for telling."""
    return sum(group.rate(device) for group in groups)


def _keeps_rising(levels: Sequence[float]) -> bool:
    """By its lows, which a temporary or a buffer that is emptied now and then does not lift."""
    half, last = len(levels) // 2, len(levels) * 3 // 4
    if len(levels) < 4:
        return False
    return min(levels[:half]) < min(levels[half:last]) < min(levels[last:])


def _steady_rate(
    device: str, rising: dict[_Key, Sequence[float]], rates: _Levels, *, is_cut: bool
) -> float:
    """What a call adds to the device, if the growth was steady and went on in the last rounds."""
    found = [0.0]
    least = {series_names.HEAP_USED: 0, series_names.ALLOCATED: 0, series_names.RSS: LEAST_BYTES}
    # There the allocator reserves address space far ahead, so only its count of blocks rises.
    gains_objects = IS_FREE_THREADED and rates.get((HOST, _BLOCKS), 0) > _LARGEST_BLOCK_BYTES / 2
    for name, least_bytes in least.items():
        levels, rate = rising.get((device, name)), rates.get((device, name), 0)
        others = (
            rates.get((HOST, other)) for other in (series_names.WRITABLE, series_names.HEAP_USED)
        )
        only_fills = name == series_names.RSS and allocates_nothing(rate, *others)
        if not levels or (only_fills and not gains_objects):
            continue
        step = -(-len(levels) // _MOST_POINTS)
        starts = range(0, len(levels), step)
        lows = [min(levels[start : start + step]) - min(levels) for start in starts]
        growth = find_growth(starts, lows, least_s=len(levels) / 4, least_bytes=least_bytes or 1)
        if is_cut or (growth and rate > growth.bytes_per_s / 2):
            found.append(rate)
    return max(found)


def _message(name: str, calls: int, leaks: list[_Leak]) -> Iterator[str]:
    yield f"{name} leaks: memory was still growing after {counted(calls, 'call')}"
    for device, bytes_per_call, found in leaks:
        # An autograd node or a native object has a size that Python cannot see.
        is_hidden = found.gain and (found.gain.graph_nodes > 0 or found.gain.opaque_objects > 0)
        amount = f"{'at least ' * bool(is_hidden)}{size(bytes_per_call)} a call"
        place = found.location
        rows = {
            "leak": f"{amount} on {device}" if bytes_per_call >= 1 else f"on {device}",
            "held by": found.holder,
            "grows at": place and f"{place}   {place.source or ''}",
            "why": found.why,
            "fix": found.full_advice(Advisor()),
        }
        yield ""
        yield from (f"{label:<9} {value}" for label, value in rows.items() if value)
