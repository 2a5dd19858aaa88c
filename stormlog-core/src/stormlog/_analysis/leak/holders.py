"""Put a growing holder into words: why its memory stays, and what to change."""

import re

import attrs

from stormlog._analysis.leak.explanations import Explanation
from stormlog._base.text import counted, size
from stormlog._model.inventory import bound_words
from stormlog._model.observations import Gain, Gathering, Holder, Keeper
from stormlog._model.origins.packages import as_released

_QUEUES = ("deque", "Queue")
_CACHES = ("dict", "OrderedDict", "defaultdict")
_LRU_CACHE = "_lru_cache_wrapper"
_KEEP_NUMBERS = (
    "Clear it when it has been used, bound it with collections.deque(maxlen=...), or keep only the"
    " numbers that you need and not the arrays."
)


def of_gain(gain: Gain) -> Explanation:
    holder, keeper, package = gain.holder, gain.keeper, gain.holder.array_package
    if holder.garbage:
        cause, (why, advice) = "reference_cycle", _cycle(holder)
    elif holder.waits_at and gain.items > 0:
        cause, (why, advice), package = "container", _waiting(holder), None
    elif is_graph(gain):
        cause, (why, advice) = "autograd_graph", _graph(holder)
    elif 2 * holder.array_bytes > holder.bytes and 2 * holder.visible_bytes <= holder.array_bytes:
        cause, (why, advice) = "view", _view(holder)
    elif holder.name is None and not keeper:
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
        library=gain.library,
        gain=gain,
        most_bytes=gain.most_bytes if cause == "container" else None,
        evidence={"keeper": attrs.asdict(keeper)} if keeper else {},
        package=package,
    )


def as_loading(explanation: Explanation, gathering: Gathering) -> Explanation:
    """For a holder that the program fills on purpose."""
    facts = [f"they come from {gathering.read_by}()"] if gathering.read_by else []
    facts += [f"{gathering.used_at} uses them"] * (gathering.used_at != explanation.location)
    return attrs.evolve(
        explanation,
        why=f"{explanation.why}; {' and '.join(facts)}",
        advice="If it need not all be in memory at once, work on one part at a time.",
        package=None,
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


def _waiting(holder: Holder) -> tuple[str, str]:
    assert holder.waits_at
    what = "thread" if (holder.name or "").startswith("threads") else "task"
    line = f" ({holder.waits_at.source})" if holder.waits_at.source else ""
    ending = "Keep each task, and cancel() it" if what == "task" else "Have each thread return"
    if holder.name == "threads running Timer.run()":
        ending = "Keep each Timer, and cancel() it"
    return (
        f"they start faster than they end: {counted(holder.items or 0, what)} when last counted,"
        f" which keep {size(holder.bytes)} and wait at {holder.waits_at}{line}",
        f"{ending} once its work is no longer needed. If all of them are needed, limit how many are"
        " started at once.",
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
    kind = "cache" if holder.type == _LRU_CACHE else holder.type
    items = counted(holder.items, "item") + (f" ({holder.item_type})" if holder.item_type else "")
    limit = f"; it stops at {holder.most_items:,} items" if holder.most_items else ""
    return f"this {kind} keeps gaining items: {items} when last counted, with {amount}{limit}"


def _container_advice(holder: Holder, gain: Gain) -> str:
    name, item = holder.name or "", holder.item_type or ""
    if "_hooks" in name.rpartition(".")[2]:
        return "Register the hook once, or keep its handle and call handle.remove() after use."
    is_a_queue = holder.type in _QUEUES or name.partition(" ")[0].lower().endswith("queue")
    if gain.keeper and not (is_a_queue and gain.keeper.is_standard):
        return _library_advice(gain, gain.keeper)
    if holder.most_items:
        return "If that is more than you meant, lower its limit."
    if holder.type == _LRU_CACHE:
        return "Give the cache a limit, functools.lru_cache(maxsize=...), or take it off."
    if name in ("Out", "_oh"):
        return (
            "The notebook keeps each cell's last value. End cells with ; and to let go of the"
            " values so far, run %load_ext stormlog, then %stormlog free."
        )
    if item.endswith(("Error", "Exception")):
        return (
            "An exception keeps every variable of the frames that it passed through. Keep"
            " str(error) or traceback.format_exc() instead."
        )
    if is_a_queue:
        return (
            "It fills faster than it is emptied. Wait before you add more, or give it a limit:"
            " maxsize for a Queue, or maxlen."
        )
    if holder.items is None:
        return "Stop extending it at each step: keep a running summary, or write the parts to disk."
    if holder.type in _CACHES and gain.items > 0:
        return (
            "Remove each entry once it has been used, or give it a limit and drop the oldest. Keep"
            " only the part of an entry that you need."
        )
    if holder.arrays:
        return _KEEP_NUMBERS
    return "Write the items out and clear it now and then, or use collections.deque(maxlen=...)."


def _releases(gain: Gain, keeper: Keeper) -> list[str]:
    """As methods of the user's own object, where the user's line shows which that is."""
    cls, _, adder = (keeper.function or "").removesuffix("()").rpartition(".")
    source = (gain.location and gain.location.source) or ""
    called = re.findall(rf"(?<![\w.])(\w[\w.]*)\.{re.escape(adder)}\(", source)
    on_the_way = re.findall(r"(\w+)\.", gain.holder.name or "")
    owner = next((each for each in called if each.rpartition(".")[2] in on_the_way), cls)
    return [re.sub(rf"^{re.escape(cls)}(?=\.\w+\()", owner, each) for each in keeper.releases]


def _library_advice(gain: Gain, keeper: Keeper) -> str:
    holder = gain.holder
    library, (argument, function) = keeper.library, keeper.setting or ("", "")
    if "=" in argument:
        return f"Pass {argument} to {function}."
    if calls := " or ".join(_releases(gain, keeper)) or gain.resetter:
        return f"Call {calls} once they are no longer needed."
    if argument:
        return (
            f"Whether {library.name} keeps them depends on {argument}, an argument of {function}."
        )
    if keeper.is_standard:
        return (
            f"Python's {library.name} keeps what this line hands it. Cancel, close or remove each"
            " once it is no longer needed."
        )
    clear = f" {holder.name}.cache_clear() empties it." if holder.type == _LRU_CACHE else ""
    if holder.most_items:
        return f"It belongs to {library.name}, and will level off.{clear}"
    if not keeper.is_read:
        return f"Look for a call or a setting of {library.name} that frees it.{clear}"
    if clear:
        fact = "Its cache has no limit"
    elif keeper.inner_releases:
        fact = f"Items are removed only inside it, by {' and '.join(keeper.inner_releases)}"
    else:
        fact = "The code that adds to it shows no call or argument that frees it"
    if holder.is_users:
        return f"{fact}.{clear} Make its owner anew now and then, or empty it yourself."
    return (
        f"{fact}, so this looks like a bug in {as_released(library)}.{clear} Try its latest"
        " release. If that leaks too, report it with the lines above."
    )
