"""What the charts show, whichever library draws them."""

import attrs
import numpy as np
import pytest
from analysis.ledger.scenes import GIB, MIB, TOTAL, Framework, after, record
from analysis.ranks.cluster import Host
from reports.recordings import JOB, cluster, on_host, phase

import stormlog
from stormlog._model.format import RolledUp
from stormlog._reports.charts import charts_of
from stormlog._reports.heat_map import heat_maps
from stormlog._reports.thinning import thinned
from stormlog.plugin import Device, DeviceSeen, Series
from stormlog.testing import RecordingBuilder


def charts(recording):
    return charts_of(recording, stormlog.analyze(recording))


def lanes(chart):
    return {lane.label: [(s.start_s, s.end_s) for s in lane.spans] for lane in chart.lanes}


@pytest.mark.parametrize("seed", range(5))
def test_thinning_keeps_each_spike_and_dip_of_uneven_readings(seed):
    random = np.random.default_rng(seed)
    times_s = random.exponential(1, 50_000).round().cumsum()
    values = random.random(len(times_s))
    spikes, dips = np.arange(7, len(values), 1000), np.arange(400, len(values), 1000)
    values[spikes], values[dips] = 5 + random.random(50), -5 - random.random(50)
    kept = thinned(times_s, [values, -values], 600)
    assert len(kept) <= 600
    assert {0, len(values) - 1, *spikes, *dips} <= set(kept)


def test_the_layers_and_the_free_memory_sum_to_the_device(oom):
    gpu, host = charts(oom).shown
    assert (gpu.title, host.title) == ("cuda:0", "host")
    assert {layer.label: layer.values[-1] / MIB for layer in gpu.layers} == pytest.approx(
        {
            "live tensors": 5120 + 59.9 * 150,
            "cached and reusable": 14336 - 100 - 5120 - 59.9 * 150,
            "fragmented": 100,
            "outside the allocator": 500,
            "other processes": 900,
            "the driver's reserve": 300,
        }
    )
    assert sum(share.bytes for share in gpu.at_peak) == TOTAL == gpu.ceiling_bytes
    assert gpu.peak.bytes == stormlog.analyze(oom).peak_bytes


def test_the_failure_and_the_forecast_are_on_their_own_device(oom):
    found = charts(oom)
    gpu, host = found.shown
    assert [(mark.label, mark.at) for mark in gpu.failures] == [("out of memory", 59.9)]
    assert attrs.astuple(gpu.forecast)[1:] == ((15, 7 * GIB), (76, TOTAL))
    assert found.end_s == 76
    assert (host.failures, host.forecast) == ([], None)


def test_phases_and_compilations_lie_where_they_happened(oom):
    drawn = lanes(charts(oom).shown[1])
    assert drawn == {
        "1 compilation": [(0.5, 3)],
        "train": [(10, 40)],
        "train > forward": [(15, 20)],
        "validate": [(45, pytest.approx(60))],
    }


def test_a_phase_for_each_step_gives_few_lanes(tmp_path):
    steps = [phase(f"step {n}", end_s=n + 1, duration_s=0.5, device="host") for n in range(30)]
    drawn = lanes(charts(on_host(tmp_path / "r", [GIB] * 310, *steps)).shown[0])
    assert list(drawn) == [*(f"step {n}" for n in range(8)), "22 more phases"]


def test_a_rolled_up_total_is_not_drawn_as_one_long_run(tmp_path):
    events = [
        phase("save", end_s=8, duration_s=3, count=6, device="host"),
        RolledUp(time_s=10, count=5, events={}, cap_bytes=MIB, until_s=10),
        phase("save", end_s=15, duration_s=0.5, device="host"),
    ]
    assert lanes(charts(on_host(tmp_path / "r", [GIB] * 200, *events)).shown[0]) == {
        "save": [(14.5, 15)]
    }


def test_highs_between_samples_are_marked(tmp_path):
    def mark(time_s):
        return 9 * GIB if time_s >= 40 else 6 * GIB if time_s >= 10 else 2 * GIB

    gpu = charts(record(tmp_path / "r", Framework(2 * GIB, 10 * GIB, mark=mark)).finish()).shown[0]
    assert [attrs.astuple(p) for p in (*gpu.spikes, gpu.peak)] == [(10, 6 * GIB), (40, 9 * GIB)]


def test_a_small_job_is_not_flattened_by_a_distant_limit(tmp_path):
    gpu = charts(record(tmp_path / "r", Framework(GIB, GIB)).finish()).shown[0]
    assert gpu.ceiling_bytes == GIB + 800 * MIB
    assert [limit.label for limit in gpu.limits] == ["limit 16.0 GiB"]


@pytest.mark.parametrize(("total", "ceiling"), [(16, 2), (5, 5)])
def test_a_hosts_other_processes_show_only_with_its_limit(tmp_path, total, ceiling):
    builder = RecordingBuilder(tmp_path).samples(JOB, [2 * GIB] * 5)
    builder.event(DeviceSeen(device=Device(name="host", capacity_bytes=total * GIB)))
    builder.samples(Series("free_bytes", scope="device"), [(total - 3) * GIB] * 5)
    (host,) = charts(builder.finish()).shown
    assert host.ceiling_bytes == ceiling * GIB
    assert [layer.is_off_scale for layer in host.layers] == [False, ceiling < total]


def test_a_device_that_others_fill_is_shown_whole(tmp_path):
    builder = record(tmp_path / "r", Framework(GIB, GIB), others=after(30, 14 * GIB))
    assert charts(builder.finish()).shown[0].ceiling_bytes == TOTAL


def test_memory_that_may_be_free_is_not_stacked_as_used(tmp_path):
    builder = record(tmp_path / "r", Framework(GIB, 2 * GIB), nvml=False)
    gpu = charts(builder.finish()).shown[0]
    assert [layer.label for layer in gpu.layers] == ["live tensors", "cached, unused"]


def test_an_allocators_limit_is_drawn_beside_the_devices(tmp_path):
    jax = Framework(GIB, name="jax", limit=12 * GIB, preallocated=True, pool=12 * GIB)
    gpu = charts(record(tmp_path / "r", jax).finish()).shown[0]
    assert [limit.label for limit in gpu.limits] == ["allocator's limit 12.0 GiB", "limit 16.0 GiB"]


def test_resident_memory_stands_in_for_a_missing_ledger(tmp_path):
    recording = RecordingBuilder(tmp_path / "r").samples(Series("rss_bytes"), [1, 5, 2]).finish()
    (host,) = charts(recording).shown
    assert host.layers[0].values.tolist() == [1, 5, 2]


def test_of_many_devices_the_one_with_a_finding_comes_first(tmp_path):
    host, gpus = Host(tmp_path), 20
    for rank in range(gpus):
        process = host.rank(rank, gpus, until_s=0.3)
        level = (lambda time_s: GIB + time_s * 200 * MIB) if rank == 13 else 9 * GIB
        process.samples(Series("allocated_bytes", f"cuda:{rank}"), level, until_s=10).close()
    host.end(time_s=10)
    found = charts(stormlog.load(tmp_path))
    assert found.shown[0].title == "cuda:13, rank 13"
    assert (len(found.shown), found.left_out) == (17, 4)


def test_the_heat_map_keeps_one_odd_rank_among_many(tmp_path):
    (heat,) = heat_maps(stormlog.load(cluster(tmp_path, 130, odd=77, seconds=1)))
    (row,) = np.flatnonzero(np.nanmax(heat.levels, axis=1) > GIB)
    assert heat.labels[row] == "ranks 76-77, of which 77 peaks highest"
    assert (heat.levels[row, 10], np.nanmax(heat.levels)) == (GIB, 3 * GIB)
