import subprocess
import sys
import time

import mlx.core as mx
import pytest
from mlx import nn, optimizers

import stormlog

MIB = 2**20
LEAKING = """
import time, mlx.core as mx

print("started", flush=True)
kept = []
for step in range(6000):
    block = mx.random.normal((256, 256))
    mx.eval(block)
    kept.append(block)
    time.sleep(0.01)
"""
RUN = [sys.executable, "-m", "stormlog", "run", "-o", "recording", "job.py"]


def run(folder, source):
    (folder / "job.py").write_text(source)
    subprocess.run(RUN, cwd=folder, check=False, timeout=300)
    return stormlog.analyze(folder / "recording")


def has_its_line(finding):
    """Until the search has found it, samples may suggest another."""
    return finding.location and "line_from" not in finding.evidence


def test_a_peak_between_two_samples_is_recorded_although_the_job_resets_it(tmp_path):
    with stormlog.record(tmp_path) as recording:
        mx.eval(mx.random.normal((16 * MIB,)))
        mx.reset_peak_memory()
    assert stormlog.load(recording.path).timeline("allocated_peak_bytes").peak >= 64 * MIB


def test_a_leak_gets_its_holder_its_line_and_mlxs_advice(tmp_path):
    (tmp_path / "job.py").write_text(LEAKING)
    findings = []
    with subprocess.Popen(RUN, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        while process.poll() is None and not any(map(has_its_line, findings)):
            time.sleep(0.3)
            findings = stormlog.analyze(tmp_path / "recording").findings
        process.terminate()
    (leak,) = findings
    assert (leak.kind, leak.cause, leak.holder) == ("leak", "container", "kept")
    assert leak.location.source == "kept.append(block)"
    assert "mx.eval()" in leak.advice
    assert "loss.item()" not in leak.advice


def test_weights_and_optimizer_state_are_told_apart():
    model, optimizer = nn.Linear(1024, 1024, bias=False), optimizers.Adam(0.1)
    optimizer.init(model.parameters())
    roles = stormlog.inspect().devices[0].roles
    assert roles["parameters"] == 4 * MIB
    assert roles["optimizer state"] == pytest.approx(8 * MIB, abs=100)


@pytest.mark.parametrize(
    ("message", "status", "requested"),
    [
        ("[malloc] Unable to allocate 4096 bytes.", "oom", [4096]),
        ("[matmul] Unable to allocate a name for this.", "failed", []),
    ],
)
def test_only_mlxs_own_words_make_an_error_out_of_memory(tmp_path, message, status, requested):
    report = run(tmp_path, f"import mlx.core\nraise RuntimeError({message!r})")
    assert report.status == status
    assert [finding.bytes for finding in report.findings if finding.kind == "oom"] == requested


def test_a_gpu_is_left_alone_until_the_job_has_used_it(tmp_path, monkeypatch):
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": 2**30})
    with stormlog.record(tmp_path / "idle") as idle:
        pass
    with stormlog.record(tmp_path / "busy") as busy:
        mx.eval(mx.random.normal((MIB,)))
    assert [device.name for device in stormlog.analyze(idle).devices] == ["host"]
    gpu = stormlog.analyze(busy).devices[0]
    assert (gpu.name, gpu.capacity_bytes) == ("mlx:0", 2**30)
    assert gpu.peak_bytes >= 4 * MIB
