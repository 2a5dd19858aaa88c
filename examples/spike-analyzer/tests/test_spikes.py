import time
from itertools import accumulate

import pytest

import stormlog
from stormlog.plugin import Series
from stormlog.testing import FakeDevice, RecordingBuilder, registered

MIB = 2**20


def spikes_in(recording):
    return [finding for finding in stormlog.analyze(recording).findings if finding.kind == "spike"]


def recording_of(folder, mebibytes):
    """A job whose memory takes these values, ten a second."""
    values = [value * MIB for value in mebibytes]
    return (
        RecordingBuilder(folder)
        .samples(Series("rss_bytes"), values)
        .samples(Series("rss_peak_bytes", kind="peak"), accumulate(values, max))
        .finish()
    )


def test_a_spike_is_reported_with_its_size_and_time(tmp_path):
    (spike,) = spikes_in(recording_of(tmp_path, [200] * 30 + [900] + [200] * 30))
    assert spike.bytes == 700 * MIB
    assert spike.evidence["time_s"] == pytest.approx(3.0)


def test_a_spike_that_is_slow_to_fill_has_its_whole_size(tmp_path):
    mebibytes = [*[200] * 30, *range(200, 901, 50), *[200] * 30]
    (spike,) = spikes_in(recording_of(tmp_path, mebibytes))
    assert spike.bytes == 700 * MIB


@pytest.mark.parametrize(
    "mebibytes",
    [
        pytest.param([200] * 60, id="flat"),
        pytest.param([200] * 30 + [900] * 30, id="a step up"),
        pytest.param([200] * 30 + [800] * 25 + [900] + [200] * 30, id="the end of a plateau"),
        pytest.param([200] * 30 + [*range(200, 901, 25)] * 20 + [200] * 30, id="a sawtooth"),
        pytest.param(range(200, 2000, 30), id="a leak"),
        pytest.param([20] * 30 + [90] + [20] * 30, id="too small to matter"),
        pytest.param([200] * 30 + [900, 200], id="too near the end to tell"),
    ],
)
def test_other_shapes_are_no_spike(tmp_path, mebibytes):
    assert spikes_in(recording_of(tmp_path, mebibytes)) == []


def test_a_spike_between_two_samples_of_a_gpu_is_found(tmp_path):
    gpu = FakeDevice("cuda:0")
    gpu.allocate(500 * MIB)
    with registered(gpu), stormlog.record(tmp_path) as recording:
        time.sleep(2)
        gpu.allocate(4000 * MIB)
        gpu.free(4000 * MIB)
        time.sleep(2)
    (spike,) = spikes_in(recording)
    assert (spike.device, spike.bytes) == ("cuda:0", 4000 * MIB)
