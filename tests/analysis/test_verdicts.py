"""What a growth is called, given what was and was not measured."""

import attrs
import numpy as np
import pytest

import stormlog
from stormlog._capture.escalation.follower import GrowthFollower
from stormlog._model.observations import Gain, Gathering, Holder, Search, Unfreed, UnfreedSite
from stormlog._model.peak import PartSeen, PeakPart, PeakTraced
from stormlog._reports.words import details
from stormlog.plugin import Accumulation, Advice, Library, Location, Series
from stormlog.testing import RecordingBuilder
from support import MIB

SECONDS = np.arange(100)
LINE = Location(file="job.py", line=7)
ACME = Library(name="acme", version="1.4", file="/site-packages/acme/_core.so")
SITE = UnfreedSite(bytes=4 * MIB, blocks=9, location=LINE, library=ACME, calls=("malloc", "parse"))
WIDE = Search(time_s=80, device="host", is_wide=True, is_complete=True)
NARROW = Search(time_s=80, device="host", is_complete=True)


def findings_of(*arguments, **options):
    return report_of(*arguments, **options).findings


def report_of(tmp_path, mib, *events, interval_s=1, ending="exit", **others):
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("rss_bytes"), (int(each * MIB) for each in mib), interval_s=interval_s)
    for name, values in others.items():
        builder.samples(Series(name), map(int, values), interval_s=interval_s)
    for event in events:
        builder.event(event)
    recording = builder.finish(signal=9 if ending == "kill" else None)
    for events in (tmp_path / "recording").glob("*/events-*") if ending is None else ():
        lines = events.read_text().splitlines(keepends=True)
        events.write_text("".join(line for line in lines if '"kind":"ended"' not in line))
    return stormlog.analyze(recording if ending else tmp_path / "recording")


def unfreed(**changes):
    site = attrs.evolve(SITE, **changes)
    return Unfreed(time_s=85, span_s=1, sites=(site,), platform="Python 3.11.2 on Linux x86_64")


def gained(time_s, span_s, mib, **fields):
    holder = Holder(name="kept", type="list", bytes=MIB, items=9, **fields.pop("holder", {}))
    gain = Gain(holder=holder, bytes=int(mib * MIB), items=1, location=LINE, **fields)
    return Search(time_s=time_s, device="host", span_s=span_s, gains=(gain,))


def test_lost_blocks_are_a_librarys_bug_and_get_what_a_report_needs(tmp_path):
    (leak,) = findings_of(tmp_path, 100 + 4 * SECONDS, NARROW, unfreed(lost=0.9))
    assert (leak.cause, leak.location, leak.library, leak.subject) == (
        "native",
        LINE,
        ACME,
        "parse",
    )
    assert "bug in acme 1.4" in leak.advice
    assert "Python 3.11.2 on Linux x86_64" in leak.advice
    assert dict(details(leak))["library"] == "made by acme 1.4, acme/_core.so"
    assert dict(details(leak))["calls"] == "malloc < parse"


@pytest.mark.parametrize(("search", "cause"), [(WIDE, "native"), (NARROW, "unknown")])
def test_kept_blocks_are_only_a_candidate_until_python_is_ruled_out(tmp_path, search, cause):
    (leak,) = findings_of(tmp_path, 100 + 4 * SECONDS, search, unfreed(lost=0.0))
    assert (leak.cause, leak.location) == (cause, LINE)
    assert ("not known" in dict(details(leak))) == (cause == "unknown")


@pytest.mark.parametrize(("lost", "leaked_mib"), [(0.9, 396), (0.0, 0)], ids=["lost", "candidate"])
def test_the_peak_has_a_native_leak_at_its_own_line_and_not_the_slowest(tmp_path, lost, leaked_mib):
    slowest = Location(file="job.py", line=3)
    traces = [
        PeakTraced(time_s=s, device="host", bytes=mib * MIB, sizes=((1, mib * MIB),))
        for s, mib in ((0, 100), (99, 496))
    ]
    seen = PartSeen(id=1, part=PeakPart(location=slowest, sampled=True))
    peak = report_of(tmp_path, 100 + 4 * SECONDS, seen, *traces, NARROW, unfreed(lost=lost)).peak
    sizes = {(part.location, part.role): part.bytes / MIB for part in peak.parts}
    assert sizes.pop((slowest, "unexplained")) == pytest.approx(496 - leaked_mib, abs=8)
    assert sizes == pytest.approx({(LINE, "native"): leaked_mib} if leaked_mib else {}, abs=8)


def test_a_slow_steps_working_memory_is_not_taken_for_the_leak(tmp_path):
    (leak,) = findings_of(tmp_path, 100 + 4 * SECONDS, WIDE, unfreed(bytes=900 * MIB, lost=0.0))
    assert (leak.location, leak.library) == (None, None)


@pytest.mark.parametrize(
    ("calls", "cause"),
    [(("make", "kernel_cache::get"), "native"), (("make",), "allocator_retention")],
)
@pytest.mark.parametrize("kept_mib", [0.125, 10])
def test_a_cache_that_strands_the_heap_is_told_from_plain_retention(
    tmp_path, calls, cause, kept_mib
):
    free = 4 * MIB * SECONDS
    heap = {
        "heap_free_bytes": free,
        "heap_used_bytes": [50 * MIB] * 100,
        "anonymous_bytes": 90 * MIB + free,
    }
    site = unfreed(bytes=int(kept_mib * MIB), calls=calls)
    (leak,) = findings_of(tmp_path, 100 + 4 * SECONDS, NARROW, site, **heap)
    assert (leak.cause, leak.location, leak.library) == (cause, LINE, ACME)


@pytest.mark.parametrize(("library", "subject"), [("acme", "parse"), ("numpy", "data cache")])
def test_a_frameworks_cache_is_not_blamed_for_another_librarys_leak(tmp_path, library, subject):
    cache = Accumulation(what="data cache", advice="Drop it.", fills_itself=True)
    site = unfreed(library=Library(name=library))
    (leak,) = findings_of(tmp_path, 100 + 4 * SECONDS, cache, WIDE, site)
    assert leak.subject == subject


def test_what_a_framework_keeps_making_is_named(tmp_path):
    made = (
        Accumulation(time_s=s, what="Keras model", advice="Reuse one.", location=LINE)
        for s in range(5, 100, 10)
    )
    (leak,) = findings_of(tmp_path, 100 + 4 * SECONDS, *made, NARROW)
    assert (leak.cause, leak.subject, leak.location) == ("native", "Keras model", LINE)


def test_a_trifle_of_garbage_does_not_outweigh_lost_blocks(tmp_path):
    search = gained(80, 10, 0.1, opaque_objects=2, holder={"garbage": True})
    (leak,) = findings_of(tmp_path, 100 + 4 * SECONDS, search, unfreed(lost=1.0))
    assert leak.cause == "native"


def test_advice_for_native_code_is_only_that_of_the_library_and_function_seen(tmp_path):
    advice = [
        Advice(packages=("acme",), cause="native", text="Parse less.", native_calls=("pars",)),
        Advice(packages=("acme",), cause="native", text="Draw less.", native_calls=("draw",)),
        Advice(packages=("other",), cause="native", text="Do something else."),
    ]
    (leak,) = findings_of(tmp_path, 100 + 4 * SECONDS, WIDE, unfreed(), *advice)
    assert [each.text in leak.advice for each in advice] == [True, False, False]


@pytest.mark.parametrize(("array_bytes", "is_apt"), [(4, True), (MIB, False)])
def test_item_is_advised_only_for_what_may_be_a_number(tmp_path, array_bytes, is_apt):
    sizes = dict.fromkeys(("array_bytes", "visible_bytes"), 9 * array_bytes)
    search = gained(80, 10, 40, holder={"arrays": 9, "array_package": "torch", **sizes})
    (leak,) = findings_of(tmp_path, 100 + 4 * SECONDS, search)
    assert ("loss.item()" in leak.advice) == is_apt


@pytest.mark.parametrize(
    ("read_by", "last_s", "ending", "verdict"),
    [
        ("load", 99, "exit", ("loading", "info")),
        ("load", 99, "kill", ("loading", "high")),
        (None, 90, "exit", ("loading", "info")),
        (None, 99, "kill", ("leak", "high")),
    ],
)
def test_data_that_is_being_loaded_is_no_leak(tmp_path, read_by, last_s, ending, verdict):
    search = gained(80, 10, 40, gathering=Gathering(used_at=LINE, read_by=read_by))
    found = findings_of(tmp_path, 100 + 4 * np.minimum(SECONDS, last_s), search, ending=ending)
    assert [(each.kind, each.severity) for each in found if each.holder] == [verdict]


def slow_steps(step_s, count, kept_mib):
    """Twenty readings a step. Each step takes 300 MiB for a while."""
    steps, within = np.divmod(np.arange(20 * count + 2), 20)
    return 500 + kept_mib * steps + 300 * (within > 4), steps, step_s / 20


@pytest.mark.parametrize("step_s", [2, 900])
def test_five_slow_steps_that_keep_something_are_a_leak(tmp_path, step_s):
    mib, steps, interval_s = slow_steps(step_s, 5, 64)
    search = gained(4.2 * step_s, step_s, 64)
    (leak,) = findings_of(tmp_path, mib, search, interval_s=interval_s, steps=steps)
    assert leak.holder == "kept"
    assert leak.evidence["bytes_per_step"] == pytest.approx(64 * MIB, rel=0.02)


def test_a_heap_that_creeps_for_a_few_steps_with_no_holder_is_no_leak(tmp_path):
    mib, steps, interval_s = slow_steps(2, 5, 64)
    assert not findings_of(tmp_path, mib, gained(8.4, 2, 0.01), interval_s=interval_s, steps=steps)


@pytest.mark.parametrize(("kept_mib", "first_step"), [(64, 3), (0, None)])
def test_the_search_begins_after_the_third_slow_step(kept_mib, first_step):
    follower, (mib, steps, interval_s) = GrowthFollower(None), slow_steps(900, 6, kept_mib)
    growing = (
        step
        for index, (level, step) in enumerate(zip(mib.tolist(), steps.tolist(), strict=True))
        if follower.observe(
            index * interval_s, {}, {"host": level * MIB}, steps=step, importing=False
        )
    )
    assert next(growing, None) == first_step


@pytest.mark.parametrize(
    ("ending", "held_mib", "severities"), [(None, 1, ["medium"]), (None, 0.01, []), ("exit", 1, [])]
)
def test_a_faint_leak_counts_in_a_look_at_a_job_that_goes_on(
    tmp_path, ending, held_mib, severities
):
    search = gained(80, 10, held_mib)
    found = findings_of(tmp_path, 20_000 + SECONDS / 10, search, ending=ending)
    assert [each.severity for each in found if each.kind == "leak"] == severities
