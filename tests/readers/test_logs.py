import bz2
import gzip
import json
import lzma
import re
import subprocess
import sys
import textwrap
import tracemalloc

import pytest

import stormlog
from support import cli, write_job

KIB, MIB, GIB = 2**10, 2**20, 2**30


def torch_error(requested=2, free=1, allocated=30, cached=8, gpu=0, processes=""):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {requested}.00 GiB. GPU"
        f" {gpu} has a total capacity of 40.00 GiB of which {free}.00 GiB is free. {processes}Of"
        f" the allocated memory {allocated}.00 GiB is allocated by PyTorch, and {cached}.00 GiB is"
        " reserved by PyTorch but unallocated. If reserved but unallocated memory is large try"
        " setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.\n"
    )


def traceback(line=12):
    return (
        "Traceback (most recent call last):\n"
        '  File "/job/main.py", line 3, in <module>\n    train()\n'
        f'  File "/job/train.py", line {line}, in train\n    loss = model(batch)\n'
        '  File "/venv/lib/python3.11/site-packages/torch/nn/modules/linear.py", line 9, in f\n'
        "    return F.linear(input, self.weight)\n"
    )


def summary(finding):
    sizes = (finding.evidence[f"{name}_bytes"] for name in ("requested", "capacity", "allocated"))
    return finding.evidence["framework"], finding.cause, *sizes


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def wrapped(text, width):
    return re.sub(f"(.{{{width}}})(?=.)", "\\1\n", text)


BFC = "2024-01-01 10:00:00.1: W external/local_tsl/tsl/framework/bfc_allocator.cc:485] "
WORDINGS = {
    "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB (rounded to 2147483648)\n"
    "Total bytes in pool: 8589934592 memory_limit_: 8589934592 available bytes: 0\n"
    "Stats:\nLimit: 8589934592\nInUse: 4294967296\nMaxInUse: 4294967296": (
        ("tensorflow", "fragmentation", 2 * GIB, 8 * GIB, 4 * GIB)
    ),
    "gpu_async_0 cuMemAllocAsync failed to allocate 2147483648 bytes: CUDA error: out of memory\n"
    " Reported by CUDA: Free memory/Total memory: 1000/9000000000\n"
    "Stats: Limit: 8589934592\nInUse: 7516192768\nMaxInUse: 7516192768": (
        ("tensorflow", "live_tensors", 2 * GIB, 8 * GIB, 7 * GIB)
    ),
    "RuntimeError: $ Torch: not enough memory: you tried to allocate 0GB. Buy new RAM!": (
        ("torch", "host_memory", None, None, None)
    ),
    "OSError: [WinError 1455] The paging file is too small for this operation to complete.": (
        (None, "host_memory", None, None, None)
    ),
    "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 1; 8.00 GiB total capacity; 4.00 GiB"
    " already allocated; 1.00 GiB free; 7.00 GiB reserved in total by PyTorch)": (
        ("torch", "fragmentation", 2 * GIB, 8 * GIB, 4 * GIB)
    ),
    "RuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 8.00 GiB total capacity;"
    " 7.00 GiB already allocated; 0 bytes free; 512.00 MiB cached)": (
        ("torch", "live_tensors", 2 * GIB, 8 * GIB, 7 * GIB)
    ),
    torch_error(allocated=5, cached=1, processes="Process 7 has 32.00 GiB memory in use. Process 8"
    " has 7.00 GiB memory in use. "): ("torch", "other_process", 2 * GIB, 40 * GIB, 5 * GIB),
    # In a container, the one listed process is the job itself.
    torch_error(allocated=20, cached=1, processes="Process 7 has 39.00 GiB memory in use. "): (
        ("torch", "outside_allocator", 2 * GIB, 40 * GIB, 20 * GIB)
    ),
    torch_error(allocated=38, cached=0, processes="Including non-PyTorch memory, this process has"
    " 17179869184.00 GiB memory in use. "): ("torch", "live_tensors", 2 * GIB, 40 * GIB, 38 * GIB),
    torch_error(free=30, allocated=8, cached=1, processes="10.00 GiB allowed; ").replace(
        "CUDA out", "HIP out"
    ): ("torch", "process_cap", 2 * GIB, 40 * GIB, 8 * GIB),
    torch_error(requested=50).replace("CUDA out", "XPU out"): (
        ("torch", "request_too_large", 50 * GIB, 40 * GIB, 30 * GIB)
    ),
    "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated   :"
    " 7.00 GiB\nRequested   : 512.00 MiB\nDevice limit   : 8.00 GiB\nFree (according to CUDA): 0"
    " bytes\nPyTorch limit (set by user-supplied memory fraction)\n   : 17179869184.00 GiB": (
        ("torch", "live_tensors", 512 * MIB, 8 * GIB, 7 * GIB)
    ),
    "MPS backend out of memory (MPS allocated: 2.00 GB, other allocations: 6.00 GB, max allowed:"
    " 8.00 GB). Tried to allocate 256 bytes on shared pool.": (
        ("torch", "outside_allocator", 256, 8 * GIB, 2 * GIB)
    ),
    "RuntimeError: Invalid buffer size: 20.00 GB": ("torch", "unknown", 20 * GIB, None, None),
    "DefaultCPUAllocator: not enough memory: you tried to allocate 4096 bytes.": (
        ("torch", "host_memory", 4096, None, None)
    ),
    "RuntimeError: unable to mmap 64 bytes from file </a/b>: Cannot allocate memory (12)": (
        ("torch", "host_memory", 64, None, None)
    ),
    "RuntimeError: unable to write to file </torch_1_2_3>: No space left on device (28)": (
        ("torch", "shared_memory", None, None, None)
    ),
    "ERROR: Unexpected bus error in worker. This might be caused by insufficient shared memory.": (
        ("torch", "shared_memory", None, None, None)
    ),
    "CUDA out of memory. Tried to allocate more than 1EB memory.": (
        ("torch", "request_too_large", 2**60, None, None)
    ),
    "torch.OutOfMemoryError: Allocation on device": ("torch", "unknown", None, None, None),
    "E cuda_dnn.cc:328] Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED": (
        ("tensorflow", "unknown", None, None, None)
    ),
    "OOM when allocating tensor of shape [10,10] and type float\n\t[[node x]]": (
        ("tensorflow", "unknown", 400, None, None)
    ),
    "failed to allocate 1.00M (1048576 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY": (
        ("tensorflow", "unknown", MIB, None, None)
    ),
    "RuntimeError: CUDA error: out of memory": ("torch", "unknown", None, None, None),
    "RuntimeError: UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY": ("torch", "unknown", None, None, None),
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`": (
        ("torch", "unknown", None, None, None)
    ),
    "OOM when allocating tensor with shape[4,256] and type half on /job:localhost/replica:0/task:0/"
    "device:CPU:0 by allocator mklcpu": ("tensorflow", "host_memory", 2048, None, None),
    f"{BFC}Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00MiB "
    "(rounded to 2097152)\n"
    + f"{BFC}Bin (256): Total Chunks: 1\n" * 5000
    + f"{BFC}Stats:\nLimit:  {GIB}\nInUse:  {GIB - MIB}\nMaxInUse:  {GIB}\n"
    "ResourceExhaustedError: failed to allocate memory [Op:Mul]": (
        ("tensorflow", "live_tensors", 2 * MIB, GIB, GIB - MIB)
    ),
    "W external/xla/xla/tsl/framework/bfc_allocator.cc:497] Allocator (GPU_0_bfc) ran out of memory"
    " trying to allocate 1.00GiB (rounded to 1073741824)requested by op\n"
    "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1073741824 bytes."
    "\nBufferAssignment stats:\n  preallocated temp allocation:  1.00GiB": (
        ("jax", "compiled_program", GIB, None, None)
    ),
    "XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 2.00GiB."
    "\nBufferAssignment stats:\n  preallocated temp allocation:  0B": (
        ("jax", "unknown", 2 * GIB, None, None)
    ),
    "RESOURCE_EXHAUSTED: Failed to allocate request for 1.00MiB (1048576B) on device ordinal 0": (
        ("jax", "unknown", MIB, None, None)
    ),
    "JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes.": (
        ("jax", "host_memory", 4096, None, None)
    ),
    "Ran out of memory in memory space vmem. Used 32.00M of 16.00M vmem.": (
        ("jax", "on_chip_memory", 32 * MIB, 16 * MIB, None)
    ),
    "Allocation (size=2048) would exceed memory (size=1024) :: #allocation2 [space=hbm]": (
        ("jax", "request_too_large", 2 * KIB, KIB, None)
    ),
    "RuntimeError: Bad StatusOr access: RESOURCE_EXHAUSTED: Error allocating device buffer:"
    " Attempting to allocate 4.00G. That was not possible. There are 2.00G free.; (0x0x0_HBM0)": (
        ("torch", "unknown", 4 * GIB, None, None)
    ),
    "RESOURCE_EXHAUSTED: Error loading program: Attempting to reserve 7.00G at the bottom of"
    " memory. That was not possible.": ("jax", "compiled_program", 7 * GIB, None, None),
    "MemoryError: Unable to allocate 373. GiB for an array with shape (100000, 500000) and data"
    " type float64": ("numpy", "host_memory", 400_000_000_000, None, None),
    "MemoryError: Unable to allocate 2.00 GiB for an array with shape (9,) and data type <U12": (
        ("numpy", "host_memory", 2 * GIB, None, None)
    ),
    "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 25,600 bytes (allocated so far:"
    " 3,635,267 bytes).": ("cupy", "unknown", 25_600, None, 3_635_267),
    "NCCL WARN Cuda failure 2 'out of memory'\nNCCL WARN Failed to CUDA calloc 6291456 bytes": (
        ("nccl", "unknown", 6 * MIB, None, None)
    ),
    "NCCL WARN Error: failed to extend /dev/shm/nccl-Ab12 to 4096 bytes": (
        ("nccl", "shared_memory", 4096, None, None)
    ),
    "python invoked oom-killer: gfp_mask=0xcc0\nmemory: usage 2048kB, limit 2048kB, failcnt 9\n"
    "Memory cgroup out of memory: Killed process 77 (python) total-vm:9000kB, anon-rss:2000kB\n"
    "oom_reaper: reaped process 77 (python), now anon-rss:0kB": (
        ("system", "host_memory", None, None, 2000 * KIB)
    ),
    "slurmstepd: error: Job 5 exceeded memory limit (3000 > 2048), being killed\n"
    "srun: Exceeded job memory limit": ("system", "host_memory", None, None, 3000 * KIB),
    "=>> PBS: job killed: mem 3000kb exceeded limit 2048kb": (
        ("system", "host_memory", None, None, 3000 * KIB)
    ),
    **dict.fromkeys(
        [
            "slurmstepd: error: Detected 2 oom_kill events in StepId=1.0.",
            "srun: error: node3: task 2: Out Of Memory",
            "    Last State:  Terminated\n      Reason:  OOMKilled\n      Exit Code:  137",
            "The node was low on resource: memory.",
            "TERM_MEMLIMIT: job killed after reaching LSF memory usage limit.",
        ],
        ("system", "host_memory", None, None, None),
    ),
    "terminate called after throwing an instance of 'std::bad_alloc'": (
        (None, "host_memory", None, None, None)
    ),
    "MemoryError": ("python", "host_memory", None, None, None),
}  # fmt: skip


@pytest.mark.parametrize(("text", "expected"), WORDINGS.items(), ids=range(len(WORDINGS)))
def test_each_wording_gives_its_figures_and_cause(read, text, expected):
    report = read(text)
    assert [summary(finding) for finding in report.findings] == [expected]
    assert (report.status, report.file.partial) == ("oom", False)


FORMS = {
    **{f"wrapped at {n}": lambda text, n=n: wrapped(text, n) for n in (23, 61, 80)},
    "filled": lambda text: "\n".join(textwrap.fill(line, 70) for line in text.splitlines()),
    "coloured": lambda text: re.sub(r"(\d+|memory)", "\x1b[1;31m\\1\x1b[0m", text),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode(), 1),
    "xz": lambda text: lzma.compress(text.encode()),
    "not UTF-8": lambda text: b"caf\xe9\n" + text.encode(),
    "after progress bars": lambda text: " 10%|#  | 1/10\r" * 9000 + "\n" + text,
    "in JSON lines": lambda text: "{}\n" + json.dumps({"level": "error", "msg": text}),
    "prefixed, then wrapped": lambda text: wrapped(prefixed("[rank0]: ", text), 80),
    **{
        f"after {prefix}": lambda text, prefix=prefix: prefixed(prefix, wrapped(text, 70))
        for prefix in (
            "2025-01-01T10:00:00.1234567Z ",
            "2025-01-01 10:00:00,123 - root - ERROR - ",
            "[2025-01-01 10:00:00][train][INFO] - ",
            "(Worker_TP0 pid=548) ERROR 07-29 21:48:54 [executor.py:962] ",
            "Dec 25 10:00:00 gpu01 python[123]: ",
            "trainer-1  | ",
        )
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_log_changes_nothing(read, form):
    (finding,) = read(FORMS[form](traceback() + torch_error())).findings
    assert summary(finding) == ("torch", "fragmentation", 2 * GIB, 40 * GIB, 30 * GIB)
    assert (finding.location.file, finding.location.line) == ("/job/train.py", 12)


@pytest.mark.parametrize("before_end", [5, 40, 100, 300, 500])
def test_a_message_is_whole_across_the_readers_blocks(read, before_end):
    log = "x\n" * ((2**16 - before_end) // 2) + wrapped(traceback() + torch_error(), 60)
    (finding,) = read(log).findings
    assert (finding.cause, finding.location.line) == ("fragmentation", 12)
    assert finding.evidence["count"] == 1


@pytest.mark.parametrize("tag", ["[rank{}]: ", " {}: ", "[1,{}]<stderr>:", "[default{}]:"])
def test_interleaved_ranks_each_get_their_own_verdict(read, tag):
    first = traceback(12) + torch_error(gpu=1)
    second = traceback(34) + torch_error(requested=3, allocated=38, cached=0, gpu=2)
    logs = (prefixed(tag.format(n), wrapped(text, 70)) for n, text in ((1, first), (2, second)))
    pairs = zip(*(log.splitlines(keepends=True) for log in logs), strict=True)
    # The launcher then repeats one of them.
    report = read("".join(one + other for one, other in pairs) + first).to_dict()
    assert sorted(
        (f["process"]["rank"], f["process"]["pid"], f["device"], f["cause"], f["location"]["line"])
        for f in report["findings"]
    ) == [(1, None, "cuda:1", "fragmentation", 12), (2, None, "cuda:2", "live_tensors", 34)]


def test_ranks_that_share_a_line_are_told_apart(read):
    log = f" 10%|#| 1/10 [00:01][rank0]: {torch_error().strip()}[rank1]: {torch_error(90)}"
    assert [(f.process.rank, f.bytes / GIB) for f in read(log).findings] == [(1, 90), (0, 2)]


def test_the_last_failure_comes_first_and_repeats_are_counted(read):
    log = torch_error(requested=90) + torch_error(requested=3) * 2 + torch_error()
    last, earlier = read(log).findings
    assert (last.cause, last.bytes, last.evidence["count"]) == ("fragmentation", 2 * GIB, 3)
    assert (earlier.cause, earlier.severity) == ("request_too_large", "medium")


def test_an_earlier_errors_traceback_is_not_blamed(read):
    log = traceback() + "KeyError: 'x'\n" + "step 1\n" * 5 + torch_error()
    assert read(log).findings[0].location is None


@pytest.mark.parametrize(
    ("frames", "file"),
    [
        ("Cell In[3], line 7\n      6 a = 1\n----> 7 b = f(a)\n", "Cell In[3]"),
        ("<ipython-input-3-ab> in <module>\n----> 7 b = f(a)\n", "<ipython-input-3-ab>"),
        ("│ /job/t.py:7 in main   │\n│   │\n│ ❱ 7 │   b = f(a)   │\n", "/job/t.py"),
        (
            '  File "C:\\job\\t.py", line 7, in main\n    b = f(a)\n'
            '  File "C:\\Python311\\Lib\\runpy.py", line 1, in run\n    go()\n',
            "C:\\job\\t.py",
        ),
    ],
)
def test_other_styles_of_traceback_give_the_line(read, frames, file):
    location = read(frames + torch_error()).findings[0].location
    assert (location.file, location.line, location.source) == (file, 7, "b = f(a)")
    assert "job" not in str(location)


def test_a_real_jobs_output_is_read_from_standard_input(tmp_path):
    write_job(tmp_path, "import numpy as np\n\nnp.zeros((2**30, 2**25), 'float32')")
    log = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    result = cli("analyze", "-", "--fail-on", "high", cwd=tmp_path, input=log.stderr)
    assert result.returncode == 1
    assert "128.0 PiB failed" in result.stdout
    assert "job.py:3   np.zeros" in result.stdout


def test_a_setting_that_the_log_shows_is_not_advised(read):
    assert "expandable_segments" in read(wrapped(torch_error(), 50) * 2).findings[0].advice
    log = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True\n" + "step\n" * 50_000 + torch_error()
    assert "expandable_segments" not in read(log).findings[0].advice


def test_a_killed_worker_is_only_suspected(read):
    report = read("RuntimeError: DataLoader worker (pid 12) is killed by signal: Killed.")
    (finding,) = report.findings
    assert (report.status, finding.kind, finding.cause) == (None, "oom", "unknown")


@pytest.mark.parametrize(
    "text",
    [
        "epoch 1 loss 0.5, max memory 300 MiB\nKilled\n",
        "If you run out of memory, or see CUDA out of memory, lower the batch size.",
        'except torch.OutOfMemoryError:\n    if "CUDA out of memory" in str(error):',
        "429 RESOURCE_EXHAUSTED: Quota exceeded",
        'State: {"OOMKilled": false}',
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.18GiB with freed_by_count=0."
        " The caller indicates that this is not a failure, but may mean gains.",
    ],
)
def test_a_log_with_no_oom_says_so(read, text):
    report = read(text)
    assert (report.status, report.findings) == (None, [])
    assert "No out-of-memory error was found in this text." in report.notes


def test_a_cut_message_or_archive_is_partial(read):
    cut = read(torch_error().partition("Of the")[0])
    assert summary(cut.findings[0]) == ("torch", "unknown", 2 * GIB, 40 * GIB, None)
    assert cut.notes == ["This result is partial: the message on line 1 is cut short."]
    archive = gzip.compress((torch_error() + "".join(f"{n}\n" for n in range(9000))).encode())
    cut = read(archive[: len(archive) // 2])
    assert cut.findings[0].cause == "fragmentation"
    assert cut.notes == ["This result is partial: the gzip data is cut short."]


@pytest.mark.parametrize("line", ["step 1 loss 0.5\n", "no end of line "])
def test_a_long_log_is_read_in_constant_memory(tmp_path, line):
    path = tmp_path / "log"
    path.write_text(torch_error())
    stormlog.load(path)
    path.write_text(line * 1_500_000 + torch_error())
    tracemalloc.start()
    try:
        recording = stormlog.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4
    assert stormlog.analyze(recording).findings[0].cause == "fragmentation"


def test_talk_of_what_could_happen_is_no_failure(read):
    log = "tip: if you run out of shared memory, use --shm-size\nno OOMKilled pods\n"
    assert read(log).findings == []


def test_a_request_that_had_room_is_not_blamed_on_other_processes(read):
    (finding,) = read(torch_error(free=20, allocated=4, cached=1)).findings
    assert "enough was free in total" in finding.why


def test_a_bare_bus_error_is_only_possibly_a_lack_of_memory(read):
    (finding,) = read("DataLoader worker (pid 5) is killed by signal: Bus error.").findings
    assert (finding.title, finding.cause) == ("Possibly out of memory (line 1)", "unknown")


@pytest.mark.parametrize(
    "prefix", ["ERROR:root:", "rank 2: ", "12.5s 40 ", "[1,mpirank:2,algo-1]<stderr>:"]
)
def test_a_message_is_read_across_the_prefixes_of_loggers_and_clouds(read, prefix):
    (finding,) = read(prefixed(prefix, wrapped(torch_error(), 70))).findings
    assert summary(finding) == ("torch", "fragmentation", 2 * GIB, 40 * GIB, 30 * GIB)


def test_a_loaders_message_is_found_although_prefixes_split_its_telling_words(read):
    log = (
        "RuntimeError: DataLoader worker (pid 4) is killed by signal: Bus\n"
        "error. It is possible that dataloader's workers are out of shared\nmemory.\n"
    )
    assert [f.cause for f in read(prefixed("[rank1]: ", log)).findings] == ["shared_memory"]


def test_a_tpus_message_is_found_although_a_prefix_splits_its_first_words(read):
    log = "Ran out of\nmemory in memory space hbm. Used 20.00G of 16.00G hbm.\n"
    (finding,) = read(prefixed("10:00:00 ", log)).findings
    assert summary(finding) == ("jax", "compiled_program", 20 * GIB, 16 * GIB, None)


def test_an_errors_name_after_a_level_is_not_taken_for_a_loggers(read):
    assert [finding.cause for finding in read("ERROR:MemoryError: x").findings] == ["host_memory"]


def test_prose_is_not_given_a_clean_bill_of_health(read):
    report = read("Dear all,\nthe meeting is on Tuesday.\n")
    assert (report.status, report.peak_bytes) == (None, None)
    assert "only searched" in report.notes[1]
    assert "shows nothing of a job's memory use or leaks" in report.notes[1]


def test_a_secret_beside_a_message_or_in_its_source_line_is_not_kept(read):
    frames = traceback().replace("model(batch)", 'model(batch, "Xq7Lm2Pz9Kd4")')
    report = read(f"{frames}for Zr8Tn3Vb6Hs1: {torch_error()}")
    assert not re.search("Xq7L|Zr8T", json.dumps(report.to_dict()))
    assert "Tried to allocate 2.00 GiB" in report.findings[0].evidence["error"]
