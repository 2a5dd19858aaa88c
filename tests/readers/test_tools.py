"""The messages of servers, kernel compilers and launchers, and of memory that is not the GPU's."""

import re

import pytest

import stormlog
from stormlog._model.events import Failure, Raised
from stormlog._model.redaction.text import MAY_BE_OOM, message
from stormlog.testing import RecordingBuilder

KIB, MIB, GIB = 2**10, 2**20, 2**30
PACKAGES = "/venv/lib/python3.12/site-packages"
DRIVER = "torch.AcceleratorError: CUDA error: out of memory\n"


def full(allocated="37.00", processes=""):
    return (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total"
        f" capacity of 40.00 GiB of which 1.00 GiB is free. {processes}Of the allocated memory"
        f" {allocated} GiB is allocated by PyTorch, and 1.00 GiB is reserved by PyTorch but"
        " unallocated.\n"
    )


def traceback(*files, source="return f(x)"):
    frames = "".join(f'  File "{PACKAGES}/{file}", line 9, in f\n    {source}\n' for file in files)
    own = f'  File "/job/train.py", line 12, in train\n    {"step()" if files else source}\n'
    return f"Traceback (most recent call last):\n{own}{frames}"


def words(finding):
    return f"{finding.title} {finding.why} {finding.advice}"


# Each with its cause, its request, its capacity, and words of the finding.
ERRORS = {
    "ValueError: The model's max seq len (200001) is larger than the maximum number of tokens that"
    " can be stored in KV cache (123457). Try increasing `gpu_memory_utilization`.": (
        ("kv_cache", None, None, "200,001 tokens.*123,457 tokens.*max_model_len")
    ),
    "ValueError: To serve at least one request with the models's max seq len (65536), (8.00 GiB KV"
    " cache is needed, which is larger than the available KV cache memory (2.50 GiB). Based on the"
    " available memory, the estimated maximum model length is 204817.": (
        ("kv_cache", 8 * GIB, None, "2.5 GiB, or 204,817 tokens")
    ),
    "ValueError: No available memory for the cache blocks. Try increasing it.": (
        ("kv_cache", None, None, "gpu_memory_utilization")
    ),
    "ValueError: max_num_seqs (512) exceeds available Mamba cache blocks (90).": (
        ("kv_cache", None, None, "max_num_seqs")
    ),
    "ValueError: Free memory on device (10.5/40.0 GiB) on startup is less than desired GPU memory"
    " utilization (0.9, 36.0 GiB). Decrease GPU memory utilization.": (
        ("other_process", 36 * GIB, 40 * GIB, "29.5 GiB.*gpu_memory_utilization to 0.26")
    ),
    "ValueError: Free memory on device cuda:1 (38.0/40.0 GiB) on startup is less than desired GPU"
    " memory utilization (0.975, 39.0 GiB).": (
        ("request_too_large", 39 * GIB, 40 * GIB, "cuda:1.*Lower gpu_memory_utilization to 0.95")
    ),
    "RuntimeError: CUDA out of memory occurred when warming up sampler with 256 dummy requests.": (
        ("unknown", None, None, "max_num_seqs")
    ),
    **dict.fromkeys(
        [
            "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
            "ValueError: Loaded weights leave no GPU memory for the KV cache under this fraction.",
            "RuntimeError: Not enough GPU memory for hybrid (mamba/linear-attention) state cache.",
            "RuntimeError: Prefill out of memory. Try to lower your batch size.",
        ],
        ("kv_cache", None, None, "Raise --mem-fraction-static"),
    ),
    "JaxRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in memory space smem. Used 2.00M of"
    " 1.00M smem.": ("on_chip_memory", 2 * MIB, MIB, "BlockSpec"),
    "JaxRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem while allocating"
    " on stack for %f.1 = f32[8,128]. Scoped allocation with size 40.00M and limit 32.00M exceeded"
    " scoped vmem limit by 8.00M.": ("on_chip_memory", 40 * MIB, 32 * MIB, "vmem_limit_bytes"),
    "JaxRuntimeError: RESOURCE_EXHAUSTED: Allocation (size=33554432) would exceed memory"
    " (size=16777216) :: #allocation2 [shape = 'u8[33554432]{0}', space=vmem, size = 0x2000000]": (
        ("on_chip_memory", 32 * MIB, 16 * MIB, "blocks")
    ),
    "JaxRuntimeError: RESOURCE_EXHAUSTED: Shared memory size limit exceeded: requested 123457,"
    " available: 101376, context: []": ("on_chip_memory", 123457, 99 * KIB, "blocks"),
    "ValueError: Mosaic GPU kernel exceeds available shared memory: smem_bytes=300001 >"
    " max_smem_bytes=232448": ("on_chip_memory", 300001, 227 * KIB, "blocks"),
    "OutOfResources: out of resource: shared memory, Required: 123457, Hardware limit: 65536."
    " Reducing block sizes may help.": ("on_chip_memory", 123457, 64 * KIB, "num_stages"),
    "InductorError: RuntimeError: No valid triton configs. OutOfMemoryError: out of resource:"
    " triton_tem_fused_0 Required: 123457 Hardware limit:101376 Reducing block sizes may help.": (
        ("on_chip_memory", 123457, 99 * KIB, "num_stages")
    ),
    "OutOfResources: out of resource: tensor memory, Required: 768, Hardware limit: 512.": (
        ("on_chip_memory", None, None, "num_stages")
    ),
    "RuntimeError: ptxas error: Entry function 'f' uses too much shared data (0x10000 bytes)": (
        ("on_chip_memory", None, None, "tiles")
    ),
    **dict.fromkeys(
        [
            "RuntimeError: Error Code 1: Cuda Runtime (out of memory)\nRequested amount of GPU"
            " memory (3145728 bytes) could not be allocated.\nError Code 2: OutOfMemory (no more)",
            "RuntimeError: Error Code 2: OutOfMemory (Requested size was 3145728 bytes.)",
        ],
        ("unknown", 3 * MIB, None, "workspace"),
    ),
    **dict.fromkeys(
        [
            "RuntimeError: safeRuntime.cpp (25) - Cuda Error in allocate: 2 (out of memory)",
            "RuntimeError: CUDA runtime error in cudaMalloc(ptr, n): out of memory",
        ],
        ("unknown", None, None, "workspace"),
    ),
    "OutOfMemoryError: Task was killed due to the node running low on memory.\nMemory on the node"
    " (IP: 192.0.2.7, ID: 1a2b) where the task (task ID: 3c4d, name=load, pid=77, memory"
    " used=2.00GB) was running was 61.00GB / 64.00GB (0.953125), which exceeds the threshold.": (
        ("host_memory", None, 64 * GIB, "held 2.0 GiB.*61.0 GiB of 64.0 GiB.*num_cpus")
    ),
    "OutOfMemoryError: 2 worker(s) were killed due to the node running low on memory. Memory on the"
    " node (IP: 192.0.2.7) was 61.00GB used / 64.00GB limit (0.953125)": (
        ("host_memory", None, 64 * GIB, "61.0 GiB of 64.0 GiB")
    ),
    "RayOutOfMemoryError: More than 95% of the memory on node gpu-7 is used (61.0 / 64.0 GB).": (
        ("host_memory", None, 64 * GIB, "61.0 GiB of 64.0 GiB")
    ),
    "OutOfMemoryError: Task was killed due to the node running low on memory": (
        ("host_memory", None, None, "RAY_memory_usage_threshold")
    ),
    "RuntimeError: Caught RuntimeError in pin memory thread for device 0.\nOriginal Traceback (most"
    " recent call last):\nRuntimeError: CUDA error: out of memory": (
        ("pinned_memory", None, None, "pin_memory=False")
    ),
    "JaxRuntimeError: RESOURCE_EXHAUSTED: Out of host memory while trying to allocate 1048576 bytes"
    " with allocator xla_gpu_host_bfc on device 0.": ("pinned_memory", MIB, None, "XLA_PJRT"),
    "ResourceExhaustedError: OOM when allocating tensor with shape[1024,256] and type float on"
    " /job:localhost/replica:0/task:0/device:CPU:0 by allocator gpu_host_bfc": (
        ("pinned_memory", MIB, None, "TF_GPU_HOST_MEM_LIMIT_IN_MB")
    ),
    "InternalError: failed to alloc 1234567 bytes on host: CUDA_ERROR_OUT_OF_MEMORY: out of"
    " memory\ncould not allocate pinned host memory of size: 1234567": (
        ("pinned_memory", 1234567, None, "page-locked")
    ),
    "RuntimeError: cudaMallocHost failed: cudaErrorMemoryAllocation: out of memory": (
        ("pinned_memory", None, None, "page-locked")
    ),
}  # fmt: skip


def check(finding, cause, requested, capacity, pattern):
    sizes = finding.evidence["requested_bytes"], finding.evidence["capacity_bytes"]
    assert (finding.severity, finding.cause, *sizes) == ("critical", cause, requested, capacity)
    assert re.search(pattern, words(finding))
    assert not re.search("gradient|Enlarge /dev/shm", words(finding))


@pytest.mark.parametrize(("text", "expected"), ERRORS.items(), ids=range(len(ERRORS)))
def test_an_error_gets_the_same_verdict_from_a_log_and_a_recording(read, tmp_path, text, expected):
    (from_log,) = read(text).findings
    check(from_log, *expected)

    kind, _, said = text.partition(": ")
    assert MAY_BE_OOM.search(text)
    failure = Failure(chain=(Raised(type=kind, message=message(said)),), time_s=1)
    recording = RecordingBuilder(tmp_path / "run").event(failure).finish(exit_code=1)
    (recorded,) = stormlog.analyze(recording).findings
    check(recorded, *expected)


@pytest.mark.parametrize(
    "text",
    [
        "Decode out of memory happened. #retracted_reqs: 1, #new_token_ratio: 0.1 -> 0.2",
        "OutOfResources: out of resource: threads, Required: 2048, Hardware limit: 1024.",
        "INFO 05-02 11:03:40 [worker.py:1] Available KV cache memory: 12.00 GiB",
        "INFO Free memory on device (39.0/40.0 GiB) on startup. Desired GPU memory utilization is",
        "0 Workers (tasks / actors) killed due to memory pressure (OOM), 2 Workers crashed",
        'NVML_SUCCESS == DriverAPI::get()->nvmlInit_v2_() INTERNAL ASSERT FAILED at "Peer.cpp":8',
        "failed (exitcode: -15) local_rank: 0 (pid: 5) of binary: python",
        "Other failures:\n  exitcode  : -9 (pid: 6)\n  traceback : Signal 9 (SIGKILL) received by"
        " PID 6\nRoot Cause (first observed failure):\n  exitcode  : 1 (pid: 5)",
    ],
)
def test_similar_words_are_no_failure(read, text):
    assert read(text).findings == []


@pytest.mark.parametrize(
    "text",
    [
        "No valid triton configs. OutOfMemoryError: out of resource: triton_mm Required: 131072"
        " Hardware limit:101376 Reducing block sizes may help..\nIgnoring this choice.",
        "[E] Error Code 2: OutOfMemory (no further information)\n[W] Requested amount of GPU memory"
        " (1024 bytes) could not be allocated.\n[W] Skipping tactic 3 due to insufficient memory",
        "[W] [TRT] Tactic Device request: 900MB Available: 200MB. Device memory is insufficient.",
    ],
)
def test_a_candidate_that_a_tuner_passes_over_did_not_end_the_job(read, text):
    report = read(text)
    assert (report.status, [finding.severity for finding in report.findings]) == (None, ["medium"])
    if "actic" in text:
        assert read(f"{text}\n[E] Could not find any implementation for node x").status == "oom"


SUMMARY = (
    "Root Cause (first observed failure):\n  rank      : 3 (local_rank: 3)\n"
    "  exitcode  : -9 (pid: 44)\n  traceback : Signal 9 (SIGKILL) received by PID 44\n"
)
TORCHRUN = (
    "E0101 10:00:00.1 7 api.py:874] failed (exitcode: -9) local_rank: 3 (pid: 44) of binary\n"
)


@pytest.mark.parametrize(
    "text",
    [
        TORCHRUN,
        SUMMARY,
        "[ERROR] [launch.py:325:sigkill_handler] ['python', 'a.py'] exits with return code = -9",
        "subprocess.CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>.",
        "ProcessExitedException: process 1 terminated with signal SIGKILL",
        "ERROR 01-01 10:00:00 utils.py:120] Worker VllmWorkerProcess pid 9 died, exit code: -9",
        "mpirun noticed that process rank 1 with PID 0 on node a exited on signal 9 (Killed).",
        "srun: error: node3: task 2: Killed",
    ],
)
def test_a_launchers_sigkill_points_to_the_host_but_proves_nothing(read, text):
    report = read(text)
    (finding,) = report.findings
    assert (report.status, finding.severity, finding.cause) == (None, "high", "unknown")
    assert "host RAM" in finding.why


def test_a_sigkill_is_told_once_and_gives_way_to_the_kernels_word(read):
    (finding,) = read(TORCHRUN + SUMMARY).findings
    assert (finding.process.rank, finding.process.pid) == (3, 44)
    log = f"{TORCHRUN}{SUMMARY}slurmstepd: error: Detected 1 oom_kill event in StepId=1.0."
    assert [finding.cause for finding in read(log).findings] == ["host_memory"]
    assert [f.severity for f in read(DRIVER + SUMMARY).findings] == ["critical"]


@pytest.mark.parametrize("test", ["r", "DriverAPI::get()->nvmlInit_v2_()"])
def test_the_nvml_assertion_is_possibly_a_full_gpu(read, tmp_path, test):
    text = f'NVML_SUCCESS == {test} INTERNAL ASSERT FAILED at "../c10/CUDACachingAllocator.cpp":830'
    for log in (text, message(text)):
        (finding,) = read(f"{traceback()}RuntimeError: {log}").findings
        assert (finding.severity, finding.location.line) == ("high", 12)
        assert re.search("MIG.*other causes", finding.why)


@pytest.mark.parametrize(
    ("log", "setting"),
    [
        *(
            (prefix + full(), "max_num_seqs")
            for prefix in (
                "(VllmWorker rank=0 pid=31) ",
                "(VllmWorkerProcess pid=31) ",
                "(EngineCore_DP0 pid=31) ",
                "(Worker_TP1_EP1 pid=31) ",
                "(RayWorkerWrapper pid=31, ip=192.0.2.7) ",
                "ERROR 01-02 10:00:00 engine.py:366] ",
            )
        ),
        (traceback("vllm/v1/worker/gpu_worker.py", "torch/nn/linear.py") + full(), "max_num_seqs"),
        (traceback("sglang/srt/layers/linear.py") + full(), "--chunked-prefill-size"),
        ("[2025-01-01 10:00:00 DP1 TP1] " + full(), "--chunked-prefill-size"),
    ],
    ids=range(9),
)
def test_a_full_server_gets_its_own_settings(read, log, setting):
    (finding,) = read(log).findings
    assert finding.cause == "live_tensors"
    assert setting in finding.advice
    assert "gradient" not in finding.advice


def test_a_trainer_under_ray_is_no_server(read):
    (finding,) = read(f"(RayTrainWorker pid=31, ip=192.0.2.7) {full()}").findings
    assert finding.process.pid == 31
    assert "gradient" in finding.advice


def test_a_servers_workers_are_told_apart(read):
    log = "".join(f"(VllmWorker rank={n} pid=3{n}) {full()}" for n in (0, 1))
    assert {(f.process.rank, f.process.pid) for f in read(log).findings} == {(0, 30), (1, 31)}


@pytest.mark.parametrize(
    ("file", "word"),
    [
        ("torch/utils/checkpoint.py", "checkpoint"),
        ("torch/distributed/fsdp/fully_sharded_data_parallel.py", "shard"),
        ("deepspeed/runtime/zero/stage3.py", "shard"),
        ("torch/amp/autocast_mode.py", "precision"),
        ("transformers/generation/utils.py", "gradient"),
    ],
)
def test_what_the_traceback_shows_in_use_is_not_advised(read, file, word):
    assert word in read(traceback("torch/nn/linear.py") + full()).findings[0].advice
    # A launcher then repeats the message alone.
    log = traceback(file, "torch/nn/linear.py") + full() + "step\n" * 40 + full()
    assert word not in read(log).findings[0].advice


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = x.pin_memory()", "pinned_memory"),
        ("x = torch.empty(n, pin_memory=self.pins)", "pinned_memory"),
        ('x = x.to("cpu", non_blocking=True)', "pinned_memory"),
        ("x = torch.empty(n, pin_memory=False)", "unknown"),
        ('x = x.to("cuda", non_blocking=True)', "unknown"),
        ("x = torch.empty(9, pin_memory = False)", "unknown"),
    ],
)
@pytest.mark.parametrize("files", [(), ("library/offload.py",)])
def test_the_drivers_error_is_about_pinned_memory_if_the_call_pins(read, files, source, cause):
    (finding,) = read(traceback(*files, source=source) + DRIVER + "step\n" * 40 + DRIVER).findings
    assert finding.cause == cause
    assert (finding.device == "host") == (cause == "pinned_memory")


def test_the_allocators_error_is_about_the_gpu_even_if_the_line_pins(read):
    log = traceback(source="x = x.pin_memory().cuda()") + full()
    assert read(log).findings[0].cause == "live_tensors"


def test_cupys_frames_show_that_it_was_pinning(read):
    frames = traceback("cupy/cuda/pinned_memory.pyx", "cupy_backends/cuda/api/runtime.pyx")
    error = (
        "cupy_backends.cuda.api.runtime.CUDARuntimeError: cudaErrorMemoryAllocation: out of memory"
    )
    (finding,) = read(frames + error).findings
    assert (finding.cause, finding.location.line) == ("pinned_memory", 12)


OWN = "Including non-PyTorch memory, this process has {} GiB memory in use. "


@pytest.mark.parametrize(
    ("processes", "cause"),
    [
        (OWN.format("39.00"), "live_tensors"),
        ("Process 7 has 39.00 GiB memory in use. ", "live_tensors"),
        (OWN.format("9.00"), "other_process"),
    ],
)
def test_counters_above_the_capacity_are_not_taken_to_be_on_the_device(read, processes, cause):
    (finding,) = read(full("50.00", processes)).findings
    assert finding.cause == cause
    assert "not on the device" in finding.why
    assert not re.search(r"\d{3}%", finding.why)


@pytest.mark.parametrize("lead", ["", "[TRT] "])
def test_tensorrts_error_code_is_no_rank(read, lead):
    report = read(
        f"{lead}[W] Tactic Device request: 5120MB Available: 1024MB. Device memory is short.\n"
        f"{lead}[E] 10: Error Code 10: Internal Error (Could not find any implementation for n.)\n"
    )
    (finding,) = report.findings
    assert (report.status, finding.severity, finding.process) == ("oom", "critical", None)


def test_an_older_tensorrt_gives_its_request(read):
    log = "[TensorRT] ERROR: Requested amount of memory (4194304 bytes) could not be allocated."
    assert read(log).findings[0].bytes == 4 * MIB


@pytest.mark.parametrize(
    "log",
    [
        "ProcessExitedException: process 0 terminated with signal SIGKILL",
        "Rank 0 scheduler is dead. Please check the logs.\n[2026-01-02 03:04:05] Exit code: -9",
        "Potential root causes. (1) The process is killed by SIGKILL by OOM killer due to usage.",
    ],
)
def test_more_launchers_kills_are_possibly_the_hosts(read, log):
    (finding,) = read(log).findings
    assert finding.title.startswith("Possibly out of memory")
    assert "host RAM" in finding.why


def test_a_kill_at_slurms_time_limit_is_not_suspected(read):
    kill = "srun: error: node7: tasks 0-1: Killed\n"
    assert read(kill).findings
    assert not read(f"*** JOB 5 ON node7 CANCELLED AT 03:00 DUE TO TIME LIMIT ***\n{kill}").findings


def test_tritons_autotuner_goes_on(read):
    log = "Autotuning failed with out of resource: shared memory, Required: 9, Hardware limit: 8."
    assert read(log).status != "oom"


@pytest.mark.parametrize(
    ("config", "is_on"),
    [
        ("quantization=gptq, kv_cache_dtype=fp8_e5m2, enforce_eager=True, seed=0", True),
        ("quantization=None, kv_cache_dtype=auto. For eager mode, set 'enforce_eager=True'", False),
    ],
)
def test_a_servers_settings_that_are_on_are_not_advised(read, config, is_on):
    start = f"INFO 01-02 03:04:05 llm_engine.py:9] config: dtype=half, {config}\n" + "step\n" * 99
    errors = "ValueError: No available memory for the cache blocks.\n", full()
    log = (start + traceback("vllm/worker/worker.py") + error for error in errors)
    advice = " ".join(read(text).findings[0].advice for text in log)
    named = [word in advice for word in ("quantise", "kv_cache_dtype", "enforce_eager")]
    assert named == [not is_on] * 3


@pytest.mark.parametrize(
    ("file", "is_server"),
    [("/home/a/vllm/train.py", False), ("/src/vllm/v1/worker/gpu_worker.py", True)],
)
def test_a_folder_with_a_servers_name_is_no_server(read, file, is_server):
    log = f'Traceback (most recent call last):\n  File "{file}", line 4, in f\n    g()\n{full()}'
    assert ("max_num_seqs" in read(log).findings[0].advice) == is_server


def test_a_call_that_pins_may_span_lines(read):
    log = traceback(source="buffer = torch.empty(\n        size, pin_memory=True)") + DRIVER
    assert read(log).findings[0].cause == "pinned_memory"


@pytest.mark.parametrize("text", ["password=triton_hunterpassword", "requested 48291374"])
def test_a_tools_phrase_lets_no_secret_through(text):
    assert "<hidden>" in message(text)
