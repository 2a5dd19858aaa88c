"""The leak analyzer on generated recordings: what is a leak, and what only looks like one."""

import numpy as np
import pytest

import stormlog
from stormlog.plugin import Device, DeviceSeen, Series
from stormlog.testing import RecordingBuilder
from support import MIB

GIB = 1024 * MIB
HOUR = 3600
MEMORY = 80 * GIB
SEEDS = range(5)


def alarms(tmp_path, values, interval_s, *, series=("allocated_bytes", "cuda:0"), **ending):
    builder = RecordingBuilder(tmp_path / "recording")
    builder.event(DeviceSeen(device=Device(name=series[1], capacity_bytes=MEMORY)))
    builder.samples(Series(*series), map(int, values), interval_s=interval_s)
    findings = stormlog.analyze(builder.finish(**ending)).findings
    return [f for f in findings if f.kind == "leak" and f.severity not in ("info", "low")]


def a_day(seed, *, per_hour=0.0, noise=GIB):
    """Training with a warm-up, a step's activations, and an evaluation every two hours."""
    random, times_s = np.random.default_rng(seed), np.arange(0, 24 * HOUR, 20.0)
    warm_up = 20 * GIB * np.minimum(times_s / random.uniform(60, 1800), 1)
    activations = random.uniform(0, 15 * GIB, len(times_s))
    evaluating = (times_s + random.uniform(0, HOUR)) % (2 * HOUR) < 600
    # Some jobs need more while they evaluate, and others less.
    evaluation = evaluating * random.choice([12 * GIB, -4 * GIB]) * (times_s > HOUR)
    jitter = random.normal(0, noise / 4, len(times_s))
    return 2 * GIB + warm_up + activations + evaluation + jitter + per_hour * times_s / HOUR


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("per_hour", [0.01 * MEMORY, 0.01 * 22 * GIB], ids=["of-device", "of-use"])
def test_one_percent_an_hour_is_found_with_its_rate(tmp_path, seed, per_hour):
    (leak,) = alarms(tmp_path, a_day(seed, per_hour=per_hour), 20)
    assert leak.evidence["bytes_per_s"] * HOUR == pytest.approx(per_hour, rel=0.3)


@pytest.mark.parametrize("seed", range(24))
def test_the_same_day_without_a_leak_raises_no_alarm(tmp_path, seed):
    assert alarms(tmp_path, a_day(seed), 20) == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_leak_that_begins_in_the_evening_is_found(tmp_path, seed):
    values = a_day(seed)
    hours = np.arange(len(values)) * 20 / HOUR
    (leak,) = alarms(tmp_path, values + np.maximum(hours - 19, 0) * 3 * GIB, 20)
    assert leak.evidence["start_s"] / HOUR == pytest.approx(19, abs=1.5)


T = np.linspace(0, 1, 1200)
HEALTHY = {
    "level": 0 * T,
    "one step up": T > 0.6,
    "three steps up": (T > 0.2) * 1.0 + (T > 0.5) + (T > 0.8),
    "fills for a third": np.minimum(3 * T, 1),
    "fills for two thirds": np.minimum(1.5 * T, 1),
    "fills ever more slowly": 1 - np.exp(-5 * T),
    "fills ever more slowly, and far": 20 * (1 - np.exp(-4 * T)),
    "sawtooth": (T * 7.6) % 1,
    "two and a half teeth": (T * 2.7) % 1,
    "spikes that grow": T * (np.arange(len(T)) % 40 == 0),
    "teeth that grow": T * ((T * 25) % 1),
    "a fast sawtooth, sampled in step with it for a while": np.where(
        T < 0.8, T, 0.8 * ((T * 40) % 1)
    ),
    "a climb that is given back": np.where(T < 0.6, T, 0),
}
LEAKING = {
    "a line": T,
    "faster and faster": T**2,
    "a stair for each of ten epochs": np.floor(T * 10) / 10,
    "under a sawtooth": T + (T * 12) % 1,
    "after a large warm-up": np.minimum(T * 20, 1) * 8 + T,
    "only in the second half": np.maximum(T - 0.5, 0),
    "with a step up in the middle": T + (T > 0.55),
    "released as the job ends": np.where(T < 0.97, T, 0),
}


@pytest.mark.parametrize("shape", HEALTHY)
def test_these_shapes_are_no_leak(tmp_path, shape):
    assert alarms(tmp_path, 4 * GIB + 2 * GIB * HEALTHY[shape], 1) == []


@pytest.mark.parametrize("shape", LEAKING)
def test_these_shapes_are_a_leak(tmp_path, shape):
    assert len(alarms(tmp_path, 4 * GIB + 2 * GIB * LEAKING[shape], 1)) == 1


def test_the_rate_leaves_out_the_warm_up(tmp_path):
    (leak,) = alarms(tmp_path, GIB + GIB * (np.minimum(T * 10, 1) * 3 + T), 1)
    assert leak.evidence["bytes_per_s"] == pytest.approx(GIB / len(T), rel=0.15)


def test_imports_beside_a_flattening_curve_do_not_make_it_look_steady(tmp_path):
    builder = RecordingBuilder(tmp_path / "recording")
    memory = GIB * (np.minimum(T * 4, 1) * 0.2 + (T > 0.25) * (1 - np.exp(-4.5 * (T - 0.25))))
    builder.samples(Series("anonymous_bytes"), map(int, memory))
    modules = 100 + 4000 * (np.clip(T, 0.1, 0.25) - 0.1)
    builder.samples(Series("python_modules", unit="count"), map(int, modules))
    assert [f.title for f in stormlog.analyze(builder.finish()).findings if f.kind == "leak"] == []


def test_modules_that_come_and_go_hide_no_leak(tmp_path):
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("anonymous_bytes"), map(int, GIB * T))
    builder.samples(Series("python_modules", unit="count"), [600, 600, 640, 690] * (len(T) // 4))
    assert [finding.kind for finding in stormlog.analyze(builder.finish()).findings] == ["leak"]


@pytest.mark.parametrize(("allocated", "causes"), [(0, ["copy_on_write"]), (GIB, [])])
def test_private_pages_are_a_leak_only_if_nothing_was_allocated(tmp_path, allocated, causes):
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("anonymous_bytes"), map(int, GIB + allocated * (T > 0.5)), pid=2)
    builder.samples(Series("private_bytes"), map(int, GIB * T[::100]), interval_s=10, pid=2)
    findings = stormlog.analyze(builder.finish()).findings
    assert [finding.cause for finding in findings if finding.kind == "leak"] == causes


def test_private_pages_that_jump_between_two_readings_are_no_leak(tmp_path):
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("anonymous_bytes"), [240 * MIB] * 281, interval_s=0.1, pid=2)
    private = [mib * MIB for mib in (112, 114, 110, 113, 116, 119, 114, 149)]
    builder.samples(Series("private_bytes"), private, interval_s=4, pid=2)
    assert not stormlog.analyze(builder.finish()).findings


@pytest.mark.parametrize(("step_mib", "severity"), [(1, "medium"), (40, "low")])
def test_a_heap_that_keeps_about_one_steps_memory_is_only_settling(tmp_path, step_mib, severity):
    builder, ticks = RecordingBuilder(tmp_path / "recording"), np.arange(200)
    for name, mib in {
        "anonymous_bytes": 216 + ticks / 4,
        "heap_free_bytes": 50 + ticks / 4,
        "heap_used_bytes": 91 + step_mib * (ticks % 5 == 0),
    }.items():
        builder.samples(Series(name), map(int, mib * MIB), interval_s=0.1)
    (leak,) = stormlog.analyze(builder.finish()).findings
    assert (leak.cause, leak.severity) == ("allocator_retention", severity)


@pytest.mark.parametrize(("tooth_mib", "severity"), [(0, "medium"), (130, "low")])
def test_rare_readings_of_the_heap_may_climb_one_tooth_after_another(tmp_path, tooth_mib, severity):
    builder, ticks = RecordingBuilder(tmp_path / "recording"), np.arange(160)
    resident = 160 - tooth_mib * (1 - ticks % 6 / 5)
    builder.samples(Series("anonymous_bytes"), map(int, resident * MIB), interval_s=0.1)
    heap = np.linspace(30, 130, 32)
    builder.samples(Series("heap_used_bytes"), map(int, heap * MIB), interval_s=0.5)
    (leak,) = stormlog.analyze(builder.finish()).findings
    assert leak.severity == severity


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("per_step", [0, 35 * MIB])
def test_a_dozen_slow_steps_are_judged_by_their_lows(tmp_path, seed, per_step):
    """Each step's activations are ten times what it leaks, and the job ends on a high."""
    random = np.random.default_rng(seed)
    steps = [
        1500 * MIB + n * per_step + random.normal(0, 12 * MIB) + np.linspace(0, 450 * MIB, 13)
        for n in range(12)
    ]
    found = alarms(tmp_path, [*np.concatenate(steps), 1600 * MIB, 1300 * MIB], 0.1)
    rates = [leak.evidence["bytes_per_s"] * 1.3 for leak in found]
    assert rates == ([pytest.approx(per_step, rel=0.3)] if per_step else [])


# MiB of cases/healthy_growing_sequence.py on a busy machine. No reading met a trough's bottom.
MISSED_TROUGHS = [
    *(20, 20, 32, 42, 58, 41, 47, 47, 78, 53, 79, 89, 80, 84, 103, 103, 82, 106, 23, 25, 49, 49),
    *(85, 85, 112, 112, 73, 96, 88, 92, 69, 85, 116, 75, 79, 109, 140, 83, 124, 148, 156, 91, 40),
    *(40, 76, 76, 96, 100, 55, 56, 95, 62, 56, 58, 85, 93, 112, 112, 60, 92, 87, 87, 75, 105, 74),
    *(104, 113, 125, 97, 127, 49, 49, 76, 76, 103, 103, 83, 91, 81, 62, 109, 66, 107, 116, 73),
    *(103, 112, 124, 104, 104, 96, 126, 120, 120, 86, 86, 115, 129, 151, 90, 152, 162, 120, 134),
    *(97, 97),
]


@pytest.mark.parametrize("first_s", [0.3, 0.2125])
@pytest.mark.parametrize(("leaked_mib", "count"), [(0, 0), (150, 1)])
def test_a_rise_that_steep_teeth_could_fake_is_no_alarm(tmp_path, first_s, leaked_mib, count):
    values = (MISSED_TROUGHS + np.linspace(0, leaked_mib, len(MISSED_TROUGHS))) * MIB
    anonymous, builder = Series("anonymous_bytes"), RecordingBuilder(tmp_path / "recording")
    # The first reading decides where the windows fall, and with these the lows climb.
    builder.samples(anonymous, [17 * MIB], start_s=first_s)
    # The watcher and the recorder each read ten times a second, 10 ms apart.
    for tenths, pair in enumerate(values.reshape(-1, 2), start=4):
        builder.samples(anonymous, map(int, pair), start_s=tenths / 10 + 0.002, interval_s=0.01)
    findings = stormlog.analyze(builder.finish()).findings
    assert sum(f.kind == "leak" and f.severity != "low" for f in findings) == count


@pytest.mark.parametrize(
    ("earlier", "count"),
    [
        pytest.param([(2, 60), (3, 65), (2, 60)], 0, id="slow teeth"),
        pytest.param([(3, 65), (4, 0)], 1, id="one tooth"),
        pytest.param([(2, 20), (3, 20), (2, 20)], 1, id="small teeth"),
        pytest.param([(0.5, 60)] * 14, 1, id="quick steps"),
    ],
)
def test_a_last_tooth_that_is_slower_and_higher_is_no_alarm(tmp_path, earlier, count):
    teeth = [np.linspace(0, mib, int(10 * seconds)) for seconds, mib in [*earlier, (6, 100)]]
    values = (20 + np.concatenate(teeth)) * MIB
    assert len(alarms(tmp_path, values, 0.1, series=("anonymous_bytes", "host"))) == count


KEPT, RELEASED = np.minimum(2 * T, 1), 2 * T * (T < 0.5)
MIDWAY = abs(T - 0.75) < 0.008


def leaks_with_steps(tmp_path, added_gib, steps_end, counted="steps", **ending):
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("anonymous_bytes"), map(int, GIB + GIB * added_gib))
    steps = 2048 * np.minimum(T, steps_end)
    builder.samples(Series(counted, unit="count", kind="counter"), map(int, steps))
    return [f for f in stormlog.analyze(builder.finish(**ending)).findings if f.kind == "leak"]


@pytest.mark.parametrize(
    ("steps_end", "kept_until", "ending", "count"),
    [
        pytest.param(0.5, 0.99, {}, 1, id="kept"),
        pytest.param(0.5, 2, {"signal": 9}, 1, id="kept until a kill"),
        pytest.param(1, 2, {}, 0, id="steps go on"),
        pytest.param(0.5, 0.55, {}, 0, id="released"),
        pytest.param(0.5, 0.9, {"signal": 9}, 0, id="released before a kill"),
    ],
)
def test_growth_that_stops_with_the_steps_is_a_leak(tmp_path, steps_end, kept_until, ending, count):
    leaks = leaks_with_steps(tmp_path, KEPT * (kept_until > T), steps_end, **ending)
    assert [f.evidence["bytes_per_step"] for f in leaks] == [pytest.approx(MIB, rel=0.05)] * count


@pytest.mark.parametrize(("batches_end", "count"), [(0.5, 1), (1, 0)])
def test_a_cache_has_levelled_off_only_if_the_job_reads_on(tmp_path, batches_end, count):
    leaks = leaks_with_steps(tmp_path, KEPT, batches_end, counted="framework_calls")
    assert [f.evidence["bytes_per_step"] for f in leaks] == [None] * count


@pytest.mark.parametrize(("later_steps", "count"), [(20, 1), (200, 0)])
def test_a_brief_plateau_counts_if_it_has_many_steps(tmp_path, later_steps, count):
    builder = RecordingBuilder(tmp_path / "recording")
    builder.samples(Series("anonymous_bytes"), map(int, GIB + GIB * np.minimum(T, 0.85)))
    steps = np.interp(T, [0, 0.85, 1], [0, 100, 100 + later_steps])
    builder.samples(Series("steps", unit="count", kind="counter"), map(int, steps))
    assert [f.kind for f in stormlog.analyze(builder.finish()).findings] == ["leak"] * count


@pytest.mark.parametrize(
    ("memory", "ending", "expected"),
    [
        pytest.param(RELEASED + 8 * (T > 0.998), {"signal": 9}, None, id="a spike kills"),
        pytest.param(RELEASED + 2 * MIDWAY, {}, None, id="a spike later"),
        pytest.param(KEPT * ~MIDWAY, {}, ("high", 1), id="a dip later"),
        pytest.param(KEPT + 2 * np.maximum(T - 0.95, 0), {}, ("high", 1), id="a small last climb"),
        pytest.param(KEPT / 10, {"signal": 9}, ("medium", 0.1), id="killed long after"),
    ],
)
def test_what_follows_the_last_step_neither_makes_nor_hides_a_leak(
    tmp_path, memory, ending, expected
):
    wanted = [(expected[0], pytest.approx(expected[1], rel=0.1))] if expected else []
    leaks = leaks_with_steps(tmp_path, memory, 0.5, **ending)
    assert [(f.severity, f.bytes / GIB) for f in leaks] == wanted


def test_a_rise_under_many_teeth_as_high_is_an_alarm_with_no_holder(tmp_path):
    (leak,) = alarms(tmp_path, GIB + 2 * GIB * (T + (T * 30) % 1), 0.1)
    assert leak.severity == "high"


def test_a_last_short_climb_counts_if_the_job_was_killed(tmp_path):
    values = 4 * GIB + 2000 * GIB * np.maximum(T - 0.98, 0)
    (leak,) = alarms(tmp_path, values, 1, signal=9)
    assert leak.severity == "high"


def test_with_no_recorder_the_finding_gives_no_guess(tmp_path):
    (leak,) = alarms(tmp_path, GIB + GIB * T, 1, series=("rss_bytes", "host"))
    assert (leak.cause, leak.holder, leak.location) == ("unknown", None, None)
    assert "from outside" in leak.why
