"""0.4's analyzers find what is there, and stay quiet about what is not."""

import json
from types import SimpleNamespace

import pytest
from profilers.files.made import GIB, event, monitored, phase, run, saved

import stormlog
import stormlog.jax
import stormlog.tensorflow
from stormlog._model import series_names
from support import MIB

ANALYZERS = [
    stormlog.MemoryAnalyzer,
    stormlog.tensorflow.TensorFlowAnalyzer,
    stormlog.jax.MemoryAnalyzer,
]
GAPS = {
    "drift": ([n * GIB // 4 for n in range(12)], [("persistent_drift", "critical")]),
    "brief drift": ([n * GIB for n in range(5)], [("persistent_drift", "critical")]),
    "step": ([GIB] * 6 + [3 * GIB] * 6, [("persistent_drift", "warning")]),
    "spike": ([GIB] * 6 + [4 * GIB] + [GIB] * 5, [("transient_spike", "warning")]),
    "spike at the end": ([GIB] * 11 + [4 * GIB], [("transient_spike", "warning")]),
    "start-up": ([4 * GIB] + [GIB] * 11, []),
    "warm-up": ([0] + [GIB] * 11, []),
    "sawtooth": ([n % 4 * GIB for n in range(20)], []),
    "noise": ([GIB] * 6 + [GIB + 2 * MIB] + [GIB] * 5, []),
    "small": ([n * 20 * MIB for n in range(12)], []),
    "nothing": ([], []),
}
SERIES = {
    "leak": ([800 + 20 * n for n in range(10)], ["monotonic_increase"]),
    "long leak": ([800 + n / 10 + 50 * (n % 7) for n in range(3000)], ["monotonic_increase"]),
    "warm-up": ([100, 400, 700] + [800] * 17, []),
    "sawtooth": ([800 + 40 * (n % 10) for n in range(60)], []),
    "jitter": ([800 + n / 100 for n in range(20)], []),
    "too short": ([800 + 20 * n for n in range(9)], []),
    "spike": ([800] * 10 + [2000] + [800] * 10, ["memory_spikes"]),
    "never freed": ([800] * 10 + [2000] * 10, ["insufficient_cleanup"]),
}


@pytest.mark.parametrize("analyzer", ANALYZERS)
@pytest.mark.parametrize("shape", GAPS)
def test_a_gap_is_classified_from_events_or_dicts(analyzer, shape):
    gaps, expected = GAPS[shape]
    events = [event(tick, gap=gap) for tick, gap in enumerate(gaps)]
    for given in (events, [vars(one) for one in events]):
        found = analyzer().analyze_memory_gaps(given)
        assert [(one.classification, one.severity) for one in found] == expected


def test_fragmentation_is_found_with_its_innermost_phase():
    events = [event(tick, gap=GIB, inactive_memory=GIB) for tick in range(2, 6)]
    events += [phase(0, "enter", "train"), phase(1, "enter", "train", "step")]
    (found,) = stormlog.MemoryAnalyzer().analyze_memory_gaps(events)
    assert isinstance(found, stormlog.tensorflow.TensorFlowGapFinding)
    assert (found.classification, found.evidence["avg_fragmentation_ratio"]) == (
        "fragmentation_like",
        0.5,
    )
    assert found.phase_attribution.phase_path == "train / step"


def ranks(ticks, context=None):
    """Each rank's gap spikes at its own tick."""
    return [
        event(
            n,
            gap=3 * GIB * (n == tick),
            context=context if n == tick else None,
            rank=rank,
            world_size=2,
        )
        for rank, tick in enumerate(ticks)
        for n in range(20)
    ]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (ranks([10, 10], "nccl all_reduce"), ["collective_confident"] * 2),
        (ranks([10, 10]), ["collective_suspect"] * 2),
        (ranks([5, 15]), []),
    ],
)
def test_a_spike_is_a_collectives_if_it_is_marked_or_on_every_rank(events, expected):
    found = stormlog.MemoryAnalyzer().analyze_collective_attribution(events)
    assert [one.classification for one in found] == expected


def test_a_spike_in_a_long_phase_that_names_a_collective_has_its_interval_and_phase():
    events = [event(10 * n, gap=GIB + 3 * GIB * (n == 10)) for n in range(20)]
    events += [phase(50, "enter", "all_reduce"), phase(150, "exit", "all_reduce")]
    (found,) = stormlog.MemoryAnalyzer().analyze_collective_attribution(events)
    assert found.interval_start_ns < events[10].timestamp_ns < found.interval_end_ns
    assert (found.evidence.marker_hits, found.evidence.peak_gap_bytes) == (1, 4 * GIB)
    assert found.phase_attribution.phase_path == "all_reduce"


def test_a_marker_at_the_top_of_a_slow_spike_counts():
    gaps = [0] * 8 + [GIB, 2 * GIB, 3 * GIB, 2 * GIB, GIB] + [0] * 18
    events = [event(n, gap=gap, context="nccl" * (n == 10)) for n, gap in enumerate(gaps)]
    (found,) = stormlog.MemoryAnalyzer().analyze_collective_attribution(events)
    assert (found.evidence.marker_hits, found.evidence.peak_gap_bytes) == (1, 3 * GIB)


def test_every_spike_of_a_long_run_is_attributed():
    events = [event(n, gap=3 * GIB * (n % 10 == 5), context="nccl") for n in range(700)]
    assert len(stormlog.MemoryAnalyzer().analyze_collective_attribution(events)) == 70


def test_a_spike_in_the_last_samples_is_described_as_a_spike():
    events = [event(n, gap=gap) for n, gap in enumerate(GAPS["spike at the end"][0])]
    (found,) = stormlog.MemoryAnalyzer().analyze_memory_gaps(events)
    assert found.description == (
        "1 spike outside the allocator on cuda:0, of up to 3.0 GiB above the usual gap."
    )


def test_a_gap_is_found_without_a_count_of_allocated_bytes(tmp_path, capsys):
    supports = ("allocator_reserved", "device_used", "device_total")
    able = stormlog.DeviceMemoryCapabilities(
        "npu", "mine", "test", **{f"supports_{name}": True for name in supports}
    )
    stated = {"memory_capabilities": vars(able)}
    events = [
        event(n, None, gap=gap, metadata=stated, **stated) for n, gap in enumerate(GAPS["drift"][0])
    ]
    (found,) = stormlog.MemoryAnalyzer().analyze_memory_gaps(events)
    assert (found.classification, found.severity) == ("persistent_drift", "critical")
    assert stormlog.MemoryAnalyzer().analyze_collective_attribution(events) == []
    path = saved(tmp_path / "events.json", events)
    assert run("gpumemprof", ["analyze", str(path)]) == 0
    assert "persistent_drift" in capsys.readouterr().out
    assert not stormlog.analyze(path).notes
    assert not stormlog.load(path).timelines(series_names.ALLOCATED)


def test_each_session_has_its_own_gap():
    steady = [event(n, gap=GIB) for n in range(12)]
    drifting = [event(n, gap=n * GIB // 4, session_id="two") for n in range(12)]
    (found,) = stormlog.MemoryAnalyzer().analyze_memory_gaps(steady + drifting)
    assert found.evidence["gap_end_bytes"] == 11 * GIB // 4
    assert found.evidence["slope_bytes_per_sec"] == pytest.approx(2.5 * GIB)
    assert found.evidence_timestamp_ns == drifting[-1].timestamp_ns


def test_sensitivity_is_checked_and_applied():
    strict = stormlog.MemoryAnalyzer(collective_sensitivity="low")
    assert strict.analyze_collective_attribution(ranks([10, 10])) == []
    for settings in ({"collective_sensitivity": "x"}, {"collective_threshold_overrides": {"x": 1}}):
        with pytest.raises(ValueError, match="'x'"):
            stormlog.MemoryAnalyzer(**settings)


def test_the_rank_that_rose_first_is_named_across_sessions(tmp_path):
    events = [vars(one) | {"session_id": f"of {one.rank}"} for one in ranks([15, 5])]
    path, output = saved(tmp_path / "events", events), tmp_path / "report"
    flags = ["--output", str(output), "--visualization", "--plot-dir", str(tmp_path)]
    assert run("gpumemprof", ["analyze", str(path), *flags]) == 0
    first, _ = json.loads(output.read_text())["cross_rank_analysis"]["first_cause_suspects"]
    assert (first["rank"], first["lead_over_cluster_onset_ns"]) == (1, 10**9)
    assert (tmp_path / "cross_rank_timeline.png").read_bytes().startswith(b"\x89PNG")


def test_a_world_of_any_stated_size_is_compared_in_bounded_memory():
    events = [event(0, rank=rank, world_size=2**60) for rank in (0, 2)]
    found = stormlog.MemoryAnalyzer().analyze_cross_rank_timeline(events)
    assert (found["world_size"], found["missing_ranks"][:2]) == (2**60, [1, 3])


@pytest.mark.parametrize("shape", SERIES)
def test_only_lasting_growth_is_a_leak(shape):
    usage, expected = SERIES[shape]
    result = SimpleNamespace(memory_usage=usage, timestamps=range(len(usage)))
    analyzer, leaks = stormlog.tensorflow.TensorFlowAnalyzer(), "monotonic_increase" in expected
    assert [found["type"] for found in analyzer.detect_memory_leaks(result)] == expected
    in_jax = stormlog.jax.MemoryAnalyzer().detect_memory_leaks(result)
    assert [found["type"] for found in in_jax] == ["leak"] * leaks
    score = analyzer.score_optimization(result)
    assert score["priority_actions"] == ["Fix the memory leak"] * leaks
    assert 0 < score["overall_score"] <= (5 if leaks else 10)
    assert "fragmentation" not in score["categories"]


def test_a_cycle_is_a_pattern_and_a_ramp_is_none():
    def patterns(shape):
        result = SimpleNamespace(memory_usage=SERIES[shape][0])
        return stormlog.tensorflow.TensorFlowAnalyzer().detect_patterns(result)

    assert [found["period_samples"] for found in patterns("sawtooth")] == [10]
    assert patterns("leak") == []


@pytest.mark.parametrize(
    ("events", "kinds"),
    [
        ([event(n, GIB + n * 20 * MIB) for n in range(12)], ["leak"]),
        ([event(10 * n, GIB + n * 5 * MIB) for n in range(120)], ["leak"]),
        ([event(n, gap=n * GIB // 4) for n in range(12)], ["hidden_memory"]),
        ([event(n) for n in range(12)], []),
    ],
)
def test_a_leak_or_a_drift_is_found_once_and_costs_the_grade(events, kinds, tmp_path):
    findings = stormlog.analyze(saved(tmp_path / "events", events)).findings
    assert [finding.kind for finding in findings] == kinds
    report = stormlog.MemoryAnalyzer().generate_optimization_report(events=events)
    assert len(report["critical_issues"]) == len(report["recommendations"]) == len(kinds)
    assert report["optimization_score"]["grade"] == ("D" if kinds else "A")


def test_a_function_that_keeps_memory_is_named():
    def call(name, start, kept):
        before, after = (
            stormlog.MemorySnapshot(start, level, level, level, level, level, 0, 0)
            for level in (start * GIB, (start + kept) * GIB)
        )
        return stormlog.ProfileResult(name, 0.1, before, after, after, GIB, GIB - kept * GIB, 0, 0)

    results = [
        call(name, n + (name == "tidy"), name == "keeps")
        for n in range(6)
        for name in ("keeps", "tidy")
    ]
    analyzer = stormlog.MemoryAnalyzer(SimpleNamespace(results=results))
    (pattern,) = analyzer.analyze_memory_patterns()
    assert (pattern.pattern_type, pattern.affected_functions) == ("memory_leak", ["keeps"])
    assert [insight.category for insight in analyzer.generate_performance_insights()] == [
        "temporal"
    ]
    assert json.loads(json.dumps(analyzer.generate_optimization_report()))["critical_issues"]


@pytest.mark.parametrize(
    ("tool", "alerts", "scale"), [("tfmemprof", [], 1), ("jaxmemprof", 0, MIB)]
)
@pytest.mark.parametrize(("shape", "verdict"), [("leak", "Potential"), ("jitter", "No")])
def test_the_text_report_says_whether_it_leaks(tool, alerts, scale, shape, verdict, tmp_path):
    path = saved(tmp_path / "m.json", monitored(SERIES[shape][0], alerts=alerts, scale=scale))
    flags = ["--detect-leaks", "--optimize", "--report", str(tmp_path / "r.txt")]
    assert run(tool, ["analyze", "--input", str(path), *flags]) == 0
    text = (tmp_path / "r.txt").read_text()
    assert f"{verdict} memory leaks detected" in text and "fragmentation" not in text.lower()


def test_a_gap_is_found_in_the_events_of_a_collector_for_the_cpu():
    events = [vars(event(tick, gap=gap)) for tick, gap in enumerate(GAPS["drift"][0])]
    for one in events:
        one["device_id"], one["metadata"]["memory_capabilities"]["backend"] = -1, "cpu"
    (found,) = stormlog.MemoryAnalyzer().analyze_memory_gaps(events)
    assert found.classification == "persistent_drift"
