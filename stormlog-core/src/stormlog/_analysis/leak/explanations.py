"""Put each cause of growth into words: why the memory stays, and what to change."""

from collections.abc import Sequence
from typing import Any

import attrs

from stormlog._analysis.advice import Advisor
from stormlog._base.text import counted, size
from stormlog._model.events import Accumulation, Compilation
from stormlog._model.observations import Gain, Holder, Search
from stormlog._model.records import Library, Location

# An array of this size may be a loss or a metric.
_SMALL_BYTES = 1024
_FIND_IT = "Look for a list, dict or running total that gains something at every step."


@attrs.frozen(kw_only=True)
class Explanation:
    cause: str
    why: str
    advice: str
    holder: str | None = None
    location: Location | None = None
    library: Library | None = None
    subject: str | None = None
    gain: Gain | None = None
    # How much more it can take at most, if it cannot grow for ever.
    most_bytes: float | None = None
    evidence: dict[str, Any] = attrs.field(factory=dict)
    # The package that the advice is about. Its plugin may have more to say.
    package: str | None = None

    @property
    def is_held(self) -> bool:
        """Whether something was seen to keep the memory."""
        is_traced = self.cause == "native" and "unfreed_bytes" in self.evidence
        is_stranded = "heap_free_bytes" in self.evidence
        return (self.gain is not None or is_traced) and not is_stranded

    def full_advice(self, advisor: Advisor) -> str:
        is_unnamed = self.gain and self.holder is None and self.cause in ("container", "native")
        calls = self.evidence.get("native_calls", ())
        own = advisor.on("unnamed_holder" if is_unnamed else self.cause, self.package, calls=calls)
        holder = self.gain.holder if self.gain and self.cause == "container" else None
        if holder and holder.array_bytes < _SMALL_BYTES * holder.arrays:
            own += advisor.on("kept_numbers", self.package)
        # The arrays do not show whose graph it is.
        is_anyones = self.cause == "autograd_graph" or (self.cause == "view" and not self.package)
        if is_anyones and not own:
            own = advisor.of_all_frameworks(self.cause)
        return " ".join([self.advice, *own])

    def as_a_candidate(self, missing: str) -> "Explanation":
        """`missing` says what would have to be known for it to be the cause."""
        return attrs.evolve(self, cause="unknown", evidence={**self.evidence, "missing": missing})


def of_retention(free_bytes: float, survivor: Gain | None) -> Explanation:
    why = f"{size(free_bytes)} of the C heap is free, but glibc cannot give that back or reuse it"
    setting = "the job with MALLOC_MMAP_THRESHOLD_=65536, or preload jemalloc or tcmalloc."
    advice = f"Start {setting}"
    if survivor and survivor.holder.name:
        arrays = counted(survivor.holder.arrays, "small array")
        why += f" while small blocks stay in between, such as this holder's {arrays}"
        advice = f"Keep Python numbers, with .item(), instead of small arrays. Or start {setting}"
    return Explanation(
        cause="allocator_retention",
        why=why,
        advice=advice,
        holder=survivor.holder.name if survivor else None,
        location=survivor.location if survivor else None,
        library=survivor.library if survivor else None,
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
        advice="Keep the data set in a few large objects, not in a list or dict of small ones: an"
        " array (not of dtype object), or bytes with offsets.",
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
    large = large if search and search.is_complete else search.gains if search else ()
    candidate = next((gain for gain in large if gain.holder.name and gain.items > 0), None)
    missing = what_is_missing(search, stopped)
    advice = f"{_FIND_IT} `stormlog inspect PID` lists the largest holders of a running job."
    if candidate is None:
        return Explanation(cause="unknown", why=missing, advice=advice)
    gained = counted(candidate.items, "item")
    return Explanation(
        cause="unknown",
        why=f"the best candidate is this {candidate.holder.type}, which gained {gained}",
        advice=advice,
        holder=candidate.holder.name,
        location=candidate.location,
        library=candidate.library,
    ).as_a_candidate(missing)


def what_is_missing(search: Search | None, stopped: str | None) -> str:
    facts = []
    if search and search.is_complete:
        facts.append("none of the variables that were searched grows by this much")
        facts += [] if search.is_wide else ["the libraries' objects were not searched"]
    elif search:
        since = f", since {search.no_copy}" if search.no_copy else ""
        facts.append(f"not every object could be measured{since}")
    if stopped:
        facts.append(f"the search for the holder stopped, since {stopped}")
    return "; ".join(facts) or "the search for the holder did not finish, or was switched off"
