"""Which patterns of compilation are a fault, on generated recordings, and what differed."""

import enum
import gc
import random
import tracemalloc
from collections import namedtuple
from itertools import accumulate

import numpy as np
import pytest

from stormlog._analysis.compilation.analyzer import findings_in
from stormlog._analysis.compilation.compilations import warm_up_compilations
from stormlog.plugin import CallHistory, Compilation, Location, Series, Unmeasured
from stormlog.testing import RecordingBuilder
from support import MIB

LINE = Location(file="train.py", line=7)
OPERATION = {"library": True, "defined_at": None}


def compiled(times_s, cause="shape", *, values=None, **fields):
    """One function's compilations, each for a new value unless `values` says otherwise."""
    fields = {"subject": "step", "defined_at": "train.py:1", "duration_s": 0.1} | fields
    fields.setdefault("location", LINE)
    times_s = list(times_s)
    values = values or range(len(times_s))
    events = [Compilation(time_s=times_s[0], **fields)]
    for time_s, old, new in zip(times_s[1:], values, values[1:], strict=False):
        detail = f"x: {old} -> {new}" if cause in ("shape", "python_scalar") else None
        events.append(Compilation(time_s=time_s, cause=cause, detail=detail, **fields))
    return events


def evenly(count, gap_s=0.1):
    return [1 + index * gap_s for index in range(count)]


def first_meetings(lengths, steps, seed):
    """When each of so many lengths is first drawn, at 0.02 s a step and 0.1 s a compilation."""
    draws = random.Random(seed).choices(range(lengths), k=steps)
    new = [draws.index(length) == step for step, length in enumerate(draws)]
    times_s = list(accumulate(0.02 + 0.1 * first for first in new))
    return [time_s for time_s, first in zip(times_s, new, strict=True) if first], times_s[-1]


@pytest.fixture
def record(tmp_path_factory):
    def record(events, end_s=None, memory=None):
        builder = RecordingBuilder(tmp_path_factory.mktemp("run") / "recording")
        end_s = end_s or max(event.time_s for event in events) + 0.1
        memory = memory or [100 * MIB] * 2
        builder.samples(Series("anonymous_bytes"), memory, interval_s=end_s / (len(memory) - 1))
        for event in sorted(events, key=lambda event: event.time_s):
            builder.event(event)
        return builder.finish()

    return record


def alarms(recording):
    return [finding for finding in findings_in(recording) if finding.severity != "low"]


def test_the_finding_gives_the_function_line_change_time_and_memory(record):
    events = compiled(evenly(30, 1), advice="Pad.", duration_s=0.2)
    memory = [(100 + 2 * second) * MIB for second in range(32)]
    (finding,) = findings_in(record(events, 31, memory))
    assert (
        finding.title == "step was compiled 30 times, taking 6.0 s, while memory grew by 58.0 MiB"
    )
    assert finding.why == "an argument's shape keeps changing: x: 14 -> 15"
    assert (finding.subject, finding.location, finding.advice) == ("step", LINE, "Pad.")
    assert (finding.severity, finding.bytes) == ("medium", 58 * MIB)


def test_the_time_that_the_recorder_takes_to_stop_is_no_time_without_compilations(tmp_path):
    builder = RecordingBuilder(tmp_path / "recording")
    for event in compiled(evenly(30)):
        builder.event(event)
    builder.samples(Series("python_modules", unit="count"), [9, 9], interval_s=4)
    assert alarms(builder.event(Unmeasured(time_s=7, what="a thing", reason="slow")).finish())


def test_a_time_that_was_not_measured_is_not_given(record):
    (finding,) = alarms(record(compiled(evenly(30), duration_s=None)))
    assert finding.title == "step was compiled 30 times"
    assert finding.evidence["compile_time_s"] is None


@pytest.mark.parametrize(
    ("events", "end_s"),
    [
        pytest.param(compiled(evenly(20)), None, id="a new shape at every step"),
        pytest.param(compiled(evenly(12), "new_function"), None, id="a new function at every step"),
        pytest.param(compiled(evenly(30), "other"), None, id="for no reason that is known"),
        pytest.param(compiled(evenly(64, 60)), None, id="cheap, but without end"),
        pytest.param(compiled(evenly(64), "python_scalar"), 600, id="in the first phase only"),
        pytest.param(compiled(evenly(40), **OPERATION), None, id="an operation"),
        pytest.param(compiled([1 + n // 8 * 5 + n / 10 for n in range(40)]), 28, id="at each test"),
    ],
)
def test_compiling_again_and_again_is_a_fault(record, events, end_s):
    (finding,) = alarms(record(events, end_s))
    assert (finding.cause, finding.evidence["compilations"]) == (events[-1].cause, len(events))


@pytest.mark.parametrize(
    ("events", "end_s"),
    [
        pytest.param(compiled(evenly(18)), None, id="sorted buckets and two short batches"),
        pytest.param(compiled(evenly(34), values=[*range(17)] * 2), None, id="train, then test"),
        pytest.param(compiled(evenly(10), "new_function"), None, id="ten folds"),
        pytest.param(compiled(evenly(30, 600), "new_function"), None, id="a sweep of long runs"),
        pytest.param(compiled(evenly(80), "new_session"), None, id="a sweep that clears up"),
        pytest.param(compiled(evenly(48)), 9, id="a jitted initialiser"),
        pytest.param(compiled(evenly(48), "new_function"), 9, id="a function for each layer"),
        pytest.param(compiled(evenly(200), **OPERATION), 24, id="eager initialisation"),
        pytest.param(
            [e for fold in range(10) for e in compiled(np.add(evenly(4), fold), "shape")[1:]]
            + compiled(evenly(10, 1), "new_function"),
            None,
            id="ten folds of four shapes",
        ),
        pytest.param(
            [e for n in range(5) for e in compiled(evenly(8), defined_at=f"train.py:{n}")],
            None,
            id="five functions of one name",
        ),
        pytest.param(
            [
                event
                for line in range(10)
                for event in compiled(
                    evenly(16), location=Location(file="a", line=line), **OPERATION
                )
            ],
            None,
            id="one operation on ten lines",
        ),
    ],
)
def test_a_bounded_need_to_compile_is_no_fault(record, events, end_s):
    recording = record(events, end_s)
    assert alarms(recording) == []
    assert len(warm_up_compilations(recording, recording.processes[0])) == len(events)


@pytest.mark.parametrize(("lengths", "expected"), [(4, 0), (16, 0), (50, 1), (500, 1)])
def test_lengths_in_random_order_are_a_fault_only_when_many(record, lengths, expected):
    for seed in range(10):
        times_s, end_s = first_meetings(lengths, 300, seed)
        assert len(alarms(record(compiled(times_s), end_s))) == expected


def test_a_fault_is_still_one_when_the_machine_slows_down_half_way(record):
    slow = compiled(
        [7 + step for step in range(10)], values=range(60, 70), duration_s=0.9, **OPERATION
    )
    assert len(alarms(record(compiled(evenly(60), **OPERATION) + slow))) == 1


def test_new_models_are_blamed_rather_than_each_models_last_batch(record):
    events = compiled(evenly(14, 0.3), "new_function") + compiled(np.add(evenly(15, 0.3), -0.2))[1:]
    (finding,) = alarms(record(events))
    assert finding.cause == "new_function"


def test_only_the_first_compilation_of_a_fault_is_warm_up(record):
    recording = record(compiled(evenly(30)))
    assert [e.time_s for e in warm_up_compilations(recording, recording.processes[0])] == [1]


def test_operations_make_one_finding_and_none_beside_the_users_own_function(record):
    events = [e for name in "abc" for e in compiled(evenly(50), subject=name, **OPERATION)]
    (finding,) = alarms(record(events))
    assert finding.title == "a and 2 other functions were compiled 150 times, taking 15 s"
    assert [f.subject for f in alarms(record(events + compiled(evenly(50))))] == ["step"]


def test_the_parts_of_one_function_make_one_finding(record):
    events = [e for line in (1, 4) for e in compiled(evenly(30), defined_at=f"train.py:{line}")]
    (finding,) = alarms(record(events))
    assert finding.title.startswith("step was compiled 60 times")


def test_a_librarys_model_is_reported_beside_the_users_function_but_no_backward_pass(record):
    library = {"library": True, "location": Location(file="train.py", line=9)}
    events = compiled(evenly(30)) + compiled(evenly(30), subject="forward", **library)
    events += compiled(evenly(30), subject="forward (backward)", **library)
    assert [finding.subject for finding in alarms(record(events))] == ["step", "forward"]


def test_a_framework_that_gave_up_is_a_fault_at_any_count(record):
    limit = Compilation(time_s=2, subject="step", defined_at="train.py:1", gave_up=True)
    (finding,) = alarms(record([*compiled(evenly(8)), limit], 600))
    assert finding.evidence["compilations"] == 8
    assert "stopped compiling" in finding.why


Mode = enum.Enum("Mode", "TRAIN TEST")
Size = namedtuple("Size", "rows columns")


@pytest.mark.parametrize(
    ("old", "new", "detail"),
    [
        ("mean", "sum", "k: 'mean' -> 'sum'"),
        (Mode.TRAIN, Mode.TEST, "k: Mode.TRAIN -> Mode.TEST"),
        (Size(2, 3), Size(2, 4), "k.columns: 3 -> 4"),
        ({"axes": [0]}, {"axes": [0, 1]}, "k['axes']: (0,) -> (0, 1)"),
        (np.float32(1), np.float32(2), "k: 1.0 -> 2.0"),
        (1, 10**5000, "k: 1 -> int #"),
        ("x" * 999 + "a", "x" * 999 + "b", "k: str #"),
        (tuple(range(99)), (*range(98), 0), "k: (0, 1, 2"),
    ],
    ids=["text", "enum", "named tuple", "nest", "numpy", "huge", "long text", "long tuple"],
)
def test_a_static_value_is_shown_briefly(old, new, detail):
    history = CallHistory()
    history.compare("f", None, history.static("k", old))
    cause, found = history.compare("f", None, history.static("k", new))
    assert cause == "static_argument"
    assert found.startswith(detail)
    assert len(found) < 200


def test_a_function_at_a_dead_ones_address_is_still_new():
    history = CallHistory()
    causes = [history.compare("f", lambda: None, {})[0] for _ in range(4)]
    assert causes == [None, "new_function", "new_function", "new_function"]


def test_the_history_stops_growing():
    history, sizes = CallHistory(), []
    tracemalloc.start()
    try:
        for half in range(2):
            for index in range(half * 6000, (half + 1) * 6000):
                arguments = {f"x{n}": ("shape", f"f32[{index}]") for n in range(3)}
                history.compare(index, lambda: None, arguments)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] < 1.2 * sizes[0]
