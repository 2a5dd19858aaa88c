"""What `top` reads of a recording that grows."""

import shutil
import time

import attrs
import psutil
import pytest

import stormlog
from stormlog._analysis.live import follow
from stormlog._analysis.live.gauges import SERIES, device_gauges, process_gauges
from stormlog._analysis.live.tail import Tail
from stormlog._cli.live.tables import sparkline, tables
from stormlog._model.events import DeviceSeen, Ended, ProcessSeen
from stormlog._model.format import Closed, Manifest, Placement
from stormlog._model.observations import Forecast
from stormlog._model.records import Device, Series
from stormlog._process.host.identity import boot_id, host_name
from stormlog._storage.rendezvous.folder import claim
from stormlog._storage.retention.cap import Capped
from stormlog._storage.write.writer import Writer
from support import MIB

RSS = Series("rss_bytes")


@pytest.fixture
def writer(tmp_path):
    """Makes writers that pass for this process, so that their job is running."""
    manifest = Manifest(
        run_id=claim(tmp_path, "job").run_id,
        writer="block",
        host=host_name(),
        boot_id=boot_id(),
        pid=psutil.Process().pid,
        interval_s=0.1,
        started_unix_s=time.time(),
        started_monotonic_s=0.0,
    )
    return lambda **changes: Writer(tmp_path, attrs.evolve(manifest, **changes))


def write(writer, levels, start_s=0, series=RSS):
    for time_s, level in enumerate(levels, start_s):
        writer.add_samples(time_s, None, {series: level})
        if time_s % 100 == 0:
            writer.flush(time_s)
    writer.flush(time_s)


def tail_of(path):
    tail = Tail([path], SERIES)
    tail.remember(stormlog.load(path))
    return tail


def follower_of(path, analyze=stormlog.analyze):
    return follow.Follower([path], lambda: stormlog.load(path), analyze)


def test_old_samples_are_not_read_again_yet_their_peak_stays(writer, tmp_path):
    write(job := writer(), [900 if second == 777 else 5 + second % 3 for second in range(20_000)])
    tail = tail_of(tmp_path)
    (file,) = job.folder.glob("samples-*")
    file.write_bytes(file.read_bytes().replace(b",900\n", b",999\n"))
    write(job, [8, 9], start_s=20_000)
    timeline = tail.read().timeline("rss_bytes")
    assert (timeline.peak, timeline.last, timeline.times_s[-1]) == (900, 9, 20_001)
    assert len(timeline.values) < 600


def test_a_row_that_is_half_written_waits_for_its_end(writer, tmp_path):
    write(job := writer(), [100, 200])
    tail, (file,) = tail_of(tmp_path), job.folder.glob("samples-*")
    with open(file, "ab", 0) as samples:
        samples.write(b"2.000,1,3")
        assert tail.read().timeline("rss_bytes").last == 200
        samples.write(b"00\nnonsense\n")
        assert tail.read().timeline("rss_bytes").values.tolist() == [100, 200, 300]


def test_it_keeps_up_through_new_segments_and_roll_ups(writer, tmp_path):
    write(job := Capped(writer(), 10**6), [1])
    tail = tail_of(tmp_path)
    for start_s in range(1, 60_000, 3000):
        write(job, [2**40 + second for second in range(start_s, start_s + 3000)], start_s)
        timeline = tail.read().timeline("rss_bytes")
        assert (timeline.last, timeline.times_s[0]) == (2**40 + start_s + 2999, 0)
        assert len(timeline.values) < 600
    assert list(job.folder.glob("samples-*-rollup.csv"))


def test_workers_are_marked_when_they_end_and_forgotten_later(writer, tmp_path):
    watcher = writer(writer="watcher")
    watcher.add_event(0, None, ProcessSeen(pid=5, parent_pid=watcher.manifest.pid, command="job"))
    write(watcher, [10], series=Series("rss_bytes", pid=5))
    tail = tail_of(tmp_path)

    def states():
        return {gauge.process.pid: gauge.state for gauge in process_gauges(tail.read())}

    watcher.add_event(1, None, ProcessSeen(pid=6, parent_pid=5, command="worker"))
    write(watcher, [20], 1, Series("rss_bytes", pid=6))
    assert states() == {5: "", 6: ""}
    write(watcher, [10] * 20, 1, Series("rss_bytes", pid=5))
    assert states() == {5: "", 6: "ended"}
    assert device_gauges(tail.read(), [])[0].level.last == 10
    write(watcher, [10] * 200, 21, Series("rss_bytes", pid=5))
    assert states() == {5: ""}


def test_a_late_writer_keeps_its_place_in_time_from_read_to_read(writer, tmp_path):
    write(writer(), [1] * 60)
    tail, late = tail_of(tmp_path), writer(writer="recorder", pid=7, started_monotonic_s=50.0)
    late.add_event(2, None, Closed())
    write(late, [1])
    assert [tail.read().events(Closed)[0].time_s for _ in range(3)] == [52, 52, 52]


def test_ranks_that_have_gone_come_first_and_then_the_fullest(writer, tmp_path):
    for rank, (host, seconds) in enumerate([("a", 100), ("a", 100), ("a", 40), ("b", 20)]):
        place = Placement(rank=rank, world_size=4)
        own = writer(writer="recorder", host=host, pid=10 + rank, rank=rank, placement=place)
        gpu = Device(name=f"cuda:{rank}", capacity_bytes=100 * MIB)
        own.add_event(0, None, DeviceSeen(device=gpu))
        levels = [(20, 95, 10, 5)[rank] * MIB] * seconds
        write(own, levels, series=Series("allocated_bytes", gpu.name))
    made = tables(follower_of(tmp_path).first)
    ranks = [made["ranks"].line(index, 80).plain.split() for index in range(4)]
    assert [(words[0], words[3]) for words in ranks] == [
        ("2", "ended"),
        ("3", "silent"),
        ("1", "95.0"),
        ("0", "20.0"),
    ]
    assert made["devices"].line(0, 80).plain.split()[:5] == ["cuda:1", "a", "95.0", "MiB", "95%"]


def test_a_sparkline_keeps_a_spike_and_leaves_unmeasured_time_blank(writer, tmp_path):
    write(writer(), [70 if second == 300 else 10 for second in range(500)], start_s=500)
    (gauge,) = device_gauges(stormlog.load(tmp_path), [])
    assert sparkline(gauge.level.history(10, until_s=1000)) == "     ▂▂▂▇▂"


def test_a_recording_that_is_removed_meanwhile_is_an_error_that_says_so(writer, tmp_path):
    write(writer(), [1])
    views = follower_of(tmp_path).views(0.01)
    shutil.rmtree(tmp_path)
    with pytest.raises(stormlog.StormlogError, match="No such file"):
        next(views)


def test_a_job_that_has_yet_to_write_is_waited_for(writer, tmp_path):
    follower = follower_of(tmp_path)
    assert (follower.first.is_live, follower.first.devices) == (True, [])
    write(writer(), [7])
    assert next(follower.views(0.01)).devices[0].level.last == 7


def test_a_costly_analysis_is_repeated_only_for_news_and_at_the_end(writer, tmp_path, monkeypatch):
    write(job := writer(), [MIB])
    analysed, process_time = [], time.process_time
    monkeypatch.setattr(time, "process_time", lambda: process_time() + 60 * len(analysed))
    monkeypatch.setattr(follow, "_DRAWING_S", 0)
    monkeypatch.setattr(follow, "_FIGURES_SHARE", 1)

    def analyze(recording):
        analysed.append(recording)
        return stormlog.analyze(recording)

    views = follower_of(tmp_path, analyze).views(0.01)

    def analyses_after(event, time_s):
        if event:
            job.add_event(time_s, None, event)
        write(job, [time_s * MIB], time_s)
        for _ in range(3):
            assert next(views).devices[0].level.last == time_s * MIB
        return len(analysed)

    forecast = Forecast(device="host", limit="RAM", free_bytes=1, bytes_per_s=1, full_in_s=1)
    assert [analyses_after(e, s) for s, e in enumerate([None, forecast, forecast], 2)] == [1, 2, 2]
    job.add_event(5, None, Ended(exit_code=3))
    job.flush(5)
    assert [(view.report.status, view.is_live) for view in views] == [("failed", False)]
