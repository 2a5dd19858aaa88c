"""The collectors on PyTorch's real CUDA allocator, over the simulated GPU."""

import json
import pickle
import re
import textwrap

import pytest
import simulated_gpu
from stormlog_cuda.stand_in import uuid

from stormlog.plugin import DeviceSeen
from support import MIB

CAPACITY = simulated_gpu.TOTAL - simulated_gpu.RESERVE
NO_COUNTERS = "the framework has no counters for the CPU"
COUNT_READINGS = "readings, read = [], torch._C._cuda_memoryStats; " + (
    "torch._C._cuda_memoryStats = lambda index: readings.append(index) or read(index)"
)


def seen(job):
    return [e.device for e in job.recording.events(DeviceSeen) if e.plugin == "torch"]


def last_parts(job, device):
    (account,) = (account for account in job.report.ledger if account.device == device)
    return account.over_time[-1].parts


def test_it_is_read_only_where_the_job_allocates_and_a_spike_is_not_missed(cuda_job):
    source = """
        with record():
            await_samples()
            torch.cuda.mem_get_info(2)
            take(1060, 1)
            kept = take(100, 1)
            try:
                take(100_000, 1)
            except torch.OutOfMemoryError:
                await_samples()
        contexts = list(filter(torch._C._cuda_hasPrimaryContext, range(4)))
        print(3 in contexts, torch.cuda.max_memory_allocated(1) // MIB)
    """
    job = cuda_job(source, gpus=4)
    assert job.output == "False 1060\n"
    assert job.report.peak_bytes == 1060 * MIB
    assert [(d.name, d.uuid, d.capacity_bytes) for d in seen(job)] == [
        ("cuda:1", f"GPU-{uuid(1)}", CAPACITY)
    ]
    assert job.series_on("cuda:1") == {
        "allocated_bytes": 100 * MIB,
        "allocated_peak_bytes": 1060 * MIB,
        "reserved_bytes": 1060 * MIB,
        "reserved_peak_bytes": 1060 * MIB,
        "inactive_split_bytes": 960 * MIB,
        "alloc_retries": 1,
        "ooms": 1,
    }
    assert job.notes == []


def test_a_job_that_leaves_cuda_alone_finds_it_untouched(cuda_job):
    job = cuda_job("""
        with record(), stormlog.phase("idle"):
            await_samples()
        print(torch.cuda.is_initialized(), torch._C._cuda_hasPrimaryContext(0))
    """)
    assert job.output == "False False\n"
    # It may be a launcher, whose ranks are on the GPU.
    assert (job.accelerators, job.notes) == ({}, [])


def test_the_peak_outlasts_the_jobs_own_reset_and_each_phase_has_its_own(cuda_job):
    job = cuda_job("""
        with record():
            kept = take(10)
            with stormlog.phase("train"):
                take(890)
            await_samples()
            torch.cuda.reset_peak_memory_stats(0)
            with stormlog.phase("evaluate"):
                take(290)
        print(torch.cuda.max_memory_allocated(0) // MIB)
    """)
    assert job.output == "300\n"
    assert job.report.peak_bytes == 900 * MIB
    phases = [phase for phase in job.report.phases if phase.device == "cuda:0"]
    assert [(phase.path[0], phase.peak_bytes, phase.exact) for phase in phases] == [
        ("train", 900 * MIB, True),
        ("evaluate", 300 * MIB, True),
    ]


@pytest.mark.parametrize("api", ["cuda", "accelerator"])
def test_a_spike_that_the_job_resets_before_any_sample_is_kept(cuda_job, api):
    job = cuda_job(f"""
        kept = take(10)
        take(5000)
        with record(interval_s=60):
            for spike in 0, 890:
                take(spike)
                torch.{api}.reset_peak_memory_stats(0)
    """)
    assert job.report.peak_bytes == 900 * MIB


def test_our_wrappers_give_dynamo_nothing_to_compile(cuda_job):
    job = cuda_job("""
        frames = torch._C._dynamo.eval_frame
        offered = []
        def compile_frame(frame, *_):
            offered.append(frame.f_code.co_filename)
            return torch._dynamo.types.ConvertFrameReturn()
        with record():
            kept = take(1)
            frames.set_eval_frame(compile_frame)
            torch.cuda.reset_peak_memory_stats(0)
            torch.cuda.empty_cache()
            frames.set_eval_frame(None)
        print(bool(offered), [name for name in offered if "/src/stormlog/" in name])
    """)
    assert job.output == "True []\n"


def test_a_fork_never_reads_its_parents_device(cuda_job):
    job = cuda_job(f"""
        {COUNT_READINGS}
        with record():
            kept = take(100)
            await_samples()
            if not (pid := os.fork()):
                readings.clear()
                await_samples()
                print(readings, flush=True)
            else:
                os.waitpid(pid, 0)
        if not pid:
            os._exit(0)
    """)
    assert job.output == "[]\n"
    assert job.roles_with("python_modules") == ["child", "main"]
    assert job.roles_with("allocated_bytes") == ["main"]
    assert (job.report.peak_bytes, job.notes) == (100 * MIB, [])


ROCM = "torch.cuda.init(); torch.cuda.device_count(); torch.version.hip = '7.1'"
NO_ID = "58580000-0000-0000-0000-000000000000"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("os.environ['FAKE_MODEL'] = 'NVIDIA A100-SXM4-40GB MIG 1g.5gb'", f"MIG-{uuid(1)}"),
        (ROCM, uuid(1)),
        (
            f"{ROCM}; torch.cuda.get_device_properties = lambda index: "
            f"SimpleNamespace(name='AMD', total_memory=CAPACITY, uuid='{NO_ID}')",
            None,
        ),
    ],
    ids=["mig", "rocm", "rocm without an id"],
)
def test_mig_and_rocm_devices_keep_their_own_identity(cuda_job, change, expected):
    job = cuda_job(f"{change}\nwith record(): take(30, 1)", 2)
    assert [device.uuid for device in seen(job)] == [expected]
    assert job.accelerators["cuda:1"].peak_bytes == 30 * MIB


OWN = "own = torch.cuda.CUDAPluggableAllocator(None, 'malloc', 'free')"


def test_an_allocator_that_may_wait_for_the_interpreter_ends_the_readings(cuda_job):
    job = cuda_job(f"""
        {COUNT_READINGS}
        with record():
            kept = take(100)
            await_samples()
            {OWN}
            await_samples()
            readings.clear()
            with stormlog.phase("which samples at its start and end"):
                await_samples()
        with stormlog.record("later", disable="cuda"):
            pass
        print(readings)
    """)
    assert job.output == "[]\n"
    assert job.report.peak_bytes == 100 * MIB
    assert any("the job made an allocator of its own" in note for note in job.notes)


def test_a_look_that_was_begun_before_such_an_allocator_was_made_reads_nothing(cuda_job):
    job = cuda_job(f"""
        import threading
        from stormlog.torch import _snapshots
        {COUNT_READINGS}
        begun, made, ended = (threading.Event() for _ in range(3))
        look = _snapshots.with_snapshot
        def late_look(*args, **kwargs):
            begun.set()
            made.wait()
            try:
                return look(*args, **kwargs)
            finally:
                ended.set()
        _snapshots.with_snapshot = late_look
        with record():
            kept = take(100)
            begun.wait()
            {OWN}
            await_samples()
            readings.clear()
            made.set()
            ended.wait()
        print(readings)
    """)
    assert job.output == "[]\n"


@pytest.mark.parametrize(
    ("before", "is_read"),
    [
        (OWN, False),
        (f"{OWN}; gc.freeze()", False),
        ("from torch.cuda import CUDAPluggableAllocator", True),
        ("gc.freeze()", True),
    ],
)
def test_such_an_allocator_is_found_if_it_was_made_before_the_recording(cuda_job, before, is_read):
    job = cuda_job(f"""
        import gc
        {before}
        kept = take(100)
        {COUNT_READINGS}
        with record():
            pass
        print(bool(readings))
    """)
    assert job.output == f"{is_read}\n"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (f"{OWN}; torch.cuda.change_current_allocator(own)", "pluggable allocator gives no stat"),
        ("os.environ['PYTORCH_NO_CUDA_MEMORY_CACHING'] = '1'", "bypasses the allocator"),
        (
            f"{ROCM}; torch.cuda.get_allocator_backend = lambda: 'cudaMallocAsync'",
            "could spoil the capture of a CUDA graph",
        ),
    ],
    ids=["pluggable", "no caching", "asynchronous, with no way to relax"],
)
def test_an_allocator_that_cannot_be_read_is_unknown_with_a_reason(cuda_job, change, reason):
    job = cuda_job(f"""
        {change}
        with record():
            torch.cuda.mem_get_info()
            await_samples()
    """)
    assert job.accelerators == {}
    (note,) = job.notes
    assert reason in note


def test_a_failing_native_allocator_is_a_fault_of_the_plugin_and_not_of_the_job(cuda_job):
    job = cuda_job("""
        def fail(index):
            raise RuntimeError("CUDA error: unspecified launch failure")
        torch._C._cuda_memoryStats = fail
        with record(), stormlog.phase("train"):
            take(1)
            await_samples()
    """)
    (note,) = job.notes
    assert note.startswith("Plugin torch failed")
    assert "unspecified launch failure" in note


@pytest.mark.parametrize(("then", "told"), [("pass", True), ("take(1)", False)])
def test_a_job_that_steps_on_the_cpu_has_no_counters_unless_it_only_offloads(cuda_job, then, told):
    job = cuda_job(f"""
        with record():
            torch.optim.SGD([torch.ones(1)]).step()
            await_samples()
            {then}
    """)
    assert [NO_COUNTERS in note for note in job.notes] == [True] * told


@pytest.mark.parametrize(("gpus", "limitation"), [(2, None), (0, "finds no such device")])
def test_doctor_lists_the_devices_and_limits(cuda_job, gpus, limitation):
    source = """
        import json
        from stormlog.torch import _plugin
        # By NVML's count, which does not ask the driver.
        torch.cuda._device_count_nvml = lambda: -1
        with record():
            devices = [device.name for device in _plugin.stormlog_devices()]
            print(json.dumps([devices, list(_plugin.stormlog_limitations())[1:]]))
    """
    devices, limitations = json.loads(cuda_job(source, gpus).output)
    assert devices == [*(f"cuda:{index}" for index in range(gpus)), "cpu"]
    assert [limitation in text for text in limitations] == [True] * bool(limitation)


@pytest.mark.parametrize(
    ("free", "lock_is_found"),
    [
        ("torch.cuda.empty_cache()", True),
        ("torch.cuda.empty_cache()", False),
        ("take(60_000)", True),
    ],
    ids=["asked", "asked, and the lock is not found", "retry"],
)
def test_the_jobs_threads_run_on_while_the_driver_frees_memory(cuda_job, free, lock_is_found):
    job = cuda_job(f"""
        import ctypes, threading
        if not {lock_is_found}:
            from stormlog.torch import _locks
            _locks._lock_states = lambda torch: []
        driver = ctypes.CDLL("libcuda.so.1")
        os.environ["FAKE_FREE_S"] = "20"
        with record():
            take(50_000)
            await_samples()
            (freeing := threading.Thread(target=lambda: {free})).start()
            while not driver.fake_is_freeing():
                time.sleep(0.001)
            # A sample or a phase that waited for the allocator would end only after the driver.
            with stormlog.phase("meanwhile"):
                await_samples(3)
            print(driver.fake_is_freeing())
            driver.fake_finish_freeing()
            freeing.join()
    """)
    assert job.output == "1\n"
    assert job.notes == []
    assert job.report.peak_bytes == (60_000 if "take" in free else 50_000) * MIB


def test_a_spike_is_kept_if_the_job_resets_it_while_the_allocator_is_locked(cuda_job):
    job = cuda_job("""
        import ctypes, threading
        driver = ctypes.CDLL("libcuda.so.1")
        os.environ["FAKE_FREE_S"] = "0.3"
        with record(interval_s=60):
            take(900)
            (freeing := threading.Thread(target=torch.cuda.empty_cache)).start()
            while freeing.is_alive() and not driver.fake_is_freeing():
                time.sleep(0.001)
            torch.cuda.reset_peak_memory_stats(0)
            freeing.join()
    """)
    assert job.report.peak_bytes == 900 * MIB


@pytest.mark.parametrize("lock_is_found", [True, False])
def test_a_signal_handler_can_reset_the_peak_inside_empty_cache(cuda_job, lock_is_found):
    job = cuda_job(f"""
        import signal
        from stormlog.torch import _locks
        _locks.LONG_S = 3600
        if not {lock_is_found}:
            _locks._lock_states = lambda torch: []
        torch._C._cuda_emptyCache = lambda: signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, lambda *_: torch.cuda.reset_peak_memory_stats(0))
        signal.alarm(60)
        with record(interval_s=60):
            take(900)
            torch.cuda.empty_cache()
    """)
    assert job.report.peak_bytes == 900 * MIB


FAIL = """
    def fail():
        try:
            take(100_000)
        except torch.OutOfMemoryError:
            pass
        from support import wait_until
        # It keeps nothing while the recorder itself is writing the same file.
        (name,) = wait_until(stormlog._capture.recorder.active[-1].sampler.keep_evidence)
        print(name)
"""


def snapshot_of(job, folder):
    return pickle.loads((folder / "recording" / job.output.split()[0]).read_bytes())


@pytest.mark.parametrize("then", ["pass", "torch.cuda.memory._record_memory_history(None)"])
def test_a_snapshot_with_cpp_stacks_is_taken_outside_the_job(cuda_job, tmp_path, then):
    source = f"""
        own, real = os.getpid(), torch._C._cuda_memorySnapshot
        def snapshot(*arguments):
            assert os.getpid() != own
            return real(*arguments)
        torch._C._cuda_memorySnapshot = snapshot
        with record():
            torch.cuda.memory._record_memory_history()
            kept = take(100)
            {then}
            fail()
        os.environ["TORCH_SYMBOLIZE_MODE"] = "dladdr"
        print(*(entry["action"] for entry in real(None)["device_traces"][0]))
    """
    job = cuda_job(textwrap.dedent(FAIL) + textwrap.dedent(source))
    assert job.notes == []
    assert job.output.split()[1:] == ["segment_alloc", "alloc", "oom"] * (then == "pass")
    (segment,) = snapshot_of(job, tmp_path)["segments"]
    frames = segment["blocks"][0]["frames"]
    assert len(frames) == 32
    assert any(frame["filename"].endswith("job.py") for frame in frames)
    assert all(p.location.file.endswith(".py") for p in job.report.peak.parts if p.location)


@pytest.mark.parametrize(("allocations", "entries"), [(4000, 10_000), (21_000, 0)])
def test_a_snapshot_has_the_end_of_a_history_or_none_of_a_long_one(
    cuda_job, tmp_path, allocations, entries
):
    source = f"""
        torch.cuda.memory._record_memory_history(context=None)
        kept = take(1)
        for _ in range({allocations}):
            take(0.001)
        with record():
            fail()
        print(len(torch.cuda.memory._snapshot()["device_traces"][0]))
    """
    job = cuda_job(textwrap.dedent(FAIL) + textwrap.dedent(source))
    assert len(snapshot_of(job, tmp_path)["device_traces"][0]) == entries
    assert int(job.output.split()[1]) > 3 * allocations


AWAIT = """
    def await_series(name, wanted):
        seen = {}
        sampler = stormlog._capture.recorder.active[-1].sampler
        sampler.observers.append(lambda _, read: seen.update({s.name: v for s, v in read.items()}))
        collectors = {type(slot.collector).__name__: slot.collector for slot in sampler._slots}
        deadline = time.monotonic() + 60
        while seen.get(name) != wanted:
            assert time.monotonic() < deadline, seen
            # Looks are charged by the clock, and two slow ones use up the budget for a minute.
            collectors["PrivatePools"]._budget.charge(-60)
            time.sleep(0.005)
"""
POOLS = {
    "graph": "torch.cuda.graph(owner := torch.cuda.CUDAGraph())",
    "pool": "torch.cuda.use_mem_pool(owner := torch.cuda.MemPool())",
}


@pytest.mark.parametrize(
    ("pool", "history"), [("graph", False), ("graph", True), ("pool", False)], ids=str
)
def test_a_private_pool_is_neither_cache_nor_fragmentation(cuda_job, pool, history):
    source = f"""
        with record():
            if {history}:
                torch.cuda.memory._record_memory_history()
            with {POOLS[pool]}:
                take(1000)
                kept = take(100)
                take(2000)
            take(500)
            await_series("private_pool_bytes", 2900 * MIB)
    """
    parts = last_parts(job := cuda_job(textwrap.dedent(AWAIT) + textwrap.dedent(source)), "cuda:0")
    assert (parts["private_pools"], parts["cached"]) == (2900 * MIB, 500 * MIB)
    assert parts["live"] == pytest.approx(100 * MIB, abs=MIB)
    assert parts["fragmented"] < 3 * MIB
    assert job.notes == []


def test_a_pool_that_is_given_back_is_no_longer_counted(cuda_job):
    source = f"""
        with record():
            with {POOLS["graph"]}:
                take(1000)
            # A look may have found that tensor alive, and only a new size is sure to bring another.
            take(200)
            await_series("private_pool_bytes", 1000 * MIB)
            del owner
            torch.cuda.empty_cache()
            take(500)
            await_series("private_pool_bytes", 0)
    """
    parts = last_parts(cuda_job(textwrap.dedent(AWAIT) + textwrap.dedent(source)), "cuda:0")
    assert (parts["private_pools"], parts["cached"]) == (0, 500 * MIB)


def test_pinned_memory_is_a_part_of_the_host_at_the_size_that_it_is_rounded_to(cuda_job):
    source = """
        with record():
            torch.empty(33 * MIB, dtype=torch.uint8, pin_memory=True)
            await_series("pinned_bytes", 64 * MIB)
            await_samples()
    """
    job = cuda_job(textwrap.dedent(AWAIT) + textwrap.dedent(source))
    parts = last_parts(job, "host")
    assert parts["pinned"] == 64 * MIB
    assert parts["job"] + parts["pinned"] == job.recording.timeline("job_bytes").last
    (host,) = job.report.ledger
    assert host.at_peak.in_use == job.report.peak_bytes


def test_a_fork_is_not_charged_with_its_parents_pinned_memory(cuda_job):
    job = cuda_job("""
        kept = torch.empty(MIB, pin_memory=True)
        with record():
            if not (pid := os.fork()):
                await_samples()
        if not pid:
            os._exit(0)
        os.waitpid(pid, 0)
    """)
    assert job.roles_with("python_modules") == ["child", "main"]
    assert job.roles_with("pinned_bytes") == ["main"]


@pytest.mark.parametrize(
    ("live", "wanted", "cause"),
    [(20, 30, "live_tensors"), (1, 40, "request_too_large"), (1, 30, "unknown")],
)
def test_a_private_pool_that_had_the_room_is_named(cuda_job, live, wanted, cause):
    source = f"""
        with record():
            with {POOLS["graph"]}:
                kept = take({live} * 1024)
                take(50 * 1024)
            try:
                take({wanted} * 1024)
            except torch.OutOfMemoryError:
                pass
    """
    (oom,) = cuda_job(source).report.findings
    assert oom.cause == cause
    assert re.search(f"tensors hold {live}.0 GiB.*, and 50.0 GiB lies unused in private", oom.why)
    assert oom.advice.partition("Otherwise: ")[2].startswith("Each captured graph")


def test_a_caught_refusal_to_pin_is_recorded_and_another_error_of_its_class_is_not(cuda_job):
    source = """
        with record():
            kept = take(1), torch.empty(MIB, pin_memory=True)
            await_series("pinned_bytes", 4 * MIB)
            os.environ["FAKE_NO_PIN"] = "1"
            for attempt in (
                lambda: torch.empty(8 * MIB).pin_memory(),
                lambda: torch.cuda.set_device(5),
            ):
                try:
                    attempt()
                except torch.AcceleratorError:
                    print("caught")
    """
    job = cuda_job(textwrap.dedent(AWAIT) + textwrap.dedent(source))
    assert job.output == "caught\n" * 2
    (oom,) = job.report.findings
    assert (oom.cause, oom.device, oom.severity) == ("pinned_memory", "host", "low")
    assert oom.evidence["pinned_bytes"] == 4 * MIB
