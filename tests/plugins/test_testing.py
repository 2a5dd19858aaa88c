"""`stormlog.testing`, as a plugin's author uses it."""

import pytest

import stormlog
from stormlog.plugin import Finding, Series, Unmeasured, hookimpl
from stormlog.testing import FakeDevice, RecordingBuilder, registered


class Peaks:
    @hookimpl
    def stormlog_analyze(self, recording):
        for timeline in recording.timelines("rss_bytes"):
            peak = timeline.values.max()
            yield Finding(kind="peak", severity="low", title="Peak", evidence={"bytes": peak})


def test_a_registered_analyzer_runs_only_inside_the_block(tmp_path):
    recording = RecordingBuilder(tmp_path).samples(Series("rss_bytes"), [1, 3, 2]).finish()
    with registered(Peaks()):
        (finding,) = stormlog.analyze(recording).to_dict()["findings"]
    assert finding["evidence"] == {"bytes": 3}
    assert stormlog.analyze(recording).findings == []


def test_several_plugins_can_be_registered_without_naming_them(tmp_path):
    device = FakeDevice("npu:0", capacity_bytes=1000)
    with registered(device), registered(Peaks()):
        with stormlog.record(tmp_path):
            device.allocate(700)
            device.free(600)
        report = stormlog.analyze(tmp_path)
    use = report.devices[0]
    assert (use.name, use.peak_bytes, use.capacity_bytes) == ("npu:0", 700, 1000)
    assert "peak" in [finding.kind for finding in report.findings]


def test_the_builder_keeps_its_clock_processes_and_ending(tmp_path):
    builder = RecordingBuilder(tmp_path, command="fit.py")
    builder.samples(Series("rss_bytes"), [5, 5], start_s=86_400, interval_s=60, pid=9)
    builder.event(Unmeasured(what="heat", reason="no sensor", time_s=7), pid=9)
    recording = builder.finish(signal=15)
    timeline, (event,) = recording.timeline("rss_bytes"), recording.events(Unmeasured)
    assert timeline.times_s.tolist() == [86_400, 86_460]
    assert (event.time_s, event.process.role, event.process) == (7, "child", timeline.process)
    report = stormlog.analyze(recording)
    assert (report.command, report.duration_s) == ("fit.py", 86_460)
    assert (report.status, report.exit_code) == ("interrupted", 143)


def test_the_builder_takes_a_series_in_pieces_in_any_order(tmp_path):
    builder = RecordingBuilder(tmp_path)
    builder.samples(Series("rss_bytes"), [3], start_s=10).samples(Series("rss_bytes"), [1, 2])
    assert builder.finish().timeline("rss_bytes").values.tolist() == [1, 2, 3]


def test_the_builder_overwrites_nothing(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(stormlog.StormlogError, match="holds other files"):
        RecordingBuilder(tmp_path)
