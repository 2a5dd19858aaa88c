"""Which errors mean that PyTorch ran out of memory, and PyTorch's remedies."""

import re
import sys
from functools import partial
from typing import Any

from stormlog.plugin import HOST, Advice, FailedRequest
from stormlog.torch import _locks, _snapshots
from stormlog.torch._devices import open_devices

_PATIENCE_S = 0.1
_ON_HOST = re.compile(r"\[enforce fail at .*DefaultCPUAllocator: .*tried to allocate (\d+) bytes")
_NVML = re.compile(r"NVML_SUCCESS == .*INTERNAL ASSERT FAILED at .*CUDACachingAllocator")


def error_classes(torch: Any) -> list[type[BaseException]]:
    """The driver's own refusal, as of pinned memory, has had a class since PyTorch 2.8."""
    classes = torch.cuda.OutOfMemoryError, getattr(torch, "AcceleratorError", None)
    return [cls for cls in classes if cls]


def failed_request(error: BaseException) -> FailedRequest | None:
    if isinstance(error, getattr(sys.modules.get("torch.cuda"), "OutOfMemoryError", ())):
        return FailedRequest()
    if type(error) is RuntimeError and (refused := _ON_HOST.match(str(error))):
        return FailedRequest(device=HOST, requested_bytes=int(refused[1]))
    if type(error) is RuntimeError and _NVML.match(str(error)):
        return _refused_device(sys.modules.get("torch"))
    return None


def _refused_device(torch: Any) -> FailedRequest | None:
    """The assertion has other causes, but they come before the driver has refused any request."""
    if not (torch and _snapshots.is_possible(torch)):
        return None
    refused = [
        index
        for kind, index in open_devices(torch)
        if (_locks.statistics(torch, kind, index, _PATIENCE_S) or {}).get("num_alloc_retries")
    ]
    if not refused:
        return None
    return FailedRequest(device=f"cuda:{refused[0]}" if len(refused) == 1 else None)


_advice = partial(Advice, packages=("torch",))
_CONF = "PYTORCH_CUDA_ALLOC_CONF"
# The allocators of MPS and XPU do not read that variable.
_NEEDLESS = ("expandable_segments", "cudaMallocAsync", "mps", "xpu")

ADVICE = [
    _advice(cause="fragmentation", text=f"Set {_CONF}=expandable_segments:True.", unless=_NEEDLESS),
    # Blocks of the request's size must stay whole. PyTorch takes no value of 20 or less.
    _advice(
        cause="fragmentation",
        text=f"Where that is not available, set {_CONF}=max_split_size_mb:128, or as low as 32 if"
        " the request was smaller.",
        unless=(*_NEEDLESS, "max_split_size_mb"),
    ),
    _advice(cause="process_cap", text="Look for set_per_process_memory_fraction."),
    _advice(
        cause="autograd_graph",
        text="Add .item() to a number that you keep, or .detach() to a tensor that you carry on."
        " Run code that is not trained under torch.no_grad().",
    ),
    _advice(cause="view", text="Use .clone()."),
    _advice(cause="kept_numbers", text="For a loss or a metric, keep loss.item()."),
    _advice(
        cause="native",
        text="oneDNN keeps a kernel for each input shape: pad the inputs to a few lengths, or set"
        " ONEDNN_PRIMITIVE_CACHE_CAPACITY=0.",
        native_calls=("dnnl::", "ideep::"),
    ),
    _advice(
        cause="native",
        text="cuDNN keeps a plan for each input shape: pad the inputs to a few lengths, or lower"
        " TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT.",
        native_calls=("cudnn",),
    ),
    _advice(cause="unnamed_holder", text="Close any profiler or hook that is open across steps."),
    _advice(
        cause="crowded_gpu",
        text="Call torch.cuda.set_device(local_rank) first, and give torch.load a map_location.",
    ),
    # Trainers import these packages if they are installed, but only an engine imports its runner.
    Advice(
        packages=("vllm.v1.worker.gpu_model_runner", "vllm.worker.model_runner"),
        cause="live_tensors",
        text="Or give vLLM less: lower its gpu_memory_utilization or max_num_seqs.",
    ),
    Advice(
        packages=("sglang.srt.model_executor.model_runner",),
        cause="live_tensors",
        text="Or give SGLang less: lower its mem_fraction_static.",
    ),
]
