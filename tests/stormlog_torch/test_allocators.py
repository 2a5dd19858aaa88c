"""The allocator collector on the CPU, and on stand-ins for XPU and MPS."""

import pytest
from stormlog_cuda import stand_in

from support import MIB

A, B = stand_in.uuid(0), stand_in.uuid(1)
CAPACITY = 16_000 * MIB
NO_COUNTERS = "the framework has no counters for the CPU"


@pytest.mark.parametrize("kind", ["xpu", "mps"])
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


def test_a_spike_that_the_job_resets_before_any_sample_is_kept(torch_job):
    job = torch_job(f"""
        from stormlog._integrations.pytest.peak import Rises
        gpu = Accelerator("xpu", ["{A}"])
        gpu.allocate(0, 10 * MIB, spike=5000 * MIB)
        def step(spike):
            gpu.allocate(0, 0, spike=spike * MIB)
            torch.xpu.reset_peak_memory_stats(0)
        with record(interval_s=60):
            step(0)
            step(890)
            with stormlog.phase("evaluate"):
                step(290)
        with (rises := Rises()):
            step(70)
        rise, own = rises.main(), torch.xpu.max_memory_allocated(0)
        print(rise.bytes // MIB, rise.most_bytes // MIB, own // MIB)
    """)
    assert job.output == "70 70 10\n"
    assert job.report.peak_bytes == 900 * MIB
    (phase,) = (phase for phase in job.report.phases if phase.device != "host")
    assert (phase.peak_bytes, phase.exact) == (300 * MIB, True)


@pytest.mark.parametrize("kind", ["xpu", "mps"])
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
    assert job.roles_with("python_modules") == ["child", "main"]
    assert job.roles_with("allocated_bytes") == ["main"]
    assert job.report.peak_bytes == 100 * MIB
    assert not any(NO_COUNTERS in note for note in job.notes)


def test_xpu_has_no_zeros_for_what_it_does_not_count(torch_job):
    job = torch_job(f"""
        gpu = Accelerator("xpu", ["{A}", "{B}"])
        with record():
            gpu.allocate(1, 30 * MIB, spike=5 * MIB)
    """)
    assert list(job.accelerators) == ["xpu:1"]
    assert job.series_on("xpu:1") == {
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
    assert job.series_on("mps:0") == {
        "allocated_bytes": 30 * MIB,
        "allocated_peak_bytes": 35 * MIB,
        "reserved_bytes": 40 * MIB,
    }
    assert job.accelerators["mps:0"].capacity_bytes == CAPACITY


def test_an_older_mps_is_read_from_the_first_optimizer_step_and_has_no_mark(torch_job):
    job = torch_job("""
        from types import SimpleNamespace
        gpu = Accelerator("mps", [None], is_old=True)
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
    assert job.series_on("mps:0") == {"allocated_bytes": 30 * MIB, "reserved_bytes": 40 * MIB}


def test_an_older_mps_says_why_inference_has_no_figures(torch_job):
    job = torch_job("""
        gpu = Accelerator("mps", [None], is_old=True)
        with record():
            gpu.allocate(0, 30 * MIB)
    """)
    (note,) = job.notes
    assert "only once an optimizer has stepped there" in note


@pytest.mark.parametrize(
    ("work", "told"),
    [("torch.ones(1)", True), ("torch.utils.rename_privateuse1_backend('npu')", False)],
    ids=["plain", "added backend"],
)
def test_a_cpu_build_is_said_to_have_no_counters_unless_a_backend_is_added(torch_job, work, told):
    job = torch_job(f"""
        torch.version.cuda = torch.version.hip = None
        torch._C._has_mps = False
        with record():
            {work}
    """)
    assert [NO_COUNTERS in note for note in job.notes] == [True] * told
