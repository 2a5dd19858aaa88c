"""Every later release has to open these, so the files in format_1/ are never made again.

Stormlog 0.5.0 recorded them from real jobs. Only paths, the host's name and its boot id were
replaced. `leak` forks a worker, compiles with JAX, keeps 1 MiB in each of 300 steps and then asks
for 1 PiB, under a cap that was low enough for roll-ups. In `ranks`, torchrun starts two ranks and
the second kills itself.
"""

import csv
import json
from collections import Counter
from pathlib import Path

import attrs
import pytest

import stormlog
from stormlog.plugin import Event, Series
from stormlog.testing import RecordingBuilder
from support import MIB

KEPT = Path(__file__).with_name("format_1")
EVENTS = {
    "leak": "census=7 closed=3 compilation=2 device=1 ended=1 failure=1 forecast=1 new_high=10"
    " out_of_memory=1 phase=23 process=2 process_gone=1 rolled_up=12 search=8 unmeasured=1",
    "ranks": "census=3 closed=2 collective=4 device=1 ended=1 failure=1 joined=2 new_high=6"
    " process=3 process_gone=2 rank_ended=2 unmeasured=1",
}


@pytest.mark.parametrize(("name", "rows"), [("leak", 1749), ("ranks", 523)])
def test_every_row_is_read_under_its_own_name(name, rows):
    stored = Counter()
    for writer in (path.parent for path in (KEPT / name).glob("*/manifest.json")):
        lines = (line for path in writer.glob("events-*") for line in path.read_text().splitlines())
        names = {e["id"]: e["series"]["name"] for e in map(json.loads, lines) if "series" in e}
        for path in writer.glob("samples-*"):
            table = csv.DictReader(path.read_text().splitlines())
            stored.update((names[int(row["series"])], float(row["value"])) for row in table)
    timelines = stormlog.load(KEPT / name).timelines()
    assert Counter((t.series.name, value) for t in timelines for value in t.values) == stored
    assert stored.total() == rows


@pytest.mark.parametrize("name", EVENTS)
def test_every_event_fits_its_class(name):
    recording = stormlog.load(KEPT / name)
    stormlog.analyze(recording)
    classes = {c.kind: c for c in Event.__subclasses__() if c.__module__.startswith("stormlog.")}
    expected = dict(pair.split("=") for pair in EVENTS[name].split())
    assert {kind: str(len(recording.events(classes[kind]))) for kind in expected} == expected
    assert recording.skipped_records == 0


def test_a_plugins_own_numbers_may_be_of_any_size(tmp_path):
    @attrs.frozen(kw_only=True)
    class Diverged(Event):
        kind = "diverged"
        checksum: int
        loss: float

    losses = [2.5, 3e38, -1e300]
    builder = RecordingBuilder(tmp_path).samples(Series("loss"), losses)
    builder.samples(Series("rss_bytes"), [MIB, 1e300])
    recording = builder.event(Diverged(checksum=2**256 - 1, loss=1e300)).finish()
    assert [(e.checksum, e.loss) for e in recording.events(Diverged)] == [(2**256 - 1, 1e300)]
    assert recording.timeline("loss").values.tolist() == losses
    assert (recording.timeline("rss_bytes").peak, recording.skipped_records) == (MIB, 1)


def test_a_signal_that_this_system_lacks_is_given_by_its_number(tmp_path):
    (finding,) = stormlog.analyze(RecordingBuilder(tmp_path).finish(signal=100)).findings
    assert finding.title == "Ended by signal 100"


def test_the_leak_and_the_failure_are_explained():
    recording = stormlog.load(KEPT / "leak")
    report = stormlog.analyze(recording)
    assert (report.status, report.exit_code, report.steps) == ("oom", 1, 300)
    assert (report.peak_bytes, report.duration_s) == (539_836_416, 19.071)
    assert [(p.pid, p.role) for p in recording.processes] == [(23922, "main"), (23974, "child")]
    oom, leak = report.findings[:2]
    assert (oom.cause, oom.bytes, oom.location.line) == ("request_too_large", 2**50, 31)
    assert (leak.kind, leak.cause, leak.holder) == ("leak", "container", "history in train()")
    assert leak.location.source == "history.append(np.ones(2**20, np.uint8))"
    assert leak.evidence["bytes_per_step"] == pytest.approx(MIB, rel=0.05)
    phases = {tuple(phase.path): phase.count for phase in report.phases}
    assert phases == {("train",): 300, ("train", "forward"): 300, ("evaluate",): 1}
    assert report.ledger[0].at_peak.parts == {
        "job": 539_836_416,
        "other_processes": 691_621_888,
        "free": 24_042_078_208,
    }
    assert (report.retention.readings_rolled_up, report.retention.window_s) == (3480, 0.5)


def test_the_rank_that_was_killed_is_named():
    report = stormlog.analyze(KEPT / "ranks")
    assert (report.status, report.exit_code, report.steps) == ("killed", 1, 20)
    assert report.peak_bytes == 557_017_088
    assert [(m.process.rank, m.process.pid) for m in report.ranks.members] == [
        (0, 28227),
        (1, 28229),
    ]
    first = report.findings[0]
    assert (first.kind, first.cause, first.process.rank) == ("rank_failure", "killed", 1)
