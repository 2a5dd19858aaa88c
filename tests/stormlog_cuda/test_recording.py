"""The real pynvml, against the stand-in library, through `run`, `watch` and `record()`."""

import ctypes.util
import os
import shutil
import socket
import subprocess
import sys
import textwrap

import pytest
from stormlog_cuda.stand_in import (
    LOST,
    MISMATCH,
    NO_PERMISSION,
    NOT_LOADED,
    NOT_SUPPORTED,
    RESERVE,
    TOTAL,
    calls,
    gpu,
    init,
    machine,
    process,
    uuid,
)

import stormlog
from stormlog.plugin import DeviceSeen
from support import MIB, analysis, cli, run_job, write_job

HEADER = "import os, sys, time; from stormlog_cuda.stand_in import *\n"
# The test's own process is alive, and no part of the job.
NEIGHBOUR = os.getpid()
_OF_PROCESSES = ("driver_bytes", "neighbour_bytes")


def run_on(library, folder, lines, source, *options):
    environment = machine(library, folder, *lines)
    return run_job(folder, HEADER + textwrap.dedent(source), *options, env=environment)


def gpus_in(report):
    return {use["name"]: use for use in report["devices"] if use["name"] != "host"}


def notes_of(run):
    return [note for note in run.report["notes"] if "driver" in note or "cuda" in note]


@pytest.fixture(scope="module")
def shared(library, tmp_path_factory):
    """A job of two processes on GPU 1 of three, with a neighbour on GPUs 0 and 1."""
    lines = [
        *map(gpu, range(3)),
        process(0, NEIGHBOUR, 9000 * MIB),
        process(1, NEIGHBOUR, 4000 * MIB),
    ]
    source = """
        import subprocess
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        hold(1, 500 * MIB)
        hold(1, 300 * MIB, pid=child.pid)
        hold(1, 700 * MIB)
        await_call("fill 1")
        hold(1, 600 * MIB)
        child.communicate()
    """
    folder = tmp_path_factory.mktemp("shared")
    return run_on(library, folder, lines, source)


def test_the_peak_is_the_sum_of_the_jobs_processes_and_leaves_out_neighbours(shared):
    assert gpus_in(shared.report) == {
        "nvml:1": {
            "name": "nvml:1",
            "peak_bytes": 1000 * MIB,
            "capacity_bytes": TOTAL,
            "allocated_bytes": None,
            "reserved_bytes": None,
            "host": socket.gethostname(),
        }
    }
    assert shared.report["peak_bytes"] == 1000 * MIB
    assert not shared.alarms
    assert not notes_of(shared)


def test_each_process_has_its_own_figure(shared):
    timelines = shared.recording.timelines("driver_bytes")
    peaks = {timeline.process.role: timeline.peak for timeline in timelines}
    assert peaks == {"main": 700 * MIB, "child": 300 * MIB}
    assert len(timelines) == 2


def test_every_gpu_is_described_and_measured_as_a_whole(shared):
    recording = shared.recording
    seen = [event.device for event in recording.events(DeviceSeen) if event.plugin == "cuda"]
    assert [(d.name, d.uuid, d.capacity_bytes, d.model) for d in seen] == [
        (f"nvml:{index}", f"GPU-{uuid(index)}", TOTAL, "NVIDIA Stand-in") for index in range(3)
    ]
    for name, held in [("nvml:0", 9000), ("nvml:1", 5000), ("nvml:2", 0)]:
        used = recording.timeline("used_bytes", device=name)
        assert used.process is None
        assert used.peak == RESERVE + held * MIB
        assert recording.timeline("free_bytes", device=name).values.min() == TOTAL - used.peak


def test_only_the_watcher_starts_nvml_and_steady_gpus_are_listed_once(shared):
    made = calls(shared.script.parent)
    assert made.count("init -1") == made.count("shutdown -1") == 1
    assert made.count("memory 0") > 10
    assert made.count("list 0") == made.count("list 2") == 1


def test_a_leak_that_only_the_driver_sees_is_reported(library, tmp_path):
    source = """
        hold(0, 400 * MIB)
        started = time.monotonic()
        while (elapsed := time.monotonic() - started) < 5:
            change(process(0, os.getpid(), (400 + int(100 * elapsed)) * MIB))
            time.sleep(0.05)
    """
    run = run_on(library, tmp_path, [gpu(0)], source)
    (leak,) = run.alarms
    assert (leak["kind"], leak["device"], leak["process"]["role"]) == ("leak", "nvml:0", "main")
    assert leak["evidence"]["series"] == "driver_bytes"
    assert leak["evidence"]["bytes_per_s"] == pytest.approx(100 * MIB, rel=0.25)


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("pid=HOST_PID", "lists none of the job's processes"),
        ("pid=1", "gVisor"),
        ("shown=NOT_AT_ALL", "lists none of the job's processes"),
        ("shown=WITHOUT_SIZE", "lists processes without their memory"),
    ],
)
def test_a_share_that_the_driver_does_not_give_is_unknown_with_a_reason(
    library, tmp_path, how, reason
):
    source = f"await_call('memory 0', 3); hold(0, 800 * MIB, {how})"
    run = run_on(library, tmp_path, [gpu(0)], source)
    assert run.recording.timelines("driver_bytes") == []
    assert gpus_in(run.report) == {}
    assert run.recording.timeline("used_bytes", device="nvml:0").peak == RESERVE + 800 * MIB
    (note,) = notes_of(run)
    assert reason in note


@pytest.mark.parametrize(
    ("is_gvisor", "sizes", "read"),
    [
        (False, [900], {("driver_bytes", 1): 900}),
        (True, [900], {("neighbour_bytes", 1): 900}),
        (False, [900, 900], {("neighbour_bytes", None): 900}),
    ],
    ids=["in a container", "under gVisor", "listed twice"],
)
def test_a_job_that_is_process_1_is_credited_only_if_that_means_no_other(
    library, tmp_path, is_gvisor, sizes, read
):
    source = f"""
        import types
        from stormlog.cuda import _collector
        _collector.is_gvisor = lambda: {is_gvisor}
        collector = _collector.DriverMemory()
        collector.sink = types.SimpleNamespace(pids=lambda: [1, 8], declare=lambda event: None)
        collector._connect()
        readings = collector.sample().items()
        print({{(s.name, s.pid): n >> 20 for s, n in readings if s.name in {_OF_PROCESSES}}})
    """
    lines = [gpu(0), *(process(0, 1, size * MIB) for size in sizes)]
    command = [sys.executable, write_job(tmp_path, source)]
    environment = os.environ | machine(library, tmp_path, *lines)
    assert subprocess.check_output(command, env=environment, text=True) == f"{read}\n"


def test_a_cpu_job_beside_a_growing_neighbour_gets_no_gpu_and_no_note(library, tmp_path):
    source = f"await_call('memory 0', 3); hold(0, 800 * MIB, pid={NEIGHBOUR})"
    run = run_on(library, tmp_path, [gpu(0), gpu(1, handle=NO_PERMISSION)], source)
    assert gpus_in(run.report) == {}
    assert not notes_of(run)


@pytest.fixture(scope="module")
def troubled(library, tmp_path_factory):
    lines = [
        *(gpu(0), gpu(100), gpu(103)),
        gpu(1),
        gpu(2, listing=NO_PERMISSION),
        gpu(3, memory=NOT_SUPPORTED),
        gpu(4, handle=LOST),
        gpu(5),
    ]
    source = """
        change(*(process(id, os.getpid(), (100 + id) * MIB) for id in (1, 2, 3, 5)))
        hold(103, 900 * MIB)
        await_call("fill 3", 1)
        change(gpu(1, memory=LOST, listing=LOST), gpu(5, memory=UNKNOWN))
        await_call("memory 5")
        change(gpu(5))
        hold(5, 555 * MIB)
    """
    return run_on(library, tmp_path_factory.mktemp("troubled"), lines, source)


def test_mig_instances_stand_in_for_their_gpu(troubled):
    events = troubled.recording.events(DeviceSeen)
    seen = {e.device.name: e.device.uuid for e in events if e.device.name.startswith("nvml:0")}
    assert seen == {"nvml:0.0": f"MIG-{uuid(100)}", "nvml:0.3": f"MIG-{uuid(103)}"}
    assert gpus_in(troubled.report)["nvml:0.3"]["peak_bytes"] == 900 * MIB


def test_each_refusal_is_named_and_costs_only_its_own_figure(troubled):
    lost = "the driver has lost the GPU; the kernel's log has an Xid error that says why"
    assert sorted(notes_of(troubled)) == [
        "Not measured: each process's memory on nvml:2 (the driver denies this user access).",
        f"Not measured: nvml:1 ({lost}).",
        f"Not measured: nvml:4 ({lost}).",
        "Not measured: the memory in use on nvml:3 (the driver does not report it).",
        "Not measured: the memory in use on nvml:5 (the driver failed at least once: Unknown"
        " Error).",
    ]
    uses = gpus_in(troubled.report)
    assert {name: use["peak_bytes"] // MIB for name, use in uses.items()} == {
        "nvml:0.3": 900,
        "nvml:1": 101,
        "nvml:3": 103,
        "nvml:5": 555,
    }
    assert uses["nvml:3"]["capacity_bytes"] is None
    assert troubled.recording.timeline("used_bytes", device="nvml:2").peak == RESERVE + 102 * MIB


def test_a_lasting_refusal_is_not_asked_again(troubled):
    made = calls(troubled.script.parent)
    assert made.count("list 2") == made.count("memory 3") == 1
    assert made.count("memory 1") < made.count("memory 5")


def test_a_garbled_name_or_list_costs_only_itself(library, tmp_path):
    lines = [gpu(0), process(0, 2**32 - 1, 900 * MIB)]
    environment = machine(library, tmp_path, *lines) | {"FAKE_NVML_GARBLED": "1"}
    run = run_job(tmp_path, HEADER + "await_call('fill 0')", env=environment)
    (seen,) = (event.device for event in run.recording.events(DeviceSeen) if event.plugin == "cuda")
    assert (seen.model, seen.capacity_bytes) == (None, TOTAL)
    measured = {t.series.name for t in run.recording.timelines(device="nvml:0")}
    assert measured == {"used_bytes", "free_bytes", "driver_reserve_bytes"}
    (note,) = notes_of(run)
    assert "misreads this driver's list of processes" in note


def test_costly_listings_are_rationed_and_every_gpu_gets_its_turn(library, tmp_path):
    source = """
        for size in range(1, 25):
            change(*(process(id, os.getpid(), size * MIB) for id in range(8)))
            await_call("memory 7", 1)
    """
    run = run_on(library, tmp_path, [gpu(id, listing_cpu_us=4000) for id in range(8)], source)
    spent_s = 0.004 * sum(call.startswith(("list", "fill")) for call in calls(tmp_path))
    # Without a budget this would be 1.5 s.
    assert spent_s < 0.12 + 0.002 * run.report["duration_s"]
    assert all(f"list {id}" in calls(tmp_path) for id in range(8))


def test_a_driver_that_never_answers_holds_up_neither_the_job_nor_the_host(library, tmp_path):
    lines = [init(delay_ms=600_000), gpu(0)]
    source = """
        import stormlog
        from support import wait_until
        wait_until(calls)
        totals = lambda: stormlog.load("recording").timelines("job_bytes")
        wait_until(lambda: any(total.peak > MIB for total in totals()))
    """
    run = run_on(library, tmp_path, lines, source)
    assert run.report["status"] == "completed"
    assert run.recording.timeline("job_bytes").peak > MIB
    (note,) = notes_of(run)
    assert "had not answered" in note


@pytest.mark.parametrize(("error", "told"), [(NOT_LOADED, []), (MISMATCH, ["different versions"])])
def test_a_broken_driver_is_named_and_an_unloaded_one_is_not(library, tmp_path, error, told):
    source = """
        import stormlog
        from stormlog.cuda._collector import DriverMemory
        from stormlog.plugin import hookimpl
        from stormlog.testing import registered
        from support import wait_until

        class Plugin:
            @hookimpl
            def stormlog_collectors(self):
                return [collector]

        collector = DriverMemory()
        with registered(Plugin()), stormlog.record("recording", disable="cuda"):
            wait_until(lambda: calls() and not collector._is_connecting)
    """
    command = [sys.executable, write_job(tmp_path, HEADER + textwrap.dedent(source))]
    environment = os.environ | machine(library, tmp_path, init(error))
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    notes = [note for note in analysis(tmp_path / "recording")["notes"] if "NVIDIA" in note]
    assert len(notes) == len(told)
    assert all(text in note for text, note in zip(told, notes, strict=True))


def test_watch_measures_a_process_that_was_already_on_the_gpu(library, tmp_path):
    environment = machine(library, tmp_path, gpu(0))
    script = write_job(tmp_path, HEADER + "hold(0, 1234 * MIB)")
    with subprocess.Popen([sys.executable, script], env=os.environ | environment) as job:
        watched = cli("watch", job.pid, "-o", "recording", cwd=tmp_path, env=environment)
    assert watched.returncode == job.returncode == 0, watched.stderr
    assert gpus_in(analysis(tmp_path / "recording"))["nvml:0"]["peak_bytes"] == 1234 * MIB


def test_record_measures_the_gpu_and_leaves_the_jobs_own_nvml_session_open(library, tmp_path):
    source = """
        import os, pynvml, stormlog
        from stormlog_cuda.stand_in import *
        pynvml.nvmlInit()
        with stormlog.record("recording"):
            hold(0, 321 * MIB)
        print(pynvml.nvmlDeviceGetCount(), calls().count("shutdown -1"))
    """
    command = [sys.executable, write_job(tmp_path, source)]
    environment = os.environ | machine(library, tmp_path, gpu(0))
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed == "1 1\n"
    assert stormlog.load(tmp_path / "recording").timeline("driver_bytes").peak == 321 * MIB


@pytest.mark.skipif(
    bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has the driver"
)
def test_without_the_library_pynvml_is_never_imported_and_nothing_is_said(tmp_path):
    run = run_job(tmp_path, "import time; time.sleep(0.3)", env={"PYTHONVERBOSE": "1"})
    assert "import 'stormlog.cuda._collector'" in run.process.stderr
    assert "import 'pynvml'" not in run.process.stderr
    assert not notes_of(run)


def test_a_client_of_the_multi_process_service_has_its_own_figure(library, tmp_path):
    lines = [gpu(0), process(0, NEIGHBOUR, 30 * MIB)]
    run = run_on(library, tmp_path, lines, "hold(0, 900 * MIB, shown=AS_CLIENT)")
    assert gpus_in(run.report)["nvml:0"]["peak_bytes"] == 900 * MIB
    assert not notes_of(run)


def test_a_driver_that_lists_only_that_services_server_is_said_to(library, tmp_path):
    (program := tmp_path / "nvidia-cuda-mps-server").symlink_to(shutil.which("cat"))
    with subprocess.Popen(["cat"], executable=program, stdin=subprocess.PIPE) as server:
        run = run_on(library, tmp_path, [gpu(0)], f"hold(0, 900 * MIB, pid={server.pid})")
    (note,) = notes_of(run)
    assert "Multi-Process Service" in note
