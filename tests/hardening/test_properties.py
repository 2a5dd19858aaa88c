"""What must hold for any readings: they come back, roll-ups keep them true, and ledgers add up."""

import json
import math
import tempfile
from collections import Counter, defaultdict
from itertools import accumulate

import attrs
import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import stormlog
from stormlog._analysis.ledger.ledger import ledgers_of
from stormlog._analysis.peak.phases import phase_uses
from stormlog._model.events import PhasePeak, PhaseRuns
from stormlog._model.format import converter
from stormlog._storage import segments
from stormlog._storage.retention import rollup
from stormlog.plugin import AllocatorSeen, Device, DeviceSeen, Series, Unmeasured
from stormlog.testing import RecordingBuilder
from support import LONG

seeded = settings(
    max_examples=4000 if LONG else 40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

# Whatever Python can hold, lone surrogates too. A secret would be hidden, so there are no letters.
texts = st.text(st.characters(exclude_categories=["Ll", "Lu"]), max_size=12)
numbers = st.integers(-(2**53), 2**53) | st.floats(-1e29, 1e29)
unknowns = st.sampled_from([None, math.nan, math.inf])
any_series = st.builds(
    Series,
    texts,
    texts,
    unit=texts,
    scope=st.just("device"),
    kind=st.sampled_from(["gauge", "peak"]),
)
phase_runs = st.builds(
    PhaseRuns,
    time_s=st.integers(0, 99).map(float),
    path=st.sampled_from([("a",), ("a", "b"), ("c",)]),
    count=st.integers(0, 9),
    duration_s=st.integers(0, 40).map(lambda quarters: quarters / 4),
    peaks=st.lists(
        st.builds(
            PhasePeak,
            device=st.sampled_from(["host", "cuda:0"]),
            peak_bytes=st.integers(0, 9),
            exact=st.booleans(),
        ),
        unique_by=lambda peak: peak.device,
    ).map(tuple),
)


@seeded
@given(
    st.dictionaries(any_series, st.lists(numbers | unknowns, max_size=20), max_size=3),
    st.lists(st.builds(Unmeasured, what=texts, reason=texts), max_size=3),
    st.integers(1, 10**8),
    st.integers(1, 200),
)
def test_what_is_written_is_read_back(readings, events, interval_ms, segment_bytes):
    with tempfile.TemporaryDirectory() as folder:
        builder = RecordingBuilder(folder)
        builder._writer(1, 0).segment_bytes = segment_bytes
        for series, values in readings.items():
            builder.samples(series, values, interval_s=interval_ms / 1000)
        for event in events:
            builder.event(event)
        recording = builder.finish()
    read = {t.series: list(zip(t.times_s, t.values, strict=True)) for t in recording.timelines()}
    measured = {
        series: [
            (index * interval_ms / 1000, value)
            for index, value in enumerate(values)
            if value is not None and math.isfinite(value)
        ]
        for series, values in readings.items()
    }
    assert read == {series: pairs for series, pairs in measured.items() if pairs}
    told = [attrs.evolve(e, plugin=None, process=None) for e in recording.events(Unmeasured)]
    assert (told, recording.skipped_records) == (events, 0)


@st.composite
def sample_rows(draw):
    """In time order, as one writer's are, with some series read at the same moment."""
    readings = st.dictionaries(st.integers(1, 3), st.integers(0, 20), min_size=1)
    ticks = draw(st.lists(st.tuples(st.integers(1, 400), readings), min_size=10, max_size=60))
    times_ms = accumulate(gap_ms for gap_ms, _ in ticks)
    return [
        (time_ms / 1000, series, float(value), f"{time_ms / 1000},{series},{value}\n".encode())
        for time_ms, (_, values) in zip(times_ms, ticks, strict=True)
        for series, value in values.items()
    ]


def extremes(rows, window_s):
    windows = defaultdict(list)
    for time_s, series, value, _ in rows:
        windows[series, time_s // window_s].append(value)
    return {key: (min(values), max(values), values[-1]) for key, values in windows.items()}


def rolled(rows, room):
    samples = rollup.roll_samples(rows, rows[-1][0], room, forget_s=120)
    return samples, list(segments.parse_rows(samples.kept.splitlines(keepends=True)))


@seeded
@given(sample_rows(), st.integers(0, 1500))
def test_a_rollup_keeps_each_windows_low_peak_and_last_and_invents_nothing(rows, room):
    samples, kept = rolled(rows, room)
    assert kept == sorted(set(kept))
    assert set(kept) <= set(rows)
    assert samples.dropped == len(rows) - len(kept)
    assert extremes(kept, samples.window_s) == extremes(rows, samples.window_s)
    assert len(samples.kept) <= room or samples.window_s >= rows[-1][0]


@seeded
@given(sample_rows(), st.integers(1, 9), st.integers(0, 1500), st.integers(0, 1500))
def test_a_rollup_can_be_rolled_up_again_with_later_rows(rows, tenths, first_room, room):
    cut = len(rows) * tenths // 10
    first, kept = rolled(rows[:cut], first_room)
    second, kept = rolled(kept + rows[cut:], room)
    window_s = max(first.window_s, second.window_s)
    assert extremes(kept, window_s) == extremes(rows, window_s)
    assert first.dropped + second.dropped + len(kept) == len(rows)


def stored(event):
    return json.loads(json.dumps({"kind": event.kind, **converter.unstructure(event)}))


def phase_sums(events):
    counts, durations_s, peaks = Counter(), Counter(), {}
    for runs in events:
        counts[runs.path] += runs.count
        durations_s[runs.path] += runs.duration_s
        for peak in runs.peaks:
            key = runs.path, peak.device
            peaks[key] = max(peaks.get(key, (0, False)), (peak.peak_bytes, peak.exact))
    return counts, durations_s, peaks


@seeded
@given(st.lists(phase_runs, max_size=12), st.integers(0, 20), st.integers(0, 2000))
def test_rolled_up_events_keep_their_totals_or_are_counted(phases, others, room):
    notes = [Unmeasured(what=str(n), reason="", time_s=float(n)) for n in range(others)]
    lines, dropped = rollup.roll_events(map(stored, [*phases, *notes]), room)
    kept = [json.loads(line) for line in lines]
    totals = [converter.structure(e, PhaseRuns) for e in kept if e["kind"] == PhaseRuns.kind]
    assert phase_sums(totals) == phase_sums(phases)
    left = [int(e["what"]) for e in kept if e["kind"] == Unmeasured.kind]
    assert len(left) + dropped[Unmeasured.kind] == others
    assert not others or (left[0], left[-1]) == (0, others - 1)


@seeded
@given(st.lists(phase_runs, max_size=12))
def test_the_report_has_each_phases_highest_peak_and_all_its_runs(phases):
    with tempfile.TemporaryDirectory() as folder:
        builder = RecordingBuilder(folder)
        for number, runs in enumerate(phases):
            builder.event(runs, pid=1 + number % 2)
        uses = phase_uses(builder.finish())
    assert {(u.path, u.device): (u.peak_bytes, u.exact) for u in uses} == phase_sums(phases)[2]
    for use in uses:
        there = [runs for runs in phases if any(p.device == use.device for p in runs.peaks)]
        counts, durations_s, _ = phase_sums(there)
        assert (use.count, use.duration_s) == (counts[use.path], durations_s[use.path])


TOTAL = 16 * 2**30
_OF_DEVICES = [
    *(Series(f"{name}_bytes", scope="device") for name in ("free", "cgroup_free")),
    *(Series(f"{n}_bytes", "cuda:0", scope="device") for n in ("used", "free", "driver_reserve")),
]
_OF_PROCESSES = [
    *(Series(f"{name}_bytes", "cuda:0") for name in ("reserved", "inactive_split", "driver")),
    Series("allocated_peak_bytes", "cuda:0", kind="peak"),
    Series("rss_peak_bytes", kind="peak"),
]
# The figures need not agree, as those of different ages and sources do not.
levels = st.tuples(
    st.lists(st.integers(0, 20).map(lambda gib: gib * 2**30 + gib), min_size=1, max_size=6),
    st.sampled_from([0.0, 0.05, 3.0]),
    st.sampled_from([0.1, 1.0]),
)


def sampled(always, sometimes):
    return st.fixed_dictionaries({always: levels}, optional=dict.fromkeys(sometimes, levels))


@seeded
@given(
    sampled(Series("job_bytes", scope="device"), _OF_DEVICES),
    st.lists(sampled(Series("allocated_bytes", "cuda:0"), _OF_PROCESSES), min_size=1, max_size=3),
    st.booleans(),
)
def test_the_parts_of_a_ledger_sum_to_its_total_and_none_is_negative(whole, own, preallocated):
    with tempfile.TemporaryDirectory() as folder:
        builder = RecordingBuilder(folder)
        for name in ("host", "cuda:0"):
            builder.event(DeviceSeen(device=Device(name=name, capacity_bytes=TOTAL)))
        for pid, readings in enumerate([whole | own[0], *own[1:]], 1):
            builder.event(AllocatorSeen(device="cuda:0", preallocated=preallocated), pid=pid)
            for series, (values, start_s, interval_s) in readings.items():
                builder.samples(series, values, start_s=start_s, interval_s=interval_s, pid=pid)
        recording = builder.finish()
    ledgers = ledgers_of(recording)
    assert sorted(ledger.device for ledger in ledgers) == ["cuda:0", "host"]
    for ledger in ledgers:
        parts = np.array([values for values in ledger.parts.values() if values is not None])
        assert parts.min() >= 0
        assert (parts.sum(axis=0) == TOTAL).all()
    report = stormlog.analyze(recording)
    assert not [note for note in report.notes if note.startswith("Plugin")]
    for entry in (e for account in report.ledger for e in (account.at_peak, *account.over_time)):
        known = [part for part in entry.parts.values() if part is not None]
        assert (sum(known), min(known) >= 0) == (TOTAL, True)
