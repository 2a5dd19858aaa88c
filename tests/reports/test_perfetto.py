"""The trace, held to the rules of Chrome's JSON format."""

import json
from itertools import combinations

import numpy as np
import pytest
from analysis.ranks.cluster import Host
from reports.recordings import GIB, HOSTILE_SHOWN, on_host, phase

import stormlog
from stormlog._reports import perfetto


def trace(recording, folder):
    stormlog.export(recording, folder / "trace.json", to="perfetto")
    return json.loads((folder / "trace.json").read_text(), parse_constant=pytest.fail)


def of_kind(document, kind):
    return [event for event in document["traceEvents"] if event["ph"] == kind]


def test_counters_have_each_series_and_the_ledger_in_microseconds(oom, tmp_path):
    counters = of_kind(trace(oom, tmp_path), "C")
    live = oom.timeline("allocated_bytes")
    expected = list(zip((live.times_s * 1e6).round(), live.values, strict=True))
    for name in ("cuda:0 allocated_bytes", "live tensors (bytes)"):
        found = [(e["ts"], e["args"]["value"]) for e in counters if e["name"] == name]
        assert found[: len(expected)] == expected


def test_phases_and_compilations_are_slices_with_inner_ones_nested(oom, tmp_path):
    slices = {event["name"]: event for event in of_kind(trace(oom, tmp_path), "X")}
    assert {name: (e["ts"] / 1e6, e["dur"] / 1e6) for name, e in slices.items()} == {
        "compile step": (0.5, 2.5),
        "train": (10, 30),
        "forward": (15, 5),
        "validate": (45, pytest.approx(15)),
    }
    assert slices["train"]["tid"] == slices["forward"]["tid"] != slices["compile step"]["tid"]
    assert slices["train"]["args"]["peak_bytes"] == {"cuda:0": GIB}
    assert slices["validate"]["args"]["unfinished"]


def test_events_and_findings_are_instants(oom, tmp_path):
    instants = {event["name"]: event for event in of_kind(trace(oom, tmp_path), "i")}
    assert (instants["forecast"]["ts"], instants["forecast"]["args"]["full_in_s"]) == (15e6, 61)
    (failure,) = [event for name, event in instants.items() if name.startswith("Out of memory")]
    assert (failure["ts"], failure["args"]["failed at"]) == (59.9e6, "train.py:91")


def test_slices_on_one_track_never_cross(tmp_path):
    random = np.random.default_rng(0)
    paths = [("a",), ("a", "b"), ("a", "b", "c"), ("a", "d"), ("e",)]
    events = [
        phase(*paths[random.integers(5)], end_s=end_s, duration_s=random.uniform(0, 3))
        for end_s in np.sort(random.uniform(0, 60, 150)).tolist()
    ]
    slices = of_kind(trace(on_host(tmp_path / "r", [GIB], *events), tmp_path), "X")
    assert len(slices) == len(events)
    for one, other in combinations(sorted(slices, key=lambda e: (e["ts"], -e["dur"])), 2):
        if one["tid"] == other["tid"] and other["ts"] < one["ts"] + one["dur"]:
            assert other["ts"] + other["dur"] <= one["ts"] + one["dur"]
            assert other["args"]["path"].startswith(one["args"]["path"] + " > ")


def test_edges_that_cross_by_a_hair_stay_on_one_track(tmp_path):
    events = [
        phase("epoch", "a", end_s=2.001, duration_s=1.002),
        phase("epoch", end_s=3, duration_s=2),
        phase("epoch", "b", end_s=3.001, duration_s=1.001),
    ]
    slices = of_kind(trace(on_host(tmp_path / "r", [GIB], *events), tmp_path), "X")
    assert len({event["tid"] for event in slices}) == 1
    spans = [(event["ts"], event["ts"] + event["dur"]) for event in slices]
    assert spans == [(1e6, 3e6), (1e6, 2_001_000), (2_001_000, 3e6)]


def test_processes_with_one_pid_on_two_hosts_stay_apart(tmp_path):
    for rank, name in enumerate(("east", "west")):
        host = Host(tmp_path / "r", name)
        host.rank(rank, 2, pid=50, level=(rank + 1) * GIB, until_s=1).close()
        host.end(time_s=1)
    document = trace(tmp_path / "r", tmp_path)
    names = {e["pid"]: e["args"]["name"] for e in of_kind(document, "M") if "tid" not in e}
    levels = [e for e in of_kind(document, "C") if e["name"] == "host anonymous_bytes"]
    assert {names[e["pid"]]: e["args"]["value"] for e in levels} == {
        "process 50 (rank 0) on east": GIB,
        "process 50 (rank 1) on west": 2 * GIB,
    }


def test_the_users_text_is_valid_unicode(hostile, tmp_path):
    document = trace(hostile, tmp_path)
    assert HOSTILE_SHOWN in [event["name"] for event in of_kind(document, "X")]
    assert json.dumps(document, ensure_ascii=False).encode()


def test_a_trace_that_would_be_too_large_keeps_its_peaks_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(perfetto, "_MOST_READINGS", 200)
    levels = [9 * GIB if index == 1234 else GIB + index for index in range(2000)]
    document = trace(on_host(tmp_path / "r", levels), tmp_path)
    values = [event["args"]["value"] for event in of_kind(document, "C")]
    assert len(values) <= 200
    assert values.count(9 * GIB) == 2
    assert "100 readings" in document["metadata"]["thinned"]
