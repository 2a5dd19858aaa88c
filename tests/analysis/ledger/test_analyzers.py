"""What the ledger's analyzers find, and what they leave alone."""

import random

import pytest
from analysis.ledger.scenes import CONTEXT, GIB, MIB, NEIGHBOUR, Framework, after, analyse, during

STEADY = Framework(live=4 * GIB, reserved=5 * GIB, split=0, retries=0, ooms=0)
JAX = Framework(live=GIB, reserved=12 * GIB, name="jax", limit=12 * GIB, preallocated=True)


def summary(report):
    return [(finding.kind, finding.cause, finding.severity) for finding in report.findings]


@pytest.mark.parametrize("listed_as", [1, 5_000_000], ids=["own id", "container"])
@pytest.mark.parametrize(
    ("outside", "shape", "severity", "size"),
    [
        (lambda t: CONTEXT + int(20 * t) * MIB, "drift", "medium", 1200 * MIB),
        (lambda t: CONTEXT + int(100 * t) * MIB, "drift", "high", 6000 * MIB),
        (after(30, CONTEXT + 2 * GIB, CONTEXT), "step", "low", 2 * GIB),
        (after(30, CONTEXT + 10 * GIB, CONTEXT), "step", "medium", 10 * GIB),
        (during(30, 33, CONTEXT + 2 * GIB, CONTEXT), "spike", "low", 2 * GIB),
        (during(35, 38, CONTEXT + 10 * GIB, CONTEXT), "spike", "medium", 10 * GIB),
    ],
)
def test_hidden_memory_is_told_by_its_shape(tmp_path, outside, shape, severity, size, listed_as):
    report = analyse(tmp_path, STEADY, outside=outside, listed_as=listed_as)
    assert summary(report) == [("hidden_memory", shape, severity)]
    assert report.findings[0].bytes == pytest.approx(size, rel=0.1)


@pytest.mark.parametrize("steps", [True, False])
@pytest.mark.parametrize(
    "outside",
    [
        after(0.5, 3 * GIB, CONTEXT),
        after(30, CONTEXT + 300 * MIB, CONTEXT),
        lambda t: CONTEXT + int(60 * min(t, 10)) * MIB,
        lambda t: CONTEXT + random.Random(t).randrange(200) * MIB,
        after(59, CONTEXT, 3 * GIB),
    ],
    ids=["set-up", "kernels loaded late", "a cache that fills", "noise", "tear-down"],
)
def test_ordinary_memory_outside_the_allocator_is_no_finding(tmp_path, outside, steps):
    assert summary(analyse(tmp_path, STEADY, outside=outside, steps=steps)) == []


def test_a_cache_that_comes_and_goes_between_two_samples_is_no_spike(tmp_path):
    torch = Framework(live=GIB, reserved=during(30.02, 30.08, 9 * GIB, 2 * GIB))
    assert summary(analyse(tmp_path, torch)) == []


def test_a_leak_of_tensors_is_not_also_hidden_memory(tmp_path):
    torch = Framework(live=lambda t: int(100 * t) * MIB, reserved=lambda t: int(100 * t + 20) * MIB)
    assert [finding.kind for finding in analyse(tmp_path, torch).findings] == ["leak"]


def fragmented(**fields):
    return Framework(**{"live": 9 * GIB, "reserved": 15 * GIB, "split": 5 * GIB} | fields)


def test_fragmentation_comes_with_the_setting_and_what_it_can_win(tmp_path):
    report = analyse(tmp_path, fragmented(retries=after(30, 2)))
    assert summary(report) == [("fragmentation", None, "medium")]
    assert "expandable_segments:True" in report.findings[0].advice
    assert "win back up to 5.0 GiB" in report.findings[0].advice


@pytest.mark.parametrize("setting", ["expandable_segments:True", "max_split_size_mb:128"])
def test_a_setting_that_is_on_is_never_advised(tmp_path, setting):
    report = analyse(tmp_path, fragmented(settings=f"PYTORCH_ALLOC_CONF={setting}"))
    assert summary(report) == [("fragmentation", None, "low")]
    assert setting.partition(":")[0] not in report.findings[0].advice


@pytest.mark.parametrize(
    "torch",
    [fragmented(mark=14.5 * GIB), fragmented(live=GIB, reserved=7 * GIB), fragmented(split=0)],
    ids=["each step fills the gaps", "there is room", "the cache is whole"],
)
def test_an_unused_cache_is_not_fragmentation(tmp_path, torch):
    assert summary(analyse(tmp_path, torch)) == []


@pytest.mark.parametrize(
    ("retries", "ooms", "expected"),
    [
        (lambda t: int(t / 10), 0, [("allocation_retries", None, "medium")]),
        (after(30, 1), 0, [("allocation_retries", None, "low")]),
        (after(0.3, 8), 0, []),
        (after(30, 4), after(30, 4), []),
    ],
    ids=["again and again", "once", "in the first steps", "each a failure"],
)
def test_retries_are_an_early_warning(tmp_path, retries, ooms, expected):
    torch = Framework(live=14 * GIB, reserved=15 * GIB, split=0, retries=retries, ooms=ooms)
    report = analyse(tmp_path, torch)
    assert [found for found in summary(report) if found[0] != "oom"] == expected


def test_retries_are_counted_in_constant_memory(tmp_path):
    torch = Framework(live=14 * GIB, reserved=15 * GIB, split=0, retries=after(30, 2**50))
    (finding,) = analyse(tmp_path, torch).findings
    assert (finding.evidence["retries"], finding.evidence["first_s"]) == (2**50, 30)


@pytest.mark.parametrize(("live", "severity"), [(3 * GIB, "medium"), (GIB, "low")])
def test_a_pool_that_another_framework_could_use_is_named(tmp_path, live, severity):
    report = analyse(tmp_path, JAX, Framework(live=live, reserved=live))
    assert summary(report) == [("contention", "two_frameworks", severity)]
    assert (report.findings[0].bytes, report.findings[0].advice) == (11 * GIB, "Tell jax to share.")


def test_two_frameworks_that_take_what_they_need_are_left_alone(tmp_path):
    assert summary(analyse(tmp_path, Framework(live=GIB, reserved=GIB, name="jax"), STEADY)) == []


@pytest.mark.parametrize(
    ("others", "severity"),
    [
        (after(30, 10 * GIB), "medium"),
        (10 * GIB, "low"),
        (after(30, 5 * GIB), None),
        (during(30, 30.2, 10 * GIB), None),
    ],
    ids=["arrives", "was there", "leaves room", "for an instant"],
)
def test_another_process_is_blamed_only_if_it_leaves_no_room(tmp_path, others, severity):
    report = analyse(tmp_path, STEADY, others=others)
    assert summary(report) == ([("contention", "other_process", severity)] if severity else [])
    assert all(f"process {NEIGHBOUR} holds 10.0 GiB" in f.why for f in report.findings)


@pytest.mark.parametrize("frameworks", [[], [Framework(live=0, reserved=0, name="jax")]])
def test_a_full_gpu_that_the_job_has_only_opened_is_no_squeeze(tmp_path, frameworks):
    assert summary(analyse(tmp_path, *frameworks, others=after(30, 15 * GIB))) == []
