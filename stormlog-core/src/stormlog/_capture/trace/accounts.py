"""What a process's resident memory is made of, by the site that made each part."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import attrs

from stormlog._base.text import MIB
from stormlog._capture.trace.blocks import Blocks
from stormlog._capture.trace.credits import Credits, by_site
from stormlog._capture.trace.lines import LineShares
from stormlog._capture.trace.sites import IMPORTS, UNKNOWN, Site
from stormlog._model.peak import PeakPart
from stormlog._process.budget import Budget
from stormlog._process.host.heap import read_heap
from stormlog._process.host.levels import Resident, resident_now
from stormlog._process.host.pages import LARGE_BYTES, STRETCH_BYTES, Layout, Layouts, Span, count

# Memory must have moved by this much, and this share of its level, for another look at the pages.
_LEAST_LOOK_BYTES, _LEAST_LOOK_SHARE = 4 * MIB, 1 / 192
_PLAIN_RISES, _MOST_RECENT = 16, 64


class Accounts:
    def __init__(self, level: Resident, first: Site) -> None:
        self.level, self.lines = level, LineShares()
        self.own, self.blocks = Credits(UNKNOWN), Blocks()
        self.own.move_to(level.own_bytes, first)
        # Mapped memory is code, or lies in a mapping of data. Those are the site's that made them.
        self._code_bytes = level.mapped_bytes
        self.mappings: dict[Span, Site] = {}
        self._copied: dict[Span, int] = {}
        # The latest site of each activity.
        self.busy: dict[str | None, Site] = {}
        # The latest site, and the latest that was no import.
        self._site = self._last_own = first
        self._layouts = Layouts()
        # Since the last look at the pages.
        self._moved_bytes = self._fallen_bytes = 0
        self._recent: set[Site] = set()
        self.looks = self.freed_bytes = self._missing_bytes = 0
        self._for_the_heap = Budget(initial_s=0.1, share=0.0002)
        if layout := self._layouts.read():
            # Libraries' own variables are in no layout, and can be many.
            self._missing_bytes = self._missing_from(layout)
            self._take_in(layout, first)

    def move_to(
        self, level: Resident, site: Site, means: float, is_still_there: Callable[[], bool]
    ) -> None:
        """`means` is the share of the budget that is left for looks at the pages."""
        before, self.level = self.level, level
        self._moved_bytes += level.distance_from(before)
        self._fallen_bytes += max(before.bytes - level.bytes, 0)
        layout = None
        is_a_block = (
            level.virtual_bytes - before.virtual_bytes >= LARGE_BYTES or self.blocks.waiting
        )
        if means > 0 and self._needs_a_look(means, is_plain=site is self._site and not is_a_block):
            layout, self.looks = self._layouts.read(), self.looks + 1
        self.busy[site.part.activity] = self._site = site
        self._recent = {*(self._recent if len(self._recent) < _MOST_RECENT else ()), site}
        self._last_own = site if site is not IMPORTS else self._last_own
        if layout and not self._is_of_this_moment(layout):
            layout = None
        if site is IMPORTS:
            self._code_bytes += level.mapped_bytes - before.mapped_bytes
        if layout:
            self._take_in(layout, site, is_running=is_still_there())
            self._weigh_the_heap()
        else:
            self.blocks.shrink_to(self._room_for_blocks())
            self.own.move_to(self._anonymous_bytes - self.blocks.bytes, site)

    def _is_of_this_moment(self, layout: Layout) -> bool:
        """The job goes on during a look. Where it has only filled its blocks, the level follows."""
        now, usual_bytes = self.level, self._missing_bytes
        with suppress(OSError):
            now = resident_now()
        rise = max(now.own_bytes - self.level.own_bytes, 0)
        missing_bytes = self._missing_from(layout)
        self._missing_bytes = missing_bytes + rise
        # A block has gone that still counted in the level, which may be the peak.
        if missing_bytes > usual_bytes + LARGE_BYTES:
            return False
        # A new one may be a later line's.
        if now.virtual_bytes >= self.level.virtual_bytes + LARGE_BYTES:
            return rise < LARGE_BYTES
        filled = max(int(sum(layout.blocks.values()) - self._room_for_blocks()), 0)
        self.level = self.level._replace(bytes=self.level.bytes + min(filled, rise))
        return True

    def _missing_from(self, layout: Layout) -> int:
        found = sum(layout.blocks.values()) + sum(layout.data.values())
        return self.level.own_bytes - found - count(layout.resident) * STRETCH_BYTES

    def catch_up(self, own_bytes: int) -> None:
        """For a copy of the process, which is not told what pages of a file it has written to."""
        if layout := self._layouts.read():
            # No sample has seen the line of a large rise.
            site = UNKNOWN if own_bytes > self.level.own_bytes + 2 * LARGE_BYTES else self._site
            if site is UNKNOWN:
                self.level = self.level._replace(bytes=own_bytes + self.level.mapped_bytes)
            self._take_in(layout._replace(data=self._copied), site)

    @property
    def _anonymous_bytes(self) -> int:
        return max(self.level.own_bytes - sum(self._copied.values()), 0)

    def _room_for_blocks(self) -> float:
        return self._anonymous_bytes - self.own.bytes + self.own.since_the_look().total()

    def _needs_a_look(self, means: float, *, is_plain: bool) -> bool:
        """While one site only adds memory, the pages have little to tell."""
        least = max(_LEAST_LOOK_BYTES, _LEAST_LOOK_SHARE * self.level.bytes) / means
        if is_plain and self._fallen_bytes < least:
            return self._site is not IMPORTS and self._moved_bytes > _PLAIN_RISES * least
        return self._moved_bytes > least

    def _weigh_the_heap(self) -> None:
        self.freed_bytes = 0
        if self._for_the_heap.credit_s > 0:
            with self._for_the_heap.spend():
                heap = read_heap()
            # A trimmed heap still counts as free the pages that it has given back.
            room = self.level.own_bytes - heap.used_bytes if heap else 0
            self.freed_bytes = min(heap.free_bytes, room) if heap and room > 0 else 0

    def _take_in(self, layout: Layout, site: Site, *, is_running: bool = True) -> None:
        self._moved_bytes = self._fallen_bytes = 0
        self._copied = layout.data
        self.own.drop_freed(layout.resident)
        recent, self._recent = self._recent, {site}
        risen = Counter({s: size for s, size in self.own.since_the_look().items() if s in recent})
        risen[site] += int(self._anonymous_bytes - self.blocks.bytes - self.own.bytes)
        self.blocks.update(
            layout.blocks, self._room_for_blocks(), site if is_running else None, risen
        )
        self.own.move_to(self._anonymous_bytes - self.blocks.bytes, site)
        self.own.place(layout.resident)
        self.lines.forget_freed(by_site(self.own.all))
        # To map takes no time, and a loader imports as it goes.
        new = {s: self._last_own if s[1] - s[0] >= LARGE_BYTES else site for s in layout.data}
        self.mappings = {span: self.mappings.get(span, maker) for span, maker in new.items()}
        mapped = self.level.mapped_bytes
        self._code_bytes = min(max(self._code_bytes, mapped - self._data_bytes), mapped)

    @property
    def _data_bytes(self) -> int:
        return sum(end - start for start, end in self.mappings) - sum(self._copied.values())

    def by_site(self) -> Counter[Site]:
        return by_site(self.own.all) + self.wholes()

    def wholes(self) -> Counter[Site]:
        """The blocks and the mappings."""
        sizes, mapped, data = Counter[Site](), self.level.mapped_bytes, self._data_bytes
        for block in self.blocks.all.values():
            sizes[block.site] += int(block.bytes)
        resident = min(max(mapped - self._code_bytes, 0), data)
        for (start, end), site in self.mappings.items():
            copied = self._copied.get((start, end), 0)
            sizes[site] += copied + resident * (end - start - copied) // max(data, 1)
        sizes[IMPORTS] += mapped - resident
        return sizes

    def parts(self) -> list[PeakPart]:
        return [
            attrs.evolve(part, bytes=int(share * sizes[site]))
            for sizes, are_whole in ((by_site(self.own.all), False), (self.wholes(), True))
            for site, shares in self.lines.corrected(sizes, are_whole=are_whole).items()
            for part, share in shares
        ]
