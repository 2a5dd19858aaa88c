"""A model of PyTorch's caching allocator for CUDA, which keeps addresses and no memory."""

import bisect
import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

import attrs

from stormlog.torch._estimate.allocator_settings import MIB, AllocatorSettings

_UNIT = 512
_MOST_SMALL, _SMALL_SEGMENT = MIB, 2 * MIB
# From this size on a request gets a segment of its own, in whole pages.
_LEAST_ALONE, _PAGE = 10 * MIB, 2 * MIB
# Each segment starts at a multiple of this, and an expandable one may grow to it.
_ADDRESS_SPACE = 2**60


class Full(Exception):
    """The request does not fit, even with the cache given back."""


class _State(enum.Enum):
    USED = enum.auto()
    CACHED = enum.auto()
    # The addresses of an expandable segment that have no memory behind them.
    UNMAPPED = enum.auto()


@attrs.define(eq=False)
class Span:
    """A stretch of a segment."""

    pool: "_Pool"
    address: int
    size: int
    state: _State
    before: "Span | None" = None
    after: "Span | None" = None


class _Pool:
    """The unused spans that serve one stream's small requests, or its large ones."""

    def __init__(self) -> None:
        self.spans: dict[_State, list[Span]] = {_State.CACHED: [], _State.UNMAPPED: []}

    def first_of(self, size: int) -> int:
        """The index of the smallest cached span that is this large."""
        return bisect.bisect_left(self.spans[_State.CACHED], (size, 0), key=_rank)

    def take(self, span: Span) -> Span:
        spans = self.spans[span.state]
        del spans[bisect.bisect_left(spans, _rank(span), key=_rank)]
        span.state = _State.USED
        return span

    def put(self, span: Span, state: _State) -> Span:
        """Merge the span with its neighbours in that state."""
        if span.before and span.before.state is state:
            span = _join(self.take(span.before), span)
        if span.after and span.after.state is state:
            _join(span, self.take(span.after))
        span.state = state
        bisect.insort(self.spans[state], span, key=_rank)
        return span

    def trim(self, span: Span, size: int, state: _State) -> Span:
        """Keep so much of a taken span, and put back the rest."""
        if size < span.size:
            self.put(_cut(span, size), state)
        return span


class Allocator:
    def __init__(self, settings: AllocatorSettings, capacity_bytes: float = math.inf) -> None:
        self.reserved_bytes = self.peak_bytes = 0
        self._settings, self._capacity_bytes = settings, capacity_bytes
        self._pools: defaultdict[tuple[Hashable, bool], _Pool] = defaultdict(_Pool)
        self._addresses = itertools.count(0, _ADDRESS_SPACE)

    def allocate(self, size: int, stream: Hashable = None) -> Span:
        size = self._rounded(size)
        is_small = size <= _MOST_SMALL
        pool = self._pools[stream, is_small]
        span = self._best_fit(pool, size) or self._new(pool, size, is_small)
        is_worth_splitting = size < self._settings.max_split and span.size - size > _MOST_SMALL
        if is_small or self._settings.expandable or is_worth_splitting:
            pool.trim(span, size, _State.CACHED)
        return span

    def free(self, span: Span) -> None:
        span.pool.put(span, _State.CACHED)

    def empty_cache(self) -> None:
        for (_, is_small), pool in self._pools.items():
            for span in list(pool.spans[_State.CACHED]):
                if self._settings.expandable:
                    self._unmap(span, self._page(is_small))
                elif not (span.before or span.after):
                    self._release(span)

    def _rounded(self, size: int) -> int:
        divisions = self._settings.divisions(size)
        if divisions > 1 and size > _UNIT * divisions:
            return _round_up(size, 2 ** (size.bit_length() - 1) // divisions)
        return _round_up(size, _UNIT)

    def _best_fit(self, pool: _Pool, size: int) -> Span | None:
        cached, index = pool.spans[_State.CACHED], pool.first_of(size)
        if index == len(cached):
            return None
        # A span that can still grow counts as large as it could become.
        while index + 1 < len(cached) and _reach(cached[index + 1]) < _reach(cached[index]):
            index += 1
        most = self._settings.max_split
        too_large = most if size < most else size + self._settings.max_unsplit_waste
        return pool.take(cached[index]) if cached[index].size < too_large else None

    def _new(self, pool: _Pool, size: int, is_small: bool) -> Span:
        try:
            return self._reserve(pool, size, is_small)
        except Full:
            if self._release_oversized(pool, size):
                try:
                    return self._reserve(pool, size, is_small)
                except Full:
                    pass
            self.empty_cache()
            return self._reserve(pool, size, is_small)

    def _reserve(self, pool: _Pool, size: int, is_small: bool) -> Span:
        if self._settings.expandable:
            return self._expand(pool, size, self._page(is_small))
        size = self._page(is_small) if size < _LEAST_ALONE else _round_up(size, _PAGE)
        self._count(size)
        return Span(pool, next(self._addresses), size, _State.USED)

    def _page(self, is_small: bool) -> int:
        return _SMALL_SEGMENT if is_small else self._settings.large_segment

    def _count(self, size: int) -> None:
        if self.reserved_bytes + size > self._capacity_bytes:
            raise Full
        self.reserved_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.reserved_bytes)

    def _release(self, span: Span) -> None:
        self.reserved_bytes -= span.pool.take(span).size

    def _release_oversized(self, pool: _Pool, size: int) -> bool:
        """Give back spans that `max_split_size_mb` kept whole, and say whether they are enough."""
        if self._settings.expandable:
            return False
        cached, wanted = pool.spans[_State.CACHED], max(size, self._settings.max_split)
        if (index := pool.first_of(wanted)) < len(cached):
            self._release(cached[index])
            return True
        while wanted > 0 and cached and cached[-1].size >= self._settings.max_split:
            wanted -= cached[-1].size
            self._release(cached[-1])
        return wanted <= 0

    def _expand(self, pool: _Pool, size: int, page: int) -> Span:
        """Map pages at the lowest address from which enough is unused."""
        unmapped = pool.spans[_State.UNMAPPED]
        if not unmapped:
            pool.put(
                Span(pool, next(self._addresses), _ADDRESS_SPACE, _State.USED), _State.UNMAPPED
            )
        starts = (
            gap.before if gap.before and gap.before.state is _State.CACHED else gap
            for gap in unmapped
        )
        span = next(at for at in starts if sum(each.size for each in _unused_from(at)) >= size)
        while span.state is _State.UNMAPPED or span.size < size:
            gap = next(each for each in _unused_from(span) if each.state is _State.UNMAPPED)
            mapped = min(gap.size, _round_up(span.address + size - gap.address, page))
            self._count(mapped)
            span = pool.put(pool.trim(pool.take(gap), mapped, _State.UNMAPPED), _State.CACHED)
        return pool.take(span)

    def _unmap(self, span: Span, page: int) -> None:
        head = -(span.address % _ADDRESS_SPACE) % page
        if (size := (span.size - head) // page * page) > 0:
            pool = span.pool
            pages = _cut(pool.take(span), head) if head else pool.take(span)
            pool.put(pool.trim(pages, size, _State.CACHED), _State.UNMAPPED)
            if head:
                pool.put(span, _State.CACHED)
            self.reserved_bytes -= size


def _rank(span: Span) -> tuple[int, int]:
    return span.size if span.state is _State.CACHED else 0, span.address


def _reach(span: Span) -> int:
    can_grow = span.after and span.after.state is _State.UNMAPPED
    return span.size + (span.after.size if span.after and can_grow else 0)


def _unused_from(span: Span | None) -> Iterator[Span]:
    while span and span.state is not _State.USED:
        yield span
        span = span.after


def _cut(span: Span, size: int) -> Span:
    """Shorten the span to `size`, and return what follows."""
    rest = Span(span.pool, span.address + size, span.size - size, span.state, span, span.after)
    if span.after:
        span.after.before = rest
    span.size, span.after = size, rest
    return rest


def _join(first: Span, second: Span) -> Span:
    first.size, first.after = first.size + second.size, second.after
    if second.after:
        second.after.before = first
    return first


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit
