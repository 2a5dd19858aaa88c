"""Put into words the growth that no Python object holds."""

import re

from stormlog._analysis.leak.explanations import Explanation
from stormlog._base.text import counted, size
from stormlog._model.observations import Unfreed, UnfreedSite

# Whoever calls these is the one that wanted the memory.
_PLUMBING = re.compile(
    r"(?i)(?:std|core|__gnu_cxx|hashbrown|pyo3|pybind11)::.*|.*alloc.*|_?py[a-z]+_.*|new|.*::new"
)
_CACHE = re.compile(r"(?i)(?<!npy_alloc_)cache|\blru|memo(?:iz|\b)")
_MOST_REPORTED = 5
# Some lost blocks always seem to be pointed to, so only nearly all of them prove that they are.
_FEW = 0.05
_IF_IT_IS_YOURS = "Free or close what this line allocates, through an extension or ctypes."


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
    who = site.library.name if site.library else "this line"
    why = (
        f"in {unfreed.span_s:.1f} s, {f'{function} in ' if function and site.library else ''}{who}"
        f" allocated {counted(site.blocks, 'block')} with {size(site.bytes)} that stayed"
    )
    why += f", in {function}" if function and not site.library else ""
    if site.is_lost:
        fate, advice = (
            "nothing points to them any more, so they can never be freed",
            _bug(site, unfreed),
        )
    elif cache := cache_of(site):
        fate = f"they were made for a cache ({cache}), which had not levelled off"
        advice = f"Limit that cache of {who}'s, or make the inputs vary less."
    else:
        is_reached = site.lost is not None and site.lost < _FEW
        fate = "something still points to them, as a cache would" if is_reached else ""
        advice = _kept(site, unfreed)
    facts = [why, fate]
    if stranded_bytes:
        facts.append(f"between them lie {size(stranded_bytes)} of free heap, which glibc keeps")
        advice += " To get the free heap back, start the job with MALLOC_MMAP_THRESHOLD_=65536."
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


def _bug(site: UnfreedSite, unfreed: Unfreed) -> str:
    if not site.library:
        if site.has_objects and not site.calls:
            return (
                "Native code that is handed these objects never releases them. Look at the"
                " extensions that get them after this line, and try their latest releases."
            )
        return _IF_IT_IS_YOURS
    # A reference can also be lost later, by whoever is handed the object.
    later = ", or in native code that is handed the result" if site.has_objects else ""
    return f"This looks like a bug in {site.library}{later}. {_report(site, unfreed)}"


def _kept(site: UnfreedSite, unfreed: Unfreed) -> str:
    if not site.library:
        return _IF_IT_IS_YOURS
    return (
        f"Look for a call or a setting of {site.library.name}'s that clears or limits what it"
        " keeps, or make its objects anew now and then. Without one, it may be a bug in"
        f" {site.library}. {_report(site, unfreed)}"
    )


def _report(site: UnfreedSite, unfreed: Unfreed) -> str:
    calls = (
        f", and the native calls {' < '.join(site.calls[:_MOST_REPORTED])}" if site.calls else ""
    )
    return (
        "Try its latest release. If that leaks too, report it with the lines above,"
        f" {unfreed.platform}{calls}."
    )
