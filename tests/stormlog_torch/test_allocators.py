"""The allocator collector, with PyTorch's Python layer on top of stand-in hardware."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from stormlog_cuda import stand_in

from stormlog.plugin import DeviceSeen
from support import MIB, run_job

A, B = stand_in.uuid(0), stand_in.uuid(1)
CAPACITY = 16_000 * MIB
NO_COUNTERS = "the framework has no counters for the CPU"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in is a Linux library")


def seen(job):
    return [e.device for e in job.recording.events(DeviceSeen) if e.plugin == "torch"]


def series_on(job, device):
    return {t.series.name: t.last for t in job.recording.timelines(device=device)}


def test_cuda_is_read_only_where_the_job_allocates_and_a_spike_is_not_missed(torch_job):
    job = torch_job(f"""
        gpu = Accelerator("cuda", ["{A}", "{B}", "{A}"])
        with record():
            await_samples()
            gpu.initialise(2)
            gpu.allocate(1, 100 * MIB, spike=950 * MIB)
            gpu.stats[1].update(num_alloc_retries=3, num_ooms=1)
            gpu.stats[1]["inactive_split_bytes"]["all"]["current"] = 7 * MIB
            await_samples()
        print(gpu.trespasses, torch.cuda.max_memory_allocated(1) // MIB)
    """)
    assert job.output == "[] 1050\n"
    assert job.report.peak_bytes == 1050 * MIB
    assert [(d.name, d.uuid, d.capacity_bytes) for d in seen(job)] == [
        ("cuda:1", f"GPU-{B}", CAPACITY)
    ]
    assert series_on(job, "cuda:1") == {
        "allocated_bytes": 100 * MIB,
        "allocated_peak_bytes": 1050 * MIB,
        "reserved_bytes": 1060 * MIB,
        "reserved_peak_bytes": 1060 * MIB,
        "inactive_split_bytes": 7 * MIB,
        "alloc_retries": 3,
        "ooms": 1,
    }
    assert job.notes == []


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_a_device_that_the_job_leaves_alone_is_left_alone(torch_job, kind):
    job = torch_job(f"""
        gpu = Accelerator("{kind}", ["{A}"])
        with record(), stormlog.phase("idle"):
            await_samples()
        print(gpu.trespasses)
    """)
    assert job.output == "[]\n"
    assert job.accelerators == {}
    # It may be a launcher, whose ranks are on the GPU.
    assert job.notes == []


def test_the_peak_outlasts_the_jobs_own_reset_and_each_phase_has_its_own(torch_job):
    job = torch_job(f"""
        gpu = Accelerator("cuda", ["{A}"])
        with record():
            gpu.allocate(0, 10 * MIB)
            with stormlog.phase("train"):
                gpu.allocate(0, 0, spike=890 * MIB)
            await_samples()
            torch.cuda.reset_peak_memory_stats(0)
            with stormlog.phase("evaluate"):
                gpu.allocate(0, 0, spike=290 * MIB)
        print(gpu.trespasses, torch.cuda.max_memory_allocated(0) // MIB)
    """)
    assert job.output == "['reset the peaks'] 300\n"
    assert job.report.peak_bytes == 900 * MIB
    phases = [phase for phase in job.report.phases if phase.device == "cuda:0"]
    assert [(phase.path[0], phase.peak_bytes, phase.exact) for phase in phases] == [
        ("train", 900 * MIB, True),
        ("evaluate", 300 * MIB, True),
    ]


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_a_spike_that_the_job_resets_before_any_sample_is_kept(torch_job, kind):
    job = torch_job(f"""
        from stormlog._integrations.pytest.peak import Rises
        gpu = Accelerator("{kind}", ["{A}"])
        gpu.allocate(0, 10 * MIB, spike=5000 * MIB)
        def step(spike):
            gpu.allocate(0, 0, spike=spike * MIB)
            torch.{kind}.reset_peak_memory_stats(0)
        with record(interval_s=60):
            step(0)
            step(890)
            with stormlog.phase("evaluate"):
                step(290)
        with (rises := Rises()):
            step(70)
        rise, own = rises.main(), torch.{kind}.max_memory_allocated(0)
        print(rise.bytes // MIB, rise.most_bytes // MIB, own // MIB)
    """)
    assert job.output == "70 70 10\n"
    assert job.report.peak_bytes == 900 * MIB
    (phase,) = (phase for phase in job.report.phases if phase.device != "host")
    assert (phase.peak_bytes, phase.exact) == (300 * MIB, True)


def test_reading_before_a_reset_gives_dynamo_nothing_to_compile(torch_job):
    job = torch_job(f"""
        gpu = Accelerator("cuda", ["{A}"])
        torch.cuda.is_available = lambda: False
        torch._C._cuda_resetPeakMemoryStats = abs
        frames = torch._C._dynamo.eval_frame
        offered = []
        def compile_frame(frame, *_):
            offered.append(frame.f_code.co_filename)
            return torch._dynamo.types.ConvertFrameReturn()
        with record():
            gpu.allocate(0, MIB)
            frames.set_eval_frame(compile_frame)
            torch.cuda.reset_peak_memory_stats(0)
            frames.set_eval_frame(None)
        print(bool(offered), [name for name in offered if "/src/stormlog/" in name])
    """)
    assert job.output == "True []\n"


@pytest.mark.parametrize("kind", ["cuda", "xpu", "mps"])
def test_a_fork_never_reads_its_parents_device(torch_job, kind):
    job = torch_job(f"""
        gpu = Accelerator("{kind}", ["{A}"])
        with record():
            gpu.allocate(0, 100 * MIB)
            await_samples()
            if not (pid := os.fork()):
                await_samples()
                print(gpu.trespasses, flush=True)
            else:
                os.waitpid(pid, 0)
        if not pid:
            os._exit(0)
    """)
    assert job.output == "[]\n"
    assert len(job.recording.timelines("python_modules")) == 2
    (timeline,) = job.recording.timelines("allocated_bytes")
    assert timeline.process.role == "main"
    assert job.report.peak_bytes == 100 * MIB
    assert not any(NO_COUNTERS in note for note in job.notes)


@pytest.mark.parametrize(
    ("options", "uuid", "expected"),
    [
        ("model='NVIDIA A100-SXM4-40GB MIG 1g.5gb'", A, f"MIG-{A}"),
        ("hip=True", A, A),
        ("hip=True", "58580000-0000-0000-0000-000000000000", None),
    ],
)
def test_mig_and_rocm_devices_keep_their_own_identity(torch_job, options, uuid, expected):
    job = torch_job(f"""
        gpu = Accelerator("cuda", ["{uuid}"] * 2, {options})
        with record():
            gpu.allocate(1, 30 * MIB)
    """)
    assert [device.uuid for device in seen(job)] == [expected]
    assert job.accelerators["cuda:1"].peak_bytes == 30 * MIB


def test_xpu_has_no_zeros_for_what_it_does_not_count(torch_job):
    job = torch_job(f"""
        gpu = Accelerator("xpu", ["{A}", "{B}"])
        with record():
            gpu.allocate(1, 30 * MIB, spike=5 * MIB)
    """)
    assert list(job.accelerators) == ["xpu:1"]
    assert series_on(job, "xpu:1") == {
        "allocated_bytes": 30 * MIB,
        "allocated_peak_bytes": 35 * MIB,
        "reserved_bytes": 40 * MIB,
        "reserved_peak_bytes": 40 * MIB,
    }
    (note,) = job.notes
    assert "the XPU allocator does not count them" in note


def test_mps_is_read_once_the_job_has_started_it(torch_job):
    job = torch_job("""
        gpu = Accelerator("mps", [None])
        with record():
            gpu.allocate(0, 30 * MIB, spike=5 * MIB)
    """)
    assert series_on(job, "mps:0") == {
        "allocated_bytes": 30 * MIB,
        "allocated_peak_bytes": 35 * MIB,
        "reserved_bytes": 40 * MIB,
    }
    assert job.accelerators["mps:0"].capacity_bytes == CAPACITY


def test_an_older_mps_is_read_from_the_first_optimizer_step_and_has_no_mark(torch_job):
    job = torch_job("""
        from types import SimpleNamespace
        gpu = Accelerator("mps", [None], allocator="old")
        optimizer = torch.optim.SGD([torch.ones(1)])
        on_mps = SimpleNamespace(device=torch.device("mps"), grad=None)
        optimizer.param_groups[0]["params"] = [on_mps]
        with record():
            await_samples()
            gpu.allocate(0, 30 * MIB, spike=5 * MIB)
            optimizer.step()
        print(gpu.trespasses)
    """)
    assert job.output == "[]\n"
    assert series_on(job, "mps:0") == {"allocated_bytes": 30 * MIB, "reserved_bytes": 40 * MIB}


def test_an_older_mps_says_why_inference_has_no_figures(torch_job):
    job = torch_job("""
        gpu = Accelerator("mps", [None], allocator="old")
        with record():
            gpu.allocate(0, 30 * MIB)
    """)
    (note,) = job.notes
    assert "only once an optimizer has stepped there" in note


@on_linux
def test_cuda_malloc_async_is_read_without_spoiling_a_graph_capture(torch_job, tmp_path):
    library, source = tmp_path / "libcuda.so.1", Path(__file__).with_name("libcuda.c")
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run([os.environ.get("CC", "cc"), *options, "-o", library, source], check=True)
    job = torch_job(f"""
        import ctypes
        driver, modes = ctypes.CDLL("{library}"), set()
        gpu = Accelerator("cuda", ["{A}"], allocator="cudaMallocAsync")
        gpu.before_reading = lambda: modes.add(driver.capture_mode())
        with record(), stormlog.phase("capture"):
            gpu.allocate(0, 30 * MIB)
            await_samples()
        print("read in", modes, "left in", driver.capture_mode())
    """)
    assert job.output == "read in {2} left in 0\n"
    assert set(series_on(job, "cuda:0")) == {
        *("allocated_bytes", "allocated_peak_bytes", "reserved_bytes", "reserved_peak_bytes")
    }
    (note,) = job.notes
    assert "the cudaMallocAsync allocator does not count them" in note


def test_an_allocator_that_may_wait_for_the_interpreter_ends_the_readings(torch_job):
    job = torch_job(f"""
        gpu = Accelerator("cuda", ["{A}"])
        torch._C._cuda_customAllocator = lambda allocate, free: allocate + free
        with record():
            gpu.allocate(0, 100 * MIB)
            await_samples()
            print(torch._C._cuda_customAllocator(1, 2))
            await_samples()
            gpu.before_reading = lambda: gpu.trespasses.append("waited for the allocator's lock")
            with stormlog.phase("which samples at its start and end"):
                await_samples()
        with stormlog.record("later", disable="cuda"):
            pass
        print(gpu.trespasses)
    """)
    assert job.output == "3\n[]\n"
    assert job.report.peak_bytes == 100 * MIB
    assert any("the job made an allocator of its own" in note for note in job.notes)


OWN = "kept = torch.cuda.CUDAPluggableAllocator(None, 'malloc', 'free')"


@pytest.mark.parametrize(
    ("before", "is_read"),
    [
        (OWN, False),
        (f"{OWN}; gc.freeze()", False),
        ("from torch.cuda import CUDAPluggableAllocator", True),
        ("gc.freeze()", True),
    ],
)
def test_such_an_allocator_is_found_if_it_was_made_before_the_recording(torch_job, before, is_read):
    job = torch_job(f"""
        import gc
        gpu, readings = Accelerator("cuda", ["{A}"]), []
        torch._C._cuda_customAllocator = lambda allocate, free: None
        {before}
        gpu.allocate(0, 100 * MIB)
        gpu.before_reading = lambda: readings.append(1)
        with record():
            pass
        print(bool(readings))
    """)
    assert job.output == f"{is_read}\n"


@pytest.mark.parametrize(
    ("options", "setting", "reason"),
    [
        ("allocator='pluggable'", "0", "the pluggable allocator gives no statistics"),
        ("allocator='cudaMallocAsync', hip=True", "0", "could spoil the capture of a CUDA graph"),
        ("", "1", "PYTORCH_NO_CUDA_MEMORY_CACHING bypasses the allocator"),
    ],
)
def test_an_allocator_that_cannot_be_read_is_unknown_with_a_reason(
    torch_job, options, setting, reason
):
    job = torch_job(f"""
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "{setting}"
        gpu = Accelerator("cuda", ["{A}"], {options})
        with record():
            gpu.initialise(0)
            await_samples()
    """)
    assert job.accelerators == {}
    (note,) = job.notes
    assert reason in note


def test_a_failing_native_allocator_is_a_fault_of_the_plugin_and_not_of_the_job(torch_job):
    job = torch_job(f"""
        gpu = Accelerator("cuda", ["{A}"])
        def fail():
            raise RuntimeError("CUDA error: unspecified launch failure")
        gpu.before_reading = fail
        with record(), stormlog.phase("train"):
            gpu.allocate(0, MIB)
            await_samples()
    """)
    (note,) = job.notes
    assert note.startswith("Plugin torch failed")
    assert "unspecified launch failure" in note


STEP = "torch.optim.SGD([torch.ones(1)]).step()"
CPU_BUILD = "torch.version.cuda = torch.version.hip = None; torch._C._has_mps = False"
CUDA_BUILD = f"gpu = Accelerator('cuda', ['{A}'])"


@pytest.mark.parametrize(
    ("build", "work", "told"),
    [
        (CPU_BUILD, "torch.ones(1)", True),
        (CUDA_BUILD, STEP, True),
        # The optimizer's state is offloaded, and the model is on the GPU.
        (CUDA_BUILD, f"{STEP}; await_samples(); gpu.allocate(0, MIB)", False),
        (CPU_BUILD, "torch.utils.rename_privateuse1_backend('npu')", False),
    ],
    ids=["cpu build", "trains on the cpu", "offloads", "added backend"],
)
def test_the_cpu_is_said_to_have_no_counters_only_of_a_job_on_the_cpu(torch_job, build, work, told):
    job = torch_job(f"""
        {build}
        # An optimizer asks whether CUDA is capturing a graph.
        torch.cuda.is_available = lambda: False
        with record():
            {work}
    """)
    assert [NO_COUNTERS in note for note in job.notes] == [True] * told


@on_linux
def test_under_run_the_drivers_gpu_and_pytorchs_are_one_device_and_an_oom_has_its_line(tmp_path):
    gpus = (stand_in.gpu(0), stand_in.gpu(1))
    environment = stand_in.machine(stand_in.build(tmp_path), tmp_path, *gpus)
    source = f"""
        import torch
        from stormlog_cuda.stand_in import hold
        from stormlog_torch.hardware import *
        gpu = Accelerator("cuda", ["{B}"])
        gpu.allocate(0, 15_000 * MIB)
        hold(1, 15_500 * MIB)
        assert not gpu.trespasses
        raise torch.OutOfMemoryError(
            "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 15.62"
            " GiB of which 584.00 MiB is free. Of the allocated memory 14.65 GiB is allocated by"
            " PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
        )
    """
    run = run_job(tmp_path, source, env=environment, exit_code=1)
    assert run.recording.timeline("driver_bytes", device="nvml:1").peak == 15_500 * MIB
    assert [use["name"] for use in run.report["devices"]] == ["cuda:0", "host"]
    assert run.report["devices"][0]["capacity_bytes"] == CAPACITY
    assert (run.report["status"], run.report["peak_bytes"]) == ("oom", 15_000 * MIB)
    oom = run.report["findings"][0]
    assert (oom["kind"], oom["device"], oom["bytes"]) == ("oom", "cuda:0", 2048 * MIB)
    assert oom["location"]["line"] == run.line_of("raise torch.OutOfMemoryError")
