"""Put each cause of growth into words: why the memory stays, and what to change."""

from collections.abc import Sequence
from typing import Any

import attrs

from stormlog._analysis.advice import Advisor
from stormlog._base.text import counted, size
from stormlog._model.events import Accumulation, Compilation
from stormlog._model.inventory import bound_words
from stormlog._model.observations import Gain, Holder, Search
from stormlog._model.records import Location

_QUEUES = ("deque", "Queue", "SimpleQueue")
_CACHES = ("dict", "OrderedDict", "defaultdict", "_lru_cache_wrapper")
_KEEP_NUMBERS = (
    "Clear it when it has been used, bound it with collections.deque(maxlen=...), or keep only the"
    " numbers that you need and not the arrays."
)
_FIND_IT = "Look for a list, dict or running total that gains something at every step."


@attrs.frozen(kw_only=True)
class Explanation:
    cause: str
    why: str
    advice: str
    holder: str | None = None
    location: Location | None = None
    subject: str | None = None
    gain: Gain | None = None
    # How much more it can take at most, if it cannot grow for ever.
    most_bytes: float | None = None
    evidence: dict[str, Any] = attrs.field(factory=dict)
    # The package of the arrays that the advice is about. Its plugin may have more to say.
    package: str | None = None

    def full_advice(self, advisor: Advisor) -> str:
        is_unnamed = self.gain and self.holder is None and self.cause in ("container", "native")
        own = advisor.on("unnamed_holder" if is_unnamed else self.cause, self.package)
        # The arrays do not show whose graph or native code it is.
        is_anyones = self.cause in ("autograd_graph", "native")
        is_anyones |= self.cause == "view" and self.package is None
        if is_anyones and not (own or is_unnamed or self.subject):
            own = advisor.of_all_frameworks(self.cause)
        return " ".join([self.advice, *own])


def of_gain(gain: Gain) -> Explanation:
    holder, package = gain.holder, gain.holder.array_package
    if holder.garbage:
        cause, (why, advice) = "reference_cycle", _cycle(holder)
    elif is_graph(gain):
        cause, (why, advice) = "autograd_graph", _graph(holder)
    elif 2 * holder.array_bytes > holder.bytes and 2 * holder.visible_bytes <= holder.array_bytes:
        cause, (why, advice) = "view", _view(holder)
    elif holder.name is None:
        cause, (why, advice) = "container" if holder.items else "native", _unnamed(holder)
    else:
        cause, why, advice = "container", _contents(holder, gain), _container_advice(holder, gain)
        package = package if advice == _KEEP_NUMBERS else None
    return Explanation(
        cause=cause,
        why=why,
        advice=advice,
        holder=holder.name,
        location=gain.location,
        gain=gain,
        most_bytes=gain.most_bytes if cause == "container" else None,
        package=package,
    )


def is_graph(gain: Gain) -> bool:
    """Whether it is the graphs that cost, and not the tensors that they hang on."""
    holder = gain.holder
    # A node takes a few hundred bytes of its own, even after a backward pass.
    return (
        gain.graph_nodes > 0 and holder.saved_bytes + 256 * holder.graph_nodes > holder.array_bytes
    )


def _at_least(holder: Holder) -> str:
    return "at least " if holder.partial else ""


def _cycle(holder: Holder) -> tuple[str, str]:
    what = f"{_at_least(holder)}{counted(holder.items or 0, f'{holder.item_type} object')}"
    return (
        f"{what} that nothing uses any more, with {size(holder.bytes)}, refer to each other and so"
        " wait for the garbage collector",
        "Break the cycle: a stored bound method, a link back to a parent or a kept exception can"
        " be a weakref, or be cleared after use. Or call gc.collect() every few steps.",
    )


def _graph(holder: Holder) -> tuple[str, str]:
    what = f"one autograd graph, of {_at_least(holder)}{counted(holder.graph_nodes, 'node')}"
    if holder.graphs > 2:
        what = f"{_at_least(holder)}{counted(holder.graphs, 'autograd graph')}"
    saved = f", with {size(holder.saved_bytes)} saved for backward" if holder.saved_bytes else ""
    return f"it keeps {what}{saved}", "Keep the value without its graph."


def _view(holder: Holder) -> tuple[str, str]:
    return (
        f"{counted(holder.arrays, 'array')} in it show {size(holder.visible_bytes)}, but they are"
        f" views that keep {size(holder.array_bytes)} alive",
        "Keep a copy of the slice instead.",
    )


def _unnamed(holder: Holder) -> tuple[str, str]:
    arrays = f", with {counted(holder.arrays, 'array')}," if holder.arrays else ""
    advice = "Reduce each result before the next, rather than collecting them all first."
    return (
        f"{size(holder.bytes)}{arrays} belong to no variable of yours: an unfinished"
        " comprehension or call holds them, or a library does",
        advice,
    )


def _contents(holder: Holder, gain: Gain) -> str:
    amount = f"{bound_words(holder)}{size(holder.bytes)}"
    if holder.arrays > 1:
        amount += f" in {counted(holder.arrays, 'array')}"
    if gain.opaque_objects > 0:
        opaque = counted(holder.opaque_objects, f"native {holder.opaque_type} object")
        amount += f", and {opaque} whose size Python cannot see"
    if holder.items is None or gain.items <= 0:
        return f"this {holder.type} keeps getting larger, and held {amount} when last counted"
    kind = "cache" if holder.type == "_lru_cache_wrapper" else holder.type
    items = counted(holder.items, "item") + (f" ({holder.item_type})" if holder.item_type else "")
    limit = f"; it stops at {holder.most_items:,} items" if holder.most_items else ""
    return f"this {kind} keeps gaining items: {items} when last counted, with {amount}{limit}"


def _container_advice(holder: Holder, gain: Gain) -> str:
    name, item = holder.name or "", holder.item_type or ""
    if holder.most_items:
        return "If that is more than you meant, lower its limit."
    if holder.type == "_lru_cache_wrapper":
        return "Give the cache a limit, functools.lru_cache(maxsize=...), or take it off."
    if name in ("Out", "_oh"):
        return (
            "The notebook keeps each cell's last value. End cells with ; and to let go of the"
            " values so far, run %load_ext stormlog, then %stormlog free."
        )
    if "_hooks" in name.rpartition(".")[2]:
        return "Register the hook once, or keep its handle and call handle.remove() after use."
    if item.endswith(("Error", "Exception")):
        return (
            "An exception keeps every variable of the frames that it passed through. Keep"
            " str(error) or traceback.format_exc() instead."
        )
    if holder.type in _QUEUES:
        return (
            "It fills faster than it is emptied. Give it a limit: maxsize for a Queue, or maxlen."
        )
    if holder.items is None:
        return "Stop extending it at each step: keep a running summary, or write the parts to disk."
    if holder.type in _CACHES and gain.items > 0:
        return (
            "Give it a limit, as functools.lru_cache(maxsize=...) has, or remove each entry once it"
            " has been used. Keep only the part of an entry that you need."
        )
    if holder.arrays:
        return _KEEP_NUMBERS
    return "Write the items out and clear it now and then, or use collections.deque(maxlen=...)."


def of_retention(free_bytes: float, survivor: Gain | None) -> Explanation:
    why = f"{size(free_bytes)} of the C heap is free, but glibc cannot give that back or reuse it"
    advice = "Start the job with MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc or tcmalloc."
    if survivor and survivor.holder.name:
        arrays = counted(survivor.holder.arrays, "small array")
        why += f" while small blocks stay in between, such as this holder's {arrays}"
        advice = f"Keep Python numbers, with .item(), instead of small arrays. Or: {advice}"
    return Explanation(
        cause="allocator_retention",
        why=why,
        advice=advice,
        holder=survivor.holder.name if survivor else None,
        location=survivor.location if survivor else None,
        gain=survivor,
        evidence={"heap_free_bytes": int(free_bytes)},
    )


def of_first_writes(most_bytes: float) -> Explanation:
    return Explanation(
        cause="unknown",
        why="nothing new is allocated: the pages of a block that exists, such as a preallocated"
        " buffer, become resident as they are first written",
        advice="Make sure that the whole block fits. `stormlog inspect PID` lists the largest.",
        most_bytes=most_bytes,
    )


def of_copy_on_write(largest: Holder | None) -> Explanation:
    why = (
        "the worker allocates nothing, but reading a Python object writes its reference count, so"
        " each page that it shared with its parent is copied"
    )
    if largest and largest.items:
        why += f"; the parent's longest container is {largest.name}, with {largest.items:,} items"
    return Explanation(
        cause="copy_on_write",
        why=why,
        advice="Keep the data set in a few large objects, not in a list or dict of small ones: a"
        " NumPy array (not of dtype object), a tensor, an Arrow table, or bytes with offsets.",
    )


def of_compilations(compilations: Sequence[Compilation]) -> Explanation:
    last = compilations[-1]
    return Explanation(
        cause="native",
        why=f"{last.subject} was compiled {len(compilations):,} times, and each program is kept",
        advice=last.advice or f"Stop {last.subject} from being compiled again at each call.",
        subject=last.subject,
        location=last.location,
    )


def of_accumulations(events: Sequence[Accumulation], holder: Holder | None) -> Explanation:
    last = events[-1]
    why = f"the job made {counted(len(events), last.what)} meanwhile, and their memory stays"
    if last.fills_itself:
        why = f"the job has a {last.what}, which fills outside Python, and no Python object grows"
    return Explanation(
        cause="native",
        why=why,
        advice=last.advice,
        subject=last.what,
        holder=holder.name if holder else None,
        location=last.location,
    )


def of_native_code(search: Search) -> Explanation:
    general = (
        "Check that whatever an extension or ctypes allocates is freed or closed. If input shapes"
        " vary, a library may be caching something for each."
    )
    return Explanation(
        cause="native",
        why="no variable or container grows by this much, so native code holds it",
        advice=" ".join([general, *search.native_advice]),
    )


def of_a_file() -> Explanation:
    return Explanation(
        cause="unknown",
        why="the file shows that memory grows, but not which variable holds it",
        advice=f"{_FIND_IT} `stormlog run` names the holder and its line.",
    )


def of_unknown(
    search: Search | None, stopped: str | None, *, had_recorder: bool, large: Sequence[Gain] = ()
) -> Explanation:
    """`large` are the gains that account for a good part of the growth, though not for enough."""
    if not had_recorder:
        why = "it was watched from outside only, so what holds the memory is unknown"
        advice = "Run it under `stormlog run`, in a Python that has Stormlog, to name the holder."
        return Explanation(cause="unknown", why=why, advice=advice)
    if stopped and "free-threaded" in stopped:
        advice = f"{_FIND_IT} Run it on a Python that has the GIL, to name the holder."
        return Explanation(cause="unknown", why=f"the holder is unknown: {stopped}", advice=advice)
    facts = []
    if search and search.is_complete:
        facts.append("none of the variables that were searched grows by this much")
    elif search:
        since = f", since {search.no_copy}" if search.no_copy else ""
        facts.append(f"not every object could be measured{since}")
        large = search.gains
    candidate = next((gain for gain in large if gain.holder.name and gain.items > 0), None)
    if candidate:
        gained = counted(candidate.items, "item")
        facts.append(f"the best candidate is this {candidate.holder.type}, which gained {gained}")
    if stopped:
        facts.append(f"the search for the holder stopped, since {stopped}")
    return Explanation(
        cause="unknown",
        why="; ".join(facts) or "the search for the holder did not finish, or was switched off",
        advice=f"{_FIND_IT} `stormlog inspect PID` lists the largest holders of a running job.",
        holder=candidate.holder.name if candidate else None,
        location=candidate.location if candidate else None,
    )
