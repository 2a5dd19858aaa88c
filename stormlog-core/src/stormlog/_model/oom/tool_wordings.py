"""The messages of the tools around a framework: servers, kernel compilers and launchers.

A group named `went_on` shows that the tool made do without the memory.
"""

from functools import partial

from stormlog._model.oom.wording import Wording
from stormlog._model.records import HOST

_kv_cache = partial(Wording, flag="kv_cache")
_SERVERS = (
    _kv_cache(
        "vllm",
        r"max seq len \((?P<tokens>\d+)\) is larger than the maximum number of tokens",
        (r"stored in KV cache \((?P<cache_tokens>\d+)\)",),
    ),
    _kv_cache(
        "vllm",
        r"max seq len \((?P<tokens>\d+)\),? \(?<requested> KV cache is needed",
        (
            r"available KV cache memory \(<free>\)",
            r"maximum model length is (?P<cache_tokens>\d+)",
        ),
    ),
    _kv_cache("vllm", r"No available memory for the cache blocks"),
    _kv_cache("vllm", r"\(\d+\) exceeds available Mamba cache blocks"),
    Wording(
        "vllm",
        r"Free memory on device (?:cuda:(?P<index>\d{1,3}))?[\w:]{0,12}"
        r" \((?P<free>[\d.]{1,12})/<capacity>\) on startup is less than",
        (r"utilization \([\d.]{1,12}, <requested>\)",),
        flag="at_startup",
        unit="GiB",
    ),
    Wording("vllm", r"out of memory occurred when warming up", vague=True),
    _kv_cache(
        "sglang",
        r"Not enough memory\. Please try to increase --mem-fraction-static"
        r"|leave no GPU memory for the KV cache|Not enough GPU memory for hybrid"
        r"|[Oo]ut of memory\. Try to lower your batch size",
    ),
)

_on_chip = partial(Wording, flag="on_chip")
_ON_TPU = r"[vsc]mem"
_TRITON = (
    r"Required: (?P<requested>\d+),? Hardware limit: (?P<capacity>\d+)",
    # Inductor tries other configurations of the kernel.
    r"^.{0,400}?(?P<went_on>Ignoring this choice|for benchmark choice)",
)
_KERNELS = (
    _on_chip(
        "jax",
        rf"Ran out of memory in memory space {_ON_TPU}",
        (r"Used <requested> of <capacity>", r"with size <requested> and limit <capacity>"),
    ),
    _on_chip(
        "jax", rf"with size <requested> and limit <capacity> exceeded scoped {_ON_TPU}", vague=True
    ),
    _on_chip(
        "jax",
        r"Allocation \(size=(?P<requested>\d+)\) would exceed memory \(size=(?P<capacity>\d+)\)"
        rf"(?=.{{0,300}}?space={_ON_TPU})",
    ),
    _on_chip(
        "jax",
        r"Shared memory size limit exceeded",
        (r"^.{0,40}?requested (?P<requested>\d+), available: (?P<capacity>\d+)",),
    ),
    _on_chip(
        "jax",
        r"kernel exceeds available shared memory",
        (r"smem_bytes=(?P<requested>\d+) > max_smem_bytes=(?P<capacity>\d+)",),
    ),
    _on_chip(
        "triton", r"out of resource: (?:shared memory|triton_\w{1,200}?(?=,?Required))", _TRITON
    ),
    # It is counted in columns.
    _on_chip("triton", r"out of resource: tensor memory", _TRITON[1:]),
    _on_chip(None, r"uses too much shared data \(0x"),
)

# The builder tries other tactics, and fails only if a layer is left with none.
_FOUND_ONE = r"^(?!.*Could not find any implementation)"
_SKIPPED = (rf"{_FOUND_ONE}.{{0,600}}?(?P<went_on>Skipping tactic)",)
_WHILE_TUNING = (rf"{_FOUND_ONE}(?P<went_on>.)",)
_tensorrt = partial(Wording, "tensorrt", details=_SKIPPED)
_TENSORRT = (
    _tensorrt(r"Requested amount of (?:GPU )?memory \(<requested>\) could not be allocated"),
    _tensorrt(r"OutOfMemory \(Requested size was <requested>"),
    Wording(
        "tensorrt",
        r"allocator error allocating (?P<requested>\d+)-byte buffer",
        _WHILE_TUNING,
        vague=True,
    ),
    Wording(
        "tensorrt",
        r"Tactic Device request: <requested> Available: <free>",
        _WHILE_TUNING,
    ),
    _tensorrt(
        r"Cuda Runtime \([^()]{0,80}?out of memory\)|Error Code \d: OutOfMemory"
        r"|Cuda Error in [\w:]{1,80}: 2 \(out of memory\)|GPU memory allocation failed during"
        r"|CUDA runtime error in .{0,200}?: out of memory|- OutOfMemory Error in",
        vague=True,
    ),
)

_pinned = partial(Wording, device=HOST, flag="pinned")
_PINNED = (
    _pinned("jax", r"Out of host memory while trying to allocate <requested>", report="joins"),
    # TensorFlow and XLA then try again with less.
    _pinned(
        "tensorflow",
        r"could not allocate pinned host (?:memory )?of size: (?P<requested>\d+)",
        vague=True,
    ),
    _pinned(
        "tensorflow",
        r"failed to alloc <requested> on host: \w{1,20}?_OUT_OF_MEMORY(?:: out of memory)?",
        vague=True,
    ),
    _pinned("nccl", r"Failed to CUDA host alloc <requested>"),
    _pinned(
        None,
        r"(?:(?:cuda|hip)(?:HostAlloc|MallocHost|HostMalloc|HostRegister)"
        r"|cuMem(?:HostAlloc|AllocHost|HostRegister)).{0,120}?"
        r"(?:out of memory|OUT_OF_MEMORY|ErrorMemoryAllocation|ErrorOutOfMemory)",
        vague=True,
    ),
)

_ray = partial(Wording, "ray", device=HOST, flag="killed")
_ON_NODE = (
    r"memory used=<allocated>",
    r"was <used> (?:used )?/ <capacity>",
    r"^.{0,400}?pid=(?P<pid>\d+)",
)
_LAUNCHERS = (
    _ray(r"killed due to the node running low on memory", _ON_NODE, report="opens"),
    _ray(
        r"Memory on the node (?=.{0,600}?was [\d.]{1,12}GB (?:used )?/)", _ON_NODE, report="joins"
    ),
    _ray(
        r"of the memory on node .{1,100}? is used \((?P<used>[\d.]{1,12}) / <capacity>\)", unit="GB"
    ),
    _ray(r"[1-9]\d{0,5} Workers \(tasks / actors\) killed due to memory pressure", vague=True),
    Wording(
        "system",
        r"failed \(exitcode: -9\)(?: local_rank: (?P<rank>\d+) \(pid: (?P<pid>\d+)\))?",
        device=HOST,
        vague=True,
        symptom="sigkill",
    ),
    Wording(
        "system",
        # torchrun lists the ranks that it killed itself above the one that failed first.
        r"(?:exitcode : -9 \(pid|Signal 9 \(SIGKILL\) received by)(?!.{0,4000}?Root Cause)"
        # DeepSpeed, Accelerate, torch.multiprocessing, vLLM, SGLang, Ray, mpirun and srun.
        r"|exits with return code = -9|died with <Signals\.SIGKILL"
        r"|terminated with (?:signal SIGKILL|exit code -9)|died.{0,30}?exit code:? -9"
        r"|scheduler is dead.{0,120}?Exit code: -9|process is killed by SIGKILL by OOM killer"
        r"|exited on signal 9 \(Killed|tasks? [\d,-]+: Killed",
        device=HOST,
        vague=True,
        symptom="sigkill",
    ),
)

# The pinned come first, as they are special cases of some of the others.
TOOL_WORDINGS = (*_PINNED, *_SERVERS, *_KERNELS, *_TENSORRT, *_LAUNCHERS)
