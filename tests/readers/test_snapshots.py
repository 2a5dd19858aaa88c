import gzip
import json
import os
import pickle

import pytest

import stormlog

MIB = 2**20
LIBRARY = [
    {"filename": "??", "line": 0, "name": "c10::cuda::malloc"},
    {"filename": "/venv/lib/python3.11/site-packages/torch/nn/linear.py", "line": 5, "name": "f"},
]


def made_at(line):
    return [*LIBRARY, {"filename": "/job/train.py", "line": line, "name": "step"}]


def block(address, size, line=None):
    state = (
        {"state": "active_allocated", "frames": made_at(line)} if line else {"state": "inactive"}
    )
    return {"address": address * MIB, "size": size * MIB, **state}


def segment(*blocks, device=0):
    return {
        "device": device,
        "address": blocks[0]["address"],
        "total_size": sum(b["size"] for b in blocks),
        "allocated_size": sum(b["size"] for b in blocks if b["state"] == "active_allocated"),
        "blocks": list(blocks),
    }


def trace(*entries):
    return [
        {"action": action, "addr": at * MIB, "size": size * MIB, "frames": made_at(line)}
        | {"time_us": 1_700_000_000_000_000 + 1000 * number}
        for number, (action, at, size, line) in enumerate(entries)
    ]


@pytest.fixture
def snapshot():
    """10 MiB of weights and 5 MiB from before the history, then 60 MiB that come and go."""
    history = trace(
        ("segment_alloc", 100, 64, 20),
        ("alloc", 100, 40, 20),
        ("alloc", 140, 20, 30),
        ("free_requested", 100, 40, 99),
        ("free_requested", 10, 5, 99),
        # Made before the first one's release has completed, which is no new peak.
        ("alloc", 160, 4, 40),
        ("free_completed", 100, 40, 99),
        ("free_requested", 140, 20, 99),
    )
    segments = [
        segment(block(0, 10, line=10), block(10, 6)),
        segment(block(100, 60), block(160, 4, line=40)),
    ]
    return {"segments": segments, "device_traces": [history]}


def figures(report):
    return [
        (use.name, use.allocated_bytes / MIB, use.reserved_bytes / MIB, use.peak_bytes / MIB)
        for use in report.devices
    ]


def holders(report):
    held = [finding for finding in report.findings if finding.kind == "holder"]
    return [(finding.location and finding.location.line, finding.bytes / MIB) for finding in held]


@pytest.mark.parametrize(
    "encode",
    [
        *(lambda data, n=n: pickle.dumps(data, protocol=n) for n in range(6)),
        lambda data: gzip.compress(pickle.dumps(data)),
        json.dumps,
    ],
)
def test_devices_are_as_of_the_dump_and_holders_as_of_the_peak(read, snapshot, encode):
    report = read(encode(snapshot))
    assert figures(report) == [("cuda:0", 14, 80, 75)]
    assert holders(report) == [(20, 40), (30, 20), (10, 10), (None, 5)]
    assert (report.status, report.file.partial) == (None, False)
    assert (report.file.figures["segments"], report.file.figures["trace_events"]) == (2, 8)


def test_of_equal_highs_the_peak_is_one_that_has_its_lines(read):
    history = trace(
        ("free_requested", 0, 50, 99), ("alloc", 0, 50, 20), ("free_requested", 0, 50, 99)
    )
    snapshot = {"segments": [segment(block(0, 50))], "device_traces": [history]}
    assert holders(read(pickle.dumps(snapshot))) == [(20, 50)]


def test_the_history_becomes_timelines(tmp_path, snapshot):
    (tmp_path / "in").write_bytes(pickle.dumps(snapshot))
    recording = stormlog.load(tmp_path / "in")
    assert (recording.timeline("allocated_bytes").values / MIB).tolist() == [
        *(15, 55, 75, 35, 30, 34, 14, 14)
    ]
    assert (recording.timeline("reserved_bytes").values / MIB).tolist() == [16, 80, 80]
    assert recording.duration_s == pytest.approx(0.007)


def test_the_old_form_has_no_addresses_and_no_clock(read, snapshot):
    for old in (b for each in snapshot["segments"] for b in each["blocks"]):
        old["history"] = [{"addr": old.pop("address"), "frames": old.pop("frames", made_at(1))}]
    for entry in snapshot["device_traces"][0]:
        del entry["time_us"]
    report = read(pickle.dumps(snapshot))
    assert figures(report) == [("cuda:0", 14, 80, 75)]
    assert holders(report) == [(20, 40), (30, 20), (10, 10), (None, 5)]


def test_a_bare_list_of_segments_covers_every_device(read):
    report = read(pickle.dumps([segment(block(0, 8)), segment(block(0, 3, line=7), device=1)]))
    assert figures(report) == [("cuda:1", 3, 3, 3), ("cuda:0", 0, 8, 0)]
    assert holders(report) == [(7, 3)]


@pytest.mark.parametrize("expandable", [False, True])
def test_a_failure_in_the_history_gets_a_verdict(read, snapshot, expandable):
    failure = trace(*[("oom", 0, 62, 50)] * 9)[-1] | {"device_free": MIB}
    del failure["addr"]
    snapshot["device_traces"][0].append(failure)
    snapshot["allocator_settings"] = {"expandable_segments": expandable}
    report = read(pickle.dumps(snapshot))
    oom = report.findings[0]
    assert (report.status, oom.cause, oom.location.line) == ("oom", "fragmentation", 50)
    assert ("expandable_segments" in oom.advice) is not expandable


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_a_pickle_never_runs_code(read, tmp_path, snapshot, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for content in (MakesAFolder(), snapshot | {"extra": MakesAFolder()}):
        with pytest.raises(stormlog.StormlogError, match=r"refers to code \(posix.mkdir\)"):
            read(pickle.dumps(content, protocol=protocol))
    assert not (tmp_path / "ran").exists()


def test_a_cut_pickle_gives_the_segments_that_it_has(read, snapshot):
    data = pickle.dumps(snapshot)
    report = read(data[:-40])
    assert figures(report) == [("cuda:0", 14, 80, 14)]
    assert (report.status, report.file.partial) == ("incomplete", True)
    assert "the pickle is cut short" in report.notes[0]
    with pytest.raises(stormlog.StormlogError, match=r"cut short.*before its first segment"):
        read(data[:60])


@pytest.mark.parametrize("store", [b"r\0\0\0\x04", b"r\0\0\x40\0", b"p4000000\n"])
def test_a_damaged_index_does_not_size_the_unpicklers_table(read, snapshot, store):
    data = pickle.dumps(snapshot, protocol=2)
    report = read(data[:-1] + store + b".")
    assert f"damaged at byte {len(data) - 1:,}" in report.notes[0]


def test_a_small_pickle_of_shared_lists_is_not_spelt_out(read, snapshot):
    nested = [0]
    for _ in range(7):
        nested = [nested] * 10
    snapshot["segments"].append({"total_size": nested})
    snapshot["allocator_settings"] = {"roundup_power2_divisions": nested}
    snapshot["device_traces"][0].append({"action": "oom", "size": nested})
    assert len(read(pickle.dumps(snapshot)).notes[1]) < 400
    snapshot["device_traces"] = [snapshot["device_traces"][0][:1] * 100] * 100
    with pytest.raises(stormlog.StormlogError, match="more entries than bytes"):
        read(pickle.dumps(snapshot))


@pytest.mark.parametrize("action", ["alloc", "segment_alloc", "segment_free"])
@pytest.mark.parametrize("size", [2**63 - 1, 2**59, 1 - 2**63])
def test_a_history_whose_sums_would_wrap_round_is_left_out(read, snapshot, action, size):
    entries = trace(*[(action, 1000 + at, 0, 50) for at in range(20)])
    snapshot["device_traces"][0] += [entry | {"size": size} for entry in entries]
    report = read(pickle.dumps(snapshot))
    assert figures(report) == [("cuda:0", 14, 80, 14)]
    assert "its sizes are out of range" in report.notes[0]


def test_segments_whose_sum_would_wrap_round_are_refused(read):
    with pytest.raises(stormlog.StormlogError, match="is damaged: its sizes are out of range"):
        read(pickle.dumps([segment(block(at, 2**38, line=7)) for at in range(40)]))


def test_malformed_parts_are_left_out(read, snapshot):
    snapshot["segments"].append({"total_size": "much"})
    del snapshot["device_traces"][0][1]["size"]
    report = read(pickle.dumps(snapshot))
    assert figures(report) == [("cuda:0", 14, 80, 14)]
    assert [note.partition(" could")[0] for note in report.notes] == [
        "This result is partial: 1 segment",
        "This result is partial: the history of cuda:0",
    ]


@pytest.mark.parametrize("content", [{"weights": [1]}, [1, 2], 5])
def test_another_pickle_is_refused(read, content):
    with pytest.raises(stormlog.StormlogError, match="not a memory snapshot"):
        read(pickle.dumps(content))
