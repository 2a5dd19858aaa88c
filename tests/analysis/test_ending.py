"""How the run ended."""

import os
import shutil

import pytest

import stormlog
from stormlog._model.events import Failure, Raised
from stormlog.plugin import Device, DeviceSeen, Series
from stormlog.testing import RecordingBuilder
from support import MIB, cli, run_job

GIB = 2**30
KILLS = Series("oom_kills", scope="device", unit="count", kind="counter")


def test_a_completed_run_has_the_contracts_fields_and_no_alarm(tmp_path):
    run = run_job(tmp_path, "try: bytearray(2**60)\nexcept MemoryError: print('handled')")
    assert (run.report["status"], run.report["exit_code"]) == ("completed", 0)
    # A sample may fall inside the handler, and notice the error.
    assert (
        [f for f in run.report["findings"] if not f["evidence"].get("caught")] == run.alarms == []
    )
    (host,) = run.report["devices"]
    assert host["peak_bytes"] == run.report["peak_bytes"] < host["capacity_bytes"]
    assert (host["name"], host["allocated_bytes"], host["reserved_bytes"]) == ("host", None, None)


def test_an_impossible_array_is_an_oom_finding_with_its_line(tmp_path):
    source = """
        import numpy as np
        def build():
            return np.ones((2**25, 2**25))
        try:
            build()
        except Exception as error:
            raise RuntimeError("the step failed") from error
    """
    (tmp_path / "job").mkdir()
    run = run_job(tmp_path / "job", source, exit_code=1)
    (finding,) = run.report["findings"]
    assert (run.report["status"], finding["kind"]) == ("oom", "oom")
    assert finding["cause"] == "request_too_large"
    assert finding["evidence"]["requested_bytes"] == 2**53
    assert finding["location"]["line"] == run.line_of("np.ones")
    assert "job.py:3   return np.ones" in run.process.stderr

    # The analysis needs only the recording.
    os.rename(run.folder, tmp_path / "moved")
    shutil.rmtree(tmp_path / "job")
    result = cli("analyze", "moved", "--fail-on", "critical", cwd=tmp_path)
    assert (result.returncode, "return np.ones((2**25, 2**25))" in result.stdout) == (1, True)


@pytest.mark.parametrize("size", [MIB, 200])
def test_real_exhaustion_is_an_oom_finding_with_its_line(tmp_path, size):
    source = f"""
        import os, resource, time
        time.sleep(0.2)
        mapped = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (mapped + 50 * 2**20,) * 2)
        kept = []
        try:
            while True: kept.append(bytes({size}))
        finally:
            time.sleep(0.6)
    """
    run = run_job(tmp_path, source, exit_code=1)
    finding = run.report["findings"][0]
    assert (run.report["status"], finding["kind"], finding["cause"]) == (
        "oom",
        "oom",
        "host_memory",
    )
    assert finding["location"]["line"] == run.line_of("kept.append")
    assert "Exception ignored in thread" not in run.process.stderr


def test_an_uncaught_error_is_named_and_its_text_stays_text(tmp_path):
    run = run_job(tmp_path, r"raise ValueError('[red]x[/red] \x1b[2J :smile:')", exit_code=1)
    (finding,) = run.report["findings"]
    assert (run.report["status"], finding["kind"], run.alarms) == ("failed", "failure", [])
    text = cli("analyze", "recording", "--fail-on", "medium", cwd=tmp_path)
    assert text.returncode == 0
    assert r"Uncaught ValueError: [red]x[/red] \x1b[2J :smile:" in text.stdout


def test_a_crash_exits_as_a_shell_would_report_it(tmp_path):
    source = "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
    report = run_job(tmp_path, source, exit_code=134).report
    assert (report["status"], report["exit_code"]) == ("failed", 134)
    assert report["findings"][0]["title"].startswith("Ended by signal 6")


def raised(kind, message="", time_s=0.0):
    return Failure(chain=(Raised(type=kind, message=message),), time_s=time_s)


@pytest.mark.parametrize(
    ("kind", "message", "device", "requested", "cause"),
    [
        (
            "OutOfMemoryError",
            "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 8.00 GiB"
            " of which 1.00 GiB is free. Of the allocated memory 6.00 GiB is allocated by PyTorch",
            *("cuda:1", 2 * GIB, "unknown"),
        ),
        (
            "OutOfMemoryError",
            "HIP out of memory. Tried to allocate 9.00 GiB (GPU 0; 8.00 GiB total capacity;",
            *("cuda:0", 9 * GIB, "request_too_large"),
        ),
        (
            "RuntimeError",
            "MPS backend out of memory (MPS allocated: 1.00 GB, other allocations: 7.00 GB, max"
            " allowed: 8.00 GB). Tried to allocate 256 bytes on private pool.",
            *("mps:0", 256, "outside_allocator"),
        ),
        (
            "RuntimeError",
            "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.",
            *("host", 4096, "host_memory"),
        ),
        (
            "JaxRuntimeError",
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1048576 bytes.",
            *("host", MIB, "host_memory"),
        ),
        (
            "ResourceExhaustedError",
            "OOM when allocating tensor with shape[8,8] and type float on"
            " /job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc",
            *("GPU:0", 256, "unknown"),
        ),
        (
            "ResourceExhaustedError",
            "{{function_node __wrapped__Mul_device_/job:localhost/replica:0/task:0/device:GPU:1}}"
            " failed to allocate memory [Op:Mul]",
            *("GPU:1", None, "unknown"),
        ),
        (
            "RuntimeError",
            "DataLoader worker (pid 5) is killed by signal: Bus error. It is possible that"
            " dataloader's workers are out of shared memory.",
            *("host", None, "shared_memory"),
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_frameworks_oom_message_is_read(tmp_path, kind, message, device, requested, cause):
    builder = RecordingBuilder(tmp_path).samples(Series("rss_bytes"), [MIB])
    report = stormlog.analyze(builder.event(raised(kind, message)).finish(exit_code=1))
    (finding,) = report.findings
    assert (report.status, finding.kind) == ("oom", "oom")
    assert (finding.device, finding.bytes, finding.cause) == (device, requested, cause)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("ResourceExhausted", "429 RESOURCE_EXHAUSTED: Quota exceeded"),
        ("ValueError", "lower this setting if you run out of memory"),
        ("AssertionError", "MemoryError not raised"),
        ("AttributeError", "module 'torch' has no attribute 'OutOfMemoryError'"),
    ],
)
def test_other_errors_that_speak_of_memory_are_no_oom(tmp_path, kind, message):
    recording = RecordingBuilder(tmp_path).event(raised(kind, message)).finish(exit_code=1)
    assert stormlog.analyze(recording).status == "failed"


@pytest.mark.parametrize(
    ("kills", "status"), [([3, 3, 4], "oom"), ([3, 3, 3], "killed"), ([3, 4, 4], "killed")]
)
def test_sigkill_is_an_oom_only_if_the_kernel_just_counted_one(tmp_path, kills, status):
    builder = RecordingBuilder(tmp_path).samples(KILLS, kills, interval_s=600)
    report = stormlog.analyze(builder.finish(signal=9))
    assert (report.status, report.exit_code, report.findings[0].kind) == (status, 137, status)


@pytest.mark.parametrize(
    "failure",
    [
        raised("RuntimeError", "DataLoader worker (pid 5) is killed by signal: Killed. "),
        raised("BrokenProcessPool", "A process in the process pool was terminated abruptly"),
        raised("CalledProcessError", "Command 'x' died with <Signals.SIGKILL: 9>."),
    ],
    ids=lambda failure: failure.chain[0].type,
)
@pytest.mark.parametrize(("kills", "status"), [([0, 1], "oom"), ([0, 0], "failed")])
def test_a_worker_that_the_kernel_killed_is_an_oom(tmp_path, failure, kills, status):
    builder = RecordingBuilder(tmp_path).samples(KILLS, kills).event(failure)
    assert stormlog.analyze(builder.finish(exit_code=1)).status == status


@pytest.mark.parametrize(("child_s", "status", "pid"), [(10, "failed", 1), (3599, "oom", 2)])
def test_a_childs_error_explains_the_end_only_if_it_came_near_it(tmp_path, child_s, status, pid):
    builder = RecordingBuilder(tmp_path).event(raised("MemoryError", time_s=child_s), pid=2)
    report = stormlog.analyze(builder.event(raised("KeyError", time_s=3600)).finish(exit_code=1))
    assert (report.status, report.findings[0].process.pid) == (status, pid)


def test_the_main_processs_error_is_told_before_a_helpers(tmp_path):
    builder = RecordingBuilder(tmp_path).event(raised("ImportError", time_s=1), pid=2)
    report = stormlog.analyze(builder.event(raised("KeyError", time_s=2)).finish(exit_code=1))
    assert report.findings[0].title == "Uncaught KeyError"


def test_the_peak_is_that_of_the_fullest_accelerator(tmp_path):
    builder = RecordingBuilder(tmp_path).samples(Series("rss_bytes"), [9000])
    for name, capacity in (("gpu:0", 1000), ("gpu:1", 200)):
        builder.event(DeviceSeen(device=Device(name=name, capacity_bytes=capacity)))
    builder.samples(Series("allocated_bytes", "gpu:0"), [300, 100])
    builder.samples(Series("allocated_peak_bytes", "gpu:0", kind="peak"), [300, 400])
    # Two processes add while both are there, and their separate highs do not.
    builder.samples(Series("allocated_bytes", "gpu:1"), [100, 20, 20])
    builder.samples(Series("allocated_bytes", "gpu:1"), [10, 30, 130], pid=2)
    report = stormlog.analyze(builder.finish())
    peaks = [(use.name, use.peak_bytes) for use in report.devices]
    assert peaks == [("gpu:1", 150), ("gpu:0", 400), ("host", 9000)]
    assert report.peak_bytes == 150


def test_a_preallocated_pool_seen_by_the_driver_is_not_the_jobs_peak(tmp_path):
    builder = RecordingBuilder(tmp_path)
    for name in ("gpu:0", "nvml:0"):
        builder.event(DeviceSeen(device=Device(name=name, capacity_bytes=1000)))
    builder.samples(Series("allocated_bytes", "gpu:0"), [100])
    builder.samples(Series("driver_bytes", "nvml:0"), [750])
    builder.event(raised("JaxRuntimeError", "RESOURCE_EXHAUSTED: Out of memory"))
    report = stormlog.analyze(builder.finish(exit_code=1))
    assert (report.peak_bytes, report.findings[0].device) == (100, "gpu:0")
