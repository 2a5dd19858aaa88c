"""What the escalation saw inside the job. These are observations: analyzers draw the verdicts."""

import re
from collections.abc import Sequence

import attrs

from stormlog._model.events import Event, Raised
from stormlog._model.peak import PeakPart
from stormlog._model.records import HOST, Library, Location

# Of the growth. The job is slower while it is traced, and small blocks take more than their size.
_LEAST_SHARE, _MOST_TIMES = 0.1, 4
_LEAST_LOST = 0.1
_KEY_VALUE_CACHE = re.compile(
    r"past_key_values|\bpast\b|kv_?cache|\b(k|v|key|value)_cache|cache_[kv]\b|\]\.(keys|values)\b"
)


@attrs.frozen(kw_only=True)
class Holder:
    """A name in the program, and what is reachable from it and from no shorter name."""

    # None for objects that no name leads to.
    name: str | None
    type: str
    # The name begins with one of the user's variables, not a library's.
    is_users: bool = True
    bytes: int
    # A container's length, the class of its newest item, and the length that it cannot pass.
    items: int | None = None
    item_type: str | None = None
    most_items: int | None = None
    # Not all of it was measured, so the true figures are higher.
    partial: bool = False
    # Some of its arrays may share memory unseen, so the true figures may be lower.
    upper_bound: bool = False
    arrays: int = 0
    array_bytes: int = 0
    # The part of `array_bytes` that the arrays show. The rest is pinned through views.
    visible_bytes: int = 0
    # The package of one of them, such as "torch".
    array_package: str | None = None
    graphs: int = 0
    graph_nodes: int = 0
    # Held by those graphs alone.
    saved_bytes: int = 0
    # Objects of native classes, whose size Python cannot see.
    opaque_objects: int = 0
    opaque_type: str | None = None
    # Nothing but reference cycles keeps it alive.
    garbage: bool = False
    # The `what` of the Accumulation that it is.
    native: str | None = None
    # If its items are tasks or threads that have not ended, where most of them wait.
    waits_at: Location | None = None


@attrs.frozen(kw_only=True)
class Keeper:
    """A library's code that adds to a holder, and what its source shows of ways to stop that."""

    library: Library
    function: str | None = None
    # It is a module of Python's own.
    is_standard: bool = False
    # The argument on which that code depends, as "keep=False" or "keep", and the call that has it.
    setting: tuple[str, str] | None = None
    # The functions that take items out: those that stand beside the one that the job called, and
    # the library's inner ones.
    releases: tuple[str, ...] = ()
    inner_releases: tuple[str, ...] = ()
    # Its source could be read, so what is missing above is not there.
    is_read: bool = False


@attrs.frozen(kw_only=True)
class Gathering:
    """The source shows that a `for` loop fills a holder, and that later code uses it."""

    used_at: Location
    # The call from which the items come, if its name says that it reads them: "read_csv".
    read_by: str | None = None


@attrs.frozen(kw_only=True)
class Gain:
    """How a holder changed between the first and the last of a few censuses."""

    holder: Holder
    # For a partial holder, its new items times the size of those that were measured.
    bytes: int
    items: int = 0
    arrays: int = 0
    graph_nodes: int = 0
    opaque_objects: int = 0
    # The line at which it was seen to grow.
    location: Location | None = None
    # The one that keeps it, or else the one whose objects it holds.
    library: Library | None = None
    keeper: Keeper | None = None
    # The method with a name like `reset` of a library's object that has it: "metric.reset()".
    resetter: str | None = None
    gathering: Gathering | None = None

    @property
    def most_bytes(self) -> float | None:
        """The holder's size when it is full, if its length has a limit."""
        limit = self.holder.most_items
        return limit * self.bytes / self.items if limit and self.items > 0 else None


def key_value_caches(gains: Sequence[Gain]) -> list[Gain]:
    """The same few arrays get longer with each token. Caches that pile up would add arrays.

    If one has such a name, so do the rest, which a loop's variable may have led to.
    """
    longer = [g for g in gains if g.holder.arrays and not (g.arrays or g.graph_nodes > 0)]
    return longer if any(_KEY_VALUE_CACHE.search(g.holder.name or "") for g in longer) else []


@attrs.frozen(kw_only=True)
class Search(Event):
    """Memory kept growing on `device`, so censuses taken over `span_s` were compared."""

    kind = "search"

    device: str
    span_s: float = 0.0
    # Largest first.
    gains: tuple[Gain, ...] = ()
    natives: tuple[Holder, ...] = ()
    # Beside the user's globals and all locals, it covered garbage and every other container.
    is_wide: bool = False
    # No limit cut the walk short.
    is_complete: bool = False
    # Why it had no copy of the process, and could only pause the running job briefly.
    no_copy: str | None = None
    # How fast the interpreter's count of small allocations rose meanwhile.
    python_blocks_per_s: float = 0.0
    # Why the search could not go on.
    stopped: str | None = None


@attrs.frozen(kw_only=True)
class UnfreedSite:
    """What one line allocated through one library, again and again, and did not free."""

    # As far as it is in RAM.
    bytes: int
    blocks: int
    location: Location | None = None
    library: Library | None = None
    # The native calls that made most of it, innermost first. Python's own are left out.
    calls: tuple[str, ...] = ()
    # The share of it to which nothing in the process points. None if that was not searched.
    lost: float | None = None
    # The name of the shared library with the innermost of those calls.
    file: str | None = None
    # The blocks are Python's objects, or their data.
    has_objects: bool = False

    @property
    def is_lost(self) -> bool:
        """Old pointers in freed memory lead to many lost blocks, but a kept one always has one."""
        return (self.lost or 0) >= _LEAST_LOST


@attrs.frozen(kw_only=True)
class Unfreed(Event):
    """The host's allocations were traced for `span_s`, and these outlived as long again."""

    kind = "unfreed"

    span_s: float = 0.0
    # Largest first.
    sites: tuple[UnfreedSite, ...] = ()
    # For a bug report: "Python 3.11.2 on Linux x86_64".
    platform: str = ""
    # Why there was no trace.
    stopped: str | None = None

    def cause_of(self, bytes_per_s: float, *, is_stranded: bool) -> UnfreedSite | None:
        """The site that keeps about so much. Far more is a slow step's working memory.

        If the growth `is_stranded` free heap, a few small blocks can account for it.
        """
        expected = bytes_per_s * self.span_s
        fitting = (
            site
            for site in self.sites
            if is_stranded or site.bytes >= _LEAST_SHARE * expected
            if site.is_lost or site.bytes <= _MOST_TIMES * expected
        )
        return max(fitting, key=lambda site: (site.is_lost, site.bytes), default=None)


@attrs.frozen(kw_only=True)
class DeviceContents:
    """What fills one device."""

    device: str
    # The allocator's figure, or the process's resident memory, as the census began.
    used_bytes: int | None
    # The arrays' bytes by role.
    roles: dict[str, int]
    holders: tuple[Holder, ...]
    # On the host, the container with the most items, if it has very many.
    longest: Holder | None = None
    # A limit kept some objects from being measured.
    partial: bool = False
    # Some arrays may share memory unseen.
    upper_bound: bool = False
    # The largest of its parts. The first release did not store them.
    parts: tuple[PeakPart, ...] = ()
    # For each, the `origin_key` of the trace's part in whose memory it lay, or 0.
    traced_as: tuple[int, ...] = ()


@attrs.frozen(kw_only=True)
class Census(Event):
    """The process's arrays, at a new high or on request."""

    kind = "census"

    devices: tuple[DeviceContents, ...]
    # How long before `time_s` the process was as it describes.
    ago_s: float = 0.0
    # Of the arrays in the user's variables.
    shapes: dict[str, tuple[int, ...]] = attrs.field(factory=dict, hash=False)

    @property
    def host_array_bytes(self) -> int:
        return sum(sum(each.roles.values()) for each in self.devices if each.device == HOST)


@attrs.frozen(kw_only=True)
class Unused(Event):
    """No line after `last_use` names these variables, and nothing else leads to so many bytes."""

    kind = "unused"

    variables: tuple[str, ...]
    # As it follows a holder's name: " in main()".
    scope: str
    last_use: Location
    # Where that statement ends, or the loop or the branch around it.
    done_line: int
    # Each census measures them a little differently, and one is enough.
    bytes: dict[str, int] = attrs.field(eq=False)


@attrs.frozen(kw_only=True)
class Forecast(Event):
    """At the rate of the time, `device` would have reached `limit` after `full_in_s`."""

    kind = "forecast"

    device: str
    limit: str
    free_bytes: int
    bytes_per_s: float
    full_in_s: float
    step: int | None = None


@attrs.frozen(kw_only=True)
class OutOfMemory(Event):
    """An error that may be for lack of memory, with the process as it was then."""

    kind = "out_of_memory"

    error: Raised
    caught: bool
    # With those just before it that were not stored.
    count: int = 1
    rss_bytes: int | None = None
    virtual_bytes: int | None = None
    address_space_limit_bytes: int | None = None
    devices: tuple[DeviceContents, ...] = ()
    # Why a census that was tried gave nothing.
    no_census: str | None = None
    # What the collectors kept, relative to the recording's folder.
    files: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class NewHigh(Event):
    """The line at a new high of the host's memory. Only the first release wrote these."""

    kind = "new_high"

    location: Location
