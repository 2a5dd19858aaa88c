"""How each library words an out-of-memory error, and where the figures stand in it.

This is for text: logs, errors that a worker passes on, and libraries that have no plugin. In a
running job, each plugin says which errors are its own.
"""

from stormlog._model.oom.tool_wordings import TOOL_WORDINGS
from stormlog._model.oom.wording import NUMBER, Wording
from stormlog._model.records import HOST

# Their messages are XLA's, and the same on any device.
XLA_FRAMEWORKS = ("jax", "tensorflow")

_TORCH_DETAILS = (
    r"[GN]PU (?P<index>\d+)",
    r"total capaci?ty of <capacity>",
    r"<capacity> total capacity",
    r"<free> (?:is )?free",
    r"<allowed> allowed",
    r"<allocated> (?:is allocated by|already allocated)",
    r"with <private> allocated in private pools",
    r"<reserved> reserved in total",
    r"<cached> (?:is reserved by|cached)",
    r"this process has <own>",
)
_TF_DEVICE = r"(?:device:|task:\d+/)(?P<device>(?:GPU|CPU|gpu|cpu):\d{1,2})"
_STAT = rf"{NUMBER}(?:[KMGT]iB)?"
_DTYPE = r"(?:q?u?int|b?float|complex|datetime|timedelta)(?:8|16|32|64|128)|float|half|double|bool"
_XLA_PLAN = (r"preallocated temp allocation: <temp>",)

# Where two wordings claim the same words, the one that is listed first has them.
WORDINGS = (
    *TOOL_WORDINGS,
    Wording(
        "torch",
        r"(?:(?P<backend>CUDA|HIP|XPU|NPU|MLU|MUSA) )?out of memory\. Tried to allocate"
        r" <requested>",
        _TORCH_DETAILS,
    ),
    Wording("torch", r"(?:CUDA |HIP )?out of memory\. Tried to allocate more than <requested>"),
    # A paste that begins in the middle.
    Wording(
        "torch",
        r"Tried to allocate <requested>(?=\.? \(?GPU \d)",
        _TORCH_DETAILS,
    ),
    Wording(
        "torch",
        r"Allocation on device (?P<index>\d+) would exceed allowed memory",
        (
            r"Currently allocated : <allocated>",
            r"Requested : <requested>",
            r"Device limit : <capacity>",
            r"according to CUDA\) : <free>",
            r"memory fraction\) : <allowed>",
        ),
        setting="cudaMallocAsync",
    ),
    Wording(
        "torch",
        r"MPS backend out of memory",
        (
            r"MPS allocated: <allocated>",
            r"other allocations: <outside>",
            r"max allowed: <capacity>",
            r"Tried to allocate <requested>",
        ),
        device="mps:0",
    ),
    Wording("torch", r"Invalid buffer size: <requested>", device="mps:0"),
    Wording(
        "torch",
        r"(?:DefaultCPUAllocator|Torch): (?:can\W{0,2}t allocate|not enough) memory",
        (r"tried to allocate <requested>",),
        device=HOST,
    ),
    Wording("torch", r"unable to mmap <requested>.{0,300}?Cannot allocate memory", device=HOST),
    Wording(
        "torch",
        r"(?<!run)out of shared memory|insufficient shared memory"
        r"|unable to (?:write to file </torch_|allocate shared memory).{0,200}?No space left",
        device=HOST,
        flag="shared_memory",
    ),
    Wording(
        "torch",
        r"unable to write to file </torch_",
        device=HOST,
        flag="shared_memory",
        vague=True,
    ),
    Wording(
        "torch",
        r"DataLoader worker \(pid (?P<pid>\d+)\) is killed by signal: (?:Killed|Bus error)",
        vague=True,
        symptom="worker_killed",
    ),
    # PyTorch asks NVML for the other processes, to name them in its message.
    Wording(
        "torch",
        r"NVML_SUCCESS == (?:r INTERNAL ASSERT FAILED"
        r"|.{0,120}?INTERNAL ASSERT FAILED at .{0,200}?CUDACachingAllocator)",
        vague=True,
        symptom="nvml",
    ),
    Wording(
        "tensorflow",
        r"Allocator \((?P<allocator>\w+)\) ran out of memory trying to allocate <requested>"
        r"(?!.{0,40}The caller indicates)",
        (r"^.{0,100}?\(rounded to (?P<requested>\d+)\)",),
        report="opens",
    ),
    Wording(
        "tensorflow",
        r"cuMemAllocAsync failed to allocate <requested>",
        (r"Free memory/Total memory: (?P<free>\d+)/",),
        setting="TF_GPU_ALLOCATOR",
        report="opens",
    ),
    Wording(
        "tensorflow",
        r"(?:total_region_allocated_bytes_|Total bytes in pool): (?P<reserved>\d+)",
        report="joins",
    ),
    Wording(
        "tensorflow",
        rf"Limit: (?P<capacity>{_STAT}) InUse: (?P<allocated>{_STAT})",
        report="joins",
    ),
    Wording(
        "tensorflow",
        r"OOM when allocating",
        (
            rf"^.{{0,60}}?shape \[(?P<shape>[\d,]*)\] and type (?P<dtype>{_DTYPE})",
            rf"^.{{0,200}}?{_TF_DEVICE}",
            r"^.{0,200}?by allocator (?P<allocator>(?:mkl)?cpu|(?:xla_)?(?:gpu|cuda)_host_bfc)",
        ),
        report="joins",
    ),
    Wording(
        "tensorflow",
        rf"(?:{_TF_DEVICE}\}}\}} |(?:EXHAUSTED|xhausted(?:Error)?):)failed to allocate memory",
        report="joins",
        vague=True,
    ),
    Wording(
        "tensorflow", r"Dst tensor is not initialized", report="joins", vague=True, symptom="copy"
    ),
    Wording(
        "jax",
        r"Out of memory while trying to allocate <requested>",
        (*_XLA_PLAN, r"^.{0,200}?with allocator (?P<allocator>GPU_\d+_bfc|\w{1,8}_host_bfc)"),
        report="joins",
    ),
    Wording(
        "jax",
        r"Failed to allocate request for [\d.]+\w+ \(<requested>\)",
        _XLA_PLAN,
        report="joins",
    ),
    Wording(
        "jax",
        r"Ran out of memory (?:in memory space|on HBM)",
        (
            r"Used <requested> of <capacity>",
            r"temporaries \(<requested>\) exceeds available HBM \(<capacity>\)",
            r"allocation with size <requested> and limit <capacity>",
        ),
        flag="compiled_program",
    ),
    Wording(
        "jax",
        r"Attempting to reserve <requested> at the bottom of memory",
        (r"There are <free> free", r"HBM capacity <capacity>", r"Currently allocated: <allocated>"),
        flag="compiled_program",
    ),
    Wording(
        "jax", r"Attempting to allocate <requested>\. That was not", (r"There are <free> free",)
    ),
    Wording(
        "jax",
        r"Allocation \(size=(?P<requested>\d+)\) would exceed memory \(size=(?P<capacity>\d+)\)",
    ),
    Wording(
        "cupy",
        r"Out of memory allocating <requested> \(allocated so far: <allocated>",
        (r"limit set to: <allowed>",),
    ),
    Wording("cupy", r"out of memory to allocate <requested> \(total"),
    # XLA's CPU client.
    Wording("jax", r"Out of memory allocating <requested>", device=HOST),
    Wording(
        "numpy",
        r"Unable to allocate (?:<requested> for an )?array with shape \((?P<shape>[\d,]*)\)",
        (rf"and data type (?P<dtype>{_DTYPE})",),
        device=HOST,
    ),
    Wording(
        "nccl",
        r"failed to extend /dev/shm/[\w-]+? to <requested>"
        r"|(?:posix_fallocate failed|creating shared memory segment.{0,80}?) : No space left",
        device=HOST,
        flag="shared_memory",
    ),
    Wording("nccl", r"Failed to CUDA (?:calloc|malloc)(?: async)? <requested>"),
    Wording("nccl", r"Cuda failure \d* 'out of memory'", vague=True),
    Wording(
        "system",
        r"memory: usage \d+kB, limit <allowed>, failcnt",
        device=HOST,
        flag="killed",
        report="opens",
    ),
    Wording(
        "system",
        r"(?:[Oo]ut of memory(?: \(\w+\))?: Kill(?:ed)?|Killed(?=.{0,80}total-vm))"
        r" process (?P<pid>\d+)",
        (r"^.{0,150}?anon-rss:<allocated>",),
        device=HOST,
        flag="killed",
        report="joins",
    ),
    Wording(
        "system",
        r"exceeded memory limit \((?P<allocated>\d+) > (?P<allowed>\d+)\)",
        device=HOST,
        flag="killed",
        unit="kB",
    ),
    Wording(
        "system", r"job killed: v?mem <allocated> exceeded limit <allowed>", (), HOST, flag="killed"
    ),
    Wording(
        "system",
        r"Detected [1-9]\d* oom[-_]kill event|oom-kill:constraint|invoked oom-killer"
        r"|task \d+: Out Of Memory|tasks [\d,-]+: Out Of Memory|(?:State[:=]|\|)OUT_OF_MEMORY"
        r"|Exceeded (?:job|step) memory limit|TERM_MEMLIMIT|(?<![Nn]o)OOMKilled(?!\W{0,3}[Ff]alse)"
        r"|low on resource: memory"
        r"|killed by the OOM killer|result\W{1,3}oom-kill",
        device=HOST,
        flag="killed",
        vague=True,
    ),
    # TensorFlow and XLA then try again with less.
    Wording(
        "tensorflow",
        r"failed to allocate [\d.]+\w+ \(<requested>\) from device",
        vague=True,
    ),
    Wording(
        "torch",
        r"(?:CUDA|HIP) error: out of memory|cuda runtime error \(2\) : out of memory",
        flag="may_be_pinned",
        vague=True,
    ),
    Wording(
        "cupy",
        r"CUDARuntimeError: cudaErrorMemoryAllocation(?:: out of memory)?",
        flag="may_be_pinned",
        vague=True,
    ),
    Wording(
        "torch",
        r":(?:CUDA|HIP|XPU|NPU) out of memory|(?:CUDA|HIP) driver error: out of memory"
        r"|UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY"
        r"|(?:CUDA|HIP|cuDNN|cusolver) error: [A-Z]+_STATUS_ALLOC_FAILED",
        vague=True,
    ),
    Wording(
        "tensorflow", r"create cu(?:dnn|blas) handle: CU[A-Z]+_STATUS_ALLOC_FAILED", vague=True
    ),
    Wording(
        None,
        r"_STATUS_ALLOC_FAILED|(?:CUDA|HIP|ROCM)_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
        r"|hipErrorOutOfMemory|[Ee]rror(?: \[CUDA\])?: out of memory|bad_alloc: out_of_memory"
        r"|cudaMalloc failed: out of memory|Failed to allocate memory for requested buffer"
        r"|(?:RESOURCE_EXHAUSTED|ResourceExhaustedError|INTERNAL):.{0,200}?"
        r"(?:[Oo]ut of memory|[Ff]ailed to allocate|Error allocating)",
        vague=True,
    ),
    Wording(
        None,
        r"std::bad_alloc|Cannot allocate memory|The paging file is too small",
        device=HOST,
        vague=True,
    ),
    Wording(
        None, r"No space left on device: '/dev/shm", (), HOST, flag="shared_memory", vague=True
    ),
)

# These are matched against whole lines, as they are, since only their place tells an error that
# was raised from talk about one.
RAISED = (
    Wording("torch", r"(?:^|:\s)torch\.(?:cuda\.)?OutOfMemoryError(?::|$)", vague=True),
    Wording(None, r"(?:^|:\s)[\w.]*OutOfMemoryError(?::|$)|^CUDA\sout\sof\smemory\b", vague=True),
    Wording("python", r"(?:^|:\s)[\w.]*MemoryError(?::|$)", device=HOST, vague=True),
)
