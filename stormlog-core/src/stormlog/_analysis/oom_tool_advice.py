"""Advice in a tool's own terms, for each cause where the general advice would not fit it."""

_VLLM_FULL = (
    "Lower max_num_seqs, max_num_batched_tokens or max_model_len. If the cache was already made,"
    " lower gpu_memory_utilization to leave more room beside it. If the weights do not fit, raise"
    " tensor_parallel_size."
)
_SGLANG_FULL = (
    "Lower --mem-fraction-static to leave more room beside the cache, or lower"
    " --chunked-prefill-size, --max-running-requests or --cuda-graph-max-bs. If the weights do not"
    " fit, raise --tp-size."
)
_WHEN_FULL = ("live_tensors", "fragmentation", "request_too_large", "unknown")

INSTEAD: dict[str | None, dict[str, str]] = {
    "vllm": {
        **dict.fromkeys(_WHEN_FULL, _VLLM_FULL),
        "kv_cache": "Lower max_model_len or max_num_seqs, or raise gpu_memory_utilization. To make"
        " more room, raise tensor_parallel_size.",
    },
    "sglang": {
        **dict.fromkeys(_WHEN_FULL, _SGLANG_FULL),
        "kv_cache": "Raise --mem-fraction-static, or lower --context-length or"
        " --max-running-requests. To make more room, raise --tp-size.",
    },
    "tensorrt": dict.fromkeys(
        _WHEN_FULL,
        "Free the GPU of other processes, engines and execution contexts. Or build the engine with"
        " a smaller workspace (set_memory_pool_limit, or trtexec's --memPoolSize), smaller maximum"
        " shapes in its optimization profile, or FP16.",
    ),
    "ray": {
        "host_memory": "Run fewer tasks and actors on the node at once (raise their num_cpus or"
        " memory), hold less in each, or use a node with more RAM. RAY_memory_usage_threshold sets"
        " the share at which Ray kills."
    },
    "triton": {
        "on_chip_memory": "Lower the kernel's block sizes or num_stages. For FlexAttention, set"
        " them in kernel_options. Freeing the device's main memory, or a larger /dev/shm, will not"
        " help."
    },
}

# These follow the above, each unless its setting is on.
_QUANTISE = {"quantization": "Or quantise the model."}
UNLESS_ON: dict[str | None, dict[str, dict[str, str]]] = {
    "vllm": {
        **dict.fromkeys(
            _WHEN_FULL, _QUANTISE | {"enforce_eager": "enforce_eager saves the graphs' memory."}
        ),
        "kv_cache": {"kv_cache_dtype": "Or set kv_cache_dtype to fp8."} | _QUANTISE,
    },
    "sglang": {
        **dict.fromkeys(_WHEN_FULL, _QUANTISE),
        "kv_cache": {"kv_cache_dtype": "Or set --kv-cache-dtype to fp8_e5m2."} | _QUANTISE,
    },
}

# These follow the general advice.
BESIDES: dict[str | None, dict[str, str]] = {
    "vllm": {
        "other_process": "To share the device, lower gpu_memory_utilization.",
        "outside_allocator": "In vLLM, lower gpu_memory_utilization to leave room for those.",
        "pinned_memory": "In vLLM, lower swap_space or cpu_offload_gb.",
    },
    "sglang": {
        "other_process": "To share the device, lower --mem-fraction-static.",
        "outside_allocator": "In SGLang, lower --mem-fraction-static to leave room for those.",
    },
    "torch": {
        "pinned_memory": "In PyTorch, set pin_memory=False or lower a DataLoader's prefetch_factor,"
        " and copy to the host without non_blocking. It rounds pinned blocks up to a power of two,"
        " and keeps them for reuse."
    },
    "jax": {
        "pinned_memory": "XLA's own limit is XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB.",
        "on_chip_memory": "In Pallas, shrink the BlockSpec's block shape and the scratch shapes. On"
        " a TPU with vmem to spare, raise vmem_limit_bytes or --xla_tpu_scoped_vmem_limit_kib.",
    },
    "tensorflow": {"pinned_memory": "TensorFlow's own limit is TF_GPU_HOST_MEM_LIMIT_IN_MB."},
    "cupy": {"pinned_memory": "In CuPy, call get_default_pinned_memory_pool().free_all_blocks()."},
}
