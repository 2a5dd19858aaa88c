"""Put into words the growth that no Python object holds."""

import re

from stormlog._analysis.leak.explanations import Explanation
from stormlog._base.text import counted, size
from stormlog._model.observations import Unfreed, UnfreedSite
from stormlog._model.origins.packages import as_released

# Whoever calls these is the one that wanted the memory.
_PLUMBING = re.compile(
    r"(?i)(?:std|core|__gnu_cxx|hashbrown|pyo3|pybind11)::.*|.*alloc.*|_?py[a-z]+_.*|new|.*::new"
)
_CACHE = re.compile(r"(?i)(?<!npy_alloc_)cache|\blru|memo(?:iz|\b)")
_FREE_IT = "Free or close what this line allocates, through an extension or ctypes."


def cache_of(site: UnfreedSite) -> str | None:
    """The outermost of its calls that is named as a cache's."""
    return next((call for call in reversed(site.calls) if _CACHE.search(call)), None)


def of_native_code(untraced: str | None = None) -> Explanation:
    """`untraced` is why the allocations were not traced."""
    why = "no variable or container grows by this much, so native code holds it"
    return Explanation(
        cause="native",
        why=f"{why}; allocations were not traced, since {untraced}" if untraced else why,
        advice="Check that whatever an extension or ctypes allocates is freed or closed.",
    )


def of_unfreed(site: UnfreedSite, unfreed: Unfreed, stranded_bytes: float | None) -> Explanation:
    """`stranded_bytes` is the free memory between its blocks, if that is most of the growth."""
    function = next((call for call in site.calls if not _PLUMBING.fullmatch(call)), None)
    where = site.library.name if site.library else site.file
    maker = " in ".join(filter(None, (function, where))) or "this line"
    made = (
        f"in a trace of {unfreed.span_s:.1f} s, {maker} allocated {counted(site.blocks, 'block')}"
        f" with {size(site.bytes)} that stayed"
    )
    fate, advice = _fate_and_advice(site, unfreed)
    facts = [made, fate]
    if stranded_bytes:
        facts.append(f"between them lie {size(stranded_bytes)} of free heap, which glibc keeps")
    evidence = {
        "native_calls": list(site.calls),
        "unfreed_bytes": site.bytes,
        "unfreed_blocks": site.blocks,
        "traced_s": unfreed.span_s,
        "lost_share": site.lost,
        "platform": unfreed.platform,
    }
    return Explanation(
        cause="native",
        why="; ".join(filter(None, facts)),
        advice=advice,
        subject=function,
        location=site.location,
        library=site.library,
        evidence=evidence | ({"heap_free_bytes": int(stranded_bytes)} if stranded_bytes else {}),
        package=site.library.name if site.library else None,
    )


def _fate_and_advice(site: UnfreedSite, unfreed: Unfreed) -> tuple[str, str]:
    library = site.library
    report = (
        "Try the latest release. If that leaks too, report it with the lines above, and"
        f" {unfreed.platform}."
    )
    if site.is_lost:
        many = "most" if (site.lost or 0) > 0.5 else "many"
        fate = f"{many} of them can never be freed, since nothing points to them any more"
        if not library:
            return fate, _by_whoever_got_them(site, unfreed) if site.has_objects else _FREE_IT
        # A reference can also be lost later.
        later = ", or in native code that is handed the result" if site.has_objects else ""
        return fate, f"This looks like a bug in {as_released(library)}{later}. {report}"
    if cache := cache_of(site):
        fate = f"they were made for a cache ({cache}), which had not levelled off"
        return fate, "Limit that cache, or make the inputs vary less."
    if site.has_objects:
        return "they are Python objects", _by_whoever_got_them(site, unfreed)
    fate = "something still points to them, as a cache would" if site.lost == 0 else ""
    if not library:
        return fate, f"Close or empty what this line fills in {site.file or 'native code'}."
    return fate, (
        f"Look for a call or a setting that clears or limits what {library.name} keeps, or make its"
        f" objects anew now and then. Without one, it may be a bug in {as_released(library)}."
        f" {report}"
    )


def _by_whoever_got_them(site: UnfreedSite, unfreed: Unfreed) -> str:
    advice = (
        "No variable leads to them, so look at the functions that are handed these objects: one"
        " may register them for later, or be an extension's that never releases them."
    )
    for other in unfreed.sites:
        if other.location not in (None, site.location):
            return f"{advice} What {other.location} allocates stays too."
    return advice
